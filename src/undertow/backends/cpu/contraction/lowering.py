"""Replaces the planned sums by loops that pack their operands, and by matrix products."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.backends.cpu.contraction.costs import Plan, axis_of
from undertow.backends.cpu.contraction.operands import (
    TAP,
    Axis,
    Captured,
    Formula,
    Operand,
    Window,
)
from undertow.ir.attributes import Gaps, Tiling
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import ONE, TRUE, ZERO, Block, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

_NOTHING = -0.0  # Adding this changes no number.
_LONG_ROW = 8  # A row of this many vectors is given an odd number, to spread it over cache sets.


@compiler_pass
def lower_contractions(function: Function, nest: Nest, plans: Sequence[Plan]) -> Function:
    return _Lowerer(nest, plans).function(function)


class _Buffer(NamedTuple):
    """An array that holds an operand. `axes` lists the operand's axes in the array's order."""

    array: Value
    axes: list[Axis]
    origins: list[Polynomial]  # These are added to the index along each axis, less its base.


class _Lowerer(Rewriter):
    def __init__(self, nest: Nest, plans: Sequence[Plan]) -> None:
        super().__init__()
        self.nest = nest
        self.depths: list[int] = []  # These are the builder's depths for the open blocks.
        self.moved = {term.op for plan in plans for term in plan.contraction.terms}
        # This code goes ahead of, and behind, an operation of the old function.
        self.ahead: dict[Op, list[Callable[[], object]]] = defaultdict(list)
        self.behind: dict[Op, list[Callable[[], object]]] = defaultdict(list)
        self.addends: dict[Value, list[Callable[[], Value]]] = defaultdict(list)
        self.captures: dict[Hashable, _Buffer] = {}
        for plan in plans:
            _Product(self, plan).schedule()

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        self.depths.append(self.b.depth)
        results = super().inline(block, args)
        self.depths.pop()
        return results

    def visit(self, op: Op) -> Values:
        if op in self.moved and op.code != "fma":
            return (const(_NOTHING, op.result.dtype),)
        for build in self.ahead.get(op, ()):
            build()
        if op in self.moved:
            return self.all(op.args[2:])
        if op.code == "accumulate" and self[op.args[1]] is const(_NOTHING, op.args[1].dtype):
            if op.attr == "add" and not op.results:
                return ()
        results = list(self.copy(op))
        for build in self.behind.get(op, ()):
            build()
        for n, total in enumerate(op.results):
            for addend in self.addends.get(total, ()):
                results[n] = self.b("add", results[n], self.b.cast(addend(), total.dtype))
        return results

    def around(self, root: Op, depth: int) -> Op:
        """Returns the operation inside `depth` regions that is or holds `root`."""
        return [*(region for region, _ in self.nest.path[root]), root][depth]


class _Recomputer(Rewriter):
    """Builds the values of a formula again, for other values of the counters."""

    def __init__(self, outer: _Lowerer, root: Op, counters: dict[Value, Value]) -> None:
        super().__init__(outer.b)
        self.outer, self.root, self.env = outer, root, counters

    def value(self, old: Value) -> Value:
        if old not in self.env:
            if old.op and self.outer.nest.is_defined_in(old, self.root):
                args = [self.value(arg) for arg in old.op.args]
                self.b.loc = old.op.loc
                (self.env[old],) = self.copy(old.op, args)
            else:
                self.env[old] = self.outer[old]
        return self.env[old]


class _Product:
    """Builds one plan."""

    def __init__(self, lowerer: _Lowerer, plan: Plan) -> None:
        self.lowerer, self.b, self.plan = lowerer, lowerer.b, plan
        self.c, self.term = plan.contraction, plan.contraction.terms[0]
        self.across = plan.columns[-1]
        self.buffers: dict[Operand, _Buffer] = {}
        self.captured: dict[Operand, _Buffer] = {}
        target = axis_of(self.c.target, self.across)
        # Lanes past the end then fall on elements of the target, and must add nothing to them.
        self.overruns = target is not None and len(target.counters) > 1
        is_own = plan.depths[self.c.target] == len(lowerer.nest.path[self.c.root])
        # One product then reaches every element of the target, once.
        self.overwrites = is_own and all(axis.is_plain for axis in self.c.target.axes)

    def schedule(self) -> None:
        """Registers the code that goes before and after each operation."""
        lowerer, c, total = self.lowerer, self.c, self.term.total
        home = lowerer.around(c.root, self.plan.depths[c.target])
        lowerer.ahead[home].append(self.allocate_target)
        for operand in c.factors:
            if isinstance(operand, Captured):
                lowerer.ahead[c.root].append(partial(self.start_capture, operand))
        (lowerer.ahead if total else lowerer.behind)[c.root].append(self.multiply)
        if total:
            lowerer.addends[total].append(self.load_total)
        else:
            lowerer.behind[home].append(self.unpack)

    # Buffers

    def build(self, p: Polynomial) -> Value:
        return p.build(self.lowerer)

    def extent(self, counter: Value) -> Value:
        return self.b("max", self.build(self.c.extents[counter]), 0)

    def vectors(self, length: Value) -> Value:
        return self.b("floordiv", self.b("add", length, self.plan.lanes - 1), self.plan.lanes)

    def allocate(self, operand: Operand, is_vector: bool, zeroed: bool) -> _Buffer:
        """Allocates a buffer. One for vectors has their axis last, and room for whole ones."""
        b, extents, lanes = self.b, self.c.extents, self.plan.lanes
        last = axis_of(operand, self.across) if is_vector else None
        axes = sorted(operand.axes, key=lambda axis: axis is last)
        shape = [b("max", self.build(axis.length(extents)), 0) for axis in axes]
        if last:
            count = self.extent(self.across)
            margin = self.build(last.length(extents) - extents[self.across])
            row = b("add", self.vectors(count), self.vectors(b("max", margin, 0)))
            shape[-1] = b("mul", b("select", b("lt", row, _LONG_ROW), row, b("or", row, 1)), lanes)
        origins = [-axis.least(extents) for axis in axes]
        return _Buffer(b.alloc(self.term.dtype, shape, zeroed), axes, origins)

    def allocate_target(self) -> None:
        self.buffers[self.c.target] = self.allocate(self.c.target, True, not self.overwrites)

    def index(self, buffer: _Buffer, operand: Operand, positions: Values) -> list[Value]:
        """Reorders positions along the axes of an operand, for its buffer."""
        at = dict(zip(map(id, operand.axes), positions, strict=True))
        return [at[id(axis)] for axis in buffer.axes]

    def current(self, operand: Operand) -> list[Value]:
        """Returns the nest's own counters, for an operand that has an axis for each."""
        return [self.lowerer[k] for axis in operand.axes for k in axis.slopes]

    def load_total(self) -> Value:
        target, buffer = self.c.target, self.buffers[self.c.target]
        return self.signed(
            self.b.load(buffer.array, self.index(buffer, target, self.current(target)))
        )

    def signed(self, value: Value) -> Value:
        return self.b("neg", value) if self.term.is_negated else value

    # Packing

    def has_gaps(self, operand: Operand) -> bool:
        return operand.has_gaps or (operand is self.plan.vector and self.overruns)

    def product(self, values: Values, marks_zeros: bool) -> Value:
        """Multiplies factors. With `marks_zeros`, a zero becomes -0.0, unlike a gap."""
        b, code = self.b, "mul0" if self.term.op.code == "mul0" else "mul"
        value = reduce(partial(b, code), [b.cast(v, self.term.dtype) for v in values])
        return b("neg", b("sub", 0.0, value)) if marks_zeros else value

    def start_capture(self, operand: Captured) -> None:
        lowerer, term = self.lowerer, self.term
        where = operand.site if operand.has_gaps else len(operand.axes)
        key = self.c.root, where, term.dtype, term.op.code == "mul0", *operand.values
        earlier = lowerer.captures.get(key)
        if earlier and (operand.has_gaps or _counters(earlier) == _counters(operand)):
            self.captured[operand] = earlier._replace(axes=operand.axes)
            return
        buffer = self.allocate(operand, False, operand.has_gaps)
        self.captured[operand] = lowerer.captures[key] = buffer

        def store() -> None:
            value = self.product(lowerer.all(operand.values), True)
            self.b.store(buffer.array, value, self.current(operand))

        lowerer.ahead[operand.site].append(store)

    def each_element(self, operand: Operand, body: Callable[[Values, Values], object]) -> None:
        """Calls `body(positions, values)`. For a window, `values` are the array and an index."""
        b, extents = self.b, self.c.extents
        if not isinstance(operand, Window):
            counts = [self.extent(k) for axis in operand.axes for k in axis.slopes]
            b.parallel(counts, lambda at: self.element(operand, at, body))
            return
        array, starts, firsts, counts = self.lowerer[operand.array], [], [], []
        for n, (axis, overhangs) in enumerate(zip(operand.axes, operand.overhangs, strict=True)):
            starts.append(start := self.build(axis.base + axis.least(extents)))
            firsts.append(b("max", b("neg", start), 0) if overhangs else ZERO)
            stop = self.build(axis.length(extents))
            stop = b("min", stop, b("sub", b.dim(array, n), start)) if overhangs else stop
            counts.append(b("sub", stop, firsts[-1]))

        def element(counters: Values) -> None:
            moving = iter(counters)
            steps = [ZERO if n is ONE else next(moving) for n in counts]
            at = list(map(partial(b, "add"), steps, firsts))
            body(at, [array, *map(partial(b, "add"), at, starts)])

        b.parallel([n for n in counts if n is not ONE], element)

    def element(self, operand: Operand, at: Values, body: Callable[..., object]) -> None:
        b = self.b
        if not isinstance(operand, Formula):
            body(at, [self.captured[operand].array, *at])
            return
        again = _Recomputer(
            self.lowerer, self.c.root, dict(zip(_counters(operand), at, strict=True))
        )
        # Each test is made only if those before it passed, as it was in the nest.
        runs = [b("lt", 0, self.extent(k)) for k in self.c.extents if operand.may_fail]

        def guarded(n: int) -> None:
            if n == len(operand.conditions):
                body(at, [again.value(v) for v in operand.values])
                return
            code, args, holds, _ = operand.conditions[n]
            test = b(code, *map(again.value, args))
            b.branch(test if holds else b("not", test), lambda: guarded(n + 1))

        b.branch(reduce(partial(b, "and"), runs, TRUE), lambda: guarded(0))

    def pack(self, operand: Operand) -> _Buffer:
        b, is_vector = self.b, operand is self.plan.vector
        if not is_vector and isinstance(operand, Captured):
            return self.captured[operand]
        if not is_vector and isinstance(operand, Window) and self.plan.in_place:
            origins = [axis.base for axis in operand.axes]
            return _Buffer(self.lowerer[operand.array], operand.axes, origins)
        marks_zeros = self.has_gaps(operand) and not isinstance(operand, Captured)

        def store(at: Values, values: Values) -> None:
            factors = values if isinstance(operand, Formula) else [b.load(values[0], values[1:])]
            value = self.product(factors, marks_zeros)
            b.store(buffer.array, value, self.index(buffer, operand, at))

        with b.at(self.lowerer.depths[self.plan.depths[operand]]):
            # Spare lanes are cleared, since a stray subnormal number would slow every step.
            is_padded = is_vector and not self.plan.fills_lanes
            buffer = self.allocate(operand, is_vector, is_padded or operand.has_gaps)
            self.each_element(operand, store)
        return buffer

    def unpack(self) -> None:
        b, target, buffer = self.b, self.c.target, self.buffers[self.c.target]

        def add(at: Values, place: Values) -> None:
            value = self.signed(b.load(buffer.array, self.index(buffer, target, at)))
            b.accumulate(place[0], b.cast(value, place[0].dtype), place[1:])

        self.each_element(target, add)

    # The product

    def strides(self, operand: Operand) -> list[Value]:
        strides = [ONE]
        for length in self.b.dims(self.buffers[operand].array)[:0:-1]:
            strides.insert(0, self.b("mul", strides[0], length))
        return strides

    def offset(self, operand: Operand, indices: Sequence[Value | int]) -> Value:
        terms = map(partial(self.b, "mul"), self.strides(operand), indices)
        return reduce(partial(self.b, "add"), terms, ZERO)

    def step(self, operand: Operand, counter: Value) -> Value:
        """Returns how far apart in its buffer the operand's elements are along a counter."""
        scale = self.plan.lanes if counter is self.across else 1
        axes = self.buffers[operand].axes
        slopes = [axis.slopes.get(counter, Polynomial.of(0)) for axis in axes]
        return self.offset(operand, [self.build(slope * scale) for slope in slopes])

    def tap(self, operand: Operand, n: int) -> Value:
        """Returns how far a tap's element is from that of the first tap."""
        shifts = [axis.shifts for axis in self.buffers[operand].axes]
        return self.offset(operand, [each[n % len(each)] - each[0] for each in shifts])

    def count(self, counter: Value) -> Value:
        return (
            self.vectors(self.extent(counter)) if counter is self.across else self.extent(counter)
        )

    def table(self, group: list[Value], operands: Sequence[Operand]) -> Value:
        """Returns a table with a row for each value of the counters, and a column per operand."""
        b = self.b
        counts = {k: self.count(k) for k in group}
        steps = {k: [self.step(each, k) for each in operands] for k in group}
        numbers = range(len(self.c.terms)) if TAP in group else range(1)
        taps = [[self.tap(each, n) for each in operands] for n in numbers]
        inputs = [*counts.values(), *(v for row in (*steps.values(), *taps) for v in row)]
        with b.at(max(map(b.depth_of, inputs))):
            return _offset_table(b, [(counts[k], steps[k]) for k in group if k is not TAP], taps)

    def multiply(self) -> None:
        b, plan, target = self.b, self.plan, self.c.target
        b.loc = self.term.place.loc
        self.buffers.update({operand: self.pack(operand) for operand in self.c.factors})
        operands = target, plan.broadcast, plan.vector
        tables = [
            self.table(plan.rows, (target, plan.broadcast)),
            self.table(plan.columns, (target, plan.vector)),
            self.table(plan.steps, (plan.broadcast, plan.vector)),
        ]
        starts = []
        for operand in operands:
            _, axes, origins = self.buffers[operand]
            firsts = [self.build(o + axis.shifts[0]) for axis, o in zip(axes, origins, strict=True)]
            starts.append(self.offset(operand, firsts))
        gaps = [Gaps.POSITIVE_ZEROS if self.has_gaps(f) else Gaps.NONE for f in operands[1:]]
        gaps = [Gaps.ZEROS] * 2 if self.term.op.code == "mul0" else gaps
        tiling = Tiling(*plan.tile, plan.lanes, gaps[0], gaps[1], self.overwrites, int(plan.cycles))
        arrays = [self.buffers[operand].array for operand in operands]

        def product(offsets: Values) -> None:
            b.emit("matrix_product", [*arrays, *tables, *offsets], attr=tiling)

        if not plan.batches:
            product(starts)
            return
        batches = self.table(plan.batches, operands)

        def batch(n: Value) -> None:
            product([b("add", v, b.load(batches, [n, const(k)])) for k, v in enumerate(starts)])

        b.loop(b.dim(batches, 0), (), batch)


def _counters(operand: Operand | _Buffer) -> list[Value]:
    return [k for axis in operand.axes for k in axis.slopes]


def _offset_table(
    b: Builder, axes: list[tuple[Value, list[Value]]], taps: list[list[Value]]
) -> Value:
    """Tabulates sums of multiples of steps, each plus each tap. An axis is a count and steps."""
    size = reduce(partial(b, "mul"), (count for count, _ in axes), const(len(taps)))
    table = b.alloc(size.dtype, [size, const(len(taps[0]))], zeroed=False)

    def fill(depth: int, row: Value, offsets: Values) -> Value:
        if depth == len(axes):
            for n, tap in enumerate(taps):
                for k, offset in enumerate(map(partial(b, "add"), offsets, tap)):
                    b.store(table, offset, [b("add", row, n), const(k)])
            return b("add", row, len(taps))
        count, steps = axes[depth]

        def body(k: Value, row: Value) -> Values:
            moved = [b("add", o, b("mul", k, step)) for o, step in zip(offsets, steps, strict=True)]
            return [fill(depth + 1, row, moved)]

        return b.loop(count, [row], body)[0]

    fill(0, ZERO, [ZERO] * len(taps[0]))
    return table
