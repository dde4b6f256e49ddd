"""Undoes the divisions by which a reshaped view finds its element in a dense array.

    a[k // m, k % m]    ->      a[0, k]             where m is a.shape[1]

The new index gives the same address, but is out of bounds. So no analysis may follow this pass.
"""

from undertow.analysis.nest import Nest
from undertow.analysis.quotients import division_of
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.interface import Contiguity
from undertow.ir.nodes import ONE, ZERO, Function, Op, Value
from undertow.ir.operations import ACCESSES


def flatten_indices(
    function: Function, contiguities: dict[Value, Contiguity], shape_facts: ShapeFacts
) -> None:
    """Changes `function` in place."""
    ranges = Ranges(Nest(function.body), shape_facts)
    changes = {
        op: flat_index(ranges, contiguities, op) for op in ranges.nest.order if op.code in ACCESSES
    }
    for op, index in changes.items():
        op.args = (*op.args[: len(op.args) - len(index)], *index)
    blocks = (block for op in ranges.nest.order for block in op.blocks)
    used = {value for block in (function.body, *blocks) for value in block.yields}
    for op in reversed(ranges.nest.order):  # The divisions that are now unused are slow to compile.
        if op.code in ("floordiv", "mod") and op.result not in used:
            path = ranges.nest.path[op]
            (path[-1][1] if path else function.body).ops.remove(op)
        else:
            used.update(op.args)


def flat_index(ranges: Ranges, contiguities: dict[Value, Contiguity], access: Op) -> list[Value]:
    """Returns an index of the same address, with as few divisions as can be."""
    array, index = access.args[0], list(access.indices)
    while array.op and array.op.code == "share":
        array = array.op.args[0]
    for axis in range(1, len(index)) if contiguities.get(array, "dense") == "dense" else ():
        if division := division_of(*index[axis - 1 : axis + 1]):
            whole, divisor = division
            if divisor.op and divisor.op.code == "max" and divisor.op.args[1] is ONE:
                divisor = divisor.op.args[0]  # An array that is accessed is not empty.
            if not ranges.nest.is_outside_loops(divisor):
                continue  # Lanes pad the rows of their scratch arrays to the longest.
            if ranges.equal(ranges[divisor], ranges.extent(array, axis)):
                index[axis - 1 : axis + 1] = ZERO, whole
    return index
