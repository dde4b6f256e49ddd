"""About how often operations run, in terms of the extents of a kernel's arrays."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod

from undertow.analysis.nest import Nest, extents
from undertow.ir.nodes import Const, Function, Value

_USUAL_TRIPS = 8  # of a loop whose length is not plainly an extent

Extent = tuple[int, int]  # a parameter, and an axis
Shapes = Callable[[int], Sequence[int]]  # of each parameter


def count_runs(function: Function, code: str | None) -> Callable[[Shapes], int]:
    """Counts those with this `code`, or with None all, as if every branch were taken."""
    nest, terms = Nest(function.body), Counter[tuple[Extent, ...]]()
    for op in nest.order:
        if code in (op.code, None):
            loops = nest.loops(op)
            counts = [n for loop in loops if loop.code != "while" for n in extents(loop)]
            trips = [_trips(function, n) for n in counts]
            trips += [_USUAL_TRIPS for loop in loops if loop.code == "while"]
            known = tuple(n for n in trips if isinstance(n, tuple))
            terms[known] += prod(n for n in trips if isinstance(n, int))
    return lambda shape: sum(n * prod(shape(k)[a] for k, a in key) for key, n in terms.items())


def _trips(function: Function, count: Value) -> int | Extent:
    if isinstance(count, Const):
        return max(0, int(count.value))
    op = count.op
    if op and op.code == "dim" and op.args[0] in function.params:
        return function.params.index(op.args[0]), op.attr
    if op and op.code in ("add", "sub", "max") and isinstance(op.args[1], Const):
        return _trips(function, op.args[0])
    return _USUAL_TRIPS
