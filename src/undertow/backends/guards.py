"""Specialisation on a launch's sizes.

While compiling for some arguments, a pass may ask whether a polynomial in the launch constants is
at least 0: is this index in bounds, is that loop long? It gets the true answer, and the question
is kept as a guard. The code is then used for exactly those launches that give the same answers,
so what it does never depends on which launch came first.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from undertow.analysis.polynomial import Polynomial
from undertow.ir.nodes import Function, Value

# JSON data. A guard is a sum of terms that must be at least 0; a term is a coefficient and its
# factors; a factor is a parameter's position and an axis of its shape, or -1 for its value.
Factor = Sequence[int]
Guard = Sequence[tuple[int, Sequence[Factor]]]


def holds(guard: Guard, args: Sequence[Any]) -> bool:
    def factor(position: int, axis: int) -> int:
        return int(args[position] if axis < 0 else args[position].shape[axis])

    return sum(c * prod(factor(*f) for f in factors) for c, factors in guard) >= 0


class Specialiser:
    """An `ShapeFacts` for one launch. Without arguments it assumes nothing, and always says no."""

    def __init__(self, function: Function, args: Sequence[Any] | None, pins: bool = False) -> None:
        self._pins = pins
        self._positions = {param: k for k, param in enumerate(function.params)}
        self._args = args
        self._offsets: dict[tuple[tuple[int, tuple[Factor, ...]], ...], int] = {}

    def _factor(self, atom: Value) -> Factor:
        if atom.op is None:
            return self._positions[atom], -1
        return self._positions[atom.op.args[0]], atom.op.attr if atom.op.code == "dim" else -1

    def __call__(self, p: Polynomial) -> bool:
        if self._args is None:
            return False
        terms = [
            (c, tuple(sorted(map(self._factor, m), key=tuple))) for m, c in p.terms.items() if m
        ]
        answer = holds([*terms, (p.offset, ())], self._args)
        sign, offset = (1, p.offset) if answer else (-1, -p.offset - 1)
        key = tuple(sorted((sign * c, factors) for c, factors in terms))
        self._offsets[key] = min(offset, self._offsets.get(key, offset))
        return answer

    def exactly(self, dim: Value) -> int | None:
        """The value of an extent, if this launch may be specialised that closely."""
        if self._args is None or not self._pins:
            return None
        position, axis = self._factor(dim)
        value: int = self._args[position].shape[axis]
        gap = Polynomial.of(dim) - value
        return value if self(gap) and self(-gap) else None

    def guards(self) -> list[Guard]:
        return [[*terms, (offset, ())] for terms, offset in self._offsets.items()]
