"""The errors with which the frontend refuses a kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from undertow.errors import CompileError, located
from undertow.ir.builder import Builder


class KernelTypeError(CompileError, TypeError):
    """An operand or argument has the wrong type or shape."""


class UnassignedError(CompileError, UnboundLocalError):
    """A variable was read on a path that had not assigned it. The running kernel raises this."""


class BroadcastError(ValueError):
    """Two extents differ, and the kernel was compiled on the assumption that neither is 1."""


class TraceAgain(Exception):
    """The trace must start again, having noted that a call or a loop needs other treatment."""


class Unsupported(Exception):
    """A refusal that has no source line yet.

    `located_errors` turns it into an exception of the class `error`, at the line being traced.
    It might not arise if one of `unknowns` were a constant: see `functions/specialising.py`.
    """

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        error: type[Exception] = CompileError,
        unknowns: tuple[Any, ...] = (),
    ) -> None:
        self.message, self.hint, self.error, self.unknowns = message, hint, error, unknowns


def mistyped(message: str, hint: str | None = None, unknowns: tuple[Any, ...] = ()) -> Unsupported:
    """Returns a refusal that becomes a `TypeError` as well as a `CompileError`."""
    return Unsupported(message, hint, KernelTypeError, unknowns)


def dict_refusal() -> Unsupported:
    return Unsupported(
        "making a dict is not part of the kernel language",
        "use a tuple, a named tuple or a dataclass, or make the dict outside and pass it",
    )


@contextmanager
def located_errors(b: Builder) -> Iterator[None]:
    """Turns a refusal into an error at the line that `b` has reached."""
    try:
        yield
    except Unsupported as refusal:
        raise refusal.error(located(refusal.message, b.loc, refusal.hint)) from None
    except RecursionError:
        message = "calls or expressions nest too deeply here; kernels cannot be recursive"
        raise CompileError(message, b.loc and b.loc._replace(caller=None), "write a loop") from None
