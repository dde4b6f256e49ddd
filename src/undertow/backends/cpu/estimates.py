"""`rsqrt` from AVX-512's estimate, which is several times faster than a root and a division.

The estimate has 14 bits, subnormal arguments included, and is the same at every vector width. One
step of Newton's method brings it within 2 ulp.
"""

from undertow.backends.cpu.simd import Simd
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import V, i32, vector, zero
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F32


def use_estimates(function: Function, machine: Machine) -> Function:
    if "+avx512vl" in machine.features.split(",") and any(map(_suits, function.body.walk())):
        return _Estimator().function(function)
    return function


def _suits(op: Op) -> bool:
    return op.code == "rsqrt" and op.result.dtype is F32


class _Estimator(Rewriter):
    def visit(self, op: Op) -> Values:
        if not _suits(op):
            return self.copy(op)
        b, x = self.b, self[op.args[0]]
        y = b.emit("estimate", (x,), (F32,)).result
        error = b("fma", b("neg", b("mul", x, y)), y, 1)
        better = b("fma", b("mul", y, 0.5), error, y)
        return (b("select", b("eq", error, error), better, y),)  # exact already at 0 and infinity


def estimate(simd: Simd, x: V) -> V:
    out = simd.out
    if not x.lanes:
        return out.extract(estimate(simd, out.splat(x, 4)), i32(0))
    lanes = min(max(x.lanes, 4), 16)
    type, name = vector("float", lanes), f"llvm.x86.avx512.rsqrt14.ps.{32 * lanes}"
    on = V(f"i{max(lanes, 8)}", "-1")
    parts = (
        out.shuffle(x, None, [(first + k) % x.lanes for k in range(lanes)])
        for first in range(0, x.lanes, lanes)
    )
    whole = simd.concatenate([out.call(type, name, part, zero(type), on) for part in parts])
    return out.shuffle(whole, None, range(x.lanes))
