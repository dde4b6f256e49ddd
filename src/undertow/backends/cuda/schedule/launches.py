"""Turns each parallel loop into a launch, whose body is the program of one thread.

    for i in parallel(n):               launch(blocks) as thread:
        total += x[i]           ->          part = 0
                                            attempt:
                                                for i in range(thread, n, threads):
                                                    part += x[i]
                                            part = combine(part)
                                            if thread is the first of its block:
                                                atomically total += part

A worker is the thread, or the team of threads, that runs one iteration at a time.
"""

from collections.abc import Callable
from functools import partial, reduce

from undertow.analysis.dependence import Dependence
from undertow.analysis.ranges import ShapeFacts
from undertow.analysis.reductions import reduction_kind
from undertow.backends.cuda.schedule.batches import Strided
from undertow.backends.cuda.schedule.capacity import element_count, flatten
from undertow.backends.cuda.schedule.mapping import Mapper, batch_size
from undertow.backends.cuda.schedule.scratch import Scratch
from undertow.backends.cuda.schedule.sharing import ThreadCopy, sharing
from undertow.backends.cuda.schedule.teams import Teamwork
from undertow.backends.interface import Contiguity
from undertow.ir.attributes import Atomic, TeamReduction
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, ZERO, Const, Function, Op, Value, const, is_separate_call
from undertow.ir.operations import ACCESSES, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import identity
from undertow.ir.types import F64, I64, U32, U64
from undertow.ir.verify import compiler_pass

_BLOCK = 128  # A block has this many threads, unless a team has more.
_RESIDENT = 2048  # A multiprocessor holds this many threads at once.
_WAVES = 16  # Launching more blocks than fit at once evens out iterations of unequal length.
# This replaces the device's own number wherever that could change a sum.
_DETERMINISTIC_MULTIPROCESSORS = 64
_SCRATCH_BUDGET = 16 << 20  # Fewer threads run if a multiprocessor would need more bytes.
_MOST_ITERATIONS = 1 << 62  # A launch that has more can end only by failing.


@compiler_pass
def schedule(
    function: Function,
    shape_facts: ShapeFacts,
    contiguities: dict[Value, Contiguity],
    deterministic: bool,
    is_in_graph: bool,
) -> Function:
    """Schedules a function whose last parameter is the number of multiprocessors."""
    mapper = Mapper(Dependence(function.body, shape_facts), contiguities, deterministic)
    size = const(_DETERMINISTIC_MULTIPROCESSORS) if deterministic else function.params[-1]
    return _Host(mapper, size, is_in_graph).function(function)


def _can_fail(op: Op) -> bool:
    return op.code == "check" or (op.code == "index" and op.attr.failure is not None)


def _trusts_memory(op: Op) -> bool:
    """Returns whether the remains of a failed launch could make `op` endless, or a wild index.

    The host may not know of the failure yet, and a kernel without checks may rely on another's.
    """
    if op.code == "cast":
        return op.args[0].dtype.is_float and op.result.dtype.is_integer
    return op.code == "while" or (
        op.code in ACCESSES and any(r.dtype.is_integer for r in op.results)
    )


class _Host(Rewriter):
    def __init__(self, mapper: Mapper, multiprocessors: Value, is_in_graph: bool) -> None:
        super().__init__()
        self.mapper, self.multiprocessors = mapper, multiprocessors
        self.is_in_graph = is_in_graph
        # An earlier launch of this kernel, or of its graph, may have failed.
        self.after_failure = is_in_graph

    def visit(self, op: Op) -> Values:
        fallible = op.blocks and any(_can_fail(o) and o.attr for b in op.blocks for o in b.walk())
        is_call = op.code == "external" or is_separate_call(op)
        if is_call and self.after_failure and not self.is_in_graph:
            self.b.emit("settle", ())  # A callee does not check whether its caller has failed.
        if op.code != "parallel":
            self.after_failure |= bool(fallible) and op.code != "if"
            return self.copy(op)
        b = self.b
        extents = [b("max", n, 0) for n in self.all(op.args)]
        count = reduce(partial(b, "mul"), extents)
        if len(extents) > 1 and self.mapper.counter_type(self.mapper.iterations(op)) is I64:
            count = element_count(b, extents, _MOST_ITERATIONS)
        b.branch(b("lt", 0, count), lambda: _Launch(self, op, extents, count).build())
        self.after_failure |= bool(fallible)
        return ()


class _Launch(Rewriter):
    thread: Value
    lane: Value  # This is the thread's position in its team.

    def __init__(self, host: _Host, loop: Op, extents: Values, count: Value) -> None:
        super().__init__(host.b)
        self.host, self.env, self.loop = host, host.env, loop
        self.extents, self.count = extents, count
        dependence = host.mapper.dependence
        self.ranges, shares = dependence.ranges, sharing(dependence, loop)
        self.mapping = mapping = host.mapper.choose(loop, shares)
        self.team, self.block = mapping.team, max(mapping.team, _BLOCK)
        self.privates = shares.privates
        self.teamwork = Teamwork(dependence, loop, mapping, shares)
        self.scratch = Scratch(self, loop, mapping, self.teamwork)
        self.copies: dict[ThreadCopy, Value] = {}
        self.counter_type = host.mapper.counter_type(host.mapper.iterations(loop))
        self.dividers = {
            axis: self.divider(self.b.cast(extents[axis], self.counter_type))
            for axis in mapping.order[1:]
        }

    def ceiling(self, a: Value, divisor: int) -> Value:
        return self.b("floordiv", self.b("add", a, divisor - 1), divisor)

    def workers(self) -> Value:
        """Returns how many workers share the iterations."""
        b, size = self.b, self.host.multiprocessors
        if self.count is ONE:
            return ONE
        has_set_up = self.privates or self.scratch.arenas
        most = b("mul", size, _RESIDENT // self.team * (1 if has_set_up else _WAVES))
        workers = b("min", self.ceiling(self.count, self.mapping.batch), most)
        if not self.scratch.arenas:
            return workers
        each = b("max", self.scratch.bytes_per_worker(), 1)
        return b("min", workers, b("max", b("floordiv", b("mul", size, _SCRATCH_BUDGET), each), 1))

    def build(self) -> None:
        b, workers = self.b, self.workers()
        blocks = self.ceiling(workers, self.block // self.team)
        self.scratch.allocate(workers)
        privates = list(dict.fromkeys(self.privates.values()))
        # One atomic for each block would add in any order, and would round many times in 16 bits.
        staged = {
            p: b.alloc(p.dtype, [const(p.capacity), blocks], zeroed=False)
            for p in privates
            if self.host.mapper.deterministic or p.array.dtype.is_half
        }

        def thread() -> None:
            for private in privates:
                self.open(private)
            self.attempt(0, lambda: self.iterate(workers))
            for private in privates:
                own = partial(b.load, self.copies[private])
                stage = partial(self.stage, staged[private]) if private in staged else None
                self.merge(private, own, stage or partial(self.deliver, private))

        def second_stage() -> None:
            for private, parts in staged.items():
                own = partial(self.gather, private, parts, blocks)
                self.merge(private, own, partial(self.deliver, private))

        self.launch(blocks, thread)
        if staged:
            self.launch(ONE, second_stage)

    def launch(self, blocks: Value, body: Callable[[], None]) -> None:
        with self.b.block([Value(I64, "thread")], is_loop=True) as block:
            (self.thread,) = block.params
            self.lane = self.b("and", self.thread, self.team - 1)
            body()
        self.b.emit("launch", (blocks,), (), (block,), self.block)

    def attempt(self, team: int, body: Callable[[], Values | None]) -> Values:
        with self.b.block() as block:
            block.yields = tuple(body() or ())
        return self.b.emit("attempt", (), [v.type for v in block.yields], (block,), team).results

    def divider(self, divisor: Value) -> Callable[[Value], Value]:
        """Returns a function that emits a division by `divisor`, for use in the launch.

        A GPU has no instruction to divide, so this has the host find a multiplier and a shift.
        """
        b = self.b
        if divisor.dtype is not U32 or isinstance(divisor, Const):
            return lambda n: b("floordiv", n, divisor)
        wide = b.cast(divisor, U64)
        rounded_up = b.cast(b("sub", b("add", wide, wide), 1), F64)
        exponent = b("shr", b("bitcast", rounded_up, attr=U64), 52)
        shift = b("and", b("add", exponent, 31 - 1023), 63)  # This is 31 + ceil(log2(divisor)).
        multiplier = b.cast(b("add", b("floordiv", b("shl", 1, shift), wide), 1), U32)
        factors = multiplier, b.cast(shift, U32)
        return lambda n: b.emit("scale", (n, *factors), (U32,)).result

    def iterate(self, workers: Value) -> None:
        b, loop = self.b, self.loop
        # The counters that the host reads must be reset even after a failure.
        is_reset = all(op.code == "store" and op.args[0].op for op in loop.body.ops)
        if any(map(_trusts_memory, loop.body.walk())) or (self.host.after_failure and not is_reset):
            self.attempt(self.team, lambda: b.emit("healthy", ()).results)
        worker = b("shr", self.thread, self.team.bit_length() - 1)
        self.scratch.enter(self.thread, worker)
        dtype = self.counter_type
        first = b("select", b("lt", worker, workers), worker, self.count)

        def bind(position: Value, _: int) -> dict[Value, Value]:
            index = {}
            for axis in self.mapping.order[:0:-1]:
                extent = b.cast(self.extents[axis], dtype)
                outer = self.dividers[axis](position)
                index[axis], position = b("sub", position, b("mul", outer, extent)), outer
            index[self.mapping.order[0]] = position
            return {loop.body.params[axis]: b.cast(i, I64) for axis, i in index.items()}

        limits = (b.cast(v, dtype) for v in (first, workers, self.count))
        Strided(loop.body, bind, *limits).loop(self, self.mapping.batch, ())

    def visit(self, op: Op) -> Values:
        if op in self.mapping.shared:
            return self.fenced(op, lambda: self.share(op))
        if op.code == "alloc":
            return (self.scratch.declare(op),)
        if op.code not in ACCESSES:
            return self.copy(op)
        is_common = op in self.privates or op.args[0] in self.teamwork.common
        is_redundant = self.team > 1 and op not in self.teamwork.shared_loop
        if op.code in WRITES and is_common and is_redundant:
            is_first = self.b("eq", self.lane, 0)
            return self.fenced(op, lambda: self.b.branch(is_first, lambda: self.access(op)))
        return self.access(op)

    def fenced(self, op: Op, build: Callable[[], Values]) -> Values:
        if not self.teamwork.is_fenced(op):
            return build()
        self.b.emit("barrier", (), attr=self.team)
        results = build()
        self.b.emit("barrier", (), attr=self.team)
        return results

    def access(self, op: Op) -> Values:
        b = self.b
        if private := self.privates.get(op):
            index = [
                self[i] for i, fixed in zip(op.indices, private.fixed, strict=True) if not fixed
            ]
            flat = flatten(b, index, self.kept_shape(private))
            b.accumulate(
                self.copies[private], b.cast(self[op.args[1]], private.dtype), [flat], op.attr
            )
            return ()
        array, index = self.scratch.locate(op)
        args = [array, *self.all(op.args[1 : len(op.args) - len(op.indices)]), *index]
        is_atomic = op in self.teamwork.atomics and not self.scratch.is_own(op.args[0])
        attr = Atomic(op.attr) if is_atomic else op.attr
        return b.emit(op.code, args, [r.type for r in op.results], attr=attr).results

    def share(self, loop: Op) -> Values:
        """Emits an inner loop whose iterations the threads of the team take in turn."""
        b, team, rounds = self.b, self.team, self.mapping.shared[loop]
        trips, counter = self.ranges[loop.args[0]], loop.body.params[0]
        kinds = [str(reduction_kind(loop, param)) for param in loop.body.params[1:]]
        starts = self.all(loop.args[1:])
        neutral = [const(identity(k, v.dtype), v.dtype) for k, v in zip(kinds, starts, strict=True)]
        dtype = self.host.mapper.counter_type(trips)
        count = b.cast(b("max", self[loop.args[0]], 0), dtype)

        def bind(position: Value, k: int) -> dict[Value, Value]:
            index = b.cast(position, I64)
            return {counter: index} | self.scratch.round(loop, index, k)

        def run() -> Values:
            sweep = Strided(loop.body, bind, b.cast(self.lane, dtype), const(team, dtype), count)
            if not rounds:
                return sweep.loop(self, batch_size(loop.body), neutral)
            full = (k for k in (rounds, rounds // 2) if self.ranges.nonnegative(trips - k * team))
            certain = next(full, 0)
            whole = partial(sweep.batch, self, rounds, certain, neutral)
            return whole() if certain else b.branch(b("lt", 0, count), whole, lambda: neutral)

        parts = self.attempt(team, run) if any(map(_can_fail, loop.body.walk())) else run()
        return [
            b(kind, start, self.combine(part, kind, team))
            for kind, start, part in zip(kinds, starts, parts, strict=True)
        ]

    def combine(self, part: Value, kind: str, team: int) -> Value:
        return self.b.emit("combine", (part,), (part.type,), attr=TeamReduction(kind, team)).result

    def kept_shape(self, private: ThreadCopy) -> list[Value]:
        array = self[private.array]
        return [self.b.dim(array, axis) for axis, i in enumerate(private.fixed) if i is None]

    def each_element(self, private: ThreadCopy, body: Callable[[Value], object]) -> None:
        shape = self.kept_shape(private)

        def step(k: Value) -> None:
            body(k)

        if shape:
            self.b.loop(reduce(partial(self.b, "mul"), shape), (), step)
        else:
            body(ZERO)

    def open(self, private: ThreadCopy) -> None:
        b = self.b
        copy = self.copies[private] = b.alloc(private.dtype, [const(private.capacity)], False)
        self.each_element(private, lambda k: b.store(copy, _neutral(private), [k]))

    def merge(
        self,
        private: ThreadCopy,
        own: Callable[[Values], Value],
        deliver: Callable[[Value, Value], None],
    ) -> None:
        """Combines each element over the block, whose first thread delivers the total."""
        b = self.b

        def element(k: Value) -> None:
            total = self.combine(own([k]), private.kind, self.block)
            b.branch(b("eq", b("and", self.thread, self.block - 1), 0), lambda: deliver(k, total))

        self.each_element(private, element)

    def stage(self, parts: Value, k: Value, total: Value) -> None:
        self.b.store(parts, total, [k, self.b("shr", self.thread, self.block.bit_length() - 1)])

    def gather(self, private: ThreadCopy, parts: Value, blocks: Value, index: Values) -> Value:
        b = self.b
        with b.block([Value(I64), Value(private.dtype)], is_loop=True) as body:
            block, total = body.params
            body.yields = (b(private.kind, total, b.load(parts, [*index, block])),)
        args = (self.thread, blocks, const(self.block), _neutral(private))
        return b.emit("stride", args, (private.dtype,), (body,)).result

    def deliver(self, private: ThreadCopy, k: Value, total: Value) -> None:
        b, array = self.b, self[private.array]
        index: list[Value] = []
        for axis, fixed in reversed(list(enumerate(private.fixed))):
            index.insert(0, self[fixed] if fixed else b("mod", k, b.dim(array, axis)))
            k = k if fixed else b("floordiv", k, b.dim(array, axis))
        value = b.cast(total, array.dtype)
        # A fixed index may be out of bounds if the loop never used it.
        changed = b("ne", total, _neutral(private))
        b.branch(changed, lambda: b.accumulate(array, value, index, Atomic(private.kind)))


def _neutral(private: ThreadCopy) -> Value:
    return const(identity(private.kind, private.dtype), private.dtype)
