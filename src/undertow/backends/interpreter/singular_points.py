"""Finds the derivatives that pass through a singular point, under `debug=True`.

Autodiff wraps each partial that can hold only by convention in a `singular` operation. At the
singular point, the result of that operation is marked, and so is every float computed from it. A
kernel that leaves a marked value in one of its arrays gives a warning.

A factor that merely evaluates to zero does not clear the mark, because that is just how smooth
functions go wrong: in `cos(sqrt(x))` at 0, a zero meets what should have been infinity. A literal
zero does clear it. Literal zeros are the derivatives of constants, of arms that were not taken and
of values that were overwritten, so no derivative passes there.
"""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from undertow.backends.interpreter.evaluate import Memory
from undertow.errors import Location, SingularPointWarning, is_library_file, located, users_line
from undertow.ir.nodes import Op

Index = tuple[Any, ...]

_HINT = (
    "if the function is smooth here, write it without this piece near the point, for example with "
    "`ut.dot(v, v)` in place of `ut.norm(v) ** 2`, or with a series in a branch of its own"
)
_already_shown: dict[Any, Any] = {}  # The `warnings` module keeps its record here.


class Point(NamedTuple):
    description: str
    loc: Location | None


class Marked:
    """A float that depends on the singular `points`. If there are none, it is a literal zero."""

    __slots__ = ("number", "points")

    def __init__(self, number: Any, points: frozenset[Point] = frozenset()) -> None:
        self.number, self.points = number, points


def unmarked(value: Any) -> Any:
    return value.number if type(value) is Marked else value


def _is_literal_zero(value: Any) -> bool:
    return type(value) is Marked and not value.points


def mark_result(code: str, number: Any, operands: Sequence[Any]) -> Any:
    """Returns `number`, the result of an operation, with the mark that its operands give it."""
    if Marked not in map(type, operands):
        return number
    zeros = [_is_literal_zero(x) for x in operands]
    if code == "fma" and any(zeros[:2]):
        code, operands, zeros = "add", operands[2:], zeros[2:]
    if code in ("mul", "mul0"):
        is_zero = any(zeros)
    else:
        is_zero = (
            zeros[0] if code == "div" else code in ("add", "sub", "neg", "cast") and all(zeros)
        )
    if is_zero:
        return Marked(number)
    points = frozenset[Point]().union(*(x.points for x in operands if type(x) is Marked))
    return Marked(number, points) if points else number


def mark_singular(op: Op, value: Any, probe: Any) -> Any:
    """Returns the result of the `singular` operation `op`."""
    if unmarked(probe) != 0:
        return value
    earlier = value.points if type(value) is Marked else frozenset()
    return Marked(unmarked(value), earlier | {Point(op.attr, op.loc)})


class MarkedMemory(Memory):
    """An array that remembers the marks of its elements."""

    __slots__ = ("is_zeroed", "marks")

    def __init__(self, memory: Memory, is_zeroed: bool = False) -> None:
        super().__init__(memory.data)
        self.is_zeroed = is_zeroed  # If so, elements that `marks` lacks are literal zeros.
        self.marks: dict[Index, frozenset[Point] | None] = {}  # None stands for no mark.

    def mark_loaded(self, index: Index, number: Any) -> Any:
        points = self.marks.get(index, frozenset() if self.is_zeroed else None)
        return number if points is None else Marked(number, points)

    def record_store(self, index: Index, value: Any) -> None:
        if type(value) is Marked:
            self.marks[index] = value.points
        elif self.is_zeroed:
            self.marks[index] = None
        else:
            self.marks.pop(index, None)


def warn_of_marks(arrays: Iterable[MarkedMemory]) -> None:
    """Warns of each singular point on which an element of `arrays` depends."""
    points = {point for array in arrays for mark in array.marks.values() for point in mark or ()}
    for description, loc in sorted(points, key=repr):
        at = _line_to_blame(loc)
        message = (
            f"a derivative passes through a singular point, {description}, where it is only a "
            "convention; a smooth function that is built on it may get a wrong derivative"
        )
        text = located(message, at, _HINT)
        module = os.path.splitext(os.path.basename(at.file))[0]
        warnings.warn_explicit(text, SingularPointWarning, at.file, at.line, module, _already_shown)


def _line_to_blame(loc: Location | None) -> Location:
    """Returns the innermost line outside undertow, from `loc` or else from Python's stack."""
    while loc and is_library_file(loc.file):
        loc = loc.caller
    return loc or users_line()
