"""Two instructions of AVX-512 that LLVM does not choose by itself.

`rsqrt` comes from an estimate, which is several times faster than a root and a division. It has 14
bits, subnormal arguments included, and is the same at every vector width. One step of Newton's
method brings it within 2 ulp. `ldexp` ends `exp`, and gives the same bits as its expansion.
"""

import numpy as np

from undertow.backends.cpu.emit.simd import Simd
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import V, i32, literal, vector, zero
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F32, DType
from undertow.ir.verify import compiler_pass


def has_avx512(machine: Machine) -> bool:
    return "+avx512vl" in machine.features.split(",")


@compiler_pass
def use_estimates(function: Function, machine: Machine) -> Function:
    if has_avx512(machine) and any(map(_suits, function.body.walk())):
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
    return _by_register(simd, "rsqrt14", [x], rounds=False)


def ldexp(simd: Simd, x: V, n: V, dtype: DType) -> V:
    """The lowest `n` gives zero outright, since an underflow is slow on some processors."""
    lowest = literal(2.0 - 2 * np.finfo(dtype.numpy).maxexp, dtype, n.lanes)
    scaled = _by_register(simd, "mask.scalef", [x, n], rounds=True)
    return simd.out.select(simd.out.compare("fcmp ole", n, lowest), zero(x.type), scaled)


def _by_register(simd: Simd, name: str, args: list[V], rounds: bool) -> V:
    """Applies an intrinsic to as many registers as the operands fill."""
    out, element, total = simd.out, args[0].element, args[0].lanes
    if not total:
        whole = _by_register(simd, name, [out.splat(x, 4) for x in args], rounds)
        return out.extract(whole, i32(0))
    size, suffix = {"float": (32, "ps"), "double": (64, "pd")}[element]
    bits = min(max(total * size, 128), 512)
    lanes = bits // size
    type, name = vector(element, lanes), f"llvm.x86.avx512.{name}.{suffix}.{bits}"
    rest = [zero(type), V(f"i{max(lanes, 8)}", "-1"), *[i32(4)] * (rounds and bits == 512)]
    parts = []
    for first in range(0, total, lanes):
        picked = [out.shuffle(x, None, [(first + k) % total for k in range(lanes)]) for x in args]
        parts.append(out.call(type, name, *picked, *rest))
    return out.shuffle(out.concatenate(parts), None, range(total))
