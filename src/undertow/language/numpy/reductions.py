"""Reductions and scans."""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    constant,
    delivered,
    flat_unless,
    fold,
    for_each,
    generate,
    in_parallel,
    inserted,
    is_inexact,
    item,
    named_dtype,
    one_axis,
    put,
    removed,
    some_axes,
    wide_dtype,
)

_ALL = slice(None)


def with_kept_axes(result: Any, axes: Shape, rank: int, keepdims: Any) -> Any:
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
    return with_kept_axes(result, named, a.ndim, keepdims)


def without(items: Shape, axes: Shape) -> Shape:
    return tuple([x for k, x in enumerate(items) if k not in axes])


def float_sums(shape: Shape, axes: Shape, term: Any, finish: Any, wide: Any = np.float64) -> Any:
    """Sums `term(index)` over the axes in the dtype `wide`, and returns `finish` of each sum."""
    kept = without(tuple(range(len(shape))), axes)
    if 0 in axes and len(shape) - 1 in kept and not in_parallel():
        # Summing one column after another would read memory out of order.
        totals = np.zeros(without(shape, axes), wide)
        for_each(shape, lambda index: put(totals, without(index, axes), term(index), "add"))
        return generate(totals.shape, lambda index: finish(item(totals, index)))

    def element(outer: Shape) -> Any:
        def reordered(inner: Shape) -> Any:
            return term(tuple([(outer + inner)[k] for k in _places(kept, len(shape))]))

        return finish(fold("add", without(shape, kept), reordered, wide))

    return generate(without(shape, axes), element)


@CompileTime
def _places(kept: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Returns where each axis stands when the kept ones are put first."""
    order = [*kept, *(k for k in range(rank) if k not in kept)]
    return tuple(map(order.index, range(rank)))


def _total_dtype(a: Any, dtype: Any) -> Any:
    if is_inexact(a.dtype):
        return named_dtype(dtype, a.dtype)
    return named_dtype(dtype, np.uint64 if a.dtype.kind == "u" else np.int64)


def folded(code: str, a: Any, axis: Any, dtype: Any, keepdims: Any) -> Any:
    if code == "add" and is_inexact(dtype):
        axes = some_axes(axis, a.ndim)
        sums = float_sums(
            a.shape, axes, lambda index: dtype(item(a, index)), dtype, wide_dtype(dtype)
        )
        return with_kept_axes(sums, axes, a.ndim, keepdims)

    def combine(shape: Shape, element: Any) -> Any:
        return fold(code, shape, lambda index: dtype(element(index)), dtype)

    return reduce(a, axis, keepdims, combine)


def _masked(a: Any, mask: Any, neutral: Any) -> Any:
    """Returns `a`, with `neutral` wherever the option `where` is false."""
    a = as_array(a)
    if mask is None:
        return a
    mask = as_array(mask)
    require(mask.dtype.kind == "b", TypeError, "`where` must hold bools")
    mask = np.broadcast_to(mask, a.shape)
    return as_array(generate(a.shape, lambda i: where(item(mask, i), item(a, i), a.dtype(neutral))))


def _including(result: Any, ufunc: Any, initial: Any) -> Any:
    return result if initial is None else ufunc(result, result.dtype(initial))


@implements("np.sum")
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    a = _masked(a, where, 0)
    total = folded("add", a, axis, _total_dtype(a, dtype), keepdims)
    return delivered(_including(total, np.add, initial), out)


@implements("np.prod")
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    a = _masked(a, where, 1)
    total = folded("mul", a, axis, _total_dtype(a, dtype), keepdims)
    return delivered(_including(total, np.multiply, initial), out)


def _require_elements(a: Any, axis: Any, name: str) -> None:
    for k in some_axes(axis, a.ndim):
        require(a.shape[k] != 0, ValueError, f"`{name}` of an empty array has no value")


def _extreme(code: str, a: Any, axis: Any, keepdims: Any, initial: Any, mask: Any) -> Any:
    a = as_array(a)
    if initial is None:
        require(mask is None, ValueError, "with `where`, a minimum or maximum needs `initial`")
        _require_elements(a, axis, "amin" if code == "min" else "amax")
    neutral = initial if a.dtype.kind != "f" else math.inf if code == "min" else -math.inf
    found = folded(code, _masked(a, mask, neutral), axis, a.dtype, keepdims)
    return _including(found, np.minimum if code == "min" else np.maximum, initial)


@implements("np.min", "np.amin")
def amin(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    return delivered(_extreme("min", a, axis, keepdims, initial, where), out)


@implements("np.max", "np.amax")
def amax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = None,
) -> Any:
    return delivered(_extreme("max", a, axis, keepdims, initial, where), out)


@implements("np.any")
def any_(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = None
) -> Any:
    return delivered(folded("max", _masked(a, where, 0), axis, np.bool_, keepdims), out)


@implements("np.all")
def all_(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = None
) -> Any:
    return delivered(folded("min", _masked(a, where, 1), axis, np.bool_, keepdims), out)


@implements("np.count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return sum_(as_array(a) != 0, axis, keepdims=keepdims)


@implements("np.ptp")
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return delivered(amax(a, axis, keepdims=keepdims) - amin(a, axis, keepdims=keepdims), out)


def _position_of_best(a: Any, axis: Any, keepdims: Any, code: str) -> Any:
    """As in NumPy, the first NaN beats everything. Both passes over the values are parallel."""

    def combine(shape: Shape, element: Any) -> Any:
        best = fold(code, shape, lambda index: detach(element(index)), values.dtype)

        def position_if_best(index: Shape) -> Any:
            x = element(index)
            return np.int64(where((x == best) | (x != x), index[0], shape[0]))

        return fold("min", shape, position_if_best, np.int64)

    values, along = flat_unless(a, axis)
    _require_elements(values, along, "argmin` or `argmax")
    result = reduce(values, along, keepdims, combine)
    return result.reshape((1,) * as_array(a).ndim) if axis is None and keepdims else result


@implements("np.argmin")
def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return delivered(_position_of_best(a, axis, keepdims, "min"), out)


@implements("np.argmax")
def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return delivered(_position_of_best(a, axis, keepdims, "max"), out)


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
