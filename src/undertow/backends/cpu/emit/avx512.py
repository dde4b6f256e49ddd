"""Two instructions of AVX-512 that LLVM does not choose by itself.

`rsqrt` starts from a hardware estimate, which is several times faster than a root and a division.
The estimate has 14 correct bits, even for subnormal arguments, and is the same at every vector
width. One step of Newton's method brings it within 2 ulp. `ldexp` is the last step of `exp`, and
the instruction gives the same bits as the expansion.
"""

import numpy as np

from undertow.backends.cpu.emit.simd import Simd
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import Operand, i32, literal, vector, zero
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F32, DType
from undertow.ir.verify import compiler_pass


def has_avx512(machine: Machine) -> bool:
    return "+avx512vl" in machine.features.split(",")


@compiler_pass
def use_estimates(function: Function, machine: Machine) -> Function:
    if has_avx512(machine) and any(map(_is_f32_rsqrt, function.body.walk())):
        return _Estimator().function(function)
    return function


def _is_f32_rsqrt(op: Op) -> bool:
    return op.code == "rsqrt" and op.result.dtype is F32


class _Estimator(Rewriter):
    def visit(self, op: Op) -> Values:
        if not _is_f32_rsqrt(op):
            return self.copy(op)
        b, x = self.b, self[op.args[0]]
        y = b.emit("estimate", (x,), (F32,)).result
        error = b("fma", b("neg", b("mul", x, y)), y, 1)
        better = b("fma", b("mul", y, 0.5), error, y)
        # The error is NaN at 0 and at infinity, where the estimate is already exact.
        return (b("select", b("eq", error, error), better, y),)


def estimate(simd: Simd, x: Operand) -> Operand:
    return _apply_by_register(simd, "rsqrt14", [x], takes_rounding_mode=False)


def ldexp(simd: Simd, x: Operand, n: Operand, dtype: DType) -> Operand:
    """Returns x * 2**n. The lowest `n` selects zero, since underflow is slow on some processors."""
    lowest = literal(2.0 - 2 * np.finfo(dtype.numpy).maxexp, dtype, n.lanes)
    scaled = _apply_by_register(simd, "mask.scalef", [x, n], takes_rounding_mode=True)
    return simd.out.select(simd.out.compare("fcmp ole", n, lowest), zero(x.type), scaled)


def _apply_by_register(
    simd: Simd, name: str, args: list[Operand], takes_rounding_mode: bool
) -> Operand:
    """Applies an intrinsic to as many registers as the operands fill."""
    out, element, total = simd.out, args[0].element, args[0].lanes
    if not total:
        whole = _apply_by_register(simd, name, [out.splat(x, 4) for x in args], takes_rounding_mode)
        return out.extract(whole, i32(0))
    size, suffix = {"float": (32, "ps"), "double": (64, "pd")}[element]
    bits = min(max(total * size, 128), 512)
    lanes = bits // size
    type, name = vector(element, lanes), f"llvm.x86.avx512.{name}.{suffix}.{bits}"
    rest = [zero(type), Operand(f"i{max(lanes, 8)}", "-1")]
    if takes_rounding_mode and bits == 512:
        rest.append(i32(4))  # This selects the current rounding mode.
    parts = []
    for first in range(0, total, lanes):
        permuted = [out.shuffle(x, None, [(first + k) % total for k in range(lanes)]) for x in args]
        parts.append(out.call(type, name, *permuted, *rest))
    return out.shuffle(out.concatenate(parts), None, range(total))
