"""Which of its array parameters a kernel reads and writes."""

from typing import NamedTuple

from undertow.ir.nodes import WRITES, Function


class Effects(NamedTuple):
    """Positions of parameters. Using only an array's shape is neither a read nor a write."""

    reads: frozenset[int]  # an accumulate reads too
    writes: frozenset[int]


def effects(function: Function) -> Effects:
    position = {param: k for k, param in enumerate(function.params) if param.is_array}
    reads: set[int] = set()
    writes: set[int] = set()
    for op in function.body.walk():
        used = [position[a] for a in op.args if a in position]
        if op.code in WRITES:
            writes.update(used)
        if op.code not in ("store", "dim"):
            reads.update(used)
    return Effects(frozenset(reads), frozenset(writes))
