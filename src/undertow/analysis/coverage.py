"""Whether earlier stores have always written the element that an access touches.

Each store fills a box of indices. Several may share the work, as a stencil's interior and its
borders do.
"""

from collections.abc import Sequence
from typing import NamedTuple

from undertow.analysis.nest import counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import Const, Op, Value
from undertow.ir.operations import ACCESSES

_MOST_BOXES = 16  # With more, each is tried only by itself.


class _Side(NamedTuple):
    start: Polynomial
    stop: Polynomial


_Box = tuple[_Side, ...]


def is_covered(ranges: Ranges, use: Op) -> bool:
    """Whether the element has been stored, within the block, each time that `use` touches it."""
    if use.code not in ACCESSES:
        return False
    nest, boxes = ranges.nest, list[_Box]()
    index = [_wrapped(ranges, i) for i in use.indices]
    for store in nest.uses[use.args[0]]:
        if nest.order[store] >= nest.order[use]:
            break
        if store.code == "store" and not have_different_constants(store, use):
            if (box := _box(ranges, store, use)) is not None:
                if _fill(ranges, [box], index):
                    return True
                boxes.append(box)
    return 1 < len(boxes) <= _MOST_BOXES and _fill(ranges, boxes, index)


def have_different_constants(a: Op, b: Op) -> bool:
    """Whether two accesses differ in a constant index. It is a quick test that they never meet."""
    if a.code not in ACCESSES or b.code not in ACCESSES:
        return False
    pairs = zip(a.indices, b.indices, strict=False)
    return any(i is not j and type(i) is type(j) is Const for i, j in pairs)


def _wrapped(ranges: Ranges, index: Value) -> Polynomial:
    """Returns an index as a polynomial, even if it counts from the end."""
    op = index.op
    if op and op.code == "index" and isinstance(op.args[0], Const) and op.args[0].value < 0:
        return ranges[op.args[0]] + ranges[op.args[1]]
    return ranges[index]


def _box(ranges: Ranges, store: Op, use: Op) -> _Box | None:
    """Returns the indices that `store` has always filled by the time of `use`."""
    nest = ranges.nest
    own = [region for region, block in nest.path[store] if (region, block) not in nest.path[use]]
    if any(region.code not in ("for", "parallel") for region in own):
        return None
    counts = {k: n for loop in own for k, n in zip(counters(loop), extents(loop), strict=True)}
    if any(nest.is_defined_in(n, own[0]) for n in counts.values()):
        return None
    sides = []
    for index in store.indices:
        start, length = _wrapped(ranges, index), Polynomial.of(1)
        if counter := next((atom for atom in start.atoms() if atom in counts), None):
            slope, start = start.split(counter)
            if slope.constant != 1:
                return None
            length = ranges[counts.pop(counter)]
        if own and any(_varies(ranges, atom, own[0]) for atom in start.atoms()):
            return None
        sides.append(_Side(start, start + length))
    return None if counts else tuple(sides)  # Any other loop might not run at all.


def _varies(ranges: Ranges, atom: Value, loop: Op) -> bool:
    return ranges.nest.is_defined_in(atom, loop) and not ranges.is_launch_constant(atom)


def _fill(ranges: Ranges, boxes: Sequence[_Box], index: Sequence[Polynomial]) -> bool:
    """Whether `index` always lies in one of the boxes."""
    if not index or not boxes:
        return bool(boxes)

    def is_ordered(low: Polynomial, high: Polynomial) -> bool:
        return ranges.nonnegative(high - low)

    def is_filled(side: _Side) -> bool:
        """Whether the other axes are covered everywhere along this part of the first."""
        around = [
            box[1:]
            for box in boxes
            if is_ordered(box[0].start, side.start) and is_ordered(side.stop, box[0].stop)
        ]
        return _fill(ranges, around, index[1:])

    # Sides are joined end to end, from a start that the index is never below.
    sides = [side for side in dict.fromkeys(box[0] for box in boxes) if is_filled(side)]
    reached = [side for side in sides if is_ordered(side.start, index[0])]
    for side in reached:
        if is_ordered(index[0] + 1, side.stop):
            return True
        reached += [
            each for each in sides if each not in reached and is_ordered(each.start, side.stop)
        ]
    return False
