"""Adds prefetches and non-temporal stores for arrays that are too large for the caches.

- A row that is chosen by an index from memory is fetched some iterations ahead, by `prefetch`.
- Vector loads from an array that `read_ahead(array)` names also fetch the lines that come later.
  The processor's own prefetcher falls behind where a loop has a long body or many streams.
- An array that a short loop body only writes goes straight to memory, without being read first.
"""

from math import prod

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.cpu.layout.addresses import at_iteration, is_consecutive
from undertow.backends.interface import Contiguity
from undertow.ir.attributes import Access
from undertow.ir.builder import Builder
from undertow.ir.nodes import ZERO, Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.verify import compiler_pass

LINE = 64  # A cache line has this many bytes.
# These three are sizes of arrays, in bytes.
_WORTH_PREFETCHING, _WORTH_STREAMING = 1 << 19, 12 << 20
_WORTH_READING_AHEAD = 200 << 10
PREFETCH_DISTANCE = 3072  # Vector loads prefetch this many bytes ahead.
_ITERATIONS_AHEAD = 16  # A row is prefetched this many iterations ahead.
_MOST_LINES = 8
# A longer body hides the cost of reading the lines that it is about to write.
_MOST_OPS_FOR_STREAMING = 60


@compiler_pass
def add_cache_hints(
    function: Function, contiguities: dict[Value, Contiguity], shape_facts: ShapeFacts
) -> None:
    """Changes `function` in place."""
    nest = Nest(function.body)
    ranges, fetched = Ranges(nest, shape_facts), set()
    front, outputs = Builder(), list[Op]()
    for array in contiguities:
        uses = nest.uses.get(array)
        if not (array.shape and uses) or any(_is_indirect(ranges, op) for op in uses):
            continue
        if _exceeds(ranges, array, _WORTH_READING_AHEAD):
            front.emit("read_ahead", (array,))
    for loop in nest.order:
        if loop.code != "for" or not loop.attr.lanes:
            continue
        is_short = len(loop.body.ops) <= _MOST_OPS_FOR_STREAMING
        for op in [op for op in loop.body.ops if is_consecutive(nest, op, loop, contiguities)]:
            array, outer = op.args[0], nest.loops(loop)[-1:]
            if outer and (array, op.indices[:-1]) not in fetched:
                fetched.add((array, op.indices[:-1]))
                _prefetch(ranges, outer[0], op, ranges[loop.args[0]].constant)
            # A second store to a line that is on its way to memory costs dozens of times as much.
            others = [use for use in nest.uses[array] if use is not op and use.code != "position"]
            if is_short and array in contiguities and op.code == "store" and not others:
                outputs.append(op)
    written = sum((_bytes(ranges, op.args[0]) for op in outputs), Polynomial.of(0))
    for op in outputs if ranges.nonnegative(written - _WORTH_STREAMING) else ():
        if _exceeds(ranges, op.args[0], _WORTH_STREAMING // 8):
            op.code, op.attr = "access", Access("store", streaming=True)
    function.body.ops[:0] = front.root.ops


def _is_indirect(ranges: Ranges, use: Op) -> bool:
    """Returns whether data chooses the row, so that the next row is no likelier than any other."""
    if use.code == "share":
        return any(_is_indirect(ranges, op) for op in ranges.nest.uses[use.result])
    if _is_probe(ranges, use):
        return True
    for index in use.indices[:-1] if use.code in ACCESSES else ():
        atoms = [
            atom for atom in ranges.congruent(index).atoms() if not ranges.is_launch_constant(atom)
        ]
        if atoms and all(atom.op and atom.op.code in ("index", "cast", "load") for atom in atoms):
            return True
    return False


def _is_probe(ranges: Ranges, use: Op) -> bool:
    """Returns whether it reads a few elements in each step of a `while`, as a search does."""
    loops = ranges.nest.loops(use)[-2:]
    if [loop.code for loop in loops] != ["while", "for"]:
        return False
    return (ranges[loops[1].args[0]].constant or LINE) < LINE


def _exceeds(ranges: Ranges, array: Value, size: int) -> bool:
    return ranges.nonnegative(_bytes(ranges, array) - size)


def _bytes(ranges: Ranges, array: Value) -> Polynomial:
    while array.op and array.op.code == "share":
        array = array.op.args[0]
    extents = (ranges.extent(array, axis) for axis in range(len(array.shape)))
    return prod(extents, start=Polynomial.of(array.dtype.size))


def _prefetch(ranges: Ranges, loop: Op, access: Op, length: int | None) -> None:
    nest, array = ranges.nest, access.args[0]
    if loop.code != "for" or loop.attr.reverse or nest.is_defined_in(array, loop):
        return
    picks = [i.op.args[0] if i.op and i.op.code == "index" else i for i in access.indices[:-1]]
    sources = [_sources(nest, loop, index) for index in picks]
    ops = [op for found in sources for op in found or ()]
    if None in sources or not any(op.code == "load" for op in ops):
        return
    if not _exceeds(ranges, array, _WORTH_PREFETCHING):
        return
    b = Builder(loc=access.loc)
    ahead = b("min", b("add", loop.body.params[0], _ITERATIONS_AHEAD), b("sub", loop.args[0], 1))
    index = [at_iteration(b, nest, loop, ahead, pick) for pick in picks]
    lines = -(-(length or LINE // 2) * array.dtype.size // LINE)
    b.emit("prefetch", (array, *index, ZERO), attr=min(lines, _MOST_LINES))
    loop.body.ops[:0] = b.root.ops


def _sources(nest: Nest, loop: Op, value: Value) -> list[Op] | None:
    """Returns the operations that compute `value` in `loop`, or None if they cannot run early."""
    op = value.op
    if value is loop.body.params[0] or not nest.is_defined_in(value, loop):
        return []
    if (
        op is None
        or op not in loop.body.ops
        or op.code not in ("add", "sub", "mul", "cast", "load")
    ):
        return None
    found = [op]
    for arg in op.args:
        inner = _sources(nest, loop, arg)
        # An index from memory may not have been written yet, so it is not safe to load through it.
        if inner is None or (op.code in ACCESSES and any(o.code == "load" for o in inner)):
            return None
        found += inner
    return found
