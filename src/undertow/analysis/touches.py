"""Which elements of an array an operation touches, as far as its operands decide that.

A call of `step(u, t)` that reads `u[t, i]` and writes `u[t + 1, i]` for every `i` touches two rows.
Knowing that, reverse mode need not save `u` before each call.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import Function, Op, Value, per_function
from undertow.ir.operations import ACCESSES


class Touch(NamedTuple):
    """A set of elements. `axes` has None for an axis along which they may lie anywhere."""

    axes: tuple[Polynomial | None, ...]
    reads: bool
    writes: bool

    def map(self, change: Callable[[Polynomial], Polynomial | None]) -> "Touch":
        if not any(self.axes):
            return self
        return Touch(tuple([p and change(p) for p in self.axes]), self.reads, self.writes)


def touches(ranges: Ranges, op: Op, array: Value) -> list[Touch]:
    """All that `op` reads or writes of `array`."""
    if op.code in ACCESSES:
        index = tuple([ranges[i] for i in op.indices])
        return [Touch(index, op.code != "store", op.code != "load")]

    def unless_wrapped(p: Polynomial) -> Polynomial | None:
        return p if ranges.nonnegative(p) else None

    return [touch.map(unless_wrapped) for touch in _before_wrapping(ranges, op, array)]


def unwrapped(ranges: Ranges, index: Value) -> Polynomial:
    """An index as it was written, before a negative one is wrapped."""
    return ranges[index.op.args[0] if index.op and index.op.code == "index" else index]


def _before_wrapping(ranges: Ranges, op: Op, array: Value) -> list[Touch]:
    if op.code in ACCESSES:
        index = tuple([unwrapped(ranges, i) for i in op.indices])
        return [Touch(index, op.code != "store", op.code != "load")]
    reads, writes = array in op.reads, array in op.writes
    is_for_rules = op.code == "call" and op.attr.has_rules and not writes
    if op.code not in ("call", "linear_call") or op.args.count(array) > 1 or is_for_rules:
        return [Touch((None,) * len(array.shape), reads, writes)]
    function = op.attr.function

    def substituted(p: Polynomial) -> Polynomial | None:
        terms = (
            prod(
                (ranges[op.args[function.params.index(atom)]] for atom in monomial),
                start=Polynomial.of(c),
            )
            for monomial, c in p.terms.items()
        )
        return sum(terms, Polynomial.of(0))

    found = parameter_touches(function, op.args.index(array))
    if op.code == "linear_call":  # Its function is the transpose, which swaps reads and writes.
        found = [Touch(touch.axes, reads, writes) for touch in found]
    return [touch.map(substituted) for touch in found]


@per_function
def parameter_touches(function: Function, position: int) -> list[Touch]:
    """What a function touches of an array parameter, in terms of its integer parameters."""
    ranges, array = Ranges(Nest(function.body)), function.params[position]

    def if_given(p: Polynomial) -> Polynomial | None:
        return p if all(atom in function.params for atom in p.atoms()) else None

    found = (t for op in ranges.nest.uses[array] for t in _before_wrapping(ranges, op, array))
    return list(dict.fromkeys(touch.map(if_given) for touch in found))
