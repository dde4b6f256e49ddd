"""Traces the elementwise builtins, such as `ut.sin`, `ut.where` and the casts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from undertow.frontend.arrays import tensors, views, whole_arrays
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    Number,
    Scalar,
    Tensor,
    View,
    kind_of,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import const
from undertow.ir.scalar import SCALAR, TRANSCENDENTAL
from undertow.ir.types import ALL_DTYPES, BOOL, F64, I64, DType

OnNumbers = Callable[..., Scalar]  # its first argument is the builder


def _rounding(code: str, b: Builder, x: Scalar) -> Scalar:
    """Applies an operation that leaves integers as they are."""
    return numbers.float_operation(b, code, x) if kind_of(x).dtype.is_inexact else x


def _sign(b: Builder, x: Scalar) -> Scalar:
    x = numbers.unary(b, "pos", x)
    if numbers.is_complex(x):
        is_zero = b("not", numbers.truth(b, x))
        unit = numbers.binary(
            b, "div", x, numbers.select(b, is_zero, 1, numbers.unary(b, "abs", x))
        )
        return numbers.select(b, is_zero, 0, unit)
    return number(b("sign", numbers.value_of(b, x)), kind_of(x).weak)


def _clamp(b: Builder, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return numbers.binary(b, "min", numbers.binary(b, "max", x, low), high)


def _lerp(b: Builder, x: Scalar, y: Scalar, t: Scalar) -> Scalar:
    apply = partial(numbers.binary, b)
    return apply("add", x, apply("mul", apply("sub", y, x), t))


def _smoothstep(b: Builder, low: Scalar, high: Scalar, x: Scalar) -> Scalar:
    apply = partial(numbers.binary, b)
    t = _clamp(b, apply("div", apply("sub", x, low), apply("sub", high, low)), 0, 1)
    return apply("mul", apply("mul", t, t), apply("sub", 3, apply("mul", 2, t)))


def _compare_with_infinity(code: str, b: Builder, x: Scalar) -> Scalar:
    """Compares the magnitude of `x` with infinity."""
    dtype, weak = kind_of(x)
    if dtype.is_complex:
        tests = (_compare_with_infinity(code, b, part) for part in numbers.parts(b, x))
        return numbers.binary(b, "or" if code == "eq" else "and", *tests)
    size = b("abs", numbers.value_of(b, x)) if dtype.is_float else const(0, F64)
    return number(b(code, size, math.inf), weak)


def _conjugate(b: Builder, z: Scalar) -> Scalar:
    if not numbers.is_complex(z):
        return z
    real, imag = numbers.parts(b, z)
    return numbers.from_parts(b, real, numbers.unary(b, "neg", imag))


def _angle(b: Builder, z: Scalar) -> Scalar:
    return numbers.float_operation(b, "atan2", *numbers.parts(b, z)[::-1])


def part(k: int, context: Context, z: Any) -> Any:
    """Traces `z.real` (0) or `z.imag` (1). As in NumPy, that of a complex array is a view."""
    b = context.b
    z = z if isinstance(z, View) else tensors.operand(b, z)
    if isinstance(z, View) and z.dtype.is_complex:
        return views.part_of(b, z, k)
    if k == 0 and (isinstance(z, View) or not numbers.is_complex(tensors.items_of(z)[0])):
        return z
    made = whole_arrays.each(context, lambda x: numbers.parts(b, x)[k], z)
    return Tensor(made.shape, made.items, [z]) if isinstance(z, Tensor) else made


def _where(b: Builder, condition: Scalar, x: Scalar, y: Scalar) -> Scalar:
    return numbers.select(b, numbers.truth(b, condition), x, y)


def _binary(code: str, b: Builder, x: Scalar, y: Scalar) -> Scalar:
    return numbers.binary(b, code, x, y)


def on_floats(code: str, b: Builder, *xs: Scalar) -> Scalar:
    return numbers.float_operation(b, code, *xs)


def _remainder(b: Builder, x: Scalar, y: Scalar) -> Scalar:
    """Returns C's `fmod`, which has the sign of `x`."""
    size = numbers.unary(b, "abs", y)
    negative = numbers.truth(b, numbers.compare(b, "lt", x, 0))
    return numbers.binary(
        b, "mod", x, numbers.select(b, negative, numbers.unary(b, "neg", size), size)
    )


def _logical(code: str, b: Builder, *xs: Scalar) -> Scalar:
    return Number(b(code, *(numbers.truth(b, x) for x in xs)))


_FLOAT_CODES = (*TRANSCENDENTAL, "sqrt", "rsqrt", "fma", "copysign", "mul0", "graft")
_ELEMENTWISE: dict[str, tuple[int, OnNumbers]] = {
    **{code: (SCALAR[code].arity, partial(on_floats, code)) for code in _FLOAT_CODES},
    **{c: (1, partial(_rounding, c)) for c in ("floor", "ceil", "round", "trunc", "detach")},
    **{code: (2, partial(_binary, code)) for code in ("min", "max", "pow")},
    **{c: (2, partial(_binary, c)) for c in ("add", "sub", "mul", "div", "floordiv", "mod")},
    **{f"logical_{c}": (2, partial(_logical, c)) for c in ("and", "or", "xor")},
    "logical_not": (1, partial(_logical, "not")),
    "negative": (1, lambda b, x: numbers.unary(b, "neg", x)),
    "radians": (1, lambda b, x: numbers.binary(b, "mul", x, math.pi / 180)),
    "degrees": (1, lambda b, x: numbers.binary(b, "mul", x, 180 / math.pi)),
    "remainder": (2, _remainder),
    "abs": (1, lambda b, x: numbers.unary(b, "abs", x)),
    "sign": (1, _sign),
    "conjugate": (1, _conjugate),
    "phase": (1, _angle),
    "from_parts": (2, numbers.from_parts),
    "square": (1, lambda b, x: numbers.binary(b, "mul", x, x)),
    "clamp": (3, _clamp),
    "lerp": (3, _lerp),
    "smoothstep": (3, _smoothstep),
    "where": (3, _where),
    "isnan": (1, lambda b, x: numbers.compare(b, "ne", x, x)),
    "isinf": (1, partial(_compare_with_infinity, "eq")),
    "isfinite": (1, partial(_compare_with_infinity, "lt")),
    "rounded_product": (2, lambda b, x, y: numbers.float_operation(b, "mul", x, y, attr=True)),
}


def apply(name: str, context: Context, *args: Any) -> Any:
    """Traces the elementwise builtin `name` on numbers, vectors, matrices or arrays."""
    arity, f = _ELEMENTWISE[name]
    if len(args) != arity:
        raise mistyped(f"`{name}` takes {arity} operand{'s' * (arity > 1)}, not {len(args)}")
    return whole_arrays.each(context, partial(f, context.b), *args)


def with_weakness(b: Builder, value: Any, weak: bool) -> Any:
    """Returns `value` made strong, or else widened to 64 bits and made weak."""

    def change(x: Scalar) -> Scalar:
        dtype = kind_of(x).dtype
        if weak and dtype is not BOOL:
            dtype = dtype.widest if dtype.is_inexact else I64
        return numbers.as_kind(b, x, Kind(dtype, weak))

    return tensors.each(b, change, value)


def cast_to(dtype: DType, context: Context, x: Any) -> Any:
    def cast(x: Scalar) -> Scalar:
        wraps = isinstance(x, int) and dtype.is_integer
        return Number(const(x, dtype) if wraps else numbers.cast(context, x, dtype))

    return whole_arrays.each(context, cast, x)


MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in _ELEMENTWISE},
    **{dtype.name: partial(cast_to, dtype) for dtype in ALL_DTYPES},
    "real": partial(part, 0),
    "imag": partial(part, 1),
}
