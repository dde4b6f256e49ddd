"""Chooses which loop of each nest runs across SIMD lanes, by a rough count of cycles.

The counters of a parallel loop are candidates, and so is any `for` whose iterations do not depend
on one another. The choice mostly depends on how memory is then read. Consecutive elements, or an
element that all lanes share, take one load, and anything else takes a load for each lane.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.independence import first_link, is_independent, stores_behind_loads
from undertow.analysis.nest import counters, extents, is_from_memory
from undertow.backends.cpu.lanes import diverges, varying_values
from undertow.backends.cpu.layout.flat_indices import flat_index
from undertow.backends.cpu.layout.packing import Slice, find_slices
from undertow.backends.cpu.layout.rows import MOST_STEP, row_axes
from undertow.backends.cpu.schedule.compaction import Compaction, find_compactions
from undertow.backends.interface import Contiguity
from undertow.caching import cached_property
from undertow.ir.nodes import Block, Const, Op, Value
from undertow.ir.operations import ACCESSES, LOOPS
from undertow.ir.scalar import SCALAR, TRANSCENDENTAL
from undertow.ir.types import F64

_LONG_TRIPS, _UNKNOWN_TRIPS = 256, 16  # These are assumed of long loops and of unknown ones.
# A count of up to the first number is treated as the second.
_TRIP_CLASSES = ((4, 3), (12, 8), (96, 32))
_REDUCTION_COST = 8  # This is the cost of combining the lanes of a vector.
_APPEND_COST = 12
_TRANSPOSE_COST = 0.75  # This is for each element.
# A loop over a row of a sparse structure is short and ends in a partial group, in which a gather
# costs this many times as much for each element that is used.
_RAGGED_FACTOR = 4
_NEARLY_LINEAR = ("index", "mod", "wrap", "min", "max")
_TINY_BODY, _SMALL_BODY, _LARGE_BODY = 12, 40, 200  # These count operations.
_CHEAP_BODY = 100  # This is a cost, in additions.
# Where lanes diverge, a second register of this many bits idles more than it gains.
_WIDE_REGISTER = 512


class Vector(NamedTuple):
    counter: Value
    lanes: int
    compactions: Sequence[Compaction] = ()


# It holds a cost, and the vector loops that give that cost.
Choice = tuple[float, dict[Op, Vector]]


class Width(NamedTuple):
    """The size and the number of SIMD registers, and the number of lanes if that is prescribed."""

    bits: int
    registers: int
    lanes: int | None

    def lanes_for(self, block: Block) -> int:
        """Returns how many of the floats that `block` mostly uses fit in a register."""
        floats = [r.dtype for op in block.walk() for r in op.results if r.dtype.is_float]
        return self.lanes or self.bits // (64 if 2 * floats.count(F64) > len(floats) else 32)


class Axes:
    """Estimates trip counts and costs, and chooses the vector loops."""

    def __init__(
        self, dependence: Dependence, contiguities: dict[Value, Contiguity], width: Width
    ) -> None:
        self.dependence, self.contiguities, self.width = dependence, contiguities, width
        self.trips = cache(self._trips)

    def choose(self) -> dict[Op, Vector]:
        return self._block(self.dependence.nest.root)[1] if self.width.lanes != 1 else {}

    def _trips(self, count: Value) -> int:
        ranges = self.dependence.ranges
        n = ranges.estimate(count) or ranges[count]
        if n.constant is not None:
            return max(0, min(n.constant, _LONG_TRIPS))
        is_known = all(map(ranges.is_launch_constant, n.atoms()))
        if is_known and not ranges.nonnegative(-n + _TRIP_CLASSES[-1][0]):
            return _LONG_TRIPS
        short = (trips for most, trips in _TRIP_CLASSES if ranges.nonnegative(-n + most))
        return (
            next(short, _UNKNOWN_TRIPS)
            if is_known
            else min(next(short, _UNKNOWN_TRIPS), _UNKNOWN_TRIPS)
        )

    def iterations(self, op: Op) -> int:
        if op.code == "if":
            return 1
        return _UNKNOWN_TRIPS if op.code == "while" else prod(map(self.trips, extents(op)))

    def scattered_accesses(self, loop: Op) -> list[Op]:
        """Returns the gathers and scatters of a `for` whose counter runs across lanes."""
        candidate = _Candidate(self, loop, loop.body.params[0])
        candidate.cost(loop.body)
        return [op for op in loop.body.walk() if op in candidate.scattered]

    def _block(self, block: Block) -> Choice:
        total = 0.0
        chosen: dict[Op, Vector] = {}
        for op in block.ops:
            cost, loops = self._region(op) if op.blocks else (scalar_cost(op), {})
            total += cost
            chosen |= loops
        return total, chosen

    def _region(self, op: Op) -> Choice:
        inner = [self._block(block) for block in op.blocks]
        cost = sum(cost for cost, _ in inner)
        chosen = {loop: vector for _, loops in inner for loop, vector in loops.items()}
        compactions: list[Compaction] = []
        if op.code != "parallel" and not (op.code == "for" and is_independent(self.dependence, op)):
            if op.code != "for":
                return cost * self.iterations(op), chosen
            compactions = find_compactions(self.dependence, self.contiguities, op)
            behind = stores_behind_loads(self.dependence, op)
            if not compactions and (not behind or first_link(self.dependence, op, ignored=behind)):
                return cost * self.iterations(op), chosen
        if any(inner.code == "matrix_product" for inner in op.walk()):  # It uses the lanes itself.
            return cost * self.iterations(op), chosen
        # With nothing else to choose, the length of a loop is not worth specialising on.
        is_only_choice = (
            len(counters(op)) == 1 and not chosen and not self.dependence.nest.loops(op)
        )
        iterations = _LONG_TRIPS if is_only_choice else self.iterations(op)
        # A filter that stays scalar still loses its branch.
        scalar = {op: Vector(counters(op)[0], 0, compactions)} if compactions else {}
        options = [(cost * iterations, chosen | scalar)]
        for counter, extent in reversed(list(zip(counters(op), extents(op), strict=True))):
            trips = _LONG_TRIPS if is_only_choice else max(1, self.trips(extent))
            candidate = _Candidate(self, op, counter)
            candidate.appends.update(store for each in compactions for store in each.stores)
            lanes = candidate.lanes
            run = -(-trips // lanes) * candidate.cost(op.body) + _REDUCTION_COST * (
                1 + candidate.reductions
            )
            if any(candidate.would_gather_in_search(*inside) for inside in chosen.items()):
                continue
            if trips == _LONG_TRIPS and not self.width.lanes:
                lanes *= candidate.registers(extent)
            options.append((run * iterations / trips, {op: Vector(counter, lanes, compactions)}))
        return min(options, key=lambda option: option[0])


class _Candidate:
    """The cost model of a loop with one of its counters across the lanes."""

    def __init__(self, axes: Axes, loop: Op, counter: Value) -> None:
        self.axes, self.dependence, self.loop, self.counter = axes, axes.dependence, loop, counter
        body = loop.body
        self.lanes = axes.width.lanes_for(body)
        carried = body.params[1:] if loop.code == "for" else ()
        self.varying = varying_values(body, (counter, *carried))
        self.reductions = len(carried)
        self.scattered: set[Op] = set()  # `cost` has met these gathers and scatters.
        self.appends: set[Op] = set()

    @cached_property
    def slices(self) -> dict[Op, Slice]:
        found = find_slices(self.dependence, self.axes.contiguities, self.loop, self.varying)
        return {op: each for each in found for op in each.accesses}

    def registers(self, extent: Value) -> int:
        """Returns how many registers each value gets.

        More of them hide latency, unless registers run out or lanes diverge.
        """
        nest, ranges = self.dependence.nest, self.dependence.ranges
        ops = list(self.loop.body.walk())
        inner = [op for op in ops if op.code in LOOPS]
        is_divergent = any(op.code == "while" or op.args[0] in self.varying for op in inner)
        if is_divergent and self.axes.width.bits >= _WIDE_REGISTER:
            return 1
        deepest = max(len(nest.loops(op)) for op in (self.loop, *inner))
        hot = [op for op in ops if len(nest.loops(op)) > deepest]
        has_long_chains = any(op.code in TRANSCENDENTAL or op.code == "rsqrt" for op in hot)
        fits = len(hot) <= (_LARGE_BODY if has_long_chains else _SMALL_BODY)
        if not fits or len(ops) > _LARGE_BODY or self.scattered.intersection(hot):
            return 1
        # NEON has many short registers, and up to four pipelines for them.
        is_neon = (self.axes.width.bits, self.axes.width.registers) == (128, 32)
        factor = 2 if is_neon and not (has_long_chains or is_divergent) else 1
        if not inner:
            has_room = self.axes.width.registers == 32 and len(ops) <= _TINY_BODY
            is_worthwhile = has_room and ranges.nonnegative(ranges[extent] - 512 * self.lanes)
            return 4 if is_worthwhile else 2 * factor
        is_tiny = sum(map(scalar_cost, ops)) <= _CHEAP_BODY and len(hot) <= _TINY_BODY
        most = 4 if is_tiny and not is_divergent else 2
        counts = (most * factor, most, 2)
        return next(
            (n for n in counts if ranges.nonnegative(ranges[extent] - 32 * n * self.lanes)), 1
        )

    def would_gather_in_search(self, inner: Op, vector: Vector) -> bool:
        """Whether it would gather what a short loop in a divergent `while` loads as vectors.

        That is a search of a wide tree or a grid. Lanes idle there far more than `cost` assumes.
        """
        count = self.dependence.ranges[inner.args[0]].constant
        is_whole = count and vector.lanes and count % vector.lanes == 0
        if not is_whole or self.scattered.isdisjoint(inner.body.walk()):
            return False
        loops = self.dependence.nest.loops(inner)
        return any(op.code == "while" and diverges(op, self.varying) for op in loops)

    def cost(self, block: Block) -> float:
        total = 0.0
        for op in block.ops:
            if op.blocks:
                total += (sum(map(self.cost, op.blocks)) + 2) * self.axes.iterations(op)
            elif op in self.appends:
                total += _APPEND_COST
            elif op.code in ACCESSES:
                total += self.access_cost(op)
            elif op.code in ("floordiv", "mod") and op.result in self.varying:
                linear = self._step_of(op) is not None
                total += scalar_cost(op) * (1 if linear else 3)
            else:
                total += scalar_cost(op) * (2 if op.code == "index" else 1)
        return total

    def access_cost(self, op: Op) -> float:
        array, cost, nest = op.args[0], scalar_cost(op), self.dependence.nest
        index = flat_index(self.dependence.ranges, self.axes.contiguities, op)
        steps = [self.step(i) for i in index]
        if not any(step != 0 for step in steps):
            if op.code != "accumulate" or array in self.varying:
                return cost
            if any(nest.is_defined_in(i, self.loop) for i in op.indices):
                return _REDUCTION_COST
            self.reductions += 1  # `hoist` keeps the element in a register.
            return 1
        layout = self.axes.contiguities.get(array, "dense")
        rows = row_axes(op, layout)
        is_shared = array not in self.varying
        is_wide = any(n != 1 for n in array.shape[len(steps) - rows :])
        if is_shared and layout != "strided" and _is_unit(steps[: len(steps) - rows]):
            return cost * (2 if is_wide else 1)
        *leading, last = steps
        if is_shared and layout != "strided" and not any(step != 0 for step in leading):
            if last is not None and 1 < last <= MOST_STEP and array.dtype.size >= 4:
                return (cost + 1) * last
        if packed := self.slices.get(op):
            each = _TRANSPOSE_COST if packed.is_transposed else 2
            return cost + each * self.lanes * (1 + bool(op.writes)) / max(1, packed.reuse) ** 2
        self.scattered.add(op)
        loops = nest.loops(op)[len(nest.loops(self.loop)) :]
        is_ragged = any(loop.code == "for" and is_from_memory(loop.args[0]) for loop in loops)
        return (
            (cost + 1) * self.lanes * (0.5 if is_wide else 1) * (_RAGGED_FACTOR if is_ragged else 1)
        )

    def step(self, index: Value) -> int | None:
        """Returns an index's growth from lane to lane, away from borders, or None if irregular."""
        step = 0
        for monomial, c in self.dependence.ranges.congruent(index).terms.items():
            if self.varying.isdisjoint(monomial):
                continue
            op = monomial[0].op
            if monomial == (self.counter,):
                step += c
            elif len(monomial) == 1 and op and (own := self._step_of(op)) is not None:
                step += c * own
            else:
                return None
        return step

    def _step_of(self, op: Op) -> int | None:
        """Does what `step` does, for the result of an operation that is not a polynomial."""
        is_quotient = op.code == "floordiv" and not isinstance(op.args[1], Const)
        if not (is_quotient or op.code in _NEARLY_LINEAR):
            return None
        steps = [self.step(arg) for arg in op.args[:2]]
        if steps == [0, 0] or (is_quotient and steps == [1, 0]):
            return 0  # The leading parts of a flat index change only at the end of a row.
        return 1 if not is_quotient and steps in ([1, 0], [0, 1]) else None


def _is_unit(steps: Sequence[int | None]) -> bool:
    return list(steps) == [0] * (len(steps) - 1) + [1]


def scalar_cost(op: Op) -> float:
    if op.code in SCALAR:
        return SCALAR[op.code].cost
    return {"store": 1.5, "accumulate": 3}.get(op.code, 1)
