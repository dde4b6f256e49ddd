"""Functions that make arrays. `np.zeros`, `np.array` and their kin are builtins of the frontend."""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime
from undertow.language.elementwise import where
from undertow.language.intrinsics import require, rounded_product
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    as_view,
    broadcast_shapes,
    common_dtype,
    constant,
    for_each,
    generate,
    is_inexact,
    is_tuple,
    item,
    merge_axes,
    named_dtype,
    put,
    replaced,
    require_equal,
    stretch,
)


def _filled(shape: Shape, dtype: Any, element: Any) -> Any:
    """Does what `generate` does, for a shape that comes from the user and so needs checking."""
    result = np.empty(shape, dtype)
    for_each(result.shape, lambda index: put(result, index, element(index)))
    return result


@implements("np.ndarray")
def ndarray(shape: Any, dtype: Any = None) -> Any:
    return np.empty(shape, dtype)


@implements("np.copy")
def copy(a: Any) -> Any:
    return a.copy()


@implements("np.ascontiguousarray")
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    a = np.atleast_1d(a)
    dtype = named_dtype(dtype, a.dtype)
    return a.ravel().reshape(a.shape) if dtype == a.dtype else a.astype(dtype)


@implements("np.arange")
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    require(step != 0, ZeroDivisionError, "the step of `np.arange` must not be zero")
    if common_dtype(np.int64(0), start, stop, step).kind == "f":
        dtype = named_dtype(dtype, np.float64)
        count = max(math.ceil(np.float64(stop - start) / step), 0)
    else:
        dtype = named_dtype(dtype, np.int64)
        count = len(range(start, stop, step))
    first = dtype(start)
    stride = dtype(start + step) - first
    return _filled((count,), dtype, lambda k: first + _unfused_product(dtype(k[0]), stride))


def _unfused_product(x: Any, y: Any) -> Any:
    """Returns `x * y`, which is not fused into a sum, so that a grid has NumPy's very points."""
    return rounded_product(x, y) if y.dtype.kind == "f" else x * y


@implements("np.linspace")
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
) -> Any:
    start, stop = [np.array(x) if is_tuple(x) else x for x in (start, stop)]
    working = ((start + stop) * 1.0).dtype
    dtype, shape = named_dtype(dtype, working), broadcast_shapes(start.shape, stop.shape)
    first, last = working(start), working(stop)
    intervals = num - 1 if endpoint else num
    step = (last - first) / max(intervals, 1)

    def point(index: Shape) -> Any:
        low, high, gap = [
            item(stretch(as_array(x), shape), index[1:]) if shape else x
            for x in (first, last, step)
        ]
        is_last = (index[0] == intervals) & (intervals > 0)
        x = where(is_last, high, _unfused_product(working(index[0]), gap) + low)
        return x if is_inexact(dtype) else np.floor(x)

    points = _filled((num, *shape), dtype, point)
    return (points, where(intervals > 0, step, math.nan)) if constant(retstep) else points


@implements("np.eye")
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    return _filled((N, N if M is None else M), dtype, lambda index: index[1] - index[0] == k)


@implements("np.identity", "ut.eye")
def identity(n: Any, dtype: Any = None) -> Any:
    return np.eye(n, dtype=dtype)


@implements("np.diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    a = np.moveaxis(as_view(a), (axis1, axis2), (-2, -1))
    shifted = as_array(a[..., max(-offset, 0) :, max(offset, 0) :])
    return merge_axes(shifted, (*range(a.ndim - 1), a.ndim - 2))


@implements("np.diag")
def diag(v: Any, k: Any = 0) -> Any:
    if np.ndim(v) == 2:
        return diagonal(v, k)
    v = as_array(v)
    require(v.ndim == 1, ValueError, "`np.diag` takes a vector or a matrix")
    row, column = max(-k, 0), max(k, 0)
    result = np.zeros((len(v) + abs(k),) * 2, v.dtype)
    for_each(v.shape, lambda i: put(result, (i[0] + row, i[0] + column), item(v, i)))
    return result


def _triangle(m: Any, is_kept: Any) -> Any:
    m = as_array(m)
    m = stretch(m, m.shape * 2) if m.ndim == 1 else m
    zero = m.dtype(0)
    return generate(m.shape, lambda i: where(is_kept(i[-1] - i[-2]), item(m, i), zero))


@implements("np.tril")
def tril(m: Any, k: Any = 0) -> Any:
    return _triangle(m, lambda diagonal: diagonal <= k)


@implements("np.triu")
def triu(m: Any, k: Any = 0) -> Any:
    return _triangle(m, lambda diagonal: diagonal >= k)


@implements("np.meshgrid")
def meshgrid(*xi: Any, indexing: Any = "xy", sparse: Any = False) -> Any:
    require(indexing in ("xy", "ij"), ValueError, '`indexing` must be "xy" or "ij"')
    lines = [as_array(as_array(x).reshape(-1)) for x in xi]
    swaps = indexing == "xy" and len(lines) > 1
    axes = [1 - k if swaps and k < 2 else k for k in range(len(lines))]
    shape = tuple([len(lines[k]) for k in axes])

    def grid(line: Any, axis: int) -> Any:
        own = replaced((1,) * len(shape), axis, len(line)) if constant(sparse) else shape
        return generate(own, lambda index: item(line, (index[axis],)))

    return tuple([grid(line, axis) for line, axis in zip(lines, axes, strict=True)])


def _grid_lines(ranges: Any) -> Any:
    """The frontend passes the start, stop and step of each slice. An imaginary step is a count."""

    def line(start: Any, stop: Any, step: Any) -> Any:
        if isinstance(step, complex):
            return linspace(start, stop, int(abs(step)))
        return arange(start, stop, step)

    lines = [line(0 if p is None else p, q, 1 if step is None else step) for p, q, step in ranges]
    return [x.astype(common_dtype(*lines)) for x in lines]


@implements("np.mgrid")
def mgrid(ranges: Any, is_stacked: bool) -> Any:
    lines = _grid_lines(ranges)
    return np.stack(meshgrid(*lines, indexing="ij")) if is_stacked else lines[0]


@implements("np.ogrid")
def ogrid(ranges: Any, is_several: bool) -> Any:
    lines = _grid_lines(ranges)
    return meshgrid(*lines, indexing="ij", sparse=True) if is_several else lines[0]


@implements("np.fromiter")
def fromiter(iter: Any, dtype: Any, count: Any = -1) -> Any:
    items = as_array(np.array(list(iter), dtype))
    require(count <= len(items), ValueError, f"there are only {len(items)} items, not {count}")
    return items[: where(count < 0, len(items), count)]


@implements("np.result_type")
def result_type(*operands: Any) -> Any:
    total: Any = np.bool_(False)
    for x in operands:
        if isinstance(x, np.ndarray):
            x = x.dtype(0)
        total = total + (
            x if np.isscalar(x) and not isinstance(x, str) else named_dtype(x, None)(0)
        )
    return total.dtype


@CompileTime
def _gauss_legendre(deg: int) -> Any:
    return tuple(tuple(x.tolist()) for x in np.polynomial.legendre.leggauss(deg))


@implements("np.polynomial.legendre.leggauss")
def leggauss(deg: Any) -> Any:
    points, weights = _gauss_legendre(deg)
    return np.array(points), np.array(weights)


@implements("np.logspace")
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    points = base ** linspace(start, stop, num, endpoint)
    return points.astype(named_dtype(dtype, points.dtype))


@implements("np.geomspace")
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True) -> Any:
    first, last = np.float64(start), np.float64(stop)
    require(np.sign(first) * np.sign(last) > 0, ValueError, "the ends must have one sign, not 0")
    k, points = np.arange(num), logspace(np.log10(abs(first)), np.log10(abs(last)), num, endpoint)
    points = np.where((k == num - 1) & endpoint, last, np.sign(first) * points)
    return np.where(k == 0, first, points)


@implements("np.indices")
def indices(dimensions: Any, dtype: Any = int) -> Any:
    return np.stack(meshgrid(*[np.arange(n, dtype=dtype) for n in dimensions], indexing="ij"))


@implements("np.fromfunction")
def fromfunction(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return function(*meshgrid(*[np.arange(n, dtype=dtype) for n in shape], indexing="ij"))


@implements("np.tri")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    return _filled((N, N if M is None else M), dtype, lambda index: index[1] - index[0] <= k)


@implements("np.tril_indices")
def tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(tri(n, m, k, bool))


@implements("np.triu_indices")
def triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(~tri(n, m, k - 1, bool))


@implements("np.diag_indices")
def diag_indices(n: Any) -> Any:
    return (np.arange(n),) * 2


@implements("np.diag_indices_from")
def diag_indices_from(arr: Any) -> Any:
    require_equal(arr.shape[1:], arr.shape[:-1], f"the extents of shape {arr.shape} differ")
    return (np.arange(len(arr)),) * arr.ndim


@implements("np.tril_indices_from")
def tril_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = arr.shape
    return tril_indices(rows, k, columns)


@implements("np.triu_indices_from")
def triu_indices_from(arr: Any, k: Any = 0) -> Any:
    rows, columns = arr.shape
    return triu_indices(rows, k, columns)


def _cosine_window(count: Any, constant_term: float, first: float, second: float = 0.0) -> Any:
    angles = np.arange(1 - count, count, 2) * (math.pi / max(count - 1, 1))
    window = constant_term + first * np.cos(angles)
    return window + second * np.cos(2 * angles) if second else window


@implements("np.hanning")
def hanning(M: Any) -> Any:
    return _cosine_window(M, 0.5, 0.5)


@implements("np.hamming")
def hamming(M: Any) -> Any:
    return _cosine_window(M, 0.54, 0.46)


@implements("np.blackman")
def blackman(M: Any) -> Any:
    return _cosine_window(M, 0.42, 0.5, 0.08)
