"""Help for the caches, where an array is too large for them.

- A row that is picked by an index from memory is fetched some iterations ahead:
  `prefetch(array, *index)`, whose attr is a number of lines. The index need not be in bounds.
- Vector loads from an array that `read_ahead(array)` names also fetch the lines that come later.
  The processor's own prefetcher falls behind where a loop has a long body or many streams.
- An array that a light loop only writes goes straight to memory, which spares reading it first.
"""

from math import prod

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.cpu.layout.addresses import at_iteration, is_consecutive
from undertow.backends.interface import Contiguity
from undertow.ir.attributes import Access
from undertow.ir.builder import Builder
from undertow.ir.nodes import ACCESSES, ZERO, Function, Op, Value
from undertow.ir.verify import compiler_pass

LINE = 64  # bytes
_WORTH_PREFETCHING, _WORTH_STREAMING = 1 << 19, 12 << 20  # bytes in the array
_WORTH_READING_AHEAD = 200 << 10
DISTANCE = 3072  # bytes
_AHEAD = 16  # iterations
_MOST_LINES = 8
_LIGHT = 60  # operations in a loop; more hide the reading of lines that are about to be written


@compiler_pass
def help_caches(
    function: Function, contiguities: dict[Value, Contiguity], shape_facts: ShapeFacts
) -> None:
    """Works in place."""
    nest = Nest(function.body)
    ranges, fetched = Ranges(nest, shape_facts), set()
    front = Builder()
    for array in contiguities:
        uses = nest.uses.get(array)
        if not (array.shape and uses) or any(_is_picked(ranges, op) for op in uses):
            continue
        if _exceeds(ranges, array, _WORTH_READING_AHEAD):
            front.emit("read_ahead", (array,))
    for loop in nest.order:
        if loop.code != "for" or not loop.attr.lanes:
            continue
        is_light = len(loop.body.ops) <= _LIGHT
        for op in [op for op in loop.body.ops if is_consecutive(nest, op, loop, contiguities)]:
            array, outer = op.args[0], nest.loops(loop)[-1:]
            if outer and (array, op.indices[:-1]) not in fetched:
                fetched.add((array, op.indices[:-1]))
                _prefetch(ranges, outer[0], op, ranges[loop.args[0]].constant)
            # A second store to a line that is on its way to memory costs dozens of times more.
            others = [use for use in nest.uses[array] if use is not op and use.code != "position"]
            is_output = array in contiguities and op.code == "store" and not others
            if is_output and is_light and _exceeds(ranges, array, _WORTH_STREAMING):
                op.code, op.attr = "access", Access("store", streaming=True)
    function.body.ops[:0] = front.root.ops


def _is_picked(ranges: Ranges, use: Op) -> bool:
    """Whether its row is chosen by data, so that the next row is no likelier than any other."""
    if use.code == "share":
        return any(_is_picked(ranges, op) for op in ranges.nest.uses[use.result])
    for index in use.indices[:-1] if use.code in ACCESSES else ():
        atoms = [atom for atom in ranges[index].atoms() if not ranges.is_launch_constant(atom)]
        if atoms and all(atom.op and atom.op.code in ("index", "cast", "load") for atom in atoms):
            return True
    return False


def _exceeds(ranges: Ranges, array: Value, size: int) -> bool:
    while array.op and array.op.code == "share":
        array = array.op.args[0]
    extents = (ranges.extent(array, axis) for axis in range(len(array.shape)))
    return ranges.nonnegative(prod(extents, start=Polynomial.of(array.dtype.size)) - size)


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
    ahead = b("min", b("add", loop.body.params[0], _AHEAD), b("sub", loop.args[0], 1))
    index = [at_iteration(b, nest, loop, ahead, pick) for pick in picks]
    lines = -(-(length or LINE // 2) * array.dtype.size // LINE)
    b.emit("prefetch", (array, *index, ZERO), attr=min(lines, _MOST_LINES))
    loop.body.ops[:0] = b.root.ops


def _sources(nest: Nest, loop: Op, value: Value) -> list[Op] | None:
    """What computes `value` in `loop`; None unless that is safe to do early, for any iteration."""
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
        # An index from memory that is yet to be written would not be a safe one to load from.
        if inner is None or (op.code in ACCESSES and any(o.code == "load" for o in inner)):
            return None
        found += inner
    return found
