"""Spreads the long inner loops of a short parallel loop over the whole device.

A team of threads never spans blocks, so a few iterations could otherwise keep only a few blocks
busy. The parallel loop is cut into stages, and each long inner loop becomes a stage with a second
parallel axis. If that loop is a reduction, the new axis counts parts of it.

    for i in parallel(n):               for p, i in parallel(P, n):
        total = 0                           parts[i, p] = sum(x[i, p::P])
        for j in range(m):      ->      for i in parallel(n):
            total += x[i, j]                totals[i] = sum(parts[i, :])
        for j in range(m):              for j, i in parallel(m, n):
            y[i, j] = x[i, j] / total       y[i, j] = x[i, j] / totals[i]

The parts interleave, so that neighbouring threads read neighbouring elements. Their number depends
only on the sizes, so the order of a sum stays fixed.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import ShapeFacts
from undertow.analysis.reductions import reduction_kind
from undertow.backends.cuda.schedule.mapping import Mapper
from undertow.backends.interface import Contiguity
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value, const, free_values
from undertow.ir.operations import ACCESSES, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR, identity
from undertow.ir.types import BOOL
from undertow.ir.verify import compiler_pass

# A parallel loop of up to so many iterations splits its reductions into so many parts.
PARTS = {1: 1 << 16, 16: 1 << 14, 256: 1 << 11, 4096: 1 << 7, 1 << 15: 16}
# Each pair is the most iterations of the parallel loop, and the trips that an inner loop must
# exceed. A team runs a loop well if it walks along memory, so spreading then pays less often.
ALONG_MEMORY = (256, 1 << 16)
ACROSS_MEMORY = (1 << 15, 256)
LEAST_WORK = 1 << 16  # Fewer trips in all iterations together do not repay more launches.
_MOST_SCRATCH = 1 << 28  # All iterations' copies of a scratch array may have this many elements.


class _Plan(NamedTuple):
    long_loops: dict[Op, int]  # Each has the number of parts into which its reductions split.
    shapes: dict[Value, Values]  # The body's own arrays and tapes have these shapes.


@compiler_pass
def spread_long_loops(
    function: Function,
    shape_facts: ShapeFacts,
    contiguities: dict[Value, Contiguity],
    deterministic: bool,
) -> Function:
    mapper = Mapper(Dependence(function.body, shape_facts), contiguities, deterministic)
    parallel_loops = (op for op in function.body.walk() if op.code == "parallel")
    plans = {loop: plan for loop in parallel_loops if (plan := _plan(mapper, loop))}

    class Spreader(Rewriter):
        def visit(self, op: Op) -> Values:
            if op not in plans:
                return self.copy(op)
            _Stages(self, mapper.dependence, op, plans[op]).build()
            return ()

    return Spreader().function(function) if plans else function


def _plan(mapper: Mapper, loop: Op) -> _Plan | None:
    """Returns how to cut a parallel loop into stages, or None if it should stay whole."""
    ranges, iterations = mapper.ranges, mapper.iterations(loop)
    shapes = _scratch_shapes(mapper.nest, loop)
    has_order = (op.code == "print" or (op.code in WRITES and op.results) for op in loop.walk())
    if shapes is None or any(has_order):
        return None
    long_loops = [op for op in loop.body.ops if _is_worth_spreading(mapper, op, loop)]
    if not long_loops:
        return None
    for shape in shapes.values():
        size = prod((ranges[n] for n in shape), start=iterations)
        if not ranges.nonnegative(-size + _MOST_SCRATCH):
            return None
    part_count = next(n for most, n in PARTS.items() if ranges.nonnegative(-iterations + most))
    return _Plan({op: min(part_count, mapper.trips(op)) for op in long_loops}, shapes)


def _scratch_shapes(nest: Nest, loop: Op) -> dict[Value, Values] | None:
    """Returns the shapes of the body's own arrays and tapes, or None unless the host knows all."""
    shapes: dict[Value, Values] = {op.result: op.args for op in loop.body.ops if op.code == "alloc"}
    tapes = {op.result for op in loop.body.ops if op.code == "tape"}
    for op in loop.body.ops:
        if op.code == "reserve" and op.args[0] in tapes:
            shapes[op.args[0]] = op.args[1:]
    # Each tape must be reserved exactly once, and no other tape may grow.
    growth = [op for op in loop.body.walk() if op.code in ("tape", "reserve")]
    if not tapes.issubset(shapes) or len(growth) != 2 * len(tapes):
        return None
    is_varying = any(nest.is_defined_in(n, loop) for shape in shapes.values() for n in shape)
    return None if is_varying else shapes


def _is_worth_spreading(mapper: Mapper, inner: Op, loop: Op) -> bool:
    if inner.code != "for" or mapper.nest.is_defined_in(inner.args[0], loop):
        return False
    if not mapper.is_independent(inner):
        return False
    ranges, iterations = mapper.ranges, mapper.iterations(loop)
    along = mapper.cost(inner.body, inner.body.params[0], False)
    across = min(mapper.cost(inner.body, counter, False) for counter in loop.body.params)
    # The layout of a strided array is unknown, but most are transposed.
    arrays = (op.args[0] for op in inner.body.walk() if op.code in ACCESSES)
    is_strided = any(mapper.contiguities.get(array) == "strided" for array in arrays)
    is_across = across < along or (across == along and is_strided)
    if is_across and not ranges.nonnegative(-iterations + 16):
        most_iterations, trips = ACROSS_MEMORY
    else:
        most_iterations, trips = ALONG_MEMORY
    is_short = ranges.nonnegative(-iterations + most_iterations)
    if not (is_short and ranges.nonnegative(ranges[inner.args[0]] - 2)):
        return False
    long = (n for n in _nest_sizes(mapper, inner, loop) if ranges.nonnegative(n - trips - 1))
    return any(ranges.nonnegative(n * iterations - LEAST_WORK) for n in long)


def _nest_sizes(mapper: Mapper, inner: Op, loop: Op) -> Iterator[Polynomial]:
    """Yields the trips of `inner`, and their product with those of each `for` nested in it."""
    trips = mapper.ranges[inner.args[0]]
    yield trips
    for op in inner.body.ops:
        if op.code == "for" and not mapper.nest.is_defined_in(op.args[0], loop):
            yield from (trips * size for size in _nest_sizes(mapper, op, loop))


def _inputs(ops: Iterable[Op]) -> list[Value]:
    return [value for op in ops for value in (*op.args, *free_values(op))]


class _Stages:
    """Builds the stages of one parallel loop. All keys are values of the old function."""

    def __init__(self, outer: Rewriter, dependence: Dependence, loop: Op, plan: _Plan) -> None:
        self.outer, self.b, self.loop, self.plan = outer, outer.b, loop, plan
        self.extents = outer.all(loop.args)
        # These arrays have the parallel loop's axes first. They hold its scratch arrays, the
        # numbers that pass between stages, and the parts of each reduction.
        self.scratch = {a: self._allocate(a, outer.all(shape)) for a, shape in plan.shapes.items()}
        self.passed: dict[Value, Value] = {}
        self.parts: dict[Value, Value] = {}
        # No other thread reaches the elements of these, which the new indices would not show.
        self.exclusive_updates = {
            op
            for inner in plan.long_loops
            for op in inner.body.walk()
            if op.code == "accumulate" and _is_exclusive(dependence, op, inner, loop)
        }
        # Each stage repeats the arithmetic on counters, so that its indices can still be analysed.
        self.repeated: list[Op] = []
        varying = {result for op in loop.body.ops for result in op.results}
        for op in loop.body.ops:
            if op.code in SCALAR and op.result.dtype.is_integer and varying.isdisjoint(op.args):
                self.repeated.append(op)
                varying.remove(op.result)

    def build(self) -> None:
        ops, serial = self.loop.body.ops, list[Op]()
        for position, op in enumerate(ops):
            if op in self.plan.long_loops:
                self._serial_stage(serial, later=ops[position:])
                self._spread_stage(op)
                serial = [op] if op.results else []  # The next stage combines the parts.
            elif op not in self.repeated and op.code not in ("alloc", "tape", "reserve"):
                serial.append(op)
        self._serial_stage(serial, later=())

    def _allocate(self, like: Value, shape: Values = ()) -> Value:
        array = self.b.alloc(like.dtype, [*self.extents, *shape], zeroed=False)
        array.name = like.name
        return array

    def _serial_stage(self, ops: Sequence[Op], later: Sequence[Op]) -> None:
        b, needed = self.b, set(_inputs(later))
        leaving = {r: self._allocate(r) for op in ops for r in op.results if r in needed}

        def iteration(index: Values) -> None:
            stage = _Stage(self, index, ops)
            stage.run(ops)
            for value, array in leaving.items():
                b.store(array, stage[value], index)

        if ops:
            b.parallel(self.extents, iteration)
        self.passed |= leaving

    def _spread_stage(self, inner: Op) -> None:
        b, count, part_count = self.b, self.outer[inner.args[0]], const(self.plan.long_loops[inner])

        def element(index: Values) -> None:
            _Stage(self, index[1:], [inner]).inline(inner.body, index[:1])

        if not inner.results:
            b.parallel([count, *self.extents], element)
            return
        parts = [self._allocate(result, [part_count]) for result in inner.results]
        self.parts.update(zip(inner.results, parts, strict=True))
        pairs = zip(_kinds(inner), inner.results, strict=True)
        neutral = [const(identity(kind, result.dtype), result.dtype) for kind, result in pairs]

        def reduce_part(indices: Values) -> None:
            part, *index = indices
            stage = _Stage(self, index, [inner])

            def step(k: Value, *carried: Value) -> Values:
                return stage.inline(inner.body, [b("add", b("mul", k, part_count), part), *carried])

            trips = b("add", b("floordiv", b("sub", b("sub", count, 1), part), part_count), 1)
            for array, total in zip(parts, b.loop(trips, neutral, step), strict=True):
                b.store(array, total, [*index, part])

        b.parallel([part_count, *self.extents], reduce_part)


def _is_exclusive(dependence: Dependence, update: Op, inner: Op, loop: Op) -> bool:
    array = update.args[0]
    if array.dtype is BOOL or not dependence.is_owned(update, inner):
        return False
    return dependence.nest.is_defined_in(array, loop) or dependence.is_owned(update, loop)


def _kinds(loop: Op) -> list[str]:
    return [str(reduction_kind(loop, param)) for param in loop.body.params[1:]]


class _Stage(Rewriter):
    """Rewrites `ops` for the iteration at `index`, after loading what they need from before."""

    def __init__(self, stages: _Stages, index: Values, ops: Sequence[Op]) -> None:
        super().__init__(stages.b)
        self.stages, self.index = stages, index
        self.env = stages.outer.env | dict(zip(stages.loop.body.params, index, strict=True))
        self.run(stages.repeated)
        for value in dict.fromkeys(_inputs(ops)):
            if value in stages.passed:
                self.env[value] = self.b.load(stages.passed[value], index)

    def visit(self, op: Op) -> Values:
        b, stages = self.b, self.stages
        if op in stages.plan.long_loops:
            return self._combine_parts(op)
        scratch = stages.scratch.get(op.args[0]) if op.args else None
        if scratch and op.code == "dim":
            return (b.dim(scratch, len(self.index) + op.attr),)
        if op.code not in ACCESSES:
            return self.copy(op)
        array, index = self[op.args[0]], self.all(op.indices)
        if scratch:
            array, index = scratch, [*self.index, *index]
        values = self.all(op.args[1 : len(op.args) - len(op.indices)])
        if op in stages.exclusive_updates:
            b.store(array, b(op.attr, b.load(array, index), *values), index)
            return ()
        return self.copy(op, [array, *values, *index])

    def _combine_parts(self, inner: Op) -> Values:
        b, parts = self.b, [self.stages.parts[result] for result in inner.results]

        def step(part: Value, *totals: Value) -> Values:
            columns = zip(_kinds(inner), totals, parts, strict=True)
            return [b(kind, total, b.load(a, [*self.index, part])) for kind, total, a in columns]

        return b.loop(const(self.stages.plan.long_loops[inner]), self.all(inner.args[1:]), step)
