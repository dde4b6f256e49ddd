"""Which serial loops may run in any order."""

from collections.abc import Container

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import is_observable
from undertow.analysis.reductions import reduction_kind
from undertow.ir.nodes import Op, Value, is_separate_call
from undertow.ir.operations import WRITES


def is_independent(dependence: Dependence, loop: Op, nested: bool = False) -> bool:
    """Whether the iterations of a `for` are linked only by reductions and accumulates.

    Unless it may have `nested` parallel loops, those count as links.
    """
    return first_link(dependence, loop, nested) is None


def first_link(
    dependence: Dependence, loop: Op, nested: bool = False, ignored: Container[Op | Value] = ()
) -> Op | Value | None:
    """Returns a carried variable or an operation that makes the iterations run in order."""
    nest = dependence.nest
    for param in loop.body.params[1:]:
        if param not in ignored and not reduction_kind(loop, param):
            return param
    for op in loop.body.walk():
        if op in ignored:
            continue
        if op.code in ("print", "matrix_product") or (op.code == "parallel" and not nested):
            return op
        if op.code == "while" and is_observable(op):
            return op
        if op.code == "append" and not nest.is_defined_in(op.args[0], loop):
            return op
        if op.code == "external" or is_separate_call(op) or (op.code == "call" and op.writes):
            return op
        if op.code in ("length", "reserve", *WRITES) and not nest.is_defined_in(op.args[0], loop):
            if op.results or op.code == "reserve":
                return op
            for other in nest.uses_in(op.args[0], loop):
                if not (op.attr and op.attr == other.attr) and dependence.collide(op, other, loop):
                    return op
    return None
