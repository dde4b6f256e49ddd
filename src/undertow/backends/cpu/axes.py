"""Chooses which loop of each nest runs across SIMD lanes, by a rough count of cycles.

A parallel loop's counters are candidates, and so is any `for` whose iterations do not depend on
one another. What mostly decides is how memory is then read: one load for consecutive elements or
for an element that all lanes share, a load per lane for anything else.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

from undertow.backends.cpu.lanes import reduction_kind, varying_values
from undertow.backends.cpu.rows import row_axes
from undertow.backends.launch import Layout
from undertow.ir.nodes import ACCESSES, WRITES, Block, Op, Value
from undertow.ir.scalar import SCALAR
from undertow.passes.dependence import Dependence
from undertow.passes.nest import counters, extents

_LONG, _SHORT, _UNKNOWN = 256, 3, 16  # assumed trip counts
_REDUCE = 8  # the cost of combining the lanes of a vector
_NEARLY_LINEAR = ("index", "mod", "min", "max")

Choice = tuple[float, dict[Op, Value]]  # a cost, and each vector loop's counter


class Axes:
    def __init__(self, facts: Dependence, layouts: dict[Value, Layout], lanes: int) -> None:
        self.facts, self.layouts, self.lanes = facts, layouts, lanes
        self.trips = cache(self._trips)

    def choose(self) -> dict[Op, Value]:
        return self._block(self.facts.nest.root)[1] if self.lanes > 1 else {}

    def _trips(self, count: Value) -> int:
        ranges = self.facts.ranges
        n = ranges[count]
        if n.constant is not None:
            return max(0, min(n.constant, _LONG))
        if not all(map(ranges.is_launch_constant, n.atoms())):
            return _UNKNOWN
        return _SHORT if ranges.nonnegative(-n + (self.lanes - 1)) else _LONG

    def _iterations(self, op: Op) -> int:
        if op.code == "if":
            return 1
        return _UNKNOWN if op.code == "while" else prod(map(self.trips, extents(op)))

    def _block(self, block: Block) -> Choice:
        total = 0.0
        chosen: dict[Op, Value] = {}
        for op in block.ops:
            cost, loops = self._region(op) if op.blocks else (_scalar_cost(op), {})
            total += cost
            chosen |= loops
        return total, chosen

    def _region(self, op: Op) -> Choice:
        inner = [self._block(block) for block in op.blocks]
        cost = sum(cost for cost, _ in inner)
        chosen = {loop: k for _, loops in inner for loop, k in loops.items()}
        if op.code != "parallel" and not (op.code == "for" and self._is_independent(op)):
            return cost * self._iterations(op), chosen
        # With nothing else to choose, the length of a loop is not worth specialising on.
        alone = len(counters(op)) == 1 and not chosen and not self.facts.nest.loops(op)
        iterations = _LONG if alone else self._iterations(op)
        options = [(cost * iterations, chosen)]
        for counter, extent in reversed(list(zip(counters(op), extents(op), strict=True))):
            trips = _LONG if alone else max(1, self.trips(extent))
            varying = varying_values(op.body, op.body.params[1:] if op.code == "for" else ())
            varying = varying_values(op.body, {counter, *varying})
            run = -(-trips // self.lanes) * self._vector_cost(op.body, counter, varying)
            run += _REDUCE * (1 + len(op.results))
            options.append((run * iterations / trips, {op: counter}))
        return min(options, key=lambda option: option[0])

    def _is_independent(self, loop: Op) -> bool:
        facts, nest = self.facts, self.facts.nest
        if not all(reduction_kind(loop, param) for param in loop.body.params[1:]):
            return False
        for op in loop.body.walk():
            if op.code in ("print", "parallel") or (op.code == "while" and op.attr is not False):
                return False
            if op.code in ("length", "reserve", *WRITES) and not nest.is_defined_in(
                op.args[0], loop
            ):
                if op.results or op.code == "reserve":
                    return False
                for other in nest.uses_in(op.args[0], loop):
                    if not (op.attr and op.attr == other.attr) and facts.collide(op, other, loop):
                        return False
        return True

    def _vector_cost(self, block: Block, counter: Value, varying: set[Value]) -> float:
        total = 0.0
        for op in block.ops:
            if op.blocks:
                inner = sum(self._vector_cost(b, counter, varying) for b in op.blocks)
                total += (inner + 2) * self._iterations(op)
            elif op.code in ACCESSES:
                total += self._access_cost(op, counter, varying)
            elif op.code in ("floordiv", "mod") and op.result in varying:
                linear = op.code == "mod" and self._step(op.result, counter, varying) == 1
                total += _scalar_cost(op) * (1 if linear else self.lanes)
            else:
                total += _scalar_cost(op) * (2 if op.code == "index" else 1)
        return total

    def _access_cost(self, op: Op, counter: Value, varying: set[Value]) -> float:
        array, cost = op.args[0], _scalar_cost(op)
        steps = [self._step(i, counter, varying) for i in op.indices]
        if not any(step != 0 for step in steps):
            return _REDUCE if op.code == "accumulate" and array not in varying else cost
        layout = self.layouts.get(array, "dense")
        rows = row_axes(op, layout)
        if array not in varying and layout != "strided" and _is_unit(steps[: len(steps) - rows]):
            return cost * (2 if rows else 1)
        return (cost + 1) * self.lanes * (0.5 if rows else 1)

    def _step(self, index: Value, counter: Value, varying: set[Value]) -> int | None:
        """How much an index grows from lane to lane, borders aside; None if that is irregular."""
        step = 0
        for monomial, c in self.facts.ranges[index].terms.items():
            if varying.isdisjoint(monomial):
                continue
            op = monomial[0].op
            if monomial == (counter,):
                step += c
            elif len(monomial) == 1 and op and op.code in _NEARLY_LINEAR:
                inner = [self._step(arg, counter, varying) for arg in op.args[:2]]
                if inner not in ([1, 0], [0, 1]):
                    return None
                step += c
            else:
                return None
        return step


def _is_unit(steps: Sequence[int | None]) -> bool:
    return list(steps) == [0] * (len(steps) - 1) + [1]


def _scalar_cost(op: Op) -> float:
    if op.code in SCALAR:
        return SCALAR[op.code].cost
    return {"store": 1.5, "accumulate": 3, "call": 50}.get(op.code, 1)
