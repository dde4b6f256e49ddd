"""Cuts each parallel loop into tasks, and marks the vector loops.

    for i in parallel(n):               for task in parallel(tasks):
        total += x[i]           ->          part = 0
                                            for k in range(size of task):  # 8 lanes
                                                part += x[task * size + k]
                                            parts[task] = part
                                        for task in range(tasks):
                                            total += parts[task]

Afterwards a `parallel` has one axis and hands its iterations to threads. `lane(k)` is the number
of the lane that runs iteration `k` of a vector loop.
"""

from collections.abc import Callable
from functools import partial, reduce

from undertow.backends.cpu.axes import Axes
from undertow.backends.cpu.sharing import (
    DETERMINISTIC_WORKERS,
    GRAIN,
    Atomic,
    Plan,
    Planner,
    Private,
)
from undertow.backends.launch import Layout
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, ZERO, Function, Loop, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import identity
from undertow.ir.types import BOOL, F32, F64, I64, DType
from undertow.passes.dependence import Dependence
from undertow.passes.polynomial import Polynomial
from undertow.passes.ranges import Oracle

_TASKS_PER_THREAD = 8  # evens out iterations of unequal length


def schedule(
    function: Function,
    oracle: Oracle,
    layouts: dict[Value, Layout],
    lanes: int,
    deterministic: bool,
) -> Function:
    """The last parameter of `function` is the number of threads."""
    facts = Dependence(function.body, oracle)
    planner = Planner(facts, function.params[-1], deterministic)
    return _Scheduler(planner, Axes(facts, layouts, lanes).choose(), lanes).function(function)


def _sum_type(private: Private) -> DType:
    """Long sums into one number are kept in f64, and nothing is accumulated in 16 bits."""
    dtype = private.array.dtype
    if dtype.is_float and private.kind == "add" and None not in private.fixed:
        return F64
    return F32 if dtype.is_half else dtype


class _Scheduler(Rewriter):
    def __init__(self, planner: Planner, vectors: dict[Op, Value], lanes: int) -> None:
        super().__init__()
        self.planner, self.vectors, self.lanes = planner, vectors, lanes
        self.workers = const(DETERMINISTIC_WORKERS) if planner.deterministic else planner.threads
        self.plan: Plan | None = None
        self.targets: dict[Private, tuple[Value, Values]] = {}  # an array, and leading indices
        self.lane: Value = ZERO

    def visit(self, op: Op) -> Values:
        if op.code == "parallel":
            self.plan = self.planner.plan(op, self.vectors.get(op), self.lanes)
            self.parallel(op, self.plan)
            return ()
        if op in self.vectors:
            inits = self.all(op.args[1:])
            body = lambda *params: self.inline(op.body, params)  # noqa: E731
            return self.b.loop(self[op.args[0]], inits, body, Loop(lanes=self.lanes))
        if self.plan and op in self.plan.privates:
            self.redirect(op, self.plan.privates[op])
            return ()
        if self.plan and op in self.plan.atomics:
            types = [r.type for r in op.results]
            return self.b.emit(op.code, self.all(op.args), types, attr=Atomic(op.attr)).results
        return self.copy(op)

    def redirect(self, op: Op, private: Private) -> None:
        target, leading = self.targets[private]
        index = [self[i] for i, fixed in zip(op.indices, private.fixed, strict=True) if not fixed]
        value = self.b.cast(self[op.args[1]], target.dtype)
        self.b.accumulate(
            target, value, [*leading, *index, *[self.lane] * private.per_lane], op.attr
        )

    def build(self, p: Polynomial) -> Value:
        b, total = self.b, const(0)

        def atom(v: Value) -> Value:  # a launch constant can be made anywhere
            return Rewriter(b).copy(v.op)[0] if v.op else v

        terms = (reduce(partial(b, "mul"), map(atom, m), const(c)) for m, c in p.terms.items())
        return reduce(partial(b, "add"), terms, total)

    def product(self, values: Values) -> Value:
        return reduce(partial(self.b, "mul"), values, ONE)

    def kept_shape(self, private: Private) -> list[Value]:
        shape = self.b.dims(self[private.array])
        return [n for n, fixed in zip(shape, private.fixed, strict=True) if not fixed]

    def split(self, extent: Value, tasks: Value, least: int, unit: int) -> tuple[Value, Value]:
        """The number of tasks, at most `tasks`, and their size: a multiple of `unit`."""
        b = self.b

        def ceiling(a: Value, divisor: Value | int) -> Value:
            return b("add", b("floordiv", b("add", a, -1), divisor), 1)

        extent = b("max", extent, 1)
        size = b("mul", ceiling(b("max", ceiling(extent, b("max", tasks, 1)), least), unit), unit)
        return ceiling(extent, size), size

    def task_limit(self, plan: Plan, privates: list[Private]) -> Value:
        b, work = self.b, self.build(plan.work)
        if plan.serial:
            return ONE
        most = b("mul", self.workers, _TASKS_PER_THREAD)
        if self.planner.deterministic and not any(None in p.fixed for p in privates):
            most = const(256)
        elif not self.planner.deterministic:
            most = b("select", b("eq", self.workers, 1), ONE, most)
        for private in privates:
            if None in private.fixed:
                size = self.product(
                    [*self.kept_shape(private), const(self.lanes**private.per_lane)]
                )
                affordable = b("floordiv", work, b("mul", b("max", size, 1), 1024))
                rounds = 2 if plan.reach else 1
                most = b("min", most, b("max", affordable, b("mul", self.workers, rounds)))
        tasks = b("min", b("floordiv", work, GRAIN), most)
        even = b("mul", self.workers, 2 if plan.reach else 1)
        return b("select", b("lt", tasks, even), tasks, b("sub", tasks, b("mod", tasks, even)))

    def parallel(self, op: Op, plan: Plan) -> None:
        b, extents = self.b, self.all(op.args)
        privates = list(dict.fromkeys(plan.privates.values()))
        unit = self.lanes if self.vectors.get(op) is op.body.params[plan.axis] else 1
        tasks, size = self.split(
            extents[plan.axis], self.task_limit(plan, privates), plan.reach, unit
        )
        copies = {p: b.alloc(_sum_type(p), [tasks, *self.kept_shape(p)], False) for p in privates}

        def run(task: Value) -> None:
            start = b("mul", task, size)
            count = b("min", size, b("sub", extents[plan.axis], start))
            for private, copy in copies.items():
                self.open(private, copy, task)
            self.iterate(op, plan.axis, start, count)
            for private, copy in copies.items():
                self.close(private, copy, task)

        def round_of(parity: Value) -> None:
            count = b("floordiv", b("sub", b("add", tasks, 1), parity), 2)
            b.parallel([count], lambda t: run(b("add", b("mul", t[0], 2), parity)))

        if plan.serial:
            run(ZERO)
        elif plan.reach:
            b.loop(const(2), (), round_of)
        else:
            b.parallel([tasks], lambda t: run(t[0]))
        for private, copy in copies.items():
            self.merge(private, copy, tasks)

    def iterate(self, op: Op, axis: int, start: Value, count: Value) -> None:
        """The loop nest of one task, with the vector axis innermost."""
        b, params, vector = self.b, op.body.params, self.vectors.get(op)
        order = sorted(range(len(params)), key=lambda k: params[k] is vector)
        index: dict[int, Value] = {}

        def level(depth: int, counter: Value | None = None) -> None:
            if counter:
                k = order[depth - 1]
                index[k] = b("add", counter, start) if k == axis else counter
                if params[k] is vector:
                    self.lane = b.emit("lane", (counter,), (I64,)).result
            if depth == len(order):
                self.inline(op.body, [index[k] for k in range(len(params))])
                return
            k = order[depth]
            attr = Loop(lanes=self.lanes if params[k] is vector else 0)
            b.loop(count if k == axis else self[op.args[k]], (), partial(level, depth + 1), attr)

        level(0)

    def each(self, shape: Values, body: Callable[[Values], object], index: Values = ()) -> None:
        """A nest of loops over `shape`, of which the innermost long one is a vector loop."""
        if len(index) == len(shape):
            body(index)
            return
        is_last = len(index) + 1 == len(shape)
        attr = Loop(lanes=self.lanes if is_last and self.lanes > 1 else 0)
        self.b.loop(shape[len(index)], (), lambda k: self.each(shape, body, [*index, k]), attr)

    def open(self, private: Private, copy: Value, task: Value) -> None:
        b, shape = self.b, self.kept_shape(private)
        neutral = const(identity(private.kind, copy.dtype), copy.dtype)
        if shape and not private.per_lane:
            target, leading = copy, [task]
        else:
            shape += [const(self.lanes)] * private.per_lane
            target, leading = b.alloc(copy.dtype, shape, zeroed=False), []
        self.targets[private] = target, leading
        self.each(shape, lambda i: b.store(target, neutral, [*leading, *i]))

    def close(self, private: Private, copy: Value, task: Value) -> None:
        b, (target, _) = self.b, self.targets[private]
        if target is copy:
            return

        def across_lanes(index: Values) -> Values:
            neutral = const(identity(private.kind, copy.dtype), copy.dtype)
            step = lambda k, total: [b(private.kind, total, b.load(target, [*index, k]))]  # noqa: E731
            return b.loop(const(self.lanes), [neutral], step, Loop(lanes=self.lanes))

        def fold(index: Values) -> None:
            if len(index) < len(shape):
                b.loop(shape[len(index)], (), lambda k: fold([*index, k]))
            else:
                total = across_lanes(index)[0] if private.per_lane else b.load(target)
                b.store(copy, total, [task, *index])

        shape = self.kept_shape(private)
        fold([])

    def merge(self, private: Private, copy: Value, tasks: Value) -> None:
        b, array, shape = self.b, self[private.array], self.kept_shape(private)
        neutral = const(identity(private.kind, copy.dtype), copy.dtype)

        def element(kept: Values) -> None:
            step = lambda t, total: [b(private.kind, total, b.load(copy, [t, *kept]))]  # noqa: E731
            (total,) = b.loop(tasks, [neutral], step)
            rest = iter(kept)
            index = [self[fixed] if fixed else next(rest) for fixed in private.fixed]
            # An index that was fixed may be one that the loop never came to use.
            changed = b("ne", total, neutral) if any(private.fixed) else const(True, BOOL)
            value = b.cast(total, array.dtype)
            b.branch(changed, lambda: b.accumulate(array, value, index, private.kind))

        if not shape:
            element(())
            return
        work = b("mul", self.product(shape), b("mul", tasks, 8))
        count, size = self.split(shape[0], b("min", b("floordiv", work, GRAIN), self.workers), 1, 1)

        def run(task: Values) -> None:
            start = b("mul", task[0], size)
            part = [b("min", size, b("sub", shape[0], start)), *shape[1:]]
            self.each(part, lambda i: element([b("add", i[0], start), *i[1:]]))

        b.parallel([count], run)
