"""What compiler and device share about tapes whose length the host has to guess."""

FIRST_GUESS = 256  # A guessed capacity starts at this many elements.
OF_MODULE = -1  # This names the guess that all loops of a kernel in a graph share.


class OutOfRoom(Exception):
    """The failure of a kernel in a graph whose tape needs more elements. Users never see it."""
