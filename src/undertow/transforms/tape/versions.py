"""Saves an array that changes a little at a time as a list of its changes.

This is for indices that the footprint cannot predict, such as a time step that is read from memory.
Every element is compared, so each step still takes a pass over the array, but little memory.
"""

import numpy as np

from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span, allocate

_MOST_CHANGED = 1 / 4  # Past this share of the elements, a new copy takes less memory.


class Versions:
    """The successive contents of one view on the host. `latest` holds version `number` in full."""

    def __init__(self, span: Span) -> None:
        self.latest = allocate(span.layout.packed())
        host_memory.copy(self.latest, span)
        # Entry n has the indices and old bits that turn version n + 1 back into version n.
        self._changes: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def number(self) -> int:
        return len(self._changes)

    def update(self, span: Span) -> int | None:
        """Makes the contents of `span` the latest version, and returns the bytes that this took.

        Returns None, and does nothing, if too much has changed.
        """
        old, new = host_memory.peek_bits(self.latest), host_memory.peek_bits(span)
        indices = np.flatnonzero(old != new)
        if len(indices) > _MOST_CHANGED * old.size:
            return None
        if not len(indices):
            return 0
        self.latest.before_write()
        self._changes.append((indices, old.flat[indices]))
        old.flat[indices] = new.flat[indices]
        return len(indices) * (indices.itemsize + old.itemsize)

    def rewind(self, copy: Span, start: int, stop: int) -> None:
        """Turns a `copy` of version `start` into one of the earlier version `stop`."""
        bits = host_memory.peek_bits(copy).flat
        for indices, old in reversed(self._changes[stop:start]):
            bits[indices] = old


class Cursor:
    """A working copy that moves back through versions, as the backward sweep needs them."""

    def __init__(self, versions: Versions) -> None:
        self._copy, self._number = allocate(versions.latest.layout), -1

    def seek(self, versions: Versions, number: int) -> Span:
        if number != self._number:
            self._copy.before_write()
            if number > self._number:
                host_memory.copy(self._copy, versions.latest)
                self._number = versions.number
            versions.rewind(self._copy, self._number, number)
            self._number = number
        return self._copy
