"""Runs a thread's share of the iterations of a loop, several at a time.

A load takes hundreds of cycles, so a thread first issues the loads of a whole batch of iterations,
and only then computes each iteration.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Op, Value
from undertow.ir.operations import WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR


class Strided(NamedTuple):
    """The iterations `range(first, count, step)` of a loop's body.

    `bind` returns the body's counters, given an iteration and its place in the batch.
    """

    body: Block
    bind: Callable[[Value, int], dict[Value, Value]]
    first: Value
    step: Value
    count: Value  # type: ignore[assignment]

    def loop(self, rewriter: Rewriter, size: int, state: Values) -> Values:
        """Emits a `stride` loop over batches of `size` iterations."""
        b, types = rewriter.b, [v.type for v in state]
        with b.block([Value(t) for t in (self.first.type, *types)], is_loop=True) as block:
            start, *carried = block.params
            block.yields = tuple(self._replace(first=start).batch(rewriter, size, 1, carried))
        args = (self.first, self.count, b("mul", self.step, size), *state)
        return b.emit("stride", args, types, (block,)).results

    def batch(self, rewriter: Rewriter, size: int, certain: int, state: Values) -> Values:
        """Emits `size` iterations as straight-line code. The first `certain` are known to exist."""
        b, body = rewriter.b, self.body
        early = _early_ops(body, len(state)) if size > 1 else []
        late = [op for op in body.ops if op not in early]
        positions = [b("add", self.first, b("mul", self.step, k)) for k in range(size)]
        loaded = []
        for k, position in enumerate(positions):
            # An iteration past the end loads what the last one does, and uses none of it.
            known = self.bind(
                position if k < certain else b("min", position, b("sub", self.count, 1)), k
            )
            rewriter.env.update(known)
            rewriter.run(early)
            loaded.append(known | {op.result: rewriter[op.result] for op in early})

        def finish(known: dict[Value, Value], before: Values) -> Values:
            rewriter.env.update(known)
            rewriter.env.update(zip(body.params[::-1], before[::-1], strict=False))
            rewriter.run(late)
            return rewriter.all(body.yields)

        for k, position in enumerate(positions):
            run = partial(finish, loaded[k], state)
            skip = partial(tuple, state)
            state = run() if k < certain else b.branch(b("lt", position, self.count), run, skip)
        return state


def _early_ops(body: Block, carried: int) -> Sequence[Op]:
    """Returns the loads that can run first in an iteration, with their index arithmetic."""
    # This holds late values, and written arrays.
    late = set(body.params[len(body.params) - carried :])
    early = []
    for op in body.ops:
        inner = [op, *(o for block in op.blocks for o in block.walk())]
        if any(o.code == "check" for o in inner):  # It may be what makes an unchecked load safe.
            break
        is_index = op.code in SCALAR and op.result.dtype.is_integer and SCALAR[op.code].cost < 3
        if (op.code == "load" or is_index) and late.isdisjoint(op.args):
            early.append(op)
        else:
            late.update(op.results, (o.args[0] for o in inner if o.code in WRITES))
    return early
