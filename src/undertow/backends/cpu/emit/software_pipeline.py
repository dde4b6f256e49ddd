"""Starts the roots and divisions of a vector loop one group early.

A processor looks only a limited way ahead. If a long body starts with a division on which
everything else depends, it stalls at the start of each group. If the previous group computes the
quotient, there is no wait.
"""

from typing import NamedTuple

from undertow.ir.nodes import Op, Value
from undertow.ir.scalar import SCALAR

_SLOW = ("sqrt", "div")
_LEAST_WAITING = 12  # At least this many operations must depend on each slow one.
_MOST_REPEATED = 0.25  # At most this fraction of the body may be computed twice.


class EarlyPart(NamedTuple):
    ops: list[Op]  # These can run for any group, and they compute `values`.
    values: list[Value]


def early_part(loop: Op, varying: set[Value]) -> EarlyPart | None:
    """Returns the part of a loop's body to run one group early, or None if that would not pay."""
    ops = loop.body.ops
    if any(op.blocks or op.code in ("index", "check", "call") for op in ops):
        return None
    written = {op.args[0] for op in ops if op.code not in SCALAR and op.code != "load" and op.args}
    late = {*loop.body.params[1:], *written}
    slow: list[Op] = []
    for op in ops:
        if not late.isdisjoint(op.args) or not (op.code in SCALAR or op.code == "load"):
            late.update(op.results)
        elif op.code in _SLOW and op.result in varying:
            slow.append(op)
    inner = {arg for op in slow for arg in op.args}
    values = [op.result for op in slow if op.result not in inner]
    needed, part, waiting = set(values), list[Op](), set(values)
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.args)
            part.insert(0, op)
    for op in ops:
        if not waiting.isdisjoint(op.args):
            waiting.update(op.results)
    used = {arg for op in ops if op not in part for arg in op.args}
    if any(op.result in used and op.result not in values for op in slow):
        return None
    repeated = [op for op in part if op.result in used and op.code != "load"]
    is_worth_it = len(waiting) >= _LEAST_WAITING * len(values) > 0
    is_cheap = len(repeated) <= _MOST_REPEATED * len(ops)
    return EarlyPart(part, values) if is_worth_it and is_cheap else None
