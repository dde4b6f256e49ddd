"""Whether two uses of an array can touch the same element, and in which order."""

from collections.abc import Sequence
from itertools import product

from undertow.analysis.coverage import have_different_constants
from undertow.analysis.nest import Nest, counters
from undertow.analysis.ordering import is_always_later
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.quotients import division_of
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.analysis.touches import Touch, touches
from undertow.ir.nodes import Block, Op, Value
from undertow.ir.operations import ACCESSES, LOOPS, WRITES

Axes = list[tuple[Polynomial, Polynomial]]


def is_read(op: Op, array: Value) -> bool:
    """Whether the contents of `array` reach another value through `op`.

    They do not through an accumulate that has no result.
    """
    return bool(op.results) if op.code in WRITES else array in op.reads


def _may_accumulate(op: Op) -> bool:
    return bool(op.reads and op.writes)


def _known_axes(first: Touch, second: Touch) -> Axes:
    pairs = zip(first.axes, second.axes, strict=True)
    return [(p, q) for p, q in pairs if p is not None and q is not None]


class Dependence:
    """Answers questions about the uses of arrays in one block, which must not change meanwhile."""

    def __init__(self, root: Block, shape_facts: ShapeFacts | None = None) -> None:
        self.nest = Nest(root)
        self.ranges = Ranges(self.nest, shape_facts)
        self._touched: dict[tuple[Op, Value], list[Touch]] = {}

    def _axes(self, a: Op, b: Op) -> Axes:
        if a.code not in ACCESSES or b.code not in ACCESSES:
            return []
        pairs = list(zip(a.indices, b.indices, strict=True))
        # Two numbers with equal quotients and remainders are equal.
        leading = pairs[0] if pairs else ()
        for trailing in pairs[1:]:
            first, second = map(division_of, leading, trailing)
            leading = trailing
            if first and second and first.divisor is second.divisor:
                if self.nest.is_outside_loops(first.divisor):
                    pairs.append(leading := (first.dividend, second.dividend))
        return [(self.ranges[i], self.ranges[j]) for i, j in pairs]

    def distances(self, a: Op, b: Op, loop: Op) -> dict[Value, int] | None:
        """Returns by how much each counter at `b` exceeds that at `a` when both touch one element.

        It returns None if they never do within one run of `loop`. An unknown distance is left out.
        """
        return self._distances(self._axes(a, b), loop)

    def _distances(self, axes: Axes, loop: Op) -> dict[Value, int] | None:
        known: dict[Value, int] = {}

        def is_fixed(p: Polynomial) -> bool:
            return all(known.get(v) == 0 or self.nest.is_invariant(v, loop) for v in p.atoms())

        if any((p - q).constant and is_fixed(p) for p, q in axes):
            return None
        for counter in counters(loop) * min(2, len(counters(loop))):
            for p, q in axes:
                (slope, first), (other, second) = p.split(counter), q.split(counter)
                if counter in known or slope != other or not slope.terms or not is_fixed(slope):
                    continue
                gap = (first - second).constant
                if gap is not None and slope.constant and is_fixed(first):
                    if gap % slope.constant:
                        return None
                    known[counter] = gap // slope.constant
                    continue
                # This is a flattened index, counter * slope + base + digit, with 0 <= digit <
                # slope.
                base = first.only(lambda m: bool(m) and is_fixed(Polynomial({m: 1})))
                if all(self._is_digit(rest - base, slope) for rest in (first, second)):
                    known[counter] = 0
        return known

    def _is_digit(self, digit: Polynomial, radix: Polynomial) -> bool:
        return self.ranges.nonnegative(digit) and self.ranges.nonnegative(radix - digit - 1)

    def collide(self, a: Op, b: Op, loop: Op) -> bool:
        """Whether `a` and `b` may touch one element in different iterations of `loop`."""
        known = self.distances(a, b, loop)
        return known is not None and any(known.get(k) != 0 for k in counters(loop))

    def is_owned(self, op: Op, loop: Op) -> bool:
        """Whether no other iteration of `loop` accumulates into the element that `op` does."""
        others = self.nest.uses_in(op.args[0], loop)
        return not any(o.code == "accumulate" and self.collide(op, o, loop) for o in others)

    def owns_slice(self, leading: Sequence[Value], write: Op, loop: Op) -> bool:
        """Whether `write` misses, in other iterations of `loop`, the slice at these indices."""
        pairs = zip(leading, write.indices if write.code in ACCESSES else (), strict=False)
        known = self._distances([(self.ranges[i], self.ranges[j]) for i, j in pairs], loop)
        return known is None or all(known.get(k) == 0 for k in counters(loop))

    def may_precede(self, a: Op, b: Op, array: Value) -> bool:
        """Whether `a` may touch an element of `array` that `b` touches later."""
        if not self.nest.can_precede(a, b):
            return False
        if a.code in ACCESSES and b.code in ACCESSES:
            return self._may_precede(a, b, array, self._axes(a, b))
        return self._any_precedes(a, b, array, self._touches(a, array), self._touches(b, array))

    def _touches(self, op: Op, array: Value) -> list[Touch]:
        if (op, array) not in self._touched:
            self._touched[op, array] = touches(self.ranges, op, array)
        return self._touched[op, array]

    def _any_precedes(
        self, a: Op, b: Op, array: Value, earlier: list[Touch], later: list[Touch]
    ) -> bool:
        pairs = product(earlier, later)
        return any(self._may_precede(a, b, array, _known_axes(*pair)) for pair in pairs)

    def _may_precede(self, a: Op, b: Op, array: Value, axes: Axes) -> bool:
        nest = self.nest
        start = len(nest.home(array))
        for (region, block), (other, other_block) in zip(
            nest.path[a][start:], nest.path[b][start:], strict=False
        ):
            if region is not other:
                break
            if block is not other_block:
                return False
            # Iterations of a parallel loop share an element only if both accumulate into it.
            are_apart = a.code != b.code and not (_may_accumulate(a) and _may_accumulate(b))
            if region.code not in LOOPS or (region.code == "parallel" and are_apart):
                continue
            known = self._distances(axes, region)
            if known is None:
                return False
            steps = [known.get(k) for k in counters(region)]
            if region.code != "parallel" and steps[0]:
                return (steps[0] > 0) != (region.code == "for" and region.attr.reverse)
            if any(step != 0 for step in steps):
                return True
        if any((p - q).constant for p, q in axes):
            return False
        return nest.order[a] < nest.order[b]

    def is_overwritten(self, read: Op, array: Value) -> bool:
        """Whether what `read` sees of `array` may have changed by the end of the block."""
        if array.op and array.op.code == "tape":  # No tape or list changes an item.
            return False
        seen = [touch for touch in self._touches(read, array) if touch.reads]
        for op in reversed(self.nest.uses[array] if seen else []):
            if not self.nest.can_precede(read, op):
                break
            if array in op.writes and not have_different_constants(read, op):
                written = [touch for touch in self._touches(op, array) if touch.writes]
                if self._any_precedes(read, op, array, seen, written):
                    if not self._is_always_later(read, op, array):
                        return True
        return False

    def sees_writes(self, read: Op, array: Value) -> bool:
        """Whether `read` may see an element of `array` that the block has written."""
        return any(
            self.may_precede(op, read, array) and not self._is_always_later(op, read, array)
            for op in self.nest.uses[array]
            if array in op.writes and not have_different_constants(read, op)
        )

    def _is_always_later(self, a: Op, b: Op, array: Value) -> bool:
        are_accesses = a.code in ACCESSES and b.code in ACCESSES
        return are_accesses and is_always_later(self.ranges, a, b, array)
