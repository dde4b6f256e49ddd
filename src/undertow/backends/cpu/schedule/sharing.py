"""Decides how the threads of a parallel loop accumulate into shared arrays.

In order of preference, an accumulate
1. is left alone, if no other iteration can reach its element;
2. goes to a copy private to the task, if its index does not depend on the iteration. The copy has
   only the axes along which the index moves, so a reduction's is a single number;
3. is left alone, if collisions are between near iterations only, as in a stencil: the tasks then
   leave gaps between them, called seams, which run afterwards. So it is if each iteration
   has its own segment, as the rows of a CSR matrix do;
4. goes to a private copy anyway, if the copy is small compared with the work;
5. is atomic, if threads still pay at that price. If they do not, the loop gets one task.
"""

from dataclasses import dataclass, field

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import counters, extents
from undertow.analysis.polynomial import Polynomial
from undertow.backends.cpu.lanes import varying_values
from undertow.backends.cpu.layout.rows import row_axes
from undertow.backends.cpu.schedule.reach import find_reach
from undertow.backends.cpu.schedule.segments import Segments, find_segments
from undertow.backends.interface import Contiguity
from undertow.backends.private_copies import (
    FixedIndices,
    copy_size,
    group_by_fixed_indices,
    outward_updates,
)
from undertow.caching import cached_property
from undertow.ir.nodes import Block, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL

# Work is counted in operations of vector code, of which a core does about 100 in a nanosecond.
GRAIN = 400_000  # Less work than this is not worth a task.
_WORK_PER_CYCLE = 32
_SCALAR_COST = 8  # An operation that is done lane by lane counts as this many.
_ATOMIC_COST = 800
_COPY_COST = 32  # This is the work of clearing and merging one element.
_SHARING_COST = 8_000_000  # This is the cost of passing a copy's data between distant cores.
_MOST_PER_LANE = 1 << 16  # A private copy of more elements is not repeated for each lane.
_UNKNOWN_TRIPS = 16
DETERMINISTIC_WORKERS = 4  # This replaces the thread count wherever that could change a sum.


@dataclass(eq=False)
class TaskCopy:
    """A task's own copy of part of `array`. `fixed` has None for the axes that the copy keeps."""

    array: Value
    kind: str
    fixed: FixedIndices
    per_lane: bool = False  # It has a last axis for the lanes, which are combined at the end.
    planes: int = 0  # This many trailing axes come first, so that vector loops need no shuffles.
    # The first task needs no copy, and accumulates into `array` itself.
    first_task_in_place: bool = False
    merge_axis: int = 0  # This axis of the copy is split among the tasks that merge the copies.


@dataclass
class Plan:
    work: Polynomial
    work_of_iteration: Polynomial
    axis: int  # This axis is split among the tasks.
    privates: dict[Op, TaskCopy] = field(default_factory=dict)
    atomics: set[Op] = field(default_factory=set)
    reach: int = 0  # Iterations this far apart may collide, so seams have this length.
    is_periodic: bool = False  # The last iterations meet the first, so they run after the seams.
    serial: bool = False
    # The loop gets one task unless these turn out to be apart.
    segments: dict[Segments, None] = field(default_factory=dict)
    is_uneven: bool = False  # Iterations may differ in length.


class Planner:
    def __init__(
        self,
        dependence: Dependence,
        contiguities: dict[Value, Contiguity],
        threads: Value,
        deterministic: bool,
    ) -> None:
        self.dependence, self.nest, self.ranges = dependence, dependence.nest, dependence.ranges
        self.contiguities, self.threads, self.deterministic = contiguities, threads, deterministic

    def plan(self, loop: Op, lanes: int) -> Plan:
        """Plans a parallel loop. `lanes` is 0 unless one of its own counters runs across lanes."""
        scalar = not lanes and not any(op.code == "for" for op in loop.body.walk())
        each = self._work(loop.body) * (_SCALAR_COST if scalar else 1)
        work = self._trips(loop) * each
        updates = outward_updates(self.nest, loop)
        plan = Plan(work, each, self._task_axis(loop, updates))
        inner = (op for op in loop.body.walk() if op.code in ("for", "while"))
        plan.is_uneven = any(
            op.code == "while" or self.nest.is_defined_in(op.args[0], loop) for op in inner
        )
        dependent = varying_values(loop.body, counters(loop)) if updates else set()
        contended = []
        for array, ops in updates.items():
            uses = self.nest.uses_in(array, loop)
            only_accumulates = all(use.attr == ops[0].attr and not use.results for use in uses)
            moving = [op for op in ops if not dependent.isdisjoint(op.indices)]
            if only_accumulates:
                shared = [op for op in ops if op not in moving]
                if self._privatise(plan, loop, shared, lanes):
                    ops = moving
            if reach := find_reach(self.dependence, ops, loop, plan.axis):
                plan.reach = max(plan.reach, reach.distance)
                plan.is_periodic |= reach.is_periodic
            elif segments := find_segments(self.dependence, loop, uses):
                plan.segments[segments] = None
            elif not (
                only_accumulates
                and self._is_threaded(work - _SHARING_COST)
                and self._privatise(plan, loop, ops, 0)
            ):
                contended += ops
        if contended:
            self._resolve_contention(plan, loop, contended)
        return plan

    @cached_property
    def follows_threads(self) -> bool:
        """Whether one of several loops is worth threads, so that the lighter ones should follow.

        The workers are then awake, and each has its part of the arrays in its cache.
        """
        loops = [op for op in self.nest.order if op.code == "parallel"]
        works = (self._trips(loop) * self._work(loop.body) for loop in loops)
        return len(loops) > 1 and not self.deterministic and any(map(self._is_threaded, works))

    def _holds(self, p: Polynomial) -> bool:
        return self.ranges.nonnegative(p)

    def _is_threaded(self, work: Polynomial) -> bool:
        return self._holds(work - 2 * GRAIN) and self._holds(self._workers() - 2)

    def _workers(self) -> Polynomial:
        return Polynomial.of(DETERMINISTIC_WORKERS if self.deterministic else self.threads)

    def _estimate(self, count: Value) -> Polynomial:
        return self.ranges.estimate(count) or Polynomial.of(_UNKNOWN_TRIPS)

    def _trips(self, op: Op) -> Polynomial:
        trips = Polynomial.of(_UNKNOWN_TRIPS if op.code == "while" else 1)
        for count in extents(op) if op.code in ("for", "parallel") else ():
            trips *= self._estimate(count)
        return trips

    def _work(self, block: Block) -> Polynomial:
        total = Polynomial.of(1)
        for op in block.ops:
            if op.code in ACCESSES:
                total += 6 if self._is_regular([op]) else 2 * _SCALAR_COST
            elif op.code == "matrix_product":
                total += op.attr.cycles * _WORK_PER_CYCLE
            else:
                total += SCALAR[op.code].cost if op.code in SCALAR else 3
            for nested in op.blocks:
                total += self._trips(op) * self._work(nested)
        return total

    def _task_axis(self, loop: Op, updates: dict[Value, list[Op]]) -> int:
        """Returns the axis to split: a long one, unless another spares more arrays their copies."""

        def owned(axis: int) -> int:
            return sum(bool(find_reach(self.dependence, ops, loop, axis)) for ops in arrays)

        lengths = [self._estimate(count) for count in loop.args]
        best, arrays = self._long_axis(lengths), [ops for ops in updates.values() if ops[0].indices]
        for axis in range(best if arrays else 0):
            if owned(axis) > owned(best) and self._holds(lengths[axis] - self._workers() * 2):
                best = axis
        return best

    def _long_axis(self, lengths: list[Polynomial]) -> int:
        """Returns the first axis that is long enough to give every thread some iterations."""
        long = (k for k, length in enumerate(lengths[:-1]) if self._holds(length - 16))
        return next(long, len(lengths) - 1)

    def _privatise(self, plan: Plan, loop: Op, ops: list[Op], lanes: int) -> bool:
        """Gives `ops` private copies if those are small enough, and returns whether it did."""
        groups = group_by_fixed_indices(self.nest, loop, ops)
        if len(groups) > 1 and all(None in fixed for fixed in groups):
            groups = {(None,) * len(ops[0].indices): ops}  # A single copy keeps the rows whole.
        privates: dict[Op, TaskCopy] = {}
        for fixed, group in groups.items():
            array = group[0].args[0]
            private = TaskCopy(array, group[0].attr, fixed)
            privates |= dict.fromkeys(group, private)
            if None not in fixed:
                continue
            size = copy_size(self.ranges, array, fixed)
            if not self._holds(plan.work - size * _COPY_COST):
                return False
            if self._holds(size * _COPY_COST - GRAIN):
                kept = [self.ranges.extent(array, k) for k, i in enumerate(fixed) if not i]
                private.merge_axis = self._long_axis(kept)
            if lanes and array.dtype is not BOOL and self._holds(-size + _MOST_PER_LANE):
                private.per_lane = self._holds(plan.work - size * (lanes * _COPY_COST // 2))
            if not private.per_lane and not any(fixed):
                self._arrange(private, group, plan, loop)
        plan.privates |= privates
        return True

    def _arrange(self, private: TaskCopy, ops: list[Op], plan: Plan, loop: Op) -> None:
        array = private.array
        size = copy_size(self.ranges, array, private.fixed)
        if self._is_regular(ops) and self._holds(plan.work - size * 512):
            private.planes = min(row_axes(op, "dense") for op in ops)
        is_alone = len(ops) == len(self.nest.uses_in(array, loop))
        is_plain = self.contiguities.get(array, "dense") == "dense" and not array.dtype.is_half
        private.first_task_in_place = is_alone and is_plain and not private.planes

    def _is_regular(self, ops: list[Op]) -> bool:
        """Returns whether the indices depend only on loop counters and launch constants."""
        atoms = (atom for op in ops for i in op.indices for atom in self.ranges[i].atoms())
        return all(atom.op is None or self.ranges.is_launch_constant(atom) for atom in atoms)

    def _resolve_contention(self, plan: Plan, loop: Op, ops: list[Op]) -> None:
        """Makes `ops` atomic if threads still pay at that price, and otherwise the loop serial."""
        price = Polynomial.of(0)
        for op in ops:
            each = Polynomial.of(_ATOMIC_COST)
            for inner in self.nest.loops(op)[len(self.nest.loops(loop)) :]:
                each *= self._trips(inner)
            price += each
        gain = plan.work * self._workers() * 3 - (plan.work + price) * 4
        if not self.deterministic and self._is_threaded(plan.work) and self._holds(gain):
            plan.atomics.update(ops)
        else:
            plan.serial = True
