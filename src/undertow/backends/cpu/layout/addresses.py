"""Treats indices as functions of a loop's counter."""

from undertow.analysis.nest import Nest
from undertow.backends.interface import Contiguity
from undertow.ir.builder import Builder
from undertow.ir.nodes import Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter


def is_consecutive(nest: Nest, op: Op, loop: Op, contiguities: dict[Value, Contiguity]) -> bool:
    """Returns whether `op` is an access that advances one element in each iteration of `loop`."""
    if op.code not in ACCESSES or not op.indices or contiguities.get(op.args[0]) == "strided":
        return False
    *fixed, last = op.indices
    while fixed and op.args[0].shape[len(fixed)] == 1 and contiguities.get(op.args[0]) != "rows":
        last = fixed.pop()
    while last.op and last.op.code == "add" and nest.is_defined_in(last, loop):
        last, other = sorted(last.op.args, key=lambda v: not nest.is_defined_in(v, loop))
        fixed.append(other)
    is_moving = last is loop.body.params[0]
    return is_moving and not any(nest.is_defined_in(v, loop) for v in (op.args[0], *fixed))


def at_iteration(b: Builder, nest: Nest, loop: Op, counter: Value, value: Value) -> Value:
    """Computes `value` again, for another value of the loop's counter."""
    if value is loop.body.params[0]:
        return counter
    if value.op is None or not nest.is_defined_in(value, loop):
        return value
    args = [at_iteration(b, nest, loop, counter, arg) for arg in value.op.args]
    return Rewriter(b).copy(value.op, args)[0]
