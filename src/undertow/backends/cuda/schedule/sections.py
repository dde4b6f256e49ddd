"""Divides a kernel between the host and the device.

The host keeps the control flow around parallel loops, allocation, and arithmetic on what it knows.
Each run of serial code that touches memory becomes a section: a parallel loop of one iteration.

    g = seed[()]                    for _ in parallel(1):
    seed[()] = 0                        cell[()] = seed[()]
    if g > 0:               ->          seed[()] = 0
        for i in parallel(n):       if fetch(cell) > 0:
            x[i] += g                   for i in parallel(n):
                                            x[i] += cell[()]

A value leaves its section in a cell, which is an array of rank 0. `fetch(cell)` brings it to the
host. That makes the host wait for the device, so it is done only for conditions, extents, and the
values that a loop on the host carries.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from undertow.analysis.effects import is_observable
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, Block, Function, Op, Value, free_values, is_separate_call
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.verify import compiler_pass

_MANAGEMENT = ("alloc", "tape", "reserve", "dim")


@compiler_pass
def split_sections(function: Function) -> Function:
    """Returns a function in which only parallel loops access arrays."""
    return _Splitter(function).function(function)


def _is_call(op: Op) -> bool:
    return op.code == "external" or is_separate_call(op)


def _is_host_region(op: Op) -> bool:
    """Returns whether `op` is a call that the host makes, or contains one or a parallel loop."""
    return op.code != "parallel" and any(x.code == "parallel" or _is_call(x) for x in op.walk())


def _inputs(op: Op) -> list[Value]:
    return [*op.args, *free_values(op)]


class _Splitter(Rewriter):
    """A value of the old function is in `env` if the host has it at the point being built."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        ops = list(function.body.walk())
        self.order = {op: k for k, op in enumerate(ops)}
        self.constant = set(function.params) - {array for op in ops for array in op.writes}
        self.users: dict[Value, set[Op | Block]] = defaultdict(set)
        self.find_users(function.body)
        self.pending: list[Op] = []  # These operations form the open section.
        self.open: set[Value] = set()  # These are its results.
        self.cells: dict[Value, Value] = {}  # These hold the results of closed sections.
        self.lazy: dict[Value, Op] = {}  # Each user computes these values again for itself.

    def find_users(self, block: Block) -> None:
        for op in block.ops:
            is_host = _is_host_region(op)
            for value in op.args if is_host else _inputs(op):
                self.users[value].add(op)
            for nested in op.blocks if is_host else ():
                self.find_users(nested)
        for value in block.yields:
            self.users[value].add(block)

    def is_remote(self, value: Value) -> bool:
        on_device = value in self.open or value in self.cells or value in self.lazy
        return on_device and value not in self.env

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        outer = set(self.env)
        self.env.update(zip(block.params, args, strict=True))
        for op in block.ops:
            self.b.loc = op.loc or self.b.loc
            self.place(op)
        self.fetch(block.yields)
        self.close()
        results = self.all(block.yields)
        for value in self.env.keys() - outer:
            del self.env[value]
        return results

    def place(self, op: Op) -> None:
        if op.code in _MANAGEMENT or _is_host_region(op):
            self.fetch(arg for arg in op.args if not arg.is_array)
            if op.code not in _MANAGEMENT:
                self.close()
            self.env.update(zip(op.results, self.copy(op), strict=True))
        elif op.code == "parallel":
            self.fetch(op.args)
            self.close()
            self.b.parallel(
                self.all(op.args), lambda i: self.on_device(free_values(op)).inline(op.body, i)
            )
        elif not self.needs_device(op):
            self.env.update(zip(op.results, self.on_device(_inputs(op)).copy(op), strict=True))
        elif self.is_repeatable(op) and self.open.isdisjoint(op.args):
            self.lazy[op.result] = op
        else:
            self.pending.append(op)
            self.open.update(op.results)

    def needs_device(self, op: Op) -> bool:
        ops = list(op.walk())
        if any(v.is_array for o in ops if o.code != "dim" for v in (*o.args, *o.results)):
            return True
        # An error or a print may not overtake those of the open section.
        waits = bool(self.pending) and any(map(is_observable, ops))
        return waits or any(map(self.is_remote, _inputs(op)))

    def is_repeatable(self, op: Op) -> bool:
        return op.code in SCALAR or (op.code == "load" and op.args[0] in self.constant)

    def on_device(self, values: Iterable[Value]) -> Rewriter:
        """Returns a rewriter that knows `values`. It loads or recomputes those on the device."""
        rewriter, again = Rewriter(self.b), set()
        work = list(values)
        while work:
            value = work.pop()
            if not self.is_remote(value):
                rewriter.env[value] = self[value]
            elif value in self.cells and value not in rewriter.env:
                rewriter.env[value] = self.b.load(self.cells[value])
            elif value in self.lazy and self.lazy[value] not in again:
                again.add(self.lazy[value])
                work += self.lazy[value].args
        rewriter.run(sorted(again, key=self.order.__getitem__))
        return rewriter

    def close(self, wanted: Sequence[Value] = ()) -> dict[Value, Value]:
        """Launches the open section, which also leaves the lazy values `wanted` in cells."""
        b, ops, inside = self.b, self.pending, set(self.pending)
        if not ops and not wanted:
            return {}
        leaving = [r for op in ops for r in op.results if not self.users[r] <= inside]
        cells = {v: b.alloc(v.dtype, zeroed=False) for v in (*leaving, *wanted)}

        def section(_: Values) -> None:
            inputs = [v for op in ops for v in _inputs(op) if v not in self.open]
            rewriter = self.on_device([*inputs, *wanted])
            rewriter.run(ops)
            for value, cell in cells.items():
                b.store(cell, rewriter[value])

        b.parallel([ONE], section)
        self.cells.update((value, cells[value]) for value in leaving)
        self.pending, self.open = [], set()
        return cells

    def fetch(self, values: Iterable[Value]) -> None:
        """Brings to the host those of `values` that are on the device."""
        remote = [value for value in dict.fromkeys(values) if self.is_remote(value)]
        if remote:
            fresh = self.close([value for value in remote if value in self.lazy])
            for value in remote:
                cell = fresh.get(value) or self.cells[value]
                self.env[value] = self.b.emit("fetch", (cell,), (value.type,), attr=True).result
