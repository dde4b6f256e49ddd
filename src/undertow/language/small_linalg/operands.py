"""Checks and converts the arguments of this package's functions, and converts their results."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func
from undertow.language.dtypes import f32, f64, i32, i64
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import bitcast, is_weak, require, unrolled, weak
from undertow.language.vectors import mat


@func
def to_working_dtype(x: Any) -> Any:
    """Returns `x` as f32 if it is a float of at most 32 bits, and otherwise as f64."""
    value = np.array(x)
    return f32(value) if value.dtype.kind == "f" and value.dtype.itemsize <= 4 else f64(value)


@func
def square_matrix(m: Any, name: str, largest: int) -> Any:
    """Returns `m` in its working dtype. It must be square, with at most `largest` rows."""
    value = to_working_dtype(m)
    shape = value.shape
    require(len(shape) == 2 and shape[0] == shape[1], TypeError, f"{name} takes a square matrix")
    require(shape[0] <= largest, TypeError, f"{name} takes up to {largest} rows, not {shape[0]}")
    return value


@func
def loaded(m: Any) -> Any:
    """Returns a square array of constant size as a matrix, however large it is."""
    return mat([[m[i, j] for j in unrolled(len(m))] for i in unrolled(len(m))])


@func
def cast_like(result: Any, source: Any) -> Any:
    """Returns `result` in the dtype of `source`, or in that of its conversion to a float."""
    return weak(result) if is_weak(source) else result.astype((source * 1.0).dtype)


@func
def greatest_magnitude(x: Any) -> Any:
    """Returns the greatest magnitude in a vector or matrix. For speed, it may ignore a NaN."""
    return _greatest([_greatest(abs(row)) for row in x] if x.ndim == 2 else abs(x))


@func
def _greatest(items: Any) -> Any:
    best = items[0]
    for k in unrolled(1, len(items)):
        best = where(items[k] > best, items[k], best)
    return best


@func
def binary_magnitude(m: Any) -> Any:
    """Returns a power of two close to the greatest magnitude in `m`.

    Dividing by it brings `m` near 1 with no rounding, so that squares stay in range.
    """
    size = detach(greatest_magnitude(m))
    if size.dtype.itemsize == 4:
        power = bitcast(bitcast(size, i32) & 0xFF << 23, size.dtype)
    else:
        power = bitcast(bitcast(size, i64) & 0x7FF << 52, size.dtype)
    return where(power == 0, np.finfo(size.dtype).tiny, power)
