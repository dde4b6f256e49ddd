"""Chooses how the iterations of a parallel loop map to threads, by a rough count of cycles.

There are two mappings. In the first, each thread takes whole iterations, and neighbouring threads
differ along one chosen axis. In the second, a team of threads takes each iteration, and shares out
the inner loops whose iterations are independent. A team wins where only an inner loop walks along
memory, as in the rows of a softmax, and where the parallel loop is too short to fill the device.
"""

from functools import cache
from math import prod
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.reductions import reduction_kind
from undertow.backends.cuda.schedule.sharing import Sharing, depends_on_order
from undertow.backends.interface import Contiguity
from undertow.ir.nodes import Block, Const, Op, Value
from undertow.ir.operations import ACCESSES, LOOPS, WRITES
from undertow.ir.scalar import SCALAR
from undertow.ir.types import I64, U32, DType

WARP = 32
_TEAMS = (4, 8, WARP, 128, 512)
_SATURATION = 1 << 18  # A large device holds this many threads at once.
# Code is specialised on the first of these that a count does not exceed.
_ITERATION_CLASSES = (1, 16, 256, 1024, 4096, 1 << 14, 1 << 16, _SATURATION)
_TRIP_CLASSES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 1 << 16)
_UNKNOWN_TRIPS = 16
_MOST_ROUNDS, _MOST_UNROLLED = 8, 600  # A shared loop within these limits is unrolled.
_BATCHED = 1 << 19  # In a loop this long, a thread loads for several iterations at once.
_ACCESS, _SHUFFLE, _BARRIER = 4, 4, 40  # These are costs, in additions.
_MOST_IN_32_BITS = 1 << 30  # A longer loop gets a 64-bit counter.
_TEAM_MARGIN = 1.3  # A team must seem to win by this factor.
_NEARLY_LINEAR = ("index", "mod", "wrap", "min", "max")


class Mapping(NamedTuple):
    order: tuple[int, ...]  # Neighbouring workers differ along the last of these axes.
    team: int  # This many threads run each iteration.
    shared: dict[Op, int]  # The team shares these loops. Each has its rounds if unrolled, or 0.
    batch: int = 1  # A thread takes this many iterations at once.


def arithmetic_cost(block: Block) -> int | None:
    """Returns the cost of a block, or None if it has a loop."""
    ops = list(block.walk())
    return None if any(op.code in LOOPS for op in ops) else sum(map(_cost, ops))


def batch_size(block: Block) -> int:
    """Returns how many iterations keep enough loads in flight, within a modest code size."""
    cost, loads = arithmetic_cost(block), sum(op.code == "load" for op in block.ops)
    if cost is None or cost > 400 or not 0 < loads <= 8:
        return 1
    return 4 if loads <= 4 and cost <= 200 else 2


def _cost(op: Op) -> int:
    return SCALAR[op.code].cost if op.code in SCALAR else 50 if op.code == "call" else 1


class Mapper:
    def __init__(
        self, dependence: Dependence, contiguities: dict[Value, Contiguity], deterministic: bool
    ) -> None:
        self.dependence, self.ranges, self.nest = dependence, dependence.ranges, dependence.nest
        self.contiguities, self.deterministic = contiguities, deterministic
        self.private: set[Op] = set()
        self.trips = cache(self._trips)
        self.is_independent = cache(self._is_independent)
        self.step = cache(self._step)

    def iterations(self, loop: Op) -> Polynomial:
        return prod((self.ranges[n] for n in loop.args), start=Polynomial.of(1))

    def counter_type(self, count: Polynomial) -> DType:
        return U32 if self.ranges.nonnegative(-count + _MOST_IN_32_BITS) else I64

    def choose(self, loop: Op, sharing: Sharing) -> Mapping:
        self.private.update(sharing.privates)
        body, axes = loop.body, range(len(loop.args))
        can_share = not any(op.code == "accumulate" and op.results for op in body.walk()) and any(
            op.code == "for" and self.is_independent(op) for op in body.walk()
        )
        last = axes[-1]
        if len(axes) > 1:
            last = min(reversed(axes), key=lambda k: self.cost(body, body.params[k], False))
        order = (*(k for k in axes if k != last), last)
        if can_share:
            count = self._magnitude(self.iterations(loop), _ITERATION_CLASSES) or 16 * _SATURATION
            options = [(self.cost(body, body.params[last], True), Mapping(order, 1, {}))]
            for team in _TEAMS:
                cost, shared = self._share(body, team)
                if shared:
                    options.append((cost * _TEAM_MARGIN, Mapping(tuple(axes), team, shared)))
            _, best = min(options, key=lambda o: o[0] * max(1, count * o[1].team / _SATURATION))
            return best
        batch = batch_size(body)
        is_long = batch > 1 and self.ranges.nonnegative(self.iterations(loop) - _BATCHED)
        return Mapping(order, 1, {}, batch if is_long else 1)

    def _magnitude(self, count: Polynomial, classes: tuple[int, ...]) -> int | None:
        """Returns the rough size of a count, or None if that depends on data."""
        if count.constant is not None:
            return max(1, count.constant)
        limit = next((n for n in classes if self.ranges.nonnegative(-count + n)), None)
        return limit or (16 * classes[-1] if self.ranges.nonnegative(count - classes[-1]) else None)

    def _trips(self, op: Op) -> int:
        if op.code != "for":
            return _UNKNOWN_TRIPS if op.code == "while" else 1
        return self._magnitude(self.ranges[op.args[0]], _TRIP_CLASSES) or _UNKNOWN_TRIPS

    def _is_independent(self, loop: Op) -> bool:
        dependence, nest = self.dependence, self.nest
        if not all(reduction_kind(loop, param) for param in loop.body.params[1:]):
            return False
        for op in loop.body.walk():
            if op.code in WRITES and not nest.is_defined_in(op.args[0], loop):
                may_be_atomic = op.attr and not (self.deterministic and depends_on_order(op))
                for other in nest.uses_in(op.args[0], loop):
                    commutes = may_be_atomic and op.attr == other.attr
                    if not commutes and dependence.collide(op, other, loop):
                        return False
        return True

    def _share(self, block: Block, team: int) -> tuple[float, dict[Op, int]]:
        """Returns the least cost of a block to each thread of a team, and the loops to share."""
        total = 0.0
        chosen: dict[Op, int] = {}
        for op in block.ops:
            if not op.blocks:
                is_write = op.code in WRITES
                total += (
                    _cost(op) + _ACCESS * (op.code in ACCESSES) + _barrier_cost(team) * is_write
                )
                continue
            inner = [self._share(nested, team) for nested in op.blocks]
            cost = self.trips(op) * (2 + sum(cost for cost, _ in inner))
            loops = {loop: rounds for _, found in inner for loop, rounds in found.items()}
            if op.code == "for" and self.is_independent(op):
                shared, rounds = self._shared_cost(op, team)
                if shared < cost:
                    cost, loops = shared, {op: rounds}
            total += cost
            chosen |= loops
        return total, chosen

    def _shared_cost(self, loop: Op, team: int) -> tuple[float, int]:
        rounds = -(-self.trips(loop) // team)
        cost = rounds * (2 + self.cost(loop.body, loop.body.params[0], True))
        size = arithmetic_cost(loop.body)
        unrolled = (
            size is not None
            and rounds <= _MOST_ROUNDS
            and rounds * size <= _MOST_UNROLLED
            and self.ranges.nonnegative(-self.ranges[loop.args[0]] + rounds * team)
        )
        combining = len(loop.results) * (_SHUFFLE * team.bit_length() + _barrier_cost(team))
        # Straight-line code keeps a row in registers from one loop to the next.
        return (0.75 * cost + combining, rounds) if unrolled else (cost + combining + 4, 0)

    def cost(self, block: Block, counter: Value, uses_trip_counts: bool) -> float:
        """Returns the cost to one thread whose neighbours have the next values of `counter`."""
        total = 0.0
        for op in block.ops:
            inner = sum(self.cost(nested, counter, uses_trip_counts) + 2 for nested in op.blocks)
            trips = self.trips(op) if uses_trip_counts else _UNKNOWN_TRIPS ** (op.code in LOOPS)
            total += inner * trips if op.blocks else _cost(op)
            if op.code in ACCESSES:
                total += _ACCESS * self._transactions(op, counter)
        return total

    def _transactions(self, op: Op, counter: Value) -> int:
        """Returns the memory transactions of an access, relative to consecutive elements."""
        array, steps = op.args[0], [self.step(i, counter) for i in op.indices]
        if op in self.private or any(r.code == "parallel" for r, _ in self.nest.home(array)):
            return 1  # Scratch is laid out to suit the threads.
        if all(step == 0 for step in steps):
            return 8 if op.code == "accumulate" and array.shape else 1
        distance: int | None = 0
        stride: int | None = None if self.contiguities.get(array) == "strided" else 1
        for step, extent in zip(reversed(steps), reversed(array.shape), strict=True):
            if step != 0:
                known = step is not None and stride is not None and distance is not None
                distance = distance + abs(step * stride) if known else None  # type: ignore[operator]
            stride = stride * extent if stride and extent else None
        return 8 if distance is None or distance > 4 else 1 if distance == 1 else 2

    def _step(self, index: Value, counter: Value) -> int | None:
        """Returns an index's growth with `counter`, away from borders, or None if irregular."""
        if isinstance(index, Const):  # An index may be computed from floats, such as infinity.
            return 0
        step = 0
        for monomial, c in self.ranges.congruent(index).terms.items():
            slopes = [1 if atom is counter else self._slope(atom, counter) for atom in monomial]
            if slopes == [1]:
                step += c
            elif any(slope != 0 for slope in slopes):
                return None
        return step

    def _slope(self, atom: Value, counter: Value) -> int | None:
        op = atom.op
        if op is None or op.code == "dim":
            return 0
        steps = [self.step(arg, counter) for arg in op.args if not arg.is_array]
        if op.code in _NEARLY_LINEAR and steps[:2] in ([1, 0], [0, 1]):
            return 1
        return 0 if all(step == 0 for step in steps) else None


def _barrier_cost(team: int) -> int:
    return _BARRIER if team > WARP else 1
