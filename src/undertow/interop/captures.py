"""Arrays that a wrapped function uses without being passed them, such as `self.weight`.

A framework differentiates a call only with respect to its inputs. So a captured array that the
framework is tracking has to become one more input. It is noticed when undertow asks for its memory.
"""

from collections.abc import Callable
from typing import Any

from undertow.errors import DifferentiationError
from undertow.runtime.memory import foreign
from undertow.runtime.memory.storage import Span

Hook = Callable[[Any], Span | None]


class UndeclaredInput(DifferentiationError):
    """A function captured a tracked array where it cannot become an input."""


def undeclared_input(name: str, framework: str) -> UndeclaredInput:
    return UndeclaredInput(
        f"`{name}` uses an array that is not among its arguments, and that {framework} has to "
        "see in order to differentiate, transform or compile the call",
        hint="pass the array to the wrapped function as an argument",
    )


class intercept:
    """Inside a `with`, `hook` sees each framework array that this thread gives to undertow.

    It returns the span to use in the array's place, or None to let the array through.
    """

    __slots__ = ("_hook", "_outer")

    def __init__(self, hook: Hook | None) -> None:
        self._hook = hook

    def __enter__(self) -> None:
        self._outer, foreign.interception.hook = foreign.interception.hook, self._hook

    def __exit__(self, *error: object) -> None:
        foreign.interception.hook = self._outer
