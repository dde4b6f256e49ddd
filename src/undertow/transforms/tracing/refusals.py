"""The errors for Python code that a recording cannot stand in for."""

import traceback
from pathlib import Path
from typing import Any

from undertow.errors import Location, is_library_file, located, users_line
from undertow.runtime.memory.storage import ValueNeeded
from undertow.transforms.arguments import name_of
from undertow.transforms.tracing.calls import is_variable
from undertow.transforms.trees import Template


def asks_for_value(error: Exception) -> bool:
    # NumPy hides what `__float__` raises, when it is assigning an element of an array.
    return any(isinstance(each, ValueNeeded) for each in (error, error.__cause__))


def value_needed(f: Any, cause: Exception, transform: str, error: type[Exception]) -> Exception:
    """Returns the error for host code that asked for a value while `ut.<transform>` recorded."""
    if isinstance(cause, ValueNeeded) and cause.args:
        return error(f"under ut.{transform}, {cause}").with_traceback(cause.__traceback__)
    frames = traceback.extract_tb(cause.__traceback__)
    own = [
        x for x in frames if not (is_library_file(x.filename) or "numpy" in Path(x.filename).parts)
    ]
    message = located(
        f"`{name_of(f)}` needs the value of an array in Python, but ut.{transform} only records "
        "launches, and has not computed it",
        Location(own[-1].filename, own[-1].lineno or 0) if own else users_line(),
        "move the branch or loop into a @ut.kernel, use ut.where, pass a size or a flag as an int, "
        "or call the library from a @ut.custom function",
    )
    return error(message).with_traceback(cause.__traceback__)


def require_unswapped(f: Any, arguments: Any, given: list[Any], results: list[Any]) -> None:
    """Refuses a swap of arrays inside an argument, which only the function's own copy has seen."""
    now: list[Any] = []
    Template(arguments, is_variable, now)
    lost = {id(x) for x in given}.difference(map(id, results))
    pairs = zip(now, given, strict=False)
    if len(now) == len(given) and any(new is not old and id(new) in lost for new, old in pairs):
        raise TypeError(
            f"`{name_of(f)}` swaps arrays inside an argument, but under ut.jit it has only a copy "
            "of that container; return the container, or swap the arrays in the caller"
        )
