"""Chooses how to compute each contraction, by a rough count of cycles, and whether to at all."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from itertools import takewhile
from math import prod
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import extents, is_from_memory
from undertow.analysis.polynomial import Polynomial
from undertow.backends.cpu.contraction.contractions import (
    Contraction,
    as_contraction,
    merge_taps,
    only_adds,
)
from undertow.backends.cpu.contraction.operands import Axis, Captured, Formula, Operand, Window
from undertow.backends.cpu.contraction.terms import Term
from undertow.backends.cpu.schedule.axes import Width
from undertow.backends.interface import Contiguity
from undertow.ir.nodes import Op, Value

CACHE = 1 << 20  # This many bytes stay in a core's own cache.
MOST_SCRATCH = 256 << 20  # No array that is made for a contraction has more bytes.
_TABLE_ROW = 24  # A row in a table of offsets has up to this many bytes.
# Code is specialised on which of these is the least upper bound of each extent.
_SIZES = (1, 2, 3, 4, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, *(4**n for n in range(4, 17)))
# These are the cycles that a nest spends on a vector of products as it was written. A carried sum
# stays in a register, and an accumulate does not.
_CARRIED_CYCLES, _ACCUMULATED_CYCLES = 2.0, 4.0
_LEAST_GAIN = 1.0
_TRIANGLE = 3.0  # A triangular nest does half the products, and a tile must mask the other half.
_LEFT_IN_BLOCK = 3.0  # A sum that stays in a blocked loop takes this many times as long as it did.
_UNIT = Polynomial.of(1)
_COPY_CYCLES = 3.0  # This is for a vector.
_TRANSPOSE_CYCLES = 1.5  # This is for an element.
_UNCACHED_CYCLES = 40.0  # A vector takes this much longer if it does not stay in the cache.
_CALL_CYCLES = 100.0
_LATENCY = 4  # A multiply-add takes this many cycles, and two can start in each.


class Plan(NamedTuple):
    """A contraction as matrix products. Every counter is in one of the four groups."""

    contraction: Contraction
    broadcast: Operand  # This factor is read a number at a time.
    vector: Operand  # This factor is read a vector at a time, along the last of `columns`.
    rows: list[Value]
    columns: list[Value]
    steps: list[Value]  # The sum runs over these.
    batches: list[Value]  # There is a product for each value of these.
    lanes: int
    fills_lanes: bool  # The last column is known to be a whole vector.
    tile: tuple[int, int]  # This many rows and vectors stay in registers.
    depths: dict[Operand, int]  # Each operand is packed inside this many regions.
    in_place: bool  # `broadcast` needs no packing.
    cycles: float  # This is for one run of the root.
    gain: float  # This is how many times faster than the nest it should be.


class Planner:
    def __init__(
        self, dependence: Dependence, contiguities: dict[Value, Contiguity], width: Width
    ) -> None:
        self.dependence, self.nest, self.ranges = dependence, dependence.nest, dependence.ranges
        self.contiguities, self.width = contiguities, width
        self.size: Callable[[Polynomial], int | None] = cache(self._size)

    def _size(self, p: Polynomial) -> int | None:
        """Returns a close upper bound on an extent, if the arguments give one."""
        if p.constant is not None:
            return max(p.constant, 1)
        low, high = 0, len(_SIZES)
        while low < high:
            middle = (low + high) // 2
            fits = self.ranges.nonnegative(-p + _SIZES[middle])
            low, high = (low, middle) if fits else (middle + 1, high)
        return _SIZES[low] if low < len(_SIZES) else None

    def sizes(self, contraction: Contraction) -> dict[Value, int] | None:
        found = {k: self.size(n) for k, n in contraction.extents.items()}
        return None if None in found.values() else {k: n or 1 for k, n in found.items()}

    def choose(self, terms: Sequence[Term], barriers: Container[Op]) -> list[Plan]:
        """Returns the best plan for each term that gains by one. None leaves a `barriers` loop.

        Those loops have been cut into blocks, which makes the nests that remain in them slower.
        """
        by_root: dict[Op, list[Contraction]] = {}
        for term in terms:
            inside = reversed(self.nest.loops(term.place)[:-1])
            roots = list(takewhile(lambda op: op not in barriers and op.code != "while", inside))
            for root in [root for root in reversed(roots) if root.code == "for"]:
                if found := as_contraction(self.dependence, term, root):
                    by_root.setdefault(root, []).append(found)
                    if root.attr.independent:  # It was made to fit the cache.
                        break
        plans = [p for group in by_root.values() for c in merge_taps(group) for p in self.plans(c)]
        chosen, taken = [], set[Term]()
        for plan in sorted(plans, key=lambda plan: -plan.gain):
            is_blocked = any(loop in barriers for loop in self.nest.loops(plan.contraction.root))
            least = _LEAST_GAIN / (_LEFT_IN_BLOCK if is_blocked else 1)
            if plan.gain > least and taken.isdisjoint(plan.contraction.terms):
                taken.update(plan.contraction.terms)
                chosen.append(plan)
        return chosen

    def pays(self, loop: Op, terms: Sequence[Term], plans: Sequence[Plan]) -> bool:
        """Whether the sums in a blocked loop take less time in all than they did before."""
        gains = {term: plan.gain for plan in plans for term in plan.contraction.terms}
        inside = [term for term in terms if self.nest.is_inside(term.place, loop)]
        before = after = 0.0
        for term in inside:
            counts = [
                n for op in self.nest.loops(term.place) if op.code != "while" for n in extents(op)
            ]
            known = (1 if is_from_memory(n) else self.size(self.ranges[n]) or 1 for n in counts)
            cycles = _usual_cycles(term) * prod(known)
            before, after = before + cycles, after + cycles / gains.get(term, 1 / _LEFT_IN_BLOCK)
        return any(term in gains for term in inside) and before > after * _LEAST_GAIN

    def plans(self, c: Contraction) -> Iterator[Plan]:
        """Yields a plan for each counter that could run across the lanes."""
        sizes, total = self.sizes(c), c.terms[0].total
        if sizes is None or (total and total.op is c.root):
            return
        depths = {operand: self.depth(c, operand) for operand in c.operands}
        for broadcast, vector in (c.factors, c.factors[::-1]):
            for counter in [k for k in sizes if k not in broadcast.counters]:
                axes = [axis_of(operand, counter) for operand in (vector, c.target)]
                units = [axis for axis in axes if axis and axis.slopes.get(counter) == _UNIT]
                # Lanes past the end must meet gaps in the factor, or spare room in the target.
                if len(units) == 2 and any(len(axis.counters) == 1 for axis in units):
                    if plan := self.plan(c, broadcast, vector, counter, sizes, depths):
                        yield plan

    def plan(
        self,
        c: Contraction,
        broadcast: Operand,
        vector: Operand,
        counter: Value,
        sizes: dict[Value, int],
        depths: dict[Operand, int],
    ) -> Plan | None:
        term, kept = c.terms[0], c.target.counters
        lanes = self.width.bits // (8 * term.dtype.size)
        steps = [k for k in sizes if k not in kept]
        rows = [k for k in sizes if k in kept and k not in vector.counters]
        others = [k for k in sizes if k in kept and k in vector.counters and k is not counter]
        batches = [k for k in others if k in broadcast.counters]
        columns = [*(k for k in others if k not in batches), counter]
        counts = sizes | {counter: -(-sizes[counter] // lanes)}
        m, n, k, calls = (prod(map(counts.__getitem__, g)) for g in (rows, columns, steps, batches))
        if max(m, n, k, calls) * _TABLE_ROW > MOST_SCRATCH:
            return None
        tile = min(self.tiles(), key=lambda tile: _product_cycles(tile, m, n, k))
        cycles = calls * _product_cycles(tile, m, n, k)
        in_place = self.is_readable(broadcast, term)
        for operand in c.operands:
            elements = self.elements(operand, sizes)
            if elements * term.dtype.size > MOST_SCRATCH:
                return None
            copies = isinstance(operand, Captured) + (operand is not broadcast or not in_place)
            each = _COPY_CYCLES + _UNCACHED_CYCLES * (elements * term.dtype.size > CACHE)
            moving = [axis for axis in operand.axes if axis.counters]
            is_transposed = operand is not broadcast and counter not in moving[-1].slopes
            each = copies * each / lanes + _TRANSPOSE_CYCLES * is_transposed
            cycles += elements * each / self.repeats(c.root, depths[operand])
        gain = _usual_cycles(term) * prod(sizes.values()) / lanes / _TRIANGLE**c.triangles / cycles
        groups = rows, columns, steps, batches
        size = sizes[counter]
        fills = (
            gain > _LEAST_GAIN
            and size % lanes == 0
            and self.ranges.nonnegative(c.extents[counter] - size)
        )
        return Plan(
            c, broadcast, vector, *groups, lanes, fills, tile, depths, in_place, cycles, gain
        )

    def elements(self, operand: Operand, sizes: dict[Value, int]) -> int:
        total = 1
        for axis in operand.axes:
            steps = {k: self.size(axis.step(k)) or MOST_SCRATCH for k in axis.slopes}
            spans = sum((sizes[k] - 1) * step for k, step in steps.items())
            total *= spans + max(axis.shifts) - min(axis.shifts) + 1
        return total

    def tiles(self) -> Iterator[tuple[int, int]]:
        """Yields the tiles whose sums and operands fit in the vector registers."""
        registers = self.width.registers
        for rows in (1, 2, 4, 6, 8):  # Each row and each vector also needs an address register.
            for vectors in range(1, min(9, 11 - rows)):
                if rows * vectors + min(rows, vectors) + 1 <= registers:
                    yield rows, vectors

    def is_readable(self, operand: Operand, term: Term) -> bool:
        """Whether the factor can be read a number at a time where it is."""
        if not isinstance(operand, Window):
            return isinstance(operand, Captured)
        is_dense = self.contiguities.get(operand.array, "dense") == "dense"
        return is_dense and not operand.has_gaps and operand.array.dtype is term.dtype

    def depth(self, c: Contraction, operand: Operand) -> int:
        """Returns the least number of regions inside which the operand can be packed."""
        nest, path = self.nest, self.nest.path[c.root]
        if not isinstance(operand, Window | Formula) or getattr(operand, "may_fail", False):
            return len(path)
        lengths = [c.extents[k] for k in operand.counters]
        inputs = [*operand.inputs, *(atom for n in lengths for atom in n.atoms())]
        for depth, (region, _) in reversed(list(enumerate(path, 1))):
            if region.code not in ("for", "parallel") or any(
                nest.is_defined_in(v, region) for v in inputs
            ):
                return depth
            uses = [(op, v) for v in inputs if v.is_array for op in nest.uses_in(v, region)]
            if operand is c.target:
                array = c.terms[0].place.args[0]
                is_movable = region.code == "for" and all(
                    only_adds(op) if v is array else v not in op.writes for op, v in uses
                )
            else:
                is_movable = not any(v in op.writes for op, v in uses)
            # What was proved of an index may rest on the loop's running at all.
            runs = all(self.ranges.nonnegative(self.ranges[n] - 1) for n in extents(region))
            if not (is_movable and runs):
                return depth
        return 0

    def repeats(self, root: Op, depth: int) -> int:
        """Returns how often the root runs for each run of the code at `depth`."""
        counts = [n for region, _ in self.nest.path[root][depth:] for n in extents(region)]
        return prod(self.size(self.ranges[n]) or 1 for n in counts)


def axis_of(operand: Operand, counter: Value) -> Axis | None:
    return next((axis for axis in operand.axes if counter in axis.counters), None)


def _usual_cycles(term: Term) -> float:
    return _CARRIED_CYCLES if term.total else _ACCUMULATED_CYCLES


def _product_cycles(tile: tuple[int, int], m: int, n: int, k: int) -> float:
    rows, vectors = tile
    loads = rows / 2 + vectors + 1  # A vector may come from the second cache.
    step = max(rows * vectors / 2, loads, _LATENCY) + 0.1 * loads
    return _CALL_CYCLES + -(-m // rows) * -(-n // vectors) * (k * step + 2 * rows * vectors + 20)
