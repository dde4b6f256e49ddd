"""How far apart two iterations of a parallel loop can be, and still accumulate into one element."""

from collections.abc import Sequence
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import Op, Value

_FARTHEST = 64
_RADII = (1, 3, 8)


class Reach(NamedTuple):
    distance: int
    is_periodic: bool = False  # The last iterations also meet the first, within that distance.


def find_reach(dependence: Dependence, updates: Sequence[Op], loop: Op, axis: int) -> Reach | None:
    """Returns the reach of accumulates into one array along an axis of the loop, if it is short."""
    distance = _exact_distance(dependence, updates, loop, loop.body.params[axis])
    if distance is not None:
        return Reach(distance)
    columns = zip(*(op.indices for op in updates), strict=True)
    found = (_near_counter(dependence.ranges, indices, loop, axis) for indices in columns)
    return next(filter(None, found), None)


def _exact_distance(
    dependence: Dependence, updates: Sequence[Op], loop: Op, counter: Value
) -> int | None:
    distance = 0
    for k, op in enumerate(updates):
        for other in updates[: k + 1]:
            known = dependence.distances(op, other, loop)
            if known is not None:
                if counter not in known or abs(known[counter]) > _FARTHEST:
                    return None
                distance = max(distance, abs(known[counter]))
    return distance


def _near_counter(ranges: Ranges, indices: Sequence[Value], loop: Op, axis: int) -> Reach | None:
    """Bounds indices that stay near the counter, as those that are clamped or wrapped do."""
    counter, count = Polynomial.of(loop.body.params[axis]), ranges[loop.args[axis]]
    wraps = {i: i.op.args for i in indices if i.op and i.op.code == "wrap"}
    offsets = {ranges[wraps[i][0] if i in wraps else i] - counter for i in indices}
    periods = [ranges[period] for _, period in wraps.values()]
    for period in periods:
        if any(ranges.nest.is_defined_in(atom, loop) for atom in period.atoms()):
            return None
        if not (ranges.equal(period, periods[0]) and ranges.nonnegative(period - count)):
            return None
    first, *others = offsets
    if not others and not any(ranges.nest.is_defined_in(atom, loop) for atom in first.atoms()):
        return Reach(0)
    for radius in _RADII:
        if not ranges.nonnegative(count - 10 * radius):  # Two tasks and their seams must fit.
            break
        if all(ranges.nonnegative(sign + radius) for p in offsets for sign in (p, -p)):
            return Reach(2 * radius, bool(periods))
    return None
