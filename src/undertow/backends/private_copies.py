"""What the CPU and GPU schedules share about private copies.

Where the iterations of a parallel loop accumulate into the same elements, each task or thread may
accumulate into a copy of its own, and the copies are merged afterwards. A copy needs only the axes
whose index changes within the loop.
"""

from collections.abc import Iterable

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import Op, Value
from undertow.ir.types import F32, F64, DType

# For each axis, this holds the index if the loop does not change it, or None if a copy keeps it.
FixedIndices = tuple[Value | None, ...]


def outward_updates(nest: Nest, loop: Op) -> dict[Value, list[Op]]:
    """Returns the accumulates in `loop` into each array that is defined outside it."""
    updates: dict[Value, list[Op]] = {}
    for op in loop.body.walk():
        if op.code == "accumulate" and not nest.is_defined_in(op.args[0], loop):
            updates.setdefault(op.args[0], []).append(op)
    return updates


def group_by_fixed_indices(nest: Nest, loop: Op, ops: Iterable[Op]) -> dict[FixedIndices, list[Op]]:
    """Groups accumulates into one array so that each group can share a copy."""
    groups: dict[FixedIndices, list[Op]] = {}
    for op in ops:
        fixed = tuple(None if nest.is_defined_in(i, loop) else i for i in op.indices)
        groups.setdefault(fixed, []).append(op)
    return groups


def copy_size(ranges: Ranges, array: Value, fixed: FixedIndices) -> Polynomial:
    """Returns the number of elements in a copy."""
    size = Polynomial.of(1)
    for axis, index in enumerate(fixed):
        if index is None:
            size *= ranges.extent(array, axis)
    return size


def copy_dtype(array: Value, kind: str, fixed: FixedIndices) -> DType:
    """Returns a copy's dtype. A sum into one number is kept in f64, and 16-bit floats in f32."""
    if array.dtype.is_float and kind == "add" and None not in fixed:
        return F64
    return F32 if array.dtype.is_half else array.dtype
