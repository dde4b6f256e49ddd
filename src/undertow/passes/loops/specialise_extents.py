"""Makes constants of the short extents that inner loops run over, such as a feature count.

Those loops then need no masks and no counters. It changes no result, only speed, and is done only
for launches that are long enough to be worth a compilation.
"""

from collections.abc import Callable
from math import prod

from undertow.analysis.nest import Nest, counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

_LONGEST = 128
_LEAST_ITERATIONS = 100_000

KnownExtents = dict[tuple[Value, int], int]  # Each key is an array parameter and an axis.


def short_extents(
    function: Function, shape_facts: ShapeFacts, exactly: Callable[[Value], int | None]
) -> KnownExtents:
    """Returns the extents that are worth making constant.

    `exactly` gives the value of an extent and specialises the code on it, or declines with None.
    """
    nest = Nest(function.body)
    ranges, known_extents = Ranges(nest, shape_facts), KnownExtents()

    def specialise(extent: Value) -> bool:
        op = extent.op
        if not (op and op.code == "dim" and ranges.is_launch_constant(extent)):
            return False
        if ranges.nonnegative(-ranges[extent] + _LONGEST) and (n := exactly(extent)) is not None:
            known_extents[op.args[0], op.attr] = n
        return (op.args[0], op.attr) in known_extents

    for loop in nest.order:
        if loop.code not in ("for", "parallel"):
            continue
        counts = [n for op in (*nest.loops(loop), loop) if op.code != "while" for n in extents(op)]
        known = [
            ranges[n] for n in counts if all(map(ranges.is_launch_constant, ranges[n].atoms()))
        ]
        iterations = prod(known, start=Polynomial.of(1))
        is_outermost = not nest.loops(loop)
        for counter, count in [*zip(counters(loop), extents(loop), strict=True)][is_outermost:]:
            if not (count.op and count.op.code == "dim" and ranges.is_launch_constant(count)):
                continue
            if ranges.nonnegative(iterations - _LEAST_ITERATIONS) and specialise(count):
                for op in loop.body.ops:  # Private copies of these rows are cleared and merged.
                    if op.code == "accumulate" and op.indices[1:] and op.indices[-1] is counter:
                        specialise(Builder().dim(op.args[0], len(op.indices) - 1))
    return known_extents


@compiler_pass
def specialise_extents(function: Function, known_extents: KnownExtents) -> Function:
    return _Specialiser(known_extents).function(function) if known_extents else function


class _Specialiser(Rewriter):
    def __init__(self, known_extents: KnownExtents) -> None:
        super().__init__()
        self.known_extents = known_extents

    def visit(self, op: Op) -> Values:
        if op.code == "dim" and (op.args[0], op.attr) in self.known_extents:
            return (const(self.known_extents[op.args[0], op.attr]),)
        return self.copy(op)
