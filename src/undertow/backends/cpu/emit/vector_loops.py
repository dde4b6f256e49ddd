"""Emits a vector loop as a series of groups, each with as many iterations as there are lanes."""

from collections.abc import Sequence

from undertow.backends.cpu.emit.blocks import BlockEmitter
from undertow.backends.cpu.emit.simd import as_register
from undertow.backends.cpu.emit.software_pipeline import EarlyPart, early_part
from undertow.backends.llvm.text import Operand, i32, i64
from undertow.ir.nodes import Block, Op

# A body of at most this many operations gets an unmasked copy beside its masked one.
_WORTH_REPEATING = 120


class VectorLoop:
    """Each method takes a group's first iteration `k` and the state that the loop carries."""

    def __init__(self, emitter: BlockEmitter, loop: Op, count: Operand, is_bounded: bool) -> None:
        self.emitter, self.out, self.simd = emitter, emitter.out, emitter.simd
        self.loop, self.count, self.is_bounded = loop, count, is_bounded
        self.lanes = i64(loop.attr.lanes)
        skews = (
            self.simd.as_operand(emitter[op.args[0]]) for op in loop.body.ops if op.code == "skew"
        )
        self.skew = next(skews, None)
        # This is the last `k` at which a full group fits.
        self.last = self.out.binary("sub", self.out.intrinsic("smax", count, i64(0)), self.lanes)

    def run(self, state: Sequence[Operand], unroll: bool) -> list[Operand]:
        out, loop = self.out, self.loop
        first = out.binary("sub", i64(0), self.skew) if self.skew else i64(0)
        if sum(1 for _ in loop.body.walk()) > _WORTH_REPEATING:
            return out.counted_loop(first, self.count, loop.attr.lanes, state, self._partial_group)
        if self.skew:
            return out.loop(Operand("i1", "true"), [first, *state], self._full_then_partial)[1:]
        return self._full_then_partial(first, *state, unroll=unroll)[2:]

    def _group(
        self, k: Operand, state: Sequence[Operand], enabled: Operand | None
    ) -> list[Operand]:
        if not self.is_bounded:
            self.out.count_iterations(self.lanes)
        args = [self.simd.ramp(k, 1), *map(as_register, state)]
        return self.emitter.masked_iteration(self.loop.body, args, enabled)

    def _partial_group(self, k: Operand, *state: Operand) -> list[Operand]:
        out, simd = self.out, self.simd
        start = out.convert("trunc", out.intrinsic("smin", k, i64(0)), "i32")
        stop = out.intrinsic("smin", out.binary("sub", self.count, k), self.lanes)
        simd.span = (
            out.binary("sub", i32(0), start) if self.skew else i32(0),
            out.convert("trunc", stop, "i32"),
        )
        enabled = simd.between(*simd.span)
        simd.head = None if self.skew else (enabled, simd.span[1])
        return self._group(k, state, enabled)

    def _full_group(self, k: Operand, *state: Operand) -> list[Operand]:
        following, k = self._group(k, state, None), self.out.binary("add nsw", k, self.lanes)
        return [self.out.compare("icmp sle", k, self.last), k, *following]

    def _full_then_partial(
        self, k: Operand, *state: Operand, unroll: bool = False
    ) -> list[Operand]:
        """Emits the full groups from `k` on, if there are any, and then one partial group."""
        out, start = self.out, [k, *state]
        tests = (out.compare("icmp sle", *pair) for pair in ((i64(0), k), (k, self.last)))
        fits = out.binary("and", *tests)
        if early := early_part(self.loop, self.emitter.varying):
            k, *rest = out.branch(fits, lambda: self._pipelined(early, *start), lambda: start)
        else:
            k, *rest = out.loop(fits, start, self._full_group, unroll)
        more = out.compare("icmp slt", k, self.count)
        rest = out.branch(more, lambda: self._partial_group(k, *rest), lambda: rest)
        following = out.binary("add nsw", k, self.lanes)
        return [out.compare("icmp slt", following, self.count), following, *rest]

    def _pipelined(self, early: EarlyPart, k: Operand, *state: Operand) -> list[Operand]:
        """Emits one or more full groups as a software pipeline. See `software_pipeline`."""
        out, emitter, carried = self.out, self.emitter, len(state)

        def ahead(k: Operand) -> list[Operand]:
            emitter.run(Block(self.loop.body.params[:1], early.ops), [self.simd.ramp(k, 1)])
            return [self.simd.as_vector(emitter[v]) for v in early.values]

        def group(k: Operand, *values: Operand) -> list[Operand]:
            coming = ahead(out.intrinsic("smin", out.binary("add nsw", k, self.lanes), self.last))
            emitter.precomputed = dict(
                zip(early.values, map(as_register, values[carried:]), strict=True)
            )
            following = self._full_group(k, *values[:carried])
            emitter.precomputed = {}
            return [*following, *coming]

        return out.loop(Operand("i1", "true"), [k, *state, *ahead(k)], group)[: 1 + carried]
