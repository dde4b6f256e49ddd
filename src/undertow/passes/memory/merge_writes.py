"""Makes one write of two that end both arms of a branch, so that SIMD code needs no mask for it.

if c: a[i] = x                  a[i] = x if c else y
else: a[i] = y          ->
"""

from undertow.ir.nodes import Block, Function, Op, Value
from undertow.ir.operations import WRITES
from undertow.ir.verify import compiler_pass


@compiler_pass
def merge_writes(function: Function) -> None:
    """Merges the writes at the ends of every branch, in place."""
    _merge_in(function.body)


def _merge_in(block: Block) -> None:
    ops: list[Op] = []
    for op in block.ops:
        for nested in op.blocks:
            _merge_in(nested)
        ops.append(op)
        if op.code == "if":
            ops += _sunk(op)
    block.ops = ops


def _last_writes(block: Block) -> dict[tuple[object, ...], Op]:
    """Returns the writes that can move to the end of the block, by their kind and element."""
    found: dict[tuple[object, ...], Op] = {}
    touched: set[Value] = set()
    for op in reversed(block.ops):
        if op.code in WRITES and not op.results and op.args[0] not in touched:
            found[op.attr, op.args[0], *op.indices] = op
        inner = (arg for nested in op.blocks for o in nested.walk() for arg in o.args)
        touched.update(arg for arg in (*op.args, *inner) if arg.is_array)
    return found


def _sunk(branch: Op) -> list[Op]:
    """Removes the writes that end both arms, and returns the merged writes to follow it."""
    first, second = map(_last_writes, branch.blocks)
    sunk = []
    for key in [key for key in first if key in second]:
        writes = first[key], second[key]
        for block, write in zip(branch.blocks, writes, strict=True):
            block.ops.remove(write)
            block.yields += (write.args[1],)
        merged = Value(writes[0].args[1].type, "", branch)
        branch.results += (merged,)
        writes[0].args = (writes[0].args[0], merged, *writes[0].indices)
        sunk.append(writes[0])
    return _sunk(branch) + sunk if sunk else []
