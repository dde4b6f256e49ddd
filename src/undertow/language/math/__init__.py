"""The transcendental functions and 16-bit float conversions, as IR that every backend can emit.

The usual path of each is straight-line code with no tables, so that it runs in SIMD lanes.
"""

from collections.abc import Callable

from undertow.ir.nodes import Function
from undertow.ir.scalar import TRANSCENDENTAL
from undertow.ir.types import F16, U16, DType
from undertow.language.math import (
    algebraic,
    exponential,
    gamma,
    half_precision,
    logarithm,
    trigonometric,
)
from undertow.language.math.terms import Term, build_function

_DEFINITIONS: dict[str, Callable[..., Term]] = {
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "erf": exponential.erf,
    "sigmoid": exponential.sigmoid,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "cbrt": logarithm.cbrt,
    "pow": logarithm.power,
    "lgamma": gamma.lgamma,
    "polygamma": gamma.polygamma,
    "hypot": algebraic.hypot,
    "fmod": algebraic.fmod,
    "fdiv": algebraic.fdiv,
}


def expansion(code: str, dtype: DType) -> Function:
    """Returns the IR that computes the transcendental operation `code` on f32 or f64."""
    return build_function(_DEFINITIONS[code], *[dtype] * TRANSCENDENTAL[code].arity)


def scaling(dtype: DType) -> Function:
    """Returns the IR of the operation "ldexp", for a processor with no instruction for it."""
    return build_function(exponential.ldexp, dtype, dtype)


def widening(dtype: DType) -> Function:
    """Returns the IR that converts the u16 bits of an f16 or bf16 to an f32."""
    return build_function(
        half_precision.from_f16 if dtype is F16 else half_precision.from_bf16, U16
    )


def narrowing(source: DType, dtype: DType) -> Function:
    """Returns the IR that converts an f32 or f64 to the u16 bits of the nearest f16 or bf16."""
    return build_function(half_precision.to_f16 if dtype is F16 else half_precision.to_bf16, source)
