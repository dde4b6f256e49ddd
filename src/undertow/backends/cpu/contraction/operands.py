"""Describes the factors and the target of a sum as dense arrays, so that they can be packed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from undertow.analysis.polynomial import Polynomial
from undertow.ir.nodes import Op, Value
from undertow.ir.types import I64

# This stands for a counter over terms that differ only by constants, as a filter's taps do.
TAP = Value(I64, "tap")

Extents = dict[Value, Polynomial]  # The keys are counters.


class Condition(NamedTuple):
    """A comparison that must equal `holds` for a term to be added."""

    code: str
    args: tuple[Value, ...]
    holds: bool
    depth: int  # This many regions enclose the code that it guards.


@dataclass
class Axis:
    """Its index is `base`, plus multiples of counters, plus the shift of a tap."""

    slopes: dict[Value, Polynomial]
    falling: frozenset[Value] = frozenset()  # These counters have a negative slope.
    shifts: list[int] = field(default_factory=lambda: [0])
    base: Polynomial = field(default_factory=lambda: Polynomial.of(0))

    @property
    def counters(self) -> list[Value]:
        return [*self.slopes, *[TAP] * (len(set(self.shifts)) > 1)]

    @property
    def is_plain(self) -> bool:
        """Whether at most one counter moves along it, an element at a time."""
        return [k in self.slopes and self.step(k).constant for k in self.counters] in ([], [1])

    def step(self, counter: Value) -> Polynomial:
        return self.slopes[counter] * (-1 if counter in self.falling else 1)

    def least(self, extents: Extents) -> Polynomial:
        """Returns the least index, apart from `base`."""
        falls = ((extents[k] - 1) * self.slopes[k] for k in self.slopes if k in self.falling)
        return sum(falls, Polynomial.of(min(self.shifts)))

    def length(self, extents: Extents) -> Polynomial:
        spans = ((extents[k] - 1) * self.step(k) for k in self.slopes)
        return sum(spans, Polynomial.of(max(self.shifts) - min(self.shifts) + 1))


@dataclass(eq=False)
class Operand:
    """One that `has_gaps` lacks some elements, and the terms that would use those are left out."""

    axes: list[Axis]
    has_gaps: bool = False
    inputs: set[Value] = field(default_factory=set)  # It is made of these, from outside the nest.

    @property
    def counters(self) -> set[Value]:
        return {k for axis in self.axes for k in axis.counters}


@dataclass(eq=False, kw_only=True)
class Window(Operand):
    """A box of an array, with an axis for each of the array's. It may overhang the borders."""

    array: Value
    overhangs: list[bool]  # There is one for each axis.


@dataclass(eq=False, kw_only=True)
class Formula(Operand):
    """Values that can be computed from the counters alone. It has an axis for each of those.

    The values are factors, or for a target they are the array and its index.
    """

    values: list[Value]
    conditions: list[Condition] = field(default_factory=list)
    may_fail: bool = False  # It can be computed only where the nest itself would compute it.


@dataclass(eq=False, kw_only=True)
class Captured(Operand):
    """Factors that only the nest can compute. It stores their product, just ahead of `site`."""

    values: list[Value]
    site: Op


def counter_axes(counters: list[Value]) -> list[Axis]:
    return [Axis({k: Polynomial.of(1)}) for k in counters]
