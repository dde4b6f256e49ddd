"""Means, variances and covariances."""

import math
from typing import Any

import numpy as np

from undertow.language.elementwise import sqrt
from undertow.language.intrinsics import graft, require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    common_dtype,
    conjugated,
    constant,
    delivered,
    float_dtype,
    generate,
    is_complex,
    is_inexact,
    item,
    named_dtype,
    one_axis,
    real_dtype,
    require_equal,
    some_axes,
    squared_size,
    stretch,
    whole_array,
    wide_dtype,
)
from undertow.language.numpy.reductions import all_, float_sums, sum_, with_kept_axes, without


def _counts(a: Any, axes: Shape, mask: Any) -> Any:
    """Returns how many elements each part along the axes has."""
    if mask is None:
        return math.prod([a.shape[k] for k in axes])
    return sum_(np.broadcast_to(mask, a.shape), axes)


def _means(a: Any, axes: Shape, dtype: Any, mask: Any) -> Any:
    count, wide = _counts(a, axes, mask), wide_dtype(a.dtype)
    if mask is not None:
        return dtype(sum_(a, axes, wide, where=mask) / count)
    return float_sums(a.shape, axes, lambda i: item(a, i), lambda s: dtype(s / count), wide)


@implements("np.mean")
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = None,
) -> Any:
    a = as_array(a)
    dtype = named_dtype(dtype, float_dtype(a.dtype))
    require(is_inexact(dtype), TypeError, "the `dtype` of a mean must be a float in a kernel")
    axes = some_axes(axis, a.ndim)
    return delivered(with_kept_axes(_means(a, axes, dtype, where), axes, a.ndim, keepdims), out)


def _spread(a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: Any, mask: Any, finish: Any) -> Any:
    """Returns `finish` of the variance."""
    a = as_array(a)
    dtype = named_dtype(dtype, real_dtype(float_dtype(a.dtype)))
    require(dtype.kind == "f", TypeError, "the `dtype` of a variance must be a float in a kernel")
    axes = some_axes(axis, a.ndim)
    centres = as_array(_means(a, axes, wide_dtype(a.dtype), mask))
    count = np.maximum(_counts(a, axes, mask) - ddof, 0)

    def square(index: Shape) -> Any:
        return squared_size(item(a, index) - item(centres, without(index, axes)))

    if mask is None:
        result = float_sums(a.shape, axes, square, lambda s: dtype(finish(s / count)))
    else:
        result = dtype(finish(sum_(generate(a.shape, square), axes, where=mask) / count))
    return with_kept_axes(result, axes, a.ndim, keepdims)


@implements("np.var")
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = None,
) -> Any:
    return delivered(_spread(a, axis, dtype, ddof, keepdims, where, np.float64), out)


@implements("np.std")
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = None,
) -> Any:
    return delivered(_spread(a, axis, dtype, ddof, keepdims, where, sqrt), out)


@implements("np.average")
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = as_array(a), as_array(weights)
    message = f"weights of shape {weights.shape} do not suit an array of shape {a.shape}"
    if weights.ndim == a.ndim:
        require_equal(weights.shape, a.shape, message)
    else:
        require(axis is not None, TypeError, "`np.average` needs an `axis` for these weights")
        along = one_axis(axis, a.ndim)
        require_equal(weights.shape, (a.shape[along],), message)
        weights = stretch(weights[(..., *(None,) * (a.ndim - 1 - along))], a.shape)
    dtype = common_dtype(a, weights, float_dtype(a.dtype)(0))
    total = sum_(weights, axis, dtype, keepdims=keepdims)
    require(all_(total != 0), ZeroDivisionError, "the weights sum to zero")
    return sum_(dtype(a) * weights, axis, keepdims=keepdims) / total


@implements("np.cov")
def cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Any:
    rows = _variables(m, rowvar)
    if y is not None:
        rows = as_array(np.concatenate((rows, _variables(y, rowvar))))
    if whole_array(rows.T) is None:
        centred = as_array(rows - mean(rows, 1, wide_dtype(rows.dtype), keepdims=True))
    else:  # This reads memory in order.
        centred = as_array(rows.T - mean(rows.T, 0, wide_dtype(rows.dtype))).T
    lost = ddof if ddof is not None else 0 if bias else 1
    result = centred @ conjugated(centred).T / max(rows.shape[1] - lost, 0)
    if y is None and as_array(m).ndim == 1:
        return result[0, 0]
    require(len(rows) != 1, ValueError, "give `np.cov` a single variable as a vector")
    return result


def _variables(m: Any, rowvar: Any) -> Any:
    """Returns a matrix with a row for each variable."""
    m = as_array(m)
    require(m.ndim in (1, 2), ValueError, "`np.cov` takes vectors and matrices")
    return m[None] if m.ndim == 1 else m if constant(rowvar) else m.T


@implements("np.corrcoef")
def corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    c = cov(x, y, rowvar)
    if c.ndim == 0:
        return c / c
    spreads = np.sqrt(np.diag(c).real)
    result = c / spreads[:, None] / spreads
    # Only rounding takes it beyond 1, so the derivative is not clipped.
    return result if is_complex(result) else graft(np.clip(result, -1, 1), result)


def _skipping_nans(reduction: Any) -> Any:
    def definition(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        return reduction(a, axis, keepdims=keepdims, where=~np.isnan(as_array(a)))

    return definition


def _spread_skipping_nans(reduction: Any) -> Any:
    def definition(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
        return reduction(a, axis, ddof=ddof, keepdims=keepdims, where=~np.isnan(as_array(a)))

    return definition


def _extreme_skipping_nans(reduction: Any, worst: float) -> Any:
    def definition(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        a = as_array(a)
        if a.dtype.kind != "f":
            return reduction(a, axis, keepdims=keepdims)
        found = reduction(np.where(a != a, worst, a), axis, keepdims=keepdims)
        return np.where(np.all(a != a, axis, keepdims=keepdims), math.nan, found)

    return definition


def _position_skipping_nans(search: Any, worst: float) -> Any:
    def definition(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        a = as_array(a)
        require(not np.any(np.all(a != a, axis)), ValueError, "a slice holds nothing but NaN")
        return search(
            np.where(a != a, worst, a) if a.dtype.kind == "f" else a, axis, keepdims=keepdims
        )

    return definition


for _name, _definition in {
    "nanargmin": _position_skipping_nans(np.argmin, math.inf),
    "nanargmax": _position_skipping_nans(np.argmax, -math.inf),
    "nansum": _skipping_nans(sum_),
    "nanprod": _skipping_nans(np.prod),
    "nanmean": _skipping_nans(mean),
    "nanvar": _spread_skipping_nans(var),
    "nanstd": _spread_skipping_nans(std),
    "nanmin": _extreme_skipping_nans(np.min, math.inf),
    "nanmax": _extreme_skipping_nans(np.max, -math.inf),
}.items():
    _definition.__name__ = _name
    implements(f"np.{_name}")(_definition)
