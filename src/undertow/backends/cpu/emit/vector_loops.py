"""A vector loop, as groups of as many iterations as there are lanes."""

from collections.abc import Sequence

from undertow.backends.cpu.emit.blocks import BlockEmitter
from undertow.backends.cpu.emit.simd import held
from undertow.backends.cpu.emit.software_pipeline import Early, early_part
from undertow.backends.llvm.text import V, i32, i64
from undertow.ir.nodes import Block, Op

_WORTH_REPEATING = 120  # operations in a loop that gets an unmasked copy beside its masked tail


class Groups:
    """Each method takes a group's first iteration `k`, and the state that the loop carries."""

    def __init__(self, emitter: BlockEmitter, loop: Op, count: V, is_bounded: bool) -> None:
        self.emitter, self.out, self.simd = emitter, emitter.out, emitter.simd
        self.loop, self.count, self.is_bounded = loop, count, is_bounded
        self.lanes = i64(loop.attr.lanes)
        skews = (self.simd.whole(emitter[op.args[0]]) for op in loop.body.ops if op.code == "skew")
        self.skew = next(skews, None)
        # The last `k` at which a whole group fits.
        self.last = self.out.binary("sub", self.out.intrinsic("smax", count, i64(0)), self.lanes)

    def run(self, state: Sequence[V], is_tiny: bool) -> list[V]:
        out, loop = self.out, self.loop
        first = out.binary("sub", i64(0), self.skew) if self.skew else i64(0)
        if sum(1 for _ in loop.body.walk()) > _WORTH_REPEATING:
            return out.count(first, self.count, loop.attr.lanes, state, self._partial)
        if self.skew:
            return out.loop(V("i1", "true"), [first, *state], self._stretch)[1:]
        return self._stretch(first, *state, unroll=is_tiny)[2:]

    def _group(self, k: V, state: Sequence[V], on: V | None) -> list[V]:
        if not self.is_bounded:
            self.out.spend(self.lanes)
        args = [self.simd.ramp(k, 1), *map(held, state)]
        return self.emitter.masked_iteration(self.loop.body, args, on)

    def _partial(self, k: V, *state: V) -> list[V]:
        out, simd = self.out, self.simd
        start = out.convert("trunc", out.intrinsic("smin", k, i64(0)), "i32")
        stop = out.intrinsic("smin", out.binary("sub", self.count, k), self.lanes)
        simd.span = (
            out.binary("sub", i32(0), start) if self.skew else i32(0),
            out.convert("trunc", stop, "i32"),
        )
        on = simd.between(*simd.span)
        simd.head = None if self.skew else (on, simd.span[1])
        return self._group(k, state, on)

    def _whole(self, k: V, *state: V) -> list[V]:
        following, k = self._group(k, state, None), self.out.binary("add nsw", k, self.lanes)
        return [self.out.compare("icmp sle", k, self.last), k, *following]

    def _stretch(self, k: V, *state: V, unroll: bool = False) -> list[V]:
        """The whole groups from `k` on, if any, and then one partial group."""
        out, start = self.out, [k, *state]
        tests = (out.compare("icmp sle", *pair) for pair in ((i64(0), k), (k, self.last)))
        fits = out.binary("and", *tests)
        if early := early_part(self.loop, self.emitter.varying):
            k, *rest = out.branch(fits, lambda: self._overlapped(early, *start), lambda: start)
        else:
            k, *rest = out.loop(fits, start, self._whole, unroll)
        more = out.compare("icmp slt", k, self.count)
        rest = out.branch(more, lambda: self._partial(k, *rest), lambda: rest)
        following = out.binary("add nsw", k, self.lanes)
        return [out.compare("icmp slt", following, self.count), following, *rest]

    def _overlapped(self, early: Early, k: V, *state: V) -> list[V]:
        """Whole groups, of which there is at least one. See `software_pipeline`."""
        out, emitter, carried = self.out, self.emitter, len(state)

        def ahead(k: V) -> list[V]:
            emitter.run(Block(self.loop.body.params[:1], early.ops), [self.simd.ramp(k, 1)])
            return [self.simd.wide(emitter[v]) for v in early.values]

        def group(k: V, *values: V) -> list[V]:
            coming = ahead(out.intrinsic("smin", out.binary("add nsw", k, self.lanes), self.last))
            emitter.given = dict(zip(early.values, map(held, values[carried:]), strict=True))
            following = self._whole(k, *values[:carried])
            emitter.given = {}
            return [*following, *coming]

        return out.loop(V("i1", "true"), [k, *state, *ahead(k)], group)[: 1 + carried]
