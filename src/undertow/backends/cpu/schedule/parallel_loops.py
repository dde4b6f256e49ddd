"""Cuts each parallel loop into tasks, and marks the vector loops.

    for i in parallel(n):               for task in parallel(tasks):
        total += x[i]           ->          part = 0
                                            for k in range(size of task):  # 8 lanes
                                                part += x[task * size + k]
                                            parts[task] = part
                                        for task in range(tasks):
                                            total += parts[task]

Afterwards a `parallel` has one axis and hands its iterations to threads.
"""

from functools import partial

from undertow.analysis.dependence import Dependence
from undertow.analysis.ranges import ShapeFacts
from undertow.backends.cpu.schedule.axes import Axes, Vector, Width
from undertow.backends.cpu.schedule.compaction import Compactor
from undertow.backends.cpu.schedule.copies import Copies
from undertow.backends.cpu.schedule.sharing import (
    DETERMINISTIC_WORKERS,
    GRAIN,
    Plan,
    Planner,
    TaskCopy,
)
from undertow.backends.cpu.schedule.tasks import product_of, split
from undertow.backends.interface import Contiguity
from undertow.ir.attributes import Atomic, Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, ZERO, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass

_TASKS_PER_THREAD = 8  # Extra tasks even out iterations of unequal length.
_LIGHTER = 8  # A task may be this many times lighter if other loops use the threads anyway.


@compiler_pass
def schedule(
    function: Function,
    shape_facts: ShapeFacts,
    contiguities: dict[Value, Contiguity],
    width: Width,
    deterministic: bool,
) -> Function:
    """Schedules a function whose last parameter is the number of threads."""
    dependence = Dependence(function.body, shape_facts)
    planner = Planner(dependence, contiguities, function.params[-1], deterministic)
    vectors = Axes(dependence, contiguities, width).choose()
    return _Scheduler(planner, vectors, width).function(function)


class _Scheduler(Rewriter):
    def __init__(self, planner: Planner, vectors: dict[Op, Vector], width: Width) -> None:
        super().__init__()
        self.planner, self.vectors, self.width = planner, vectors, width
        self.workers = const(DETERMINISTIC_WORKERS) if planner.deterministic else planner.threads
        self.plan: Plan | None = None
        self.copies: dict[TaskCopy, Copies] = {}
        self.lane: Value = ZERO

    def visit(self, op: Op) -> Values:
        args, vector = self.all(op.args), self.vectors.get(op)
        if op.code == "parallel":
            self.plan = self.planner.plan(op, self.width.lanes_for(op.body) if vector else 0)
            self.parallel(op, self.plan, vector)
            return ()
        if vector:

            def body(*params: Value) -> Values:
                if vector.compactions:
                    return Compactor(self, vector.compactions).iteration(op, params)
                return self.inline(op.body, params)

            return self.b.loop(args[0], args[1:], body, Loop(lanes=vector.lanes))
        if self.plan and op in self.plan.privates:
            self.copies[self.plan.privates[op]].accumulate(args[1], args[2:], self.lane)
            return ()
        if self.plan and op in self.plan.atomics:
            types = [r.type for r in op.results]
            return self.b.emit(op.code, args, types, attr=Atomic(op.attr)).results
        return self.copy(op)

    def task_limit(self, op: Op, plan: Plan) -> Value:
        """Returns the greatest number of tasks that the loop's work and private copies justify."""
        if plan.serial:
            return ONE
        # The extents are known by now, even those that depend on data.
        b = self.b
        work = product_of(b, [*self.all(op.args), plan.work_of_iteration.build(self)])
        arrays = [copies for copies in self.copies.values() if copies.shape]
        workers = self.workers
        most = b("mul", self.workers, _TASKS_PER_THREAD)
        if not self.planner.deterministic:
            most = b("select", b("eq", self.workers, 1), ONE, most)
        elif not arrays:
            most = const(256)
        for copies in arrays:
            affordable = b("floordiv", work, b("mul", b("max", copies.size, 1), 1024))
            most = b("min", most, b("max", affordable, workers))
        # A core keeps its data from launch to launch, unless tasks are many and get stolen.
        tasks = b("floordiv", work, GRAIN)
        if not plan.is_uneven:
            tasks = b("min", tasks, b("max", b("floordiv", tasks, 16), workers))
        if self.planner.follows_threads and not arrays:
            tasks = b("max", tasks, b("min", b("floordiv", work, GRAIN // _LIGHTER + 1), workers))
        tasks = b("min", tasks, most)
        for each in plan.segments:
            lanes = self.width.lanes_for(op.body)
            are_apart = each.are_apart(b, self[each.starts], self[op.args[0]], lanes)
            tasks = b("select", are_apart, tasks, 1)
        return b(
            "select", b("lt", tasks, workers), tasks, b("sub", tasks, b("mod", tasks, workers))
        )

    def parallel(self, op: Op, plan: Plan, vector: Vector | None) -> None:
        b, extent = self.b, self[op.args[plan.axis]]
        lanes = self.width.lanes_for(op.body)
        self.copies = {
            p: Copies(b, p, self[p.array], [i and self[i] for i in p.fixed], lanes)
            for p in dict.fromkeys(plan.privates.values())
        }
        unit = vector.lanes if vector and vector.counter is op.body.params[plan.axis] else 1
        seam = 0 if plan.serial else plan.reach
        whole, has_tail = extent, bool(seam) and plan.is_periodic
        extent = b("max", b("sub", whole, seam), 0) if has_tail else whole
        pieces, size = split(b, extent, self.task_limit(op, plan), 2 * seam, unit)
        tasks = b("add", b("mul", pieces, 2), -1) if seam else pieces

        def bounds(task: Value) -> tuple[Value, Value]:
            """Returns a task's start and count. With seams, each odd task is the end of a piece."""
            start = b("mul", b("shr", task, 1) if seam else task, size)
            count = b("min", size, b("sub", extent, start))
            if not seam:
                return start, count
            is_seam, body = b("eq", b("and", task, 1), 1), b("sub", size, seam)
            count = b("select", b("eq", b("add", task, 1), tasks), count, body)
            start = b("select", is_seam, b("add", start, body), start)
            count = b("select", is_seam, seam, count)
            if not has_tail:
                return start, count
            is_tail, rest = b("eq", task, tasks), b("sub", whole, extent)
            return b("select", is_tail, extent, start), b("select", is_tail, rest, count)

        for copies in self.copies.values():
            copies.allocate(b("add", tasks, int(has_tail)))

        def run(task: Value) -> None:
            for copies in self.copies.values():
                copies.open(task)
            self.iterate(op, plan.axis, *bounds(task))
            for copies in self.copies.values():
                copies.close(task)

        def run_phase(phase: Value) -> None:
            """Runs the even tasks, the odd ones, or the tail."""
            first, count = phase, b("floordiv", b("sub", b("add", tasks, 1), phase), 2)
            if has_tail:
                is_tail = b("eq", phase, 2)
                first, count = b("select", is_tail, tasks, first), b("select", is_tail, 1, count)
            b.parallel([count], lambda t: run(b("add", b("mul", t[0], 2), first)))

        if plan.serial:
            run(ZERO)
        elif plan.reach:
            b.loop(const(2 + has_tail), (), run_phase)
        else:
            b.parallel([tasks], lambda t: run(t[0]))
        for copies in self.copies.values():
            copies.merge(self.workers)

    def iterate(self, op: Op, axis: int, start: Value, count: Value) -> None:
        """Emits the loop nest of one task, with the vector axis innermost."""
        b, params, vector = self.b, op.body.params, self.vectors.get(op)
        lanes = [vector.lanes if vector and p is vector.counter else 0 for p in params]
        order = sorted(range(len(params)), key=lanes.__getitem__)
        index: dict[int, Value] = {}

        def nest_from(depth: int, counter: Value | None = None) -> None:
            if counter:
                k = order[depth - 1]
                index[k] = b("add", counter, start) if k == axis else counter
                if lanes[k]:
                    self.lane = b.emit("lane", (counter,), (I64,)).result
            if depth == len(order):
                self.inline(op.body, [index[k] for k in range(len(params))])
                return
            k = order[depth]
            attr = Loop(independent=True, lanes=lanes[k])
            b.loop(
                count if k == axis else self[op.args[k]], (), partial(nest_from, depth + 1), attr
            )

        nest_from(0)
