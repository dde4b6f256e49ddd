"""What the functions of this package do to their arguments first, and to their results last."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func
from undertow.language.dtypes import f32, f64, i32, i64
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import bitcast, is_weak, require, weak


@func
def working(x: Any) -> Any:
    """`x` in the type that it is worked on in: f32 if that holds it exactly, else f64."""
    value = np.array(x)
    return f32(value) if value.dtype.kind == "f" and value.dtype.itemsize <= 4 else f64(value)


@func
def square(m: Any, name: str, largest: int) -> Any:
    """`working(m)`, for a square matrix of a size that the function `name` takes."""
    value = working(m)
    shape = value.shape
    require(len(shape) == 2 and shape[0] == shape[1], TypeError, f"{name} takes a square matrix")
    require(shape[0] <= largest, TypeError, f"{name} takes up to {largest} rows, not {shape[0]}")
    return value


@func
def like(result: Any, source: Any) -> Any:
    """`result` in the type of `source`, or of its conversion to a float."""
    return weak(result) if is_weak(source) else result.astype((source * 1.0).dtype)


@func
def greatest(x: Any) -> Any:
    """The greatest magnitude in a vector or matrix. It may pass over a NaN, which is quicker."""
    items = [item for row in x for item in row] if x.ndim == 2 else [item for item in x]  # noqa: C416
    best = abs(items[0])
    for item in items[1:]:
        best = where(abs(item) > best, abs(item), best)
    return best


@func
def octave(m: Any) -> Any:
    """A power of two that brings `m` near 1 with no rounding, so that squares stay in range."""
    size = detach(greatest(m))
    if size.dtype.itemsize == 4:
        power = bitcast(bitcast(size, i32) & 0xFF << 23, size.dtype)
    else:
        power = bitcast(bitcast(size, i64) & 0x7FF << 52, size.dtype)
    return where(power == 0, np.finfo(size.dtype).tiny, power)
