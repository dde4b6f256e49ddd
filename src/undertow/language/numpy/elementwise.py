"""Ufuncs, their methods, and other elementwise functions.

A ufunc is defined on numbers. The commonest, such as `np.sin`, are builtins of the frontend.
"""

import math
from typing import Any

import numpy as np

from undertow.language.elementwise import detach, exp, log, log1p, sqrt, where
from undertow.language.intrinsics import copysign, require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    as_tuple,
    broadcast_shapes,
    copied,
    delivered,
    float_dtype,
    fold,
    for_each,
    generate,
    is_complex,
    is_inexact,
    is_list,
    is_tuple,
    item,
    map_elements,
    named_dtype,
    require_castable,
    require_equal,
    stretch,
    wide_dtype,
)


def _apply(f: Any, operands: Any, out: Any, dtype: Any, mask: Any) -> Any:
    def on_numbers(*items: Any) -> Any:
        if dtype is not None:
            for x in items:
                require_castable(x.dtype, named_dtype(dtype, None))
            items = tuple([x.astype(dtype) for x in items])
        return np.array(f(*items))

    result = map_elements(on_numbers, *operands)
    if out is None:  # NumPy leaves what `where` skips uninitialised, so any value will do.
        return result
    out = as_tuple(out)[0]
    require(result.ndim <= out.ndim, ValueError, f"`out` has shape {out.shape}, not {result.shape}")
    require_castable(result.dtype, out.dtype)
    out[...] = result if mask is None else np.where(mask, result.astype(out.dtype), out)
    return out


@implements("ufunc.call1")
def call_unary(f: Any, x: Any, /, out: Any = None, *, dtype: Any = None, where: Any = None) -> Any:
    return _apply(f, (x,), out, dtype, where)


@implements("ufunc.call2")
def call_binary(
    f: Any, x: Any, y: Any, /, out: Any = None, *, dtype: Any = None, where: Any = None
) -> Any:
    return _apply(f, (x, y), out, dtype, where)


@implements("ufunc.outer")
def outer(ufunc: Any, a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    return generate(
        a.shape + b.shape, lambda index: ufunc(item(a, index[: a.ndim]), item(b, index[a.ndim :]))
    )


@implements("ufunc.at")
def at(ufunc: Any, a: Any, indices: Any, b: Any, /) -> None:
    """An index may repeat. Sums run in parallel, and other updates one after another."""
    keys = [
        as_array(key)
        for key in (indices if is_tuple(indices) and not is_list(indices) else (indices,))
    ]
    keys = [as_array(copied(key, key.dtype)) for key in keys]  # They may be part of `a`.
    shape = broadcast_shapes(*[key.shape for key in keys])
    values = as_array(b)
    values = stretch(as_array(copied(values, values.dtype)), shape + a.shape[len(keys) :])
    keys = [stretch(key, shape) for key in keys]

    def add(index: Shape) -> None:
        place = tuple([item(key, index[: len(shape)]) + 0 for key in keys])
        a[place + index[len(shape) :]] += item(values, index)

    if ufunc is np.add and values.dtype == a.dtype and a.dtype.kind in "iuf":
        for_each(values.shape, add)
    else:
        _update_at(ufunc, a, keys, values)


def _update_at(ufunc: Any, a: Any, keys: Any, values: Any) -> None:
    if keys[0].ndim == 0:
        index = tuple([key + 0 for key in keys])
        a[index] = ufunc(a[index], values)
    else:
        for k in range(len(values)):
            _update_at(ufunc, a, [key[k] for key in keys], values[k])


def as_float(x: Any) -> Any:
    """Converts an integer as `np.sin` would."""
    return x.astype(np.sqrt(x).dtype)


def _swapped(z: Any) -> Any:
    return z.dtype(complex(z.imag, z.real))


def _arcsinh(x: Any) -> Any:
    if is_complex(x):
        return _swapped(np.arcsin(_swapped(x)))
    x = as_float(x)
    sign = copysign(x.dtype(1), detach(x))
    size = np.float64(sign * x)
    if size > 1e8:
        return sign * x.dtype(log(size) + math.log(2))
    return sign * x.dtype(log1p(size + size * size / (1 + sqrt(1 + size * size))))


def _arccosh(x: Any) -> Any:
    if is_complex(x):
        angle, sign = np.arccos(x), copysign(1.0, np.float64(detach(x.imag)))
        return x.dtype(complex(-sign * angle.imag, sign * angle.real))
    dtype, excess = as_float(x).dtype, np.float64(x) - 1
    if excess > 1e8:
        return dtype(log(np.float64(x)) + math.log(2))
    return dtype(log1p(excess + sqrt(excess) * sqrt(excess + 2)))


def arctanh(x: Any) -> Any:
    if is_complex(x):
        return _swapped(np.arctan(_swapped(x)))
    x = as_float(x)
    return (log1p(x) - log1p(-x)) / 2


def _logaddexp(x: Any, y: Any) -> Any:
    high, low = where(x > y, x, y), where(x > y, y, x)
    high, low = as_float(high), as_float(low)
    return high if np.isinf(high) and high == low else high + log1p(exp(low - high))


def _reciprocal(x: Any) -> Any:
    require(is_inexact(x.dtype), TypeError, "`np.reciprocal` in a kernel takes floats")
    return 1 / x


_UFUNCS: dict[str, Any] = {
    "np.less": lambda x, y: x < y,
    "np.less_equal": lambda x, y: x <= y,
    "np.greater": lambda x, y: x > y,
    "np.greater_equal": lambda x, y: x >= y,
    "np.equal": lambda x, y: x == y,
    "np.not_equal": lambda x, y: x != y,
    "np.bitwise_and": lambda x, y: x & y,
    "np.bitwise_or": lambda x, y: x | y,
    "np.bitwise_xor": lambda x, y: x ^ y,
    "np.left_shift": lambda x, y: x << y,
    "np.right_shift": lambda x, y: x >> y,
    "np.invert": lambda x: ~np.array(x),
    "np.positive": lambda x: +x,
    "np.reciprocal": _reciprocal,
    "np.float_power": lambda x, y: wide_dtype((x * y).dtype)(x) ** y,
    "np.signbit": lambda x: copysign(1.0, np.float64(x)) < 0,
    "np.fmin": lambda x, y: where(x != x, y, where(y != y, x, np.minimum(x, y))),
    "np.fmax": lambda x, y: where(x != x, y, where(y != y, x, np.maximum(x, y))),
    "np.heaviside": lambda x, y: as_float(where(x == 0, y, np.maximum(np.sign(x), 0))),
    "np.arcsinh": _arcsinh,
    "np.arccosh": _arccosh,
    "np.arctanh": arctanh,
    "np.logaddexp": _logaddexp,
    "np.logaddexp2": lambda x, y: _logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
}


def on_python_float(f: Any) -> Any:
    return lambda x: float(f(np.float64(float(x))))


def _on_python_complex(f: Any) -> Any:
    return lambda z: complex(f(np.complex128(z)))


_MATH = {"asinh": _arcsinh, "acosh": _arccosh, "atanh": arctanh}

for _name, _definition in _UFUNCS.items():
    implements(_name)(_definition)
for _name, _definition in _MATH.items():
    implements(f"math.{_name}")(on_python_float(_definition))
for _name in ("asinh", "acosh", "atanh"):
    implements(f"cmath.{_name}")(_on_python_complex(_MATH[_name]))


@implements("math.dist")
def dist(p: Any, q: Any, /) -> Any:
    p, q = as_array(p), as_array(q)
    require_equal(p.shape, q.shape, "both points must have the same number of coordinates")
    return float(np.linalg.norm(np.float64(p) - q))


@implements("math.isclose")
def numbers_are_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = float(a), float(b)
    tolerance = max(rel_tol * max(abs(a), abs(b)), abs_tol)
    return a == b or (math.isfinite(a) and math.isfinite(b) and abs(a - b) <= tolerance)


@implements("np.isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    def on_numbers(x: Any, y: Any) -> Any:
        y = y * 1.0
        is_near = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y)
        return is_near | (x == y) | (bool(equal_nan) & (x != x) & (y != y))

    return map_elements(on_numbers, a, b)


@implements("np.allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


@implements("np.clip")
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    raised = a.copy() if low is None else np.maximum(a, low)
    return delivered(raised if high is None else np.minimum(raised, high), out)


@implements("np.round", "np.around")
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    def on_number(x: Any) -> Any:
        scale = 10.0 ** abs(decimals)
        if decimals < 0:
            return x.dtype(np.rint(x / scale) * scale)
        return np.rint(x * scale) / scale if is_inexact(x.dtype) else np.array(x)

    return delivered(map_elements(on_number, a), out)


@implements("np.iscomplexobj")
def iscomplexobj(x: Any) -> Any:
    return is_complex(as_array(x))


@implements("np.isrealobj")
def isrealobj(x: Any) -> Any:
    return not iscomplexobj(x)


@implements("np.nan_to_num")
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    def on_number(x: Any) -> Any:
        if is_complex(x):
            return x.dtype(complex(on_number(x.real), on_number(x.imag)))
        if x.dtype.kind != "f":
            return np.array(x)
        largest = np.finfo(x.dtype).max
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        return x.dtype(where(x != x, nan, where(np.isinf(x), where(x > 0, high, low), x)))

    return map_elements(on_number, x)


@implements("np.divmod")
def divmod_(x1: Any, x2: Any, /) -> Any:
    return np.floor_divide(x1, x2), np.mod(x1, x2)


@implements("np.sinc")
def sinc(x: Any) -> Any:
    def on_number(x: Any) -> Any:
        angle = float_dtype(x.dtype)(x) * math.pi
        square = angle * angle
        if abs(angle) < 0.1:  # The derivatives of the quotient would cancel here.
            series = 1 - square / 42 * (1 - square / 72 * (1 - square / 110))
            return 1 - square / 6 * (1 - square / 20 * series)
        return np.sin(angle) / angle

    return map_elements(on_number, x)


@implements("np.select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(len(condlist) == len(choicelist), ValueError, "each condition needs one choice")
    if len(condlist) == 0:
        return default
    return np.where(condlist[0], choicelist[0], select(condlist[1:], choicelist[1:], default))


@implements("np.isposinf")
def isposinf(x: Any) -> Any:
    return np.equal(x, np.inf)


@implements("np.isneginf")
def isneginf(x: Any) -> Any:
    return np.equal(x, -np.inf)


@implements("np.array_equal")
def array_equal(a1: Any, a2: Any) -> Any:
    a, b = as_array(a1), as_array(a2)
    if a.ndim != b.ndim or any([n != m for n, m in zip(a.shape, b.shape, strict=True)]):  # noqa: C419
        return False
    return bool(fold("min", a.shape, lambda index: item(a, index) == item(b, index), np.bool_))


@implements("np.copyto")
def copyto(dst: Any, src: Any, *, where: Any = None) -> None:
    _apply(lambda x: x, (src,), dst, None, where)
