"""Starts the roots and divisions of a vector loop one group early.

A processor looks only so far ahead. If a long body starts with a division that all else needs, it
waits at the start of each group; computed during the group before, the quotient is ready.
"""

from typing import NamedTuple

from undertow.ir.nodes import Op, Value
from undertow.ir.scalar import SCALAR

_SLOW = ("sqrt", "div")
_LEAST_WAITING = 12  # operations that need each slow one
_MOST_REPEATED = 0.25  # of the body


class Early(NamedTuple):
    ops: list[Op]  # which can run for any group, and end in `values`
    values: list[Value]


def early_part(loop: Op, varying: set[Value]) -> Early | None:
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
    return (
        Early(part, values) if is_worth_it and len(repeated) <= _MOST_REPEATED * len(ops) else None
    )
