"""About how often operations run, in terms of the extents of a kernel's arrays."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import prod

from undertow.analysis.nest import Nest, extents
from undertow.ir.nodes import Const, Function, Value, is_separate_call

_USUAL_TRIPS = 8  # This is assumed of a loop whose length is not plainly an extent.

Extent = tuple[int, int]  # a parameter's position, and an axis
Shapes = Callable[[int], Sequence[int]]  # It gives the shape of each parameter.
Terms = Counter[tuple[Extent, ...]]  # a polynomial in extents


def count_runs(function: Function, code: str | None) -> Callable[[Shapes], int]:
    """Counts the operations with this `code`, or with None all, as if every branch were taken."""
    terms = _count(function, code, {param: k for k, param in enumerate(function.params)})
    return lambda shape: sum(n * prod(shape(k)[a] for k, a in key) for key, n in terms.items())


def _count(function: Function, code: str | None, positions: Mapping[Value, int]) -> Terms:
    """`positions` tells which of the kernel's parameters each of `function` has the shape of."""
    nest, terms = Nest(function.body), Terms()
    for op in nest.order:
        if is_separate_call(op):
            pairs = zip(op.attr.function.params, map(_shape_source, op.args), strict=True)
            given = {param: positions[arg] for param, arg in pairs if arg in positions}
            each = _count(op.attr.function, code, given)
        elif code in (op.code, None):
            each = Terms({(): 1})
        else:
            continue
        loops = nest.loops(op)
        trips = [_trips(n, positions) for x in loops if x.code != "while" for n in extents(x)]
        trips += [_USUAL_TRIPS for loop in loops if loop.code == "while"]
        known = tuple(n for n in trips if isinstance(n, tuple))
        for key, count in each.items():
            terms[known + key] += count * prod(n for n in trips if isinstance(n, int))
    return terms


def _shape_source(array: Value) -> Value:
    """The array whose shape a scratch array was given, or else the array itself."""
    op = array.op
    if op and op.code == "clone":
        return _shape_source(op.args[0])
    if op and op.code == "alloc" and op.args and (first := op.args[0].op) and first.code == "dim":
        return first.args[0] if len(first.args[0].shape) == len(op.args) else array
    return array


def _trips(count: Value, positions: Mapping[Value, int]) -> int | Extent:
    if isinstance(count, Const):
        return max(0, int(count.value))
    op = count.op
    if op and op.code == "dim" and op.args[0] in positions:
        return positions[op.args[0]], op.attr
    if op and op.code in ("add", "sub", "sub_saturated", "max") and isinstance(op.args[1], Const):
        return _trips(op.args[0], positions)
    return _USUAL_TRIPS
