"""Specialisation on a launch's sizes.

While compiling for some arguments, a pass may ask whether a polynomial in the launch constants is
at least 0: is this index in bounds, is that loop long? It gets the true answer, and the question
is kept as a guard. The compiled variant then serves only launches that give the same answers.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from undertow.analysis.polynomial import Polynomial
from undertow.ir.nodes import Function, Value

# Guards are JSON data. A guard is a sum of terms that must be at least 0. A term is a coefficient
# and its factors. A factor is a parameter's position and an axis of its shape, or -1 for its value.
Factor = Sequence[int]
Guard = Sequence[tuple[int, Sequence[Factor]]]

_GUARD_BITS = 126  # Compiled code evaluates guards in 128-bit integers, which must not overflow.


def holds(guard: Guard, args: Sequence[Any]) -> bool:
    return sum(c * prod(_value(f, args) for f in factors) for c, factors in guard) >= 0


def _value(factor: Factor, args: Sequence[Any]) -> int:
    position, axis = factor
    return int(args[position] if axis < 0 else args[position].shape[axis])


class Specialiser:
    """The `ShapeFacts` of one launch. Without arguments it assumes nothing, and always says no."""

    def __init__(
        self, function: Function, args: Sequence[Any] | None, exact_extents: bool = False
    ) -> None:
        self._exact_extents = exact_extents
        self._positions = {param: k for k, param in enumerate(function.params)}
        self._args = args
        self._offsets: dict[tuple[tuple[int, tuple[Factor, ...]], ...], int] = {}

    def _factor(self, atom: Value) -> Factor:
        if atom.op is None:
            return self._positions[atom], -1
        return self._positions[atom.op.args[0]], atom.op.attr if atom.op.code == "dim" else -1

    def __call__(self, p: Polynomial) -> bool:
        if self._args is None or not self._prevent_overflow(p, self._args):
            return False
        terms = [
            (c, tuple(sorted(map(self._factor, m), key=tuple))) for m, c in p.terms.items() if m
        ]
        answer = holds([*terms, (p.offset, ())], self._args)
        sign, offset = (1, p.offset) if answer else (-1, -p.offset - 1)
        key = tuple(sorted((sign * c, factors) for c, factors in terms))
        self._offsets[key] = min(offset, self._offsets.get(key, offset))
        return answer

    def _prevent_overflow(self, p: Polynomial, args: Sequence[Any]) -> bool:
        """Adds guards that keep the guard for `p` from overflowing. Returns False if none can."""

        def spare_bits(bits: Callable[[Value], int]) -> int:
            terms = (abs(c) << sum(map(bits, monomial)) for monomial, c in p.terms.items())
            return _GUARD_BITS - sum(terms).bit_length()

        if spare_bits(lambda atom: 64) >= 0:
            return True
        bits = {atom: _value(self._factor(atom), args).bit_length() for atom in p.atoms()}
        margin = spare_bits(bits.__getitem__) // max(1, *map(len, p.terms))
        if margin < 0:
            return False
        for atom in sorted(bits, key=lambda atom: tuple(self._factor(atom))):
            size = bits[atom]
            if size + margin < 64:
                self(-Polynomial.of(atom) + 2 ** (size + margin))
                if self._factor(atom)[1] < 0:
                    self(Polynomial.of(atom) + 2 ** (size + margin))
        return True

    def exactly(self, dim: Value) -> int | None:
        """Returns the value of an extent, if this launch may be specialised that closely."""
        if self._args is None or not self._exact_extents:
            return None
        position, axis = self._factor(dim)
        value: int = self._args[position].shape[axis]
        gap = Polynomial.of(dim) - value
        return value if self(gap) and self(-gap) else None

    def guards(self) -> list[Guard]:
        return [[*terms, (offset, ())] for terms, offset in self._offsets.items()]
