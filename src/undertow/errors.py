"""Source locations, and the errors and warnings that undertow defines."""

import linecache
import os
import sys
from typing import Any, NamedTuple

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep


class Location(NamedTuple):
    """A line of source. If its func was inlined, `caller` is the line of the call."""

    file: str
    line: int
    caller: "Location | None" = None

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        here = f'  File "{self.file}", line {self.line}' + (f"\n    {text}" if text else "")
        return f"{self.caller}\n{here}" if self.caller else here


def is_library_file(path: str) -> bool:
    """Returns whether `path` is one of undertow's own source files."""
    return path.startswith(_PACKAGE_FOLDER)


def users_line() -> Location:
    """Returns the innermost line on Python's stack that is neither undertow's nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back and (
        is_library_file(frame.f_code.co_filename)
        or frame.f_globals.get("__name__", "").partition(".")[0] in ("numpy", "contextlib")
    ):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def located(message: str, at: Location | None = None, hint: str | None = None) -> str:
    """Returns the text of an error: the cause, the line at fault, and what to write instead."""
    return "\n".join(str(part) for part in (message, at, hint and f"Hint: {hint}") if part)


class _LocatedError(Exception):
    def __init__(self, message: str, at: Location | None = None, hint: str | None = None) -> None:
        super().__init__(located(message, at, hint))

    def __reduce__(self) -> Any:
        """Pickles an error of a private class by way of a public class."""
        if not type(self).__module__.startswith("undertow."):
            return super().__reduce__()
        public = (cls for cls in type(self).__mro__ if cls.__module__ == "undertow")
        base: Any = next(public, CompileError)
        return base._unpickle, (type(self).__name__, self.args), vars(self)

    @classmethod
    def _unpickle(cls, name: str, args: tuple[Any, ...]) -> BaseException:
        """Returns an error of the class called `name`, or of this class if there is none."""
        classes = [_LocatedError]
        for each in classes:
            classes += each.__subclasses__()
        found = next((each for each in classes if each.__name__ == name), cls)
        return found.__new__(found, *args)


class CompileError(_LocatedError):
    """A kernel or func uses something that the language does not have."""


class DifferentiationError(_LocatedError):
    """A derivative would be lost or wrong if the program went on."""


class RaceError(_LocatedError):
    """Iterations of a parallel loop conflict on an element. Only `debug=True` raises it."""


class VisibleRaceError(CompileError, RaceError):
    """The compiler saw that iterations of a parallel loop conflict."""


class InternalError(_LocatedError):
    """Undertow itself is at fault."""


class SingularPointWarning(RuntimeWarning):
    """A derivative passes through a point such as `norm(0)`. Only `debug=True` warns of it.

    The derivative there is a convention, so a smooth function that is built on it, such as
    `norm(v) ** 2`, may not get its own derivative.
    """
