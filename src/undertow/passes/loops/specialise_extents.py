"""Makes constants of the short extents that inner loops run over, such as a feature count.

Those loops then need no masks and no counters. It changes no result, only speed, and is done only
for launches that are long enough to be worth a compilation.
"""

from collections.abc import Callable
from math import prod

from undertow.analysis.nest import Nest, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

_LONGEST = 128
_LEAST_ITERATIONS = 100_000

Pins = dict[tuple[Value, int], int]  # by array parameter and axis


def short_extents(
    function: Function, shape_facts: ShapeFacts, exactly: Callable[[Value], int | None]
) -> Pins:
    """`exactly` specialises on the value of a launch constant, unless it declines."""
    nest = Nest(function.body)
    ranges, pins = Ranges(nest, shape_facts), {}
    for loop in nest.order:
        if loop.code not in ("for", "parallel"):
            continue
        counts = [n for op in (*nest.loops(loop), loop) if op.code != "while" for n in extents(op)]
        known = [
            ranges[n] for n in counts if all(map(ranges.is_launch_constant, ranges[n].atoms()))
        ]
        iterations = prod(known, start=Polynomial.of(1))
        for count in extents(loop)[not nest.loops(loop) :]:
            if not (count.op and count.op.code == "dim" and ranges.is_launch_constant(count)):
                continue
            is_long = ranges.nonnegative(iterations - _LEAST_ITERATIONS)
            if is_long and ranges.nonnegative(-ranges[count] + _LONGEST):
                if (value := exactly(count)) is not None:
                    pins[count.op.args[0], count.op.attr] = value
    return pins


@compiler_pass
def pin(function: Function, pins: Pins) -> Function:
    return _Pinner(pins).function(function) if pins else function


class _Pinner(Rewriter):
    def __init__(self, pins: Pins) -> None:
        super().__init__()
        self.pins = pins

    def visit(self, op: Op) -> Values:
        if op.code == "dim" and (op.args[0], op.attr) in self.pins:
            return (const(self.pins[op.args[0], op.attr]),)
        return self.copy(op)
