"""Reductions and scans."""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime
from undertow.language.elementwise import detach, isfinite, sqrt, where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    common_dtype,
    constant,
    delivered,
    flat_unless,
    float_dtype,
    fold,
    for_each,
    generate,
    in_parallel,
    inserted,
    item,
    named_dtype,
    one_axis,
    put,
    removed,
    require_equal,
    some_axes,
    stretch,
)

_ALL = slice(None)


def _with_kept_axes(result: Any, axes: Shape, rank: int, keepdims: Any) -> Any:
    if constant(keepdims) and rank:
        return as_array(result)[tuple([None if k in axes else _ALL for k in range(rank)])]
    return result


def reduce(a: Any, axis: Any, keepdims: Any, combine: Any) -> Any:
    """Returns `combine(shape, element)` of each part of `a` that lies along the axes.

    `shape` is that of the part, and `element` reads it.
    """
    named = some_axes(axis, a.ndim)
    axes = [k for k in range(a.ndim) if k in named]
    kept = [k for k in range(a.ndim) if k not in named]
    moved = a.transpose((*kept, *axes))
    outer_shape, inner_shape = moved.shape[: len(kept)], moved.shape[len(kept) :]
    result = generate(
        outer_shape, lambda outer: combine(inner_shape, lambda inner: item(moved, outer + inner))
    )
    return _with_kept_axes(result, named, a.ndim, keepdims)


def _without(items: Shape, axes: Shape) -> Shape:
    return tuple([x for k, x in enumerate(items) if k not in axes])


def float_sums(shape: Shape, axes: Shape, term: Any, finish: Any) -> Any:
    """Sums `term(index)` over the axes in float64, and returns `finish` of each sum."""
    kept = _without(tuple(range(len(shape))), axes)
    if 0 in axes and len(shape) - 1 in kept and not in_parallel():
        # Summing one column after another would read memory out of order.
        totals = np.zeros(_without(shape, axes))
        for_each(shape, lambda index: put(totals, _without(index, axes), term(index), "add"))
        return generate(totals.shape, lambda index: finish(item(totals, index)))

    def element(outer: Shape) -> Any:
        def reordered(inner: Shape) -> Any:
            return term(tuple([(outer + inner)[k] for k in _places(kept, len(shape))]))

        return finish(fold("add", _without(shape, kept), reordered, np.float64))

    return generate(_without(shape, axes), element)


@CompileTime
def _places(kept: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Returns where each axis stands when the kept ones are put first."""
    order = [*kept, *(k for k in range(rank) if k not in kept)]
    return tuple(map(order.index, range(rank)))


def _total_dtype(a: Any, dtype: Any) -> Any:
    if a.dtype.kind == "f":
        return named_dtype(dtype, a.dtype)
    return named_dtype(dtype, np.uint64 if a.dtype.kind == "u" else np.int64)


def folded(code: str, a: Any, axis: Any, dtype: Any, keepdims: Any) -> Any:
    if code == "add" and dtype.kind == "f":
        axes = some_axes(axis, a.ndim)
        sums = float_sums(a.shape, axes, lambda index: dtype(item(a, index)), dtype)
        return _with_kept_axes(sums, axes, a.ndim, keepdims)

    def combine(shape: Shape, element: Any) -> Any:
        return fold(code, shape, lambda index: dtype(element(index)), dtype)

    return reduce(a, axis, keepdims, combine)


@implements("np.sum")
def sum_(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False
) -> Any:
    a = as_array(a)
    return delivered(folded("add", a, axis, _total_dtype(a, dtype), keepdims), out)


@implements("np.prod")
def prod(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False
) -> Any:
    a = as_array(a)
    return delivered(folded("mul", a, axis, _total_dtype(a, dtype), keepdims), out)


def _require_elements(a: Any, axis: Any, name: str) -> None:
    for k in some_axes(axis, a.ndim):
        require(a.shape[k] != 0, ValueError, f"`{name}` of an empty array has no value")


@implements("np.min", "np.amin")
def amin(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    a = as_array(a)
    _require_elements(a, axis, "amin")
    return delivered(folded("min", a, axis, a.dtype, keepdims), out)


@implements("np.max", "np.amax")
def amax(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    a = as_array(a)
    _require_elements(a, axis, "amax")
    return delivered(folded("max", a, axis, a.dtype, keepdims), out)


@implements("np.any")
def any_(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return delivered(folded("max", as_array(a), axis, np.bool_, keepdims), out)


@implements("np.all")
def all_(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return delivered(folded("min", as_array(a), axis, np.bool_, keepdims), out)


@implements("np.count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return sum_(as_array(a) != 0, axis, keepdims=keepdims)


@implements("np.ptp")
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return delivered(amax(a, axis, keepdims=keepdims) - amin(a, axis, keepdims=keepdims), out)


def _means(a: Any, axes: Shape, dtype: Any) -> Any:
    count = math.prod([a.shape[k] for k in axes])
    return float_sums(a.shape, axes, lambda index: item(a, index), lambda s: dtype(s / count))


@implements("np.mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False
) -> Any:
    a = as_array(a)
    dtype = named_dtype(dtype, float_dtype(a.dtype))
    require(dtype.kind == "f", TypeError, "the `dtype` of a mean must be a float in a kernel")
    axes = some_axes(axis, a.ndim)
    return delivered(_with_kept_axes(_means(a, axes, dtype), axes, a.ndim, keepdims), out)


def _spread(a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: Any, finish: Any) -> Any:
    """Returns `finish` of the variance."""
    dtype = named_dtype(dtype, float_dtype(a.dtype))
    require(dtype.kind == "f", TypeError, "the `dtype` of a variance must be a float in a kernel")
    axes = some_axes(axis, a.ndim)
    centres = _means(a, axes, np.float64)
    count = max(math.prod([a.shape[k] for k in axes]) - ddof, 0)

    def square(index: Shape) -> Any:
        centre = item(centres, _without(index, axes)) if centres.ndim else centres
        return (item(a, index) - centre) ** 2

    result = float_sums(a.shape, axes, square, lambda s: dtype(finish(s / count)))
    return _with_kept_axes(result, axes, a.ndim, keepdims)


@implements("np.var")
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Any:
    return delivered(_spread(as_array(a), axis, dtype, ddof, keepdims, np.float64), out)


@implements("np.std")
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
) -> Any:
    return delivered(_spread(as_array(a), axis, dtype, ddof, keepdims, sqrt), out)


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
        rows = np.concatenate((rows, _variables(y, rowvar)))
    centred = as_array(rows - mean(rows, 1, np.float64, keepdims=True))
    lost = ddof if ddof is not None else 0 if bias else 1
    result = centred @ centred.T / max(rows.shape[1] - lost, 0)
    if y is None and as_array(m).ndim == 1:
        return result[0, 0]
    require(len(rows) != 1, ValueError, "give `np.cov` a single variable as a vector")
    return result


def _variables(m: Any, rowvar: Any) -> Any:
    """Returns a matrix with a row for each variable."""
    m = as_array(m)
    require(m.ndim in (1, 2), ValueError, "`np.cov` takes vectors and matrices")
    return m[None] if m.ndim == 1 else m if constant(rowvar) else m.T


def _position_of_best(a: Any, axis: Any, keepdims: Any, is_better: Any) -> Any:
    """As in NumPy, the first NaN beats everything."""

    def combine(shape: Shape, element: Any) -> Any:
        best, position = element((0,)), 0
        for k in range(1, shape[0]):
            x = element((k,))
            wins = (is_better(x, best) | (x != x)) & (best == best)
            best, position = where(wins, x, best), where(wins, k, position)
        return np.int64(position)

    values, along = flat_unless(a, axis)
    _require_elements(values, along, "argmin` or `argmax")
    result = reduce(values, along, keepdims, combine)
    return result.reshape((1,) * as_array(a).ndim) if axis is None and keepdims else result


@implements("np.argmin")
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return delivered(_position_of_best(a, axis, keepdims, lambda x, best: x < best), out)


@implements("np.argmax")
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return delivered(_position_of_best(a, axis, keepdims, lambda x, best: x > best), out)


def scan(combine: Any, a: Any, axis: int, dtype: Any) -> Any:
    """Returns the running results of `combine` along an axis."""
    result = np.empty(a.shape, dtype)

    def scan_line(others: Shape) -> None:
        if a.shape[axis] > 0:
            running = dtype(item(a, inserted(others, axis, 0)))
            put(result, inserted(others, axis, 0), running)
            for k in range(1, a.shape[axis]):
                index = inserted(others, axis, k)
                running = dtype(combine(running, dtype(item(a, index))))
                put(result, index, running)

    for_each(removed(a.shape, axis), scan_line)
    return result


@implements("np.cumsum")
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    a, axis = flat_unless(a, axis)
    return delivered(scan(np.add, a, axis, _total_dtype(a, dtype)), out)


@implements("np.cumprod")
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    a, axis = flat_unless(a, axis)
    return delivered(scan(np.multiply, a, axis, _total_dtype(a, dtype)), out)


@implements("ufunc.accumulate")
def accumulate(ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    a = as_array(array)
    result = scan(ufunc, a, one_axis(axis, a.ndim), _ufunc_dtype(ufunc, a, dtype))
    return delivered(result, out)


def _ufunc_dtype(ufunc: Any, a: Any, dtype: Any) -> Any:
    if ufunc in (np.add, np.multiply):
        return _total_dtype(a, dtype)
    return named_dtype(dtype, ufunc(a.dtype(1), a.dtype(1)).dtype)


@implements("ufunc.reduce")
def reduce_by(
    ufunc: Any, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: Any = False
) -> Any:
    a = as_array(array)
    dtype = _ufunc_dtype(ufunc, a, dtype)
    if ufunc in (np.add, np.logical_or, np.multiply, np.logical_and):
        code = "add" if ufunc in (np.add, np.logical_or) else "mul"
        return delivered(folded(code, a, axis, dtype, keepdims), out)
    _require_elements(a, axis, "reduce")
    if ufunc in (np.minimum, np.maximum):
        code = "min" if ufunc is np.minimum else "max"
        return delivered(folded(code, a, axis, dtype, keepdims), out)

    def combine(shape: Shape, element: Any) -> Any:
        require(len(shape) == 1, ValueError, "this ufunc reduces one axis at a time")
        running = dtype(element((0,)))
        for k in range(1, shape[0]):
            running = dtype(ufunc(running, dtype(element((k,)))))
        return running

    return delivered(reduce(a, axis, keepdims, combine), out)


@implements("scipy.special.logsumexp")
def logsumexp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = as_array(a)
    largest = folded("max", as_array(detach(a)), axis, float_dtype(a.dtype), True)
    shift = where(isfinite(largest), largest, 0)
    terms = np.exp(a - shift)
    return np.log(sum_(terms, axis, keepdims=keepdims)) + sum_(shift, axis, keepdims=keepdims)


@implements("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Any:
    x = as_array(x)
    terms = np.exp(x - folded("max", x, axis, float_dtype(x.dtype), True))
    return terms / sum_(terms, axis, keepdims=True)
