"""The type of a number that is one of several, depending on the path that the program took.

It is the promotion of their types, except where promotion would change an integer's value:

- A Python int that may not fit the narrow dtype that it meets becomes a `MixedInt`.
- A signed integer that meets a u64 stays an integer, and a value that does not fit raises.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from undertow.frontend.values import numbers
from undertow.frontend.values.traced import Kind, MixedInt, Number, Scalar, kind_of, number
from undertow.ir.builder import Builder
from undertow.ir.nodes import Value, const
from undertow.ir.types import BOOL, I64, U64, DType


@dataclass(frozen=True)
class Hole:
    """A number that each path supplies. `python_ints` are the weak integers among them."""

    kind: Kind
    python_ints: frozenset[int | Value] = frozenset()

    @staticmethod
    def of(x: "Scalar | Hole") -> "Hole":
        if isinstance(x, Hole):
            return x
        if isinstance(x, MixedInt):
            return Hole(Kind(x.narrow), x.python_ints)
        if kind_of(x) != Kind(I64, weak=True):
            return Hole(kind_of(x))
        return Hole(kind_of(x), frozenset([x.value if isinstance(x, Number) else int(x.real)]))

    @property
    def is_mixed(self) -> bool:
        dtype = self.kind.dtype
        return numbers.is_narrow(dtype) and not all(
            isinstance(n, int) and numbers.fits(n, dtype) for n in self.python_ints
        )

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The dtypes of the IR values that fill the hole."""
        return (I64, BOOL) if self.is_mixed else (self.kind.dtype,)

    def join(self, other: "Hole") -> "Hole":
        kind = numbers.promote((self.kind, other.kind))
        python_ints = self.python_ints | other.python_ints
        both_integers = self.kind.dtype.is_integer and other.kind.dtype.is_integer
        has_negative = any(isinstance(n, int) and n < 0 for n in python_ints)
        if (both_integers and kind.dtype.is_float) or (kind.dtype is U64 and has_negative):
            kind = Kind(I64)
        return Hole(kind, python_ints)

    def without(self, values: frozenset[Value]) -> "Hole":
        return replace(self, python_ints=self.python_ints - values)

    def supply(self, b: Builder, x: Scalar) -> tuple[Value, ...]:
        """Returns the IR values that stand for `x` in the hole."""
        if self.is_mixed:
            return numbers.convert(b, x, I64), numbers.is_python_int(x)
        return (numbers.convert_exactly(b, x, self.kind.dtype),)

    def zeros(self) -> Iterator[Value]:
        return (const(0, dtype) for dtype in self.dtypes)

    def fill(self, values: Iterator[Value]) -> Scalar:
        """Returns the number that the next of `values` stand for."""
        if self.is_mixed:
            return MixedInt(next(values), False, next(values), self.kind.dtype, self.python_ints)
        return number(next(values), self.kind.weak)


def python_extreme(b: Builder, code: str, x: Scalar, y: Scalar) -> Scalar:
    """Returns Python's `min` or `max`, which chooses an operand and so keeps its value."""
    hole = Hole.of(x).join(Hole.of(y))
    dtypes = {kind_of(x).dtype, kind_of(y).dtype}
    if not (hole.is_mixed or (hole.kind.dtype.is_integer and U64 in dtypes and len(dtypes) > 1)):
        return numbers.binary(b, code, x, y)
    pair = (y, x) if code == "min" else (x, y)
    takes_second = numbers.truth(b, numbers.compare(b, "lt", *pair))
    if U64 in dtypes:
        chosen = b.branch(takes_second, lambda: hole.supply(b, y), lambda: hole.supply(b, x))
        return hole.fill(iter(chosen))
    (first, first_flag), (second, second_flag) = hole.supply(b, x), hole.supply(b, y)
    flag = b("select", takes_second, second_flag, first_flag)
    return hole.fill(iter((b(code, first, second), flag)))
