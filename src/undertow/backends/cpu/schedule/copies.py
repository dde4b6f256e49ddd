"""Allocates, clears and merges the private copies that tasks accumulate into."""

from collections.abc import Sequence

from undertow.backends.cpu.schedule.sharing import GRAIN, TaskCopy
from undertow.backends.cpu.schedule.tasks import each_row, product_of, split
from undertow.backends.private_copies import copy_dtype
from undertow.ir.attributes import Loop
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import TRUE, Value, const
from undertow.ir.scalar import identity


class Copies:
    """The copies for one `TaskCopy`. `array` and `fixed` are its values in the new function."""

    def __init__(
        self, b: Builder, private: TaskCopy, array: Value, fixed: Sequence[Value | None], lanes: int
    ) -> None:
        self.b, self.private, self.array, self.fixed, self.lanes = b, private, array, fixed, lanes
        self.shape = [n for n, index in zip(b.dims(array), fixed, strict=True) if not index]
        dtype = copy_dtype(array, private.kind, private.fixed)
        self.neutral = const(identity(private.kind, dtype), dtype)
        self.size = product_of(b, [*self.shape, const(lanes if private.per_lane else 1)])

    def arranged(self, axes: Values) -> Values:
        """Returns extents or indices in the order of a copy's axes."""
        cut = len(axes) - self.private.planes
        return [*axes[cut:], *axes[:cut]]

    def allocate(self, tasks: Value) -> None:
        self.count = self.b("sub", tasks, int(self.private.first_task_in_place))
        self.all = self.b.alloc(
            self.neutral.dtype, [self.count, *self.arranged(self.shape)], zeroed=False
        )

    def open(self, task: Value) -> None:
        """Sets `target`, at the indices `leading`, to this task's copy, and clears that copy."""
        b, shape, needs_clearing = self.b, self.arranged(self.shape), TRUE
        self.leading: Values = []
        if self.private.first_task_in_place:
            self.target = b.emit("share", (self.array, self.all, task), [self.array.type]).result
            needs_clearing = b("ne", task, 0)
        elif shape and not self.private.per_lane:
            self.target, self.leading = self.all, [task]
        else:
            shape = [*shape, const(self.lanes)] if self.private.per_lane else shape
            self.target = b.alloc(self.neutral.dtype, shape, zeroed=False)

        def clear(row: Sequence[Values]) -> None:
            for index in row:
                b.store(self.target, self.neutral, [*self.leading, *index])

        b.branch(needs_clearing, lambda: each_row(b, shape, self.lanes, clear))

    def accumulate(self, value: Value, index: Values, lane: Value) -> None:
        kept = [i for i, fixed in zip(index, self.fixed, strict=True) if not fixed]
        place = [*self.leading, *self.arranged(kept)]
        if self.private.per_lane:
            place.append(lane)
        value = self.b.cast(value, self.neutral.dtype)
        self.b.accumulate(self.target, value, place, self.private.kind)

    def close(self, task: Value, index: Values = ()) -> None:
        """Moves a copy that was local to the task into `all`."""
        b, kind = self.b, self.private.kind
        if self.shape and not self.private.per_lane:
            return
        if len(index) < len(self.shape):
            b.loop(self.shape[len(index)], (), lambda k: self.close(task, [*index, k]))
            return

        def step(lane: Value, total: Value) -> Values:
            return [b(kind, total, b.load(self.target, [*index, lane]))]

        if self.private.per_lane:
            (total,) = b.loop(const(self.lanes), [self.neutral], step, Loop(lanes=self.lanes))
        else:
            total = b.load(self.target)
        b.store(self.all, total, [task, *index])

    def merge(self, workers: Value) -> None:
        """Accumulates all copies into the array."""
        b, shape, axis = self.b, self.shape, self.private.merge_axis
        if not shape:
            self._merge_row([[]])
            return
        work = b("mul", product_of(b, shape), b("mul", self.count, 32))
        tasks, size = split(b, shape[axis], b("min", b("floordiv", work, GRAIN), workers), 1, 1)

        def replaced(items: Values, item: Value) -> Values:
            return [*items[:axis], item, *items[axis + 1 :]]

        def run(task: Values) -> None:
            start = b("mul", task[0], size)

            def shifted(row: Sequence[Values]) -> None:
                self._merge_row([replaced(index, b("add", index[axis], start)) for index in row])

            length = b("min", size, b("sub", shape[axis], start))
            each_row(b, replaced(shape, length), self.lanes, shifted)

        b.branch(b("lt", 0, self.count), lambda: b.parallel([tasks], run))

    def _merge_row(self, row: Sequence[Values]) -> None:
        b, kind = self.b, self.private.kind

        def step(task: Value, *totals: Value) -> Values:
            parts = [b.load(self.all, [task, *self.arranged(kept)]) for kept in row]
            return [b(kind, total, part) for total, part in zip(totals, parts, strict=True)]

        totals = b.loop(self.count, [self.neutral] * len(row), step)
        for kept, total in zip(row, totals, strict=True):
            self._add(total, kept)

    def _add(self, total: Value, kept: Values) -> None:
        b, rest = self.b, iter(kept)
        index = [fixed or next(rest) for fixed in self.fixed]
        # A fixed index may be out of bounds if the loop never used it.
        changed = b("ne", total, self.neutral) if any(self.fixed) else TRUE
        value = b.cast(total, self.array.dtype)
        b.branch(changed, lambda: b.accumulate(self.array, value, index, self.private.kind))
