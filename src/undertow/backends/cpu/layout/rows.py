"""Joins accesses to the components of one small row, such as a vec3, into one wide access.

    x = a[i, 0]
    y = a[i, 1]         ->      x, y, z = access(a, i)
    z = a[i, 2]

SIMD code can then move whole rows and shuffle them, instead of gathering each component.
"""

from itertools import product
from math import prod

from undertow.backends.interface import Contiguity
from undertow.ir.attributes import Access, Atomic
from undertow.ir.nodes import Block, Const, Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.types import BOOL
from undertow.ir.verify import compiler_pass

_LONGEST_ROW = 16
MOST_STEP = 4  # Elements this far apart still move as whole vectors, with masks.


def access_of(op: Op) -> Access | None:
    """Returns what `op` does to memory, or None if it is not an access."""
    if op.code in ACCESSES:
        return Access(op.code, op.attr)
    return op.attr if op.code == "access" else None


def row_axes(op: Op, layout: Contiguity) -> int:
    """Returns how many trailing axes of an access form a small row and have constant indices."""
    shape, count = op.args[0].shape, 0
    while layout == "dense" and count + 1 < len(shape):
        extents = shape[-1 - count :]
        if not isinstance(op.indices[-1 - count], Const) or None in extents:
            break
        if prod(n or 0 for n in extents) > _LONGEST_ROW:
            break
        count += 1
    return count


@compiler_pass
def join_rows(function: Function, contiguities: dict[Value, Contiguity]) -> None:
    """Joins accesses in place, except those to a vector loop's scratch, which is stored by lane."""
    _join_in(function.body, contiguities, in_vector_loop=False)


def _join_in(block: Block, contiguities: dict[Value, Contiguity], in_vector_loop: bool) -> None:
    if not in_vector_loop:
        made = (op.result for op in block.ops if op.code in ("alloc", "share"))
        contiguities = contiguities | dict.fromkeys(made, "dense")
    _move_loads_up(block)
    groups: list[list[Op]] = []
    open_groups: dict[tuple[object, ...], list[Op]] = {}
    for op in block.ops:
        for nested in op.blocks:
            _join_in(
                nested, contiguities, in_vector_loop or (op.code == "for" and op.attr.lanes > 0)
            )
        key = _row_key(op, contiguities)
        # A group ends at any use of its array that it cannot be moved across.
        arrays = {arg for o in (op, *(i for b in op.blocks for i in b.walk())) for arg in o.args}
        for other, group in list(open_groups.items()):
            commutes = (op.code, op.attr) == other[1:3] and op.code != "store"
            repeats = other == key and any(member.indices == op.indices for member in group)
            if repeats or (other[0] in arrays and other != key and not commutes):
                del open_groups[other]
        if key:
            if key not in open_groups:
                groups.append(open_groups.setdefault(key, []))
            open_groups[key].append(op)
    joined = {
        op: replacement for group in groups for op, replacement in _joined(group, contiguities)
    }
    block.ops = [new for op in block.ops if (new := joined.get(op, op))]


def _move_loads_up(block: Block) -> None:
    """Moves loads above stores to other components, which adjoint code alternates them with."""
    ops = block.ops
    for k, op in enumerate(ops):
        while k and op.code == "load" and ops[k - 1].code == "store":
            pairs = zip(op.indices, ops[k - 1].indices, strict=False)
            apart = any(isinstance(i, Const) and isinstance(j, Const) and i != j for i, j in pairs)
            if not apart or ops[k - 1].args[0] is not op.args[0]:
                break
            ops[k - 1 : k + 1], k = (op, ops[k - 1]), k - 1


def _row_key(op: Op, contiguities: dict[Value, Contiguity]) -> tuple[object, ...] | None:
    """Returns a key that is equal for accesses that may be joined, or None if `op` may not be."""
    if op.code not in ACCESSES or op.args[0] not in contiguities or isinstance(op.attr, Atomic):
        return None
    array = op.args[0]
    axes = row_axes(op, contiguities[array])
    if not axes or array.dtype is BOOL or (op.attr and (op.results or array.dtype.is_half)):
        return None
    return array, op.code, op.attr, *op.indices[:-axes]


def _joined(group: list[Op], contiguities: dict[Value, Contiguity]) -> list[tuple[Op, Op | None]]:
    """Returns each access of a group with its replacement, which is None for all but one."""
    first, array = group[0], group[0].args[0]
    axes = row_axes(first, contiguities[array])
    members = {
        tuple(i.value for i in op.indices[-axes:] if isinstance(i, Const)): op for op in group
    }
    row = [members.get(index) for index in product(*(range(n or 0) for n in array.shape[-axes:]))]
    present = [op for op in row if op]
    if len(present) < max(2, len(group), 0 if first.code == "load" else len(row)):
        return []
    components = [op.args[1] for op in present if op.code != "load"]
    operands = (array, *components, *first.indices[:-axes])
    new = Op("access", operands, attr=Access(first.code, first.attr, len(row)))
    if first.code == "load":
        new.results = tuple(op.result if op else Value(array.dtype) for op in row)
        for result in new.results:
            result.op = new
    place = first if first.code == "load" else group[-1]
    return [(op, new if op is place else None) for op in group]
