"""Scheduled, expanded IR to LLVM's text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from undertow.backends.cpu.emit.arrays import ArrayEmitter
from undertow.backends.cpu.emit.avx512 import estimate, ldexp
from undertow.backends.cpu.emit.calls import CallEmitter
from undertow.backends.cpu.emit.control import Control
from undertow.backends.cpu.emit.descriptors import clone
from undertow.backends.cpu.emit.indices import checked
from undertow.backends.cpu.emit.memory import prefetch
from undertow.backends.cpu.emit.simd import Combine, Register, held
from undertow.backends.cpu.layout.caches import LINE
from undertow.backends.cpu.layout.rows import access_of
from undertow.backends.expand import combiner
from undertow.backends.llvm.arithmetic import arithmetic, combining_code, to_word
from undertow.backends.llvm.sites import reported
from undertow.backends.llvm.text import V, i64
from undertow.errors import InternalError
from undertow.ir.nodes import Op
from undertow.ir.scalar import SCALAR
from undertow.ir.types import DType


class Emitter(Control, ArrayEmitter, CallEmitter):
    """Emits one native function."""

    def emit(self, op: Op) -> Sequence[Register]:
        code, simd = op.code, self.simd
        if code == "ldexp":
            x, n = self.shaped([self[a] for a in op.args], [op.result] * 2)
            return [held(ldexp(simd, x, n, op.result.dtype))]
        if code in SCALAR:
            return [
                simd.compute(code, op.args[-1].dtype, [self[a] for a in op.args], op.result.dtype)
            ]
        if access := access_of(op):
            return self.access(op, access)
        match code:
            case "if":
                return self.branch(op)
            case "for":
                return self.counted(op)
            case "while":
                return self.conditional(op)
            case "index":
                return [
                    checked(
                        simd,
                        self[op.args[0]],
                        self[op.args[1]],
                        op.attr,
                        partial(self.require, op=op),
                    )
                ]
            case "dim":
                return [self.array(op.args[0]).shape[op.attr]]
            case "lane":
                return [i64(0)]  # see `access`
            case "estimate":
                return [held(estimate(simd, simd.whole(self[op.args[0]])))]
            case "accumulate_window":
                self.window(op)
            case "skew":
                pass  # the loop has used it
            case "position":
                address = self.out.convert("ptrtoint", self.address(op), "i64")
                return [self.out.binary("udiv", address, i64(op.args[0].dtype.size))]
            case "prefetch":
                prefetch(self.out, self.address(op), 0, op.attr * LINE)
            case "read_ahead":
                self.arrays[op.args[0]] = replace(self.array(op.args[0]), is_far=True)
            case "stream":
                self.stream(op)
            case "share":
                self.share(op)
            case "call" if op.attr.separate:
                self.call_separate(op)
            case "external":
                return self.call_external(op)
            case "call":
                args = [self[a] for a in op.args]
                return [held(v) for v in self.call(op.attr.function, args, is_rare=True)]
            case "alloc" | "tape" | "reserve" | "length":
                return self.scratch(op)
            case "clone":
                self.arrays[op.result] = clone(self.out, self.array(op.args[0]))
            case "check":
                self.require(self[op.args[0]], op)
            case "print":
                simd.each_lane([], lambda lane: self.report("ut_print", op, lane))
            case "parallel":
                self.tasks(op)
            case _:
                raise InternalError(f"the CPU backend cannot emit {op}", op.loc)
        return ()

    def combiner(self, kind: str, dtype: DType) -> Combine:
        if dtype.is_half:
            return lambda a, b: self.call(combiner(kind, dtype), [a, b])[0]
        code = combining_code(kind, dtype)
        return lambda a, b: arithmetic(self.out, code, dtype, [a, b], dtype)

    def require(self, ok: Register, op: Op) -> None:
        failed, lanes = self.simd.failing(ok)

        def fail() -> None:
            self.report("ut_fail", op, self.simd.first(lanes))

        self.out.branch(self.simd.negated(failed), tuple, fail, likely=True)

    def report(self, function: str, op: Op, lane: V) -> Sequence[V]:
        out = self.out
        words = [to_word(out, self.simd.at(self[v], lane), v.dtype) for v in reported(op)]
        status = out.report(function, self.unit.sites.add(op), words)
        (out.leave if function == "ut_fail" else out.require)(status)
        return ()
