"""Which of its array parameters a kernel reads and writes."""

from typing import NamedTuple

from undertow.ir.nodes import WRITES, Function, Op, const
from undertow.passes.dead_code import is_observable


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


def is_idle(function: Function) -> bool:
    """Whether all that it does is add -0.0, with a derivative grafted on, so it need not run."""
    return all(map(_adds_nothing, filter(is_observable, function.body.walk())))


def _adds_nothing(op: Op) -> bool:
    source = op.args[1].op if (op.code, op.attr) == ("accumulate", "add") else None
    if source is None or source.code != "graft":
        return False
    return source.args[0] is const(-0.0, source.result.dtype)
