"""Rewrites active `mul`, `min` and `max` accumulates so that only `add` is left to differentiate.

A product becomes a load, a multiply and a store; if iterations can collide, their loop runs in
order. The derivative is then a prefix product times a suffix product, which is exact with any
number of zeros, to any order, and never divides.

An extremum gives equal shares to all tied operands. Where the operands of a parallel loop can be
logged in arrays of known shape, further parallel loops over the log find the winner, count the
ties and add up the shares. Elsewhere the loop runs in order and keeps a running mean of the ties.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import Nest, counters, extents
from undertow.autodiff.partials import mark_singular
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, TRUE, ZERO, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import BOOL, I64
from undertow.ir.verify import compiler_pass
from undertow.passes.serialise import serialise


@compiler_pass
def expand_nonlinear_accumulates(function: Function, active: set[Value]) -> Function:
    updates = [op for op in function.body.walk() if _is_nonlinear(op) and op.args[0] in active]
    if not updates:
        return function
    dependence = Dependence(function.body)
    expander = _Expander(dependence.nest)
    for op in updates:
        shared = [
            loop
            for loop in dependence.nest.loops(op, op.args[0])
            if loop.code == "parallel" and not dependence.is_owned(op, loop)
        ]
        if op.attr != "mul" and shared and _can_log(dependence.nest, op.args[0], shared[0]):
            expander.logged.setdefault(shared[0], {})[op.args[0]] = op.attr
        else:
            expander.in_order.add(op)
            expander.serial.update(shared)
    result = expander.function(function)
    return serialise(result, expander.serial.__contains__, Loop())


def _is_nonlinear(op: Op) -> bool:
    return op.code == "accumulate" and op.attr != "add"


def _can_log(nest: Nest, array: Value, loop: Op) -> bool:
    """Whether the operands for `array` can be logged in `loop`, and are worth logging.

    Applying a log passes over the whole array, each time that the loop has run.
    """
    uses, around = nest.uses_in(array, loop), nest.loops(loop, array)
    if any(outer.code == "parallel" for outer in around):
        return False  # The rest of the array belongs to other iterations.
    if around and any(nest.is_invariant(i, loop) for op in uses for i in op.indices):
        return False  # Each run updates one row, so whole passes would take quadratic time.
    return all(
        op.code == "accumulate"
        and op.attr == uses[0].attr
        and all(
            inner.code != "while" and not any(nest.is_defined_in(n, loop) for n in extents(inner))
            for inner in _loops_from(nest, op, loop)
        )
        for op in uses
    )


def _loops_from(nest: Nest, op: Op, outermost: Op) -> list[Op]:
    loops = nest.loops(op)
    return loops[loops.index(outermost) :]


class _Log(NamedTuple):
    """The operands of one accumulate, in arrays that have an element for each iteration."""

    counters: list[Value]  # These are values of the old function.
    shape: list[Value]
    ran: Value | None  # It says which iterations accumulated, and is None if all do.
    operands: list[Value]  # They are the value and the index. An invariant one is a number.


class _Expander(Rewriter):
    def __init__(self, nest: Nest) -> None:
        super().__init__()
        self.nest = nest
        # It gives the kind of each array that a loop logs.
        self.logged: dict[Op, dict[Value, str]] = {}
        self.in_order: set[Op] = set()
        self.serial: set[Op] = set()
        self.logs: dict[Op, _Log] = {}
        # Each accumulate has an array of counts, and the axes that index it.
        self.ties: dict[Op, tuple[Value, list[int]]] = {}

    def visit(self, op: Op) -> Values:
        if op in self.logs:
            return self.record(op)
        if op in self.in_order:
            return self.update(op)
        if not op.blocks or op.code == "if":
            return self.copy(op)
        self.count_ties(op)
        arrays = self.logged.get(op, {})
        uses = {array: self.nest.uses_in(array, op) for array in arrays}
        self.logs.update({use: self.new_log(use, op) for group in uses.values() for use in group})
        results = self.copy(op)
        if op in self.serial:
            self.serial.add(self.b.last)
        for array, kind in arrays.items():
            self.apply_logs(self[array], kind, [self.logs[use] for use in uses[array]])
        return results

    def count_ties(self, loop: Op) -> None:
        """Allocates tie counts for each min or max whose array `loop` writes in no other way."""
        nest, b = self.nest, self.b
        for op in loop.body.walk():
            if op not in self.in_order or op.attr == "mul" or op in self.ties:
                continue
            array = op.args[0]
            writes = [use for use in nest.uses_in(array, loop) if array in use.writes]
            if nest.is_defined_in(array, loop) or any(w.attr != op.attr for w in writes):
                continue
            axes = [
                axis
                for axis, i in enumerate(op.indices)
                if not nest.is_invariant(i, loop) or any(w.indices[axis] is not i for w in writes)
            ]
            counts = b.alloc(I64, [b.dim(self[array], axis) for axis in axes])
            self.ties.update(dict.fromkeys(writes, (counts, axes)))

    def update(self, op: Op) -> Values:
        """Builds an accumulate of a serial loop as a load and a store."""
        b = self.b
        array, value, *index = self.all(op.args)
        old = b.load(array, index)
        new = b(op.attr, old, value)
        if op in self.ties:
            counts, axes = self.ties[op]
            cell = [index[axis] for axis in axes]
            earlier, tied = b.load(counts, cell), b("eq", old, value)
            kept = b("select", b("eq", new, old), earlier, 0)
            b.store(counts, b("select", tied, b("add", earlier, 1), kept), cell)
            share = b("div", 1, b.cast(b("add", earlier, 2), old.dtype))
            share = mark_singular(b, share, const(0, old.dtype), f"a tie in `{op.attr}`")
            mean = b("add", b("mul", old, b("sub", 1, share)), b("mul", value, share))
            new = b("select", tied, b("graft", old, mean), new)
        b.store(array, new, index)
        return ()

    def new_log(self, op: Op, loop: Op) -> _Log:
        b, nest = self.b, self.nest
        loops = _loops_from(nest, op, loop)
        shape = [b("max", self[n], 0) for inner in loops for n in extents(inner)]
        operands = [
            b.alloc(v.dtype, shape, zeroed=False) if nest.is_defined_in(v, loop) else self[v]
            for v in op.args[1:]
        ]
        ran = None if nest.is_unconditional(op, loop) else b.alloc(BOOL, shape)
        return _Log([k for inner in loops for k in counters(inner)], shape, ran, operands)

    def record(self, op: Op) -> Values:
        """Builds the stores that log the operands of an accumulate."""
        log = self.logs[op]
        iteration = self.all(log.counters)
        for column, value in zip([log.ran, *log.operands], [TRUE, *op.args[1:]], strict=True):
            if column and column.is_array:
                self.b.store(column, self[value], iteration)
        return ()

    def for_each_entry(self, logs: list[_Log], body: Callable[[Value, Values], object]) -> None:
        b = self.b

        def entry(log: _Log, iteration: Values) -> None:
            def run() -> None:
                value, *index = [b.load(v, iteration) if v.is_array else v for v in log.operands]
                body(value, index)

            b.branch(b.load(log.ran, iteration) if log.ran else TRUE, run)

        for log in logs:
            b.parallel(log.shape, partial(entry, log))

    def apply_logs(self, array: Value, kind: str, logs: list[_Log]) -> None:
        """Builds the loops that find each winner, count its ties and share the derivative."""
        b, shape, zero = self.b, self.b.dims(array), const(0, array.dtype)
        best, counts = b.alloc(array.dtype, shape, False), b.alloc(I64, shape, False)
        point = f"a tie in `{kind}`"

        def wins(value: Value, index: Values) -> Value:
            return b("eq", value, b.load(best, index))

        def count(value: Value, index: Values) -> Value:
            return b("select", wins(value, index), ONE, ZERO)

        def share(value: Value, index: Values) -> Value:
            ties = b.cast(b("max", b.load(counts, index), 1), value.dtype)
            ties = mark_singular(b, ties, b.cast(b("eq", ties, 1), ties.dtype), point)
            return b("select", wins(value, index), b("div", value, ties), zero)

        def restart(i: Values) -> None:
            b.store(array, b("graft", b.load(best, i), share(b.load(array, i), i)), i)

        def add_share(value: Value, i: Values) -> None:  # Adding -0.0 changes no value.
            part = b("graft", -0.0, share(value, i))
            b.branch(wins(value, i), lambda: b.accumulate(array, part, i))

        b.parallel(shape, lambda i: b.store(best, b("detach", b.load(array, i)), i))
        self.for_each_entry(logs, lambda v, i: b.accumulate(best, b("detach", v), i, kind))
        b.parallel(shape, lambda i: b.store(counts, count(b.load(array, i), i), i))
        self.for_each_entry(logs, lambda v, i: b.accumulate(counts, count(v, i), i))
        b.parallel(shape, restart)
        self.for_each_entry(logs, add_share)
