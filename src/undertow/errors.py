"""Source locations, and the errors that undertow defines."""

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A line of source, and the line that called its func, if it was inlined."""

    file: str
    line: int
    caller: "Location | None" = None

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        here = f'  File "{self.file}", line {self.line}' + (f"\n    {text}" if text else "")
        return f"{self.caller}\n{here}" if self.caller else here


def located(message: str, at: Location | None = None, hint: str | None = None) -> str:
    """An error's text: the cause, the line at fault, and what to write instead."""
    return "\n".join(str(part) for part in (message, at, hint and f"Hint: {hint}") if part)


class _LocatedError(Exception):
    def __init__(self, message: str, at: Location | None = None, hint: str | None = None) -> None:
        super().__init__(located(message, at, hint))


class CompileError(_LocatedError):
    """A kernel or func uses something that the language does not have."""


class DifferentiationError(_LocatedError):
    """Going on would lose a derivative, or give a wrong one."""


class RaceError(_LocatedError):
    """Iterations of a parallel loop conflict on an element. Raised under `debug=True`."""


class InternalError(_LocatedError):
    """A fault in undertow itself."""
