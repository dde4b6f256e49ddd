"""How the frontend says no."""

from collections.abc import Iterator
from contextlib import contextmanager

from undertow.errors import CompileError, located
from undertow.ir.builder import Builder


class KernelTypeError(CompileError, TypeError):
    """An operand or argument has the wrong type or shape."""


class UnassignedError(CompileError, UnboundLocalError):
    """A variable was read on a path that had not assigned it. Only running shows that."""


class Unsupported(Exception):
    """An error without its place. It leaves the frontend as `error`, at the line being traced."""

    def __init__(
        self, message: str, hint: str | None = None, error: type[Exception] = CompileError
    ) -> None:
        self.message, self.hint, self.error = message, hint, error


def mistyped(message: str, hint: str | None = None) -> Unsupported:
    return Unsupported(message, hint, KernelTypeError)


@contextmanager
def located_errors(b: Builder) -> Iterator[None]:
    """Gives a refusal the line at which `b` stands."""
    try:
        yield
    except Unsupported as refusal:
        raise refusal.error(located(refusal.message, b.loc, refusal.hint)) from None
    except RecursionError:
        message = "calls or expressions nest too deeply here; kernels cannot be recursive"
        raise CompileError(message, b.loc and b.loc._replace(caller=None), "write a loop") from None
