"""Emits branches and loops in SIMD code. Where lanes disagree, each arm runs under a mask."""

from collections.abc import Sequence

from undertow.analysis.reductions import reduction_kind
from undertow.backends.cpu.emit.blocks import BlockEmitter
from undertow.backends.cpu.emit.simd import Register, Varying, as_register
from undertow.backends.cpu.emit.vector_loops import VectorLoop
from undertow.backends.cpu.lanes import diverges, varying_values
from undertow.backends.cpu.layout.rows import access_of
from undertow.backends.cpu.schedule.compaction import shared_counts
from undertow.backends.llvm.text import Operand, i64, literal, type_of, zero
from undertow.ir.nodes import Block, Const, Op
from undertow.ir.operations import LOOPS
from undertow.ir.scalar import SCALAR, identity

_COUNT = "count"  # All lanes share a carried variable of this kind. It is no reduction.
_WORTH_SKIPPING = 24  # An arm of this cost is skipped if no lane takes it.
_MOST_TRIPS_WITHOUT_POLLING = 1024
_WORTH_UNROLLING = 128  # A loop is unrolled if that gives at most this many operations.
_MOST_UNROLLED_ACCESSES = 48  # With more, a vector loop's gathers have no code for each lane.


class ControlEmitter(BlockEmitter):
    def emit_if(self, op: Op) -> Sequence[Register]:
        out, simd, condition = self.out, self.simd, self[op.args[0]]

        def arm(block: Block) -> list[Operand]:
            return self.conformed(self.run(block), op.results)

        if not isinstance(condition, Varying):
            merged = out.branch(condition, lambda: arm(op.blocks[0]), lambda: arm(op.blocks[1]))
            return [as_register(v) for v in merged]

        def masked(block: Block, taken: Operand) -> list[Operand]:
            if _is_cheap(block):
                return arm(block)
            mask = simd.enabled_where(taken)
            unused = [zero(type_of(r.dtype, simd.lanes)) for r in op.results]
            with simd.with_mask(mask):
                return out.branch(simd.any(mask), lambda: arm(block), lambda: unused)

        def with_rare_arm(
            common: Block, rare: Block, is_common: Operand, is_rare: Operand
        ) -> list[Operand]:
            """Emits both arms, but merges their lanes only if some lane takes the rare one."""
            usual, mask = masked(common, is_common), simd.enabled_where(is_rare)

            def merged() -> list[Operand]:
                with simd.with_mask(mask):
                    return [out.select(is_rare, *p) for p in zip(arm(rare), usual, strict=True)]

            return out.branch(simd.negated(simd.any(mask)), lambda: usual, merged, likely=True)

        taken, (then, otherwise) = condition.build(), op.blocks
        if _is_rare(then):
            return [
                as_register(v) for v in with_rare_arm(otherwise, then, simd.negated(taken), taken)
            ]
        if _is_rare(otherwise):
            return [
                as_register(v) for v in with_rare_arm(then, otherwise, taken, simd.negated(taken))
            ]
        arms = masked(op.blocks[0], taken), masked(op.blocks[1], simd.negated(taken))
        return [as_register(out.select(taken, a, b)) for a, b in zip(*arms, strict=True)]

    def emit_for(self, op: Op) -> Sequence[Register]:
        out, simd, count = self.out, self.simd, self[op.args[0]]
        params, bounded = op.body.params[1:], _is_bounded(op)
        counts = shared_counts(op) if op.attr.lanes else set()
        kinds = [_COUNT if p in counts else reduction_kind(op, p) for p in params if op.attr.lanes]
        is_vector_loop = op.attr.lanes and not simd.lanes and all(kinds)
        limit = simd.greatest(count)

        def iteration(k: Operand, *state: Operand) -> Sequence[Operand]:
            if not bounded:
                out.count_iterations(i64(1))
            if not isinstance(count, Varying):
                return self.conformed(self.run(op.body, [k, *map(as_register, state)]), params)
            enabled = simd.enabled_where(out.compare("icmp slt", simd.as_vector(k), count.build()))
            return self.masked_iteration(op.body, [k, *map(as_register, state)], enabled)

        inits = [self[v] for v in op.args[1:]]
        if is_vector_loop:
            finals = self.vector_loop(op, limit, inits, [kind for kind in kinds if kind], bounded)
        else:
            span = i64(0), limit, 1
            if op.attr.reverse:
                span = out.binary("sub", limit, i64(1)), i64(-1), -1
            finals = out.counted_loop(
                *span, self.conformed(inits, params), iteration, _is_worth_unrolling(op)
            )
        if bounded and not isinstance(op.args[0], Const):
            out.count_iterations(out.intrinsic("smax", limit, i64(0)))
        return [as_register(v) for v in finals]

    def vector_loop(
        self, op: Op, count: Operand, inits: Sequence[Register], kinds: Sequence[str], bounded: bool
    ) -> list[Operand]:
        """Emits a vector loop. The lanes keep partial reductions, and combine them at the end."""
        simd, lanes, params = self.simd, op.attr.lanes, op.body.params[1:]
        simd.lanes = lanes
        self.varying = varying_values(op.body, set(op.body.params) - shared_counts(op))
        simd.is_compact = sum(map(bool, map(access_of, op.body.walk()))) > _MOST_UNROLLED_ACCESSES
        dtypes = [p.dtype for p in params]
        parts = [
            simd.as_operand(init) if kind == _COUNT else literal(identity(kind, d), d, lanes)
            for init, kind, d in zip(inits, kinds, dtypes, strict=True)
        ]
        parts = VectorLoop(self, op, count, bounded).run(parts, _is_worth_unrolling(op))
        while self.windows:
            self.windows.popitem()[1].flush()
        simd.lanes, simd.span, simd.head = 0, None, None
        self.varying, totals = set(), []
        for init, part, kind, dtype in zip(inits, parts, kinds, dtypes, strict=True):
            if kind != _COUNT:
                combine = self.combiner(kind, dtype)
                part = combine(simd.as_operand(init), simd.reduce(part, kind, dtype, combine))
            totals.append(part)
        return totals

    def emit_while(self, op: Op) -> Sequence[Register]:
        out, simd, body = self.out, self.simd, op.body
        go, params = self[op.args[0]], body.params[1:]
        inits = self.conformed([self[v] for v in op.args[1:]], params)

        def uniform_iteration(k: Operand, *state: Operand) -> Sequence[Operand]:
            out.count_iterations(i64(1))
            again, *following = self.run(body, [k, *map(as_register, state)])
            return [
                simd.as_operand(again),
                out.binary("add", k, i64(1)),
                *self.conformed(following, params),
            ]

        def divergent_iteration(
            k: Operand, enabled: Operand, counts: Operand, *state: Operand
        ) -> Sequence[Operand]:
            out.count_iterations(i64(1))
            following = self.masked_iteration(body, [k, *map(as_register, state)], enabled)
            k = out.binary("add", k, i64(1))
            still = out.binary("and", enabled, simd.as_vector(self[body.yields[0]]))
            return [
                simd.any(still),
                k,
                still,
                out.select(enabled, simd.as_vector(k), counts),
                *following,
            ]

        if not diverges(op, self.varying):
            return [
                as_register(v)
                for v in out.loop(simd.as_operand(go), [i64(0), *inits], uniform_iteration)
            ]
        enabled = simd.enabled_where(simd.as_vector(go))
        start = [i64(0), enabled, simd.as_vector(i64(0)), *inits]
        return [as_register(v) for v in out.loop(simd.any(enabled), start, divergent_iteration)[2:]]


def _is_rare(block: Block) -> bool:
    return any(op.code == "call" for op in block.ops)  # Every call but a rare one is inlined.


def _is_cheap(block: Block) -> bool:
    pure = all(op.code in SCALAR for op in block.ops)
    return pure and sum(SCALAR[op.code].cost for op in block.ops) < _WORTH_SKIPPING


def _is_worth_unrolling(loop: Op) -> bool:
    """Returns whether a `for` is worth unrolling."""
    count, ops = loop.args[0], list(loop.body.walk())
    if not isinstance(count, Const) or any(op.code in LOOPS for op in ops):
        return False
    return bool(count.value // (loop.attr.lanes or 1) * len(ops) <= _WORTH_UNROLLING)


def _is_bounded(loop: Op) -> bool:
    """Returns whether a `for` ends soon enough to need no polling.

    That holds for an innermost loop that is short, or that passes once through an array.
    """
    moving = {loop.body.params[0]}
    ends_soon = (
        isinstance(loop.args[0], Const) and loop.args[0].value <= _MOST_TRIPS_WITHOUT_POLLING
    )
    for op in loop.body.walk():
        if op.code in LOOPS:
            return False
        if op.code in ("add", "sub", "mul", "index") and not moving.isdisjoint(op.args):
            moving.update(op.results)
        is_access = bool(op.reads or op.writes) and op.code not in ("call", "append")
        if is_access and not moving.isdisjoint(op.args[1 + (op.code == "store") :]):
            ends_soon = ends_soon or op in loop.body.ops
    return ends_soon
