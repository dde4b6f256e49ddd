"""Branches and loops in SIMD code. Where lanes disagree, both ways run, each under a mask."""

from collections.abc import Sequence

from undertow.analysis.reductions import reduction_kind
from undertow.backends.cpu.emit.blocks import BlockEmitter
from undertow.backends.cpu.emit.simd import Register, Wide, held
from undertow.backends.cpu.emit.vector_loops import Groups
from undertow.backends.cpu.lanes import diverges, varying_values
from undertow.backends.llvm.text import V, i64, literal, type_of, zero
from undertow.ir.nodes import LOOPS, Block, Const, Op
from undertow.ir.scalar import SCALAR, identity

_WORTH_SKIPPING = 24  # the cost of an arm that pays for testing whether any lane takes it
_WORTH_UNROLLING = 128  # operations, once unrolled


class Control(BlockEmitter):
    def branch(self, op: Op) -> Sequence[Register]:
        out, simd, condition = self.out, self.simd, self[op.args[0]]

        def arm(block: Block) -> list[V]:
            return self.shaped(self.run(block), op.results)

        if not isinstance(condition, Wide):
            merged = out.branch(condition, lambda: arm(op.blocks[0]), lambda: arm(op.blocks[1]))
            return [held(v) for v in merged]

        def masked(block: Block, taken: V) -> list[V]:
            if _is_cheap(block):
                return arm(block)
            mask, unused = (
                simd.narrowed(taken),
                [zero(type_of(r.dtype, simd.lanes)) for r in op.results],
            )
            with simd.under(mask):
                return out.branch(simd.any(mask), lambda: arm(block), lambda: unused)

        def usually(common: Block, rare: Block, is_common: V, is_rare: V) -> list[V]:
            """Lanes are merged only if some take the rare arm."""
            usual, mask = masked(common, is_common), simd.narrowed(is_rare)

            def merged() -> list[V]:
                with simd.under(mask):
                    return [out.select(is_rare, *p) for p in zip(arm(rare), usual, strict=True)]

            return out.branch(simd.negated(simd.any(mask)), lambda: usual, merged, likely=True)

        taken, (then, otherwise) = condition.build(), op.blocks
        if _is_rare(then):
            return [held(v) for v in usually(otherwise, then, simd.negated(taken), taken)]
        if _is_rare(otherwise):
            return [held(v) for v in usually(then, otherwise, taken, simd.negated(taken))]
        arms = masked(op.blocks[0], taken), masked(op.blocks[1], simd.negated(taken))
        return [held(out.select(taken, a, b)) for a, b in zip(*arms, strict=True)]

    def counted(self, op: Op) -> Sequence[Register]:
        out, simd, count = self.out, self.simd, self[op.args[0]]
        params, bounded = op.body.params[1:], _is_bounded(op)
        kinds = (
            [reduction_kind(op, p) for p in params] if op.attr.lanes and not simd.lanes else [None]
        )
        limit = simd.greatest(count)

        def iteration(k: V, *state: V) -> Sequence[V]:
            if not bounded:
                out.spend(i64(1))
            if not isinstance(count, Wide):
                return self.shaped(self.run(op.body, [k, *map(held, state)]), params)
            on = simd.narrowed(out.compare("icmp slt", simd.wide(k), count.build()))
            return self.masked_iteration(op.body, [k, *map(held, state)], on)

        inits = [self[v] for v in op.args[1:]]
        if all(kinds):
            finals = self.across_lanes(op, limit, inits, [kind for kind in kinds if kind], bounded)
        else:
            span = (
                (out.binary("sub", limit, i64(1)), i64(-1), -1)
                if op.attr.reverse
                else (i64(0), limit, 1)
            )
            finals = out.count(*span, self.shaped(inits, params), iteration, _is_tiny(op))
        if bounded and not isinstance(op.args[0], Const):
            out.spend(out.intrinsic("smax", limit, i64(0)))
        return [held(v) for v in finals]

    def across_lanes(
        self, op: Op, count: V, inits: Sequence[Register], kinds: Sequence[str], bounded: bool
    ) -> list[V]:
        """A vector loop. Each lane keeps a part of each reduction, and the parts combine after."""
        simd, lanes, params = self.simd, op.attr.lanes, op.body.params[1:]
        simd.lanes, self.varying = lanes, varying_values(op.body, op.body.params)
        dtypes = [p.dtype for p in params]
        parts = [literal(identity(k, d), d, lanes) for k, d in zip(kinds, dtypes, strict=True)]
        parts = Groups(self, op, count, bounded).run(parts, _is_tiny(op))
        while self.windows:
            self.windows.popitem()[1].flush()
        simd.lanes, simd.span, simd.head, self.varying, totals = 0, None, None, set(), []
        for init, part, kind, dtype in zip(inits, parts, kinds, dtypes, strict=True):
            combine = self.combiner(kind, dtype)
            totals.append(combine(simd.whole(init), simd.reduce(part, kind, dtype, combine)))
        return totals

    def conditional(self, op: Op) -> Sequence[Register]:
        out, simd, body = self.out, self.simd, op.body
        go, params = self[op.args[0]], body.params[1:]
        inits = self.shaped([self[v] for v in op.args[1:]], params)

        def together(k: V, *state: V) -> Sequence[V]:
            out.spend(i64(1))
            again, *following = self.run(body, [k, *map(held, state)])
            return [
                simd.whole(again),
                out.binary("add", k, i64(1)),
                *self.shaped(following, params),
            ]

        def apart(k: V, on: V, counts: V, *state: V) -> Sequence[V]:
            out.spend(i64(1))
            following = self.masked_iteration(body, [k, *map(held, state)], on)
            k = out.binary("add", k, i64(1))
            still = out.binary("and", on, simd.wide(self[body.yields[0]]))
            return [simd.any(still), k, still, out.select(on, simd.wide(k), counts), *following]

        if not diverges(op, self.varying):
            return [held(v) for v in out.loop(simd.whole(go), [i64(0), *inits], together)]
        on = simd.narrowed(simd.wide(go))
        start = [i64(0), on, simd.wide(i64(0)), *inits]
        return [held(v) for v in out.loop(simd.any(on), start, apart)[2:]]


def _is_rare(block: Block) -> bool:
    return any(op.code == "call" for op in block.ops)  # the others have been inlined


def _is_cheap(block: Block) -> bool:
    pure = all(op.code in SCALAR for op in block.ops)
    return pure and sum(SCALAR[op.code].cost for op in block.ops) < _WORTH_SKIPPING


def _is_tiny(loop: Op) -> bool:
    """Whether a `for` is better unrolled."""
    count, ops = loop.args[0], list(loop.body.walk())
    if not isinstance(count, Const) or any(op.code in LOOPS for op in ops):
        return False
    return bool(count.value // (loop.attr.lanes or 1) * len(ops) <= _WORTH_UNROLLING)


def _is_bounded(loop: Op) -> bool:
    """Whether a `for` is innermost and soon over: short, or one pass through an array."""
    moving = {loop.body.params[0]}
    passes = isinstance(loop.args[0], Const) and loop.args[0].value <= 1024
    for op in loop.body.walk():
        if op.code in LOOPS:
            return False
        if op.code in ("add", "sub", "mul", "index") and not moving.isdisjoint(op.args):
            moving.update(op.results)
        is_access = bool(op.reads or op.writes) and op.code != "call" and op in loop.body.ops
        passes |= is_access and not moving.isdisjoint(op.args[1 + (op.code == "store") :])
    return passes
