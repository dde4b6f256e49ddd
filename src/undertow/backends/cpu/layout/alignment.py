"""Chooses where a vector loop starts, so that its vectors do not straddle cache lines.

Without this, every access would straddle two lines in a loop over `range(1, n)`, or over an array
that NumPy allocated. The loop starts a few iterations before 0 instead, with those lanes disabled.
Which iterations share a vector then depends on an address, so reductions and `deterministic` runs
are left alone.
"""

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import Nest
from undertow.analysis.ranges import ShapeFacts
from undertow.backends.cpu.layout.addresses import at_iteration, is_consecutive
from undertow.backends.cpu.layout.caches import LINE
from undertow.backends.interface import Contiguity
from undertow.ir.builder import Builder
from undertow.ir.nodes import ZERO, Function, Op, Value
from undertow.ir.operations import WRITES
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass

_LEAST_VECTORS = 4  # A shorter loop is not worth one more masked vector.
# With registers shorter than a line, fewer vectors straddle and masks cost more, so a loop must be
# this many times as long.
_NARROW_REGISTER_FACTOR = 5
_MOST_UNROLLED_VECTORS = 12  # A skew would keep a shorter constant loop from being unrolled.


@compiler_pass
def align_loops(
    function: Function, contiguities: dict[Value, Contiguity], shape_facts: ShapeFacts, bits: int
) -> None:
    """Puts a `skew` at the start of each vector loop that is worth aligning, in place."""
    dependence = Dependence(function.body, shape_facts)
    least = _LEAST_VECTORS * (_NARROW_REGISTER_FACTOR if bits < 8 * LINE else 1)
    for loop, path in dependence.nest.path.items():
        if loop.code != "for" or not loop.attr.lanes or not _is_elementwise(dependence, loop):
            continue
        trips = dependence.ranges[loop.args[0]]
        if dependence.ranges.nonnegative(-trips + (least * loop.attr.lanes - 1)):
            continue
        if trips.constant and trips.constant < _MOST_UNROLLED_VECTORS * loop.attr.lanes:
            continue
        anchors = [
            op for op in loop.body.ops if is_consecutive(dependence.nest, op, loop, contiguities)
        ]
        if anchor := next((op for op in anchors if op.code in WRITES), None):
            b = Builder(loc=loop.loc)
            loop.body.ops.insert(0, Op("skew", (_skew(b, dependence.nest, loop, anchor, least),)))
            ops = (path[-1][1] if path else function.body).ops
            ops[ops.index(loop) : ops.index(loop)] = b.root.ops


def _is_elementwise(dependence: Dependence, loop: Op) -> bool:
    sums = [op for op in loop.body.walk() if op.code == "accumulate"]
    return not loop.results and not any(dependence.collide(op, op, loop) for op in sums)


def _skew(b: Builder, nest: Nest, loop: Op, anchor: Op, least: int) -> Value:
    count, lanes, array = loop.args[0], loop.attr.lanes, anchor.args[0]
    is_short = b("lt", count, least * lanes)
    start = [at_iteration(b, nest, loop, ZERO, index) for index in anchor.indices]
    position = b.emit("position", (array, *start), (I64,)).result
    return b("select", is_short, 0, b("and", position, min(lanes, LINE // array.dtype.size) - 1))
