"""Norms, along any axes."""

import math
from typing import Any

import numpy as np

from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import array_scale, require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    constant,
    float_dtype,
    fold,
    is_complex,
    map_elements,
    some_axes,
    squared_size,
    wide_dtype,
)
from undertow.language.numpy.reductions import folded, reduce


def _matrix_norm(x: Any, ord: Any) -> Any:
    is_known = ord in ("nuc", 1, -1, 2, -2, math.inf, -math.inf)
    require(is_known, ValueError, f"a matrix has no norm of order {ord}")
    if ord in ("nuc", 2, -2):
        sizes = np.linalg.svd(x, compute_uv=False)
    else:
        sizes = np.sum(abs(x), 0 if abs(ord) == 1 else 1)
    return np.sum(sizes) if ord == "nuc" else np.max(sizes) if ord > 0 else np.min(sizes)


@implements("np.linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = as_array(x), constant(ord)
    if is_complex(x) and (ord not in ("nuc", 2, -2) or len(some_axes(axis, x.ndim)) == 1):
        if ord not in (None, 2, "fro"):
            return norm(abs(x), ord, axis, keepdims)
        # The parts, unlike the magnitude, are smooth at an element that is 0.
        parts, axes = np.stack((x.real, x.imag), -1), (*some_axes(axis, x.ndim), x.ndim)
        result = norm(parts, None, axes, keepdims)
        return result[..., 0] if constant(keepdims) else result
    dtype, rank = float_dtype(x.dtype), len(some_axes(axis, x.ndim))
    is_euclidean = ord is None or (rank, ord) in ((1, 2), (2, "fro"))
    if rank == x.ndim == 2 and not is_euclidean and axis is None and not keepdims:
        return _matrix_norm(as_array(dtype(x)), ord)
    is_known = is_euclidean or (rank == 1 and ord != "fro" and ord != "nuc")
    require(is_known, TypeError, f"`norm` has no `ord={ord}` for {rank} axes in a kernel")

    def combine(shape: Shape, element: Any) -> Any:
        def over_sizes(code: str, f: Any) -> Any:
            return fold(code, shape, lambda index: f(np.float64(element(index))), np.float64)

        if is_euclidean:
            # The squares of all other dtypes are within the range of float64.
            scale = array_scale(detach(over_sizes("max", abs))) if dtype == np.float64 else 1.0
            return dtype(np.sqrt(over_sizes("add", lambda x: (x * scale) ** 2)) / scale)
        if abs(ord) == math.inf:
            return dtype(over_sizes("max" if ord > 0 else "min", abs) if shape[0] else 0)
        if ord == 0:
            return dtype(over_sizes("add", lambda x: x != 0))
        return dtype(over_sizes("add", lambda x: abs(x) ** ord) ** (1 / ord))

    return reduce(x, axis, keepdims, combine)


@implements("ut.norm")
def length(v: Any, axis: Any = None) -> Any:
    return norm(v, axis=axis)


@implements("ut.normalize")
def normalize(v: Any, axis: Any = None) -> Any:
    """Scales `v` first, so that a length beyond the range of its dtype does no harm."""
    v = as_array(v)
    wide = as_array(wide_dtype(v.dtype)(v))
    scale = map_elements(
        array_scale, folded("max", as_array(abs(detach(wide))), axis, np.float64, True)
    )
    scaled = wide * scale
    lengths = np.sqrt(np.sum(squared_size(scaled), axis, keepdims=True))
    return float_dtype(v.dtype)(scaled * where(lengths == 0, lengths, 1 / lengths))
