"""Which serial loops may run in any order."""

from collections.abc import Container

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import is_observable
from undertow.analysis.reductions import reduction_kind
from undertow.ir.nodes import Op, Value, is_separate_call
from undertow.ir.operations import LOOPS, WRITES

_SHORT_SWEEP = 32  # Vectors over so few elements would wait for the stores of the sweep before.


def is_independent(dependence: Dependence, loop: Op, nested: bool = False) -> bool:
    """Whether the iterations of a `for` are linked only by reductions and accumulates.

    Unless it may have `nested` parallel loops, those count as links.
    """
    return first_link(dependence, loop, nested) is None


def stores_behind_loads(dependence: Dependence, loop: Op) -> set[Op]:
    """Returns the stores that meet other iterations only by overwriting what earlier ones loaded.

        for i in range(n):
            v[i] = v[i] + v[i + 1]

    Lanes can run these, since they all load before any of them stores. Threads cannot.
    """
    nest, counter = dependence.nest, loop.body.params[0]
    if loop.attr.reverse or any(op.code in LOOPS for op in loop.body.walk()):
        return set()
    if dependence.ranges.nonnegative(-dependence.ranges[loop.args[0]] + _SHORT_SWEEP):
        return set()

    def is_safe(store: Op, other: Op) -> bool:
        known = dependence.distances(other, store, loop)
        if known is None or known.get(counter) == 0:
            return True
        is_earlier = other.code == "load" and nest.order[other] < nest.order[store]
        return is_earlier and known.get(counter, -1) > 0

    stores = (op for op in loop.body.walk() if op.code == "store")
    return {op for op in stores if all(is_safe(op, x) for x in nest.uses_in(op.args[0], loop))}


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
