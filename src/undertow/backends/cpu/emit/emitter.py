"""Chooses the code for each operation of scheduled, expanded IR."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from undertow.backends.cpu.emit.arrays import ArrayEmitter
from undertow.backends.cpu.emit.avx512 import estimate, ldexp
from undertow.backends.cpu.emit.calls import CallEmitter
from undertow.backends.cpu.emit.control import ControlEmitter
from undertow.backends.cpu.emit.descriptors import clone
from undertow.backends.cpu.emit.memory.access import prefetch
from undertow.backends.cpu.emit.memory.compress import count_lanes
from undertow.backends.cpu.emit.memory.indices import checked_index
from undertow.backends.cpu.emit.memory.slices import copy_slice
from undertow.backends.cpu.emit.simd import Combine, Register, as_register
from undertow.backends.cpu.layout.caches import LINE
from undertow.backends.cpu.layout.rows import access_of
from undertow.backends.expand import combiner
from undertow.backends.llvm.arithmetic import arithmetic, combining_code, to_word
from undertow.backends.llvm.sites import reported
from undertow.backends.llvm.text import Operand, i64
from undertow.errors import InternalError
from undertow.ir.nodes import Op
from undertow.ir.scalar import SCALAR
from undertow.ir.types import DType


class Emitter(ControlEmitter, ArrayEmitter, CallEmitter):
    """Emits one native function."""

    def emit(self, op: Op) -> Sequence[Register]:
        code, simd = op.code, self.simd
        if code == "ldexp":
            x, n = self.conformed([self[a] for a in op.args], [op.result] * 2)
            return [as_register(ldexp(simd, x, n, op.result.dtype))]
        if code in SCALAR:
            args = [self[a] for a in op.args]
            return [simd.compute(code, op.args[-1].dtype, args, op.result.dtype)]
        if access := access_of(op):
            return self.access(op, access)
        match code:
            case "if":
                return self.emit_if(op)
            case "for":
                return self.emit_for(op)
            case "while":
                return self.emit_while(op)
            case "index":
                index, extent = self[op.args[0]], self[op.args[1]]
                return [checked_index(simd, index, extent, op.attr, partial(self.require, op=op))]
            case "dim":
                return [self.array(op.args[0]).shape[op.attr]]
            case "lane":
                return [i64(0)]  # `access` handles the accumulate that uses it.
            case "estimate":
                return [as_register(estimate(simd, simd.as_operand(self[op.args[0]])))]
            case "accumulate_window":
                self.window(op)
            case "append":
                self.append(op)
            case "count_lanes":
                return [count_lanes(self.out, simd.enabled_where(simd.in_lanes(self[op.args[0]])))]
            case "copy_slice":
                copy, array = map(self.array, op.args[:2])
                leading = [self[i] for i in op.args[2:]]
                copy_slice(self.unit, simd, op.attr.action, copy, array, leading)
            case "matrix_product":
                self.matrix_product(op)
            case "skew":
                pass  # `VectorLoop` has already used it.
            case "position":
                address = self.out.convert("ptrtoint", self.address(op), "i64")
                return [self.out.binary("udiv", address, i64(op.args[0].dtype.size))]
            case "prefetch":
                prefetch(self.out, self.address(op), 0, op.attr * LINE)
            case "read_ahead":
                self.arrays[op.args[0]] = replace(self.array(op.args[0]), reads_ahead=True)
            case "share":
                self.share(op)
            case "call" if op.attr.separate:
                self.call_separate(op)
            case "external":
                return self.call_external(op)
            case "call":
                args = [self[a] for a in op.args]
                return [as_register(v) for v in self.call(op.attr.function, args, is_rare=True)]
            case "alloc" | "tape" | "reserve" | "length":
                return self.scratch(op)
            case "clone":
                self.arrays[op.result] = clone(self.out, self.array(op.args[0]))
            case "check":
                self.require(self[op.args[0]], op)
            case "print":
                simd.each_lane([], lambda lane: self.report("ut_print", op, lane))
            case "parallel":
                self.run_tasks(op)
            case _:
                raise InternalError(f"the CPU backend cannot emit {op}", op.loc)
        return ()

    def combiner(self, kind: str, dtype: DType) -> Combine:
        if dtype.is_half:
            return lambda a, b: self.call(combiner(kind, dtype), [a, b])[0]
        code = combining_code(kind, dtype)
        return lambda a, b: arithmetic(self.out, code, dtype, [a, b], dtype)

    def require(self, ok: Register, op: Op) -> None:
        """Fails the launch unless `ok` holds in every enabled lane."""
        failed, lanes = self.simd.failing(ok)

        def fail() -> None:
            self.report("ut_fail", op, self.simd.first(lanes))

        self.out.branch(self.simd.negated(failed), tuple, fail, likely=True)

    def report(self, function: str, op: Op, lane: Operand) -> Sequence[Operand]:
        """Sends Python the values that `op` reports, as they are in one lane."""
        out = self.out
        words = [to_word(out, self.simd.lane_value(self[v], lane), v.dtype) for v in reported(op)]
        status = out.report(function, self.unit.sites.add(op), words)
        (out.leave if function == "ut_fail" else out.require_success)(status)
        return ()
