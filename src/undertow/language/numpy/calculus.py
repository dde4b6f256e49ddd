"""Differences and integrals of sampled functions."""

import math
from typing import Any

import numpy as np

from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    constant,
    float_dtype,
    generate,
    inserted,
    item,
    one_axis,
    removed,
    replaced,
    require_equal,
    some_axes,
    stretch,
)


def _slopes(f: Any, spacing: Any, axis: int, edge_order: int) -> Any:
    """Differentiates the parabola through three points, or at an edge perhaps a line."""
    n, dtype, grid = f.shape[axis], float_dtype(f.dtype), as_array(spacing)
    require(n > edge_order, ValueError, f"`np.gradient` needs more than {edge_order} points")
    if grid.ndim:
        require_equal(grid.shape, (n,), "the coordinates and the axis differ in length")

    def element(index: Shape) -> Any:
        def step(k: Any) -> Any:
            return 1.0 * item(grid, (k + 1,)) - item(grid, (k,)) if grid.ndim else spacing

        def rise(k: Any) -> Any:
            low, high = [dtype(item(f, replaced(index, axis, j))) for j in (k, k + 1)]
            return (high - low) / step(k)

        k = index[axis]
        if 0 < k < n - 1:
            if grid.ndim:
                return dtype(
                    rise(k - 1) + (rise(k) - rise(k - 1)) * step(k - 1) / (step(k - 1) + step(k))
                )
            low, high = [dtype(item(f, replaced(index, axis, j))) for j in (k - 1, k + 1)]
            return dtype((high - low) / (2 * spacing))
        outer, inner = where(k == 0, 0, n - 2), where(k == 0, 1, n - 3)
        if edge_order == 1:
            return dtype(rise(outer))
        share = step(outer) / (step(outer) + step(inner))
        return dtype(rise(outer) + (rise(outer) - rise(inner)) * share)

    return generate(f.shape, element)


@implements("np.gradient")
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    f, edge_order = as_array(f), constant(edge_order)
    axes = some_axes(axis, f.ndim)
    require(edge_order in (1, 2), ValueError, "`edge_order` must be 1 or 2")
    spacings = varargs if len(varargs) > 1 else (varargs if varargs else (1.0,)) * len(axes)
    require(len(spacings) == len(axes), TypeError, "`np.gradient` takes one spacing for each axis")
    slopes = [_slopes(f, h, k, edge_order) for h, k in zip(spacings, axes, strict=True)]
    return tuple(slopes) if len(axes) > 1 else slopes[0]


@implements("np.trapezoid", "scipy.integrate.trapezoid")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    return np.sum(_trapezoids(y, x, dx, axis), -1)


def _trapezoids(y: Any, x: Any, dx: Any, axis: Any) -> Any:
    """Returns the area over each interval, along the last axis."""
    y = as_array(y)
    lines = np.moveaxis(y, one_axis(axis, y.ndim), -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    return dx * (lines[..., 1:] + lines[..., :-1]) / 2.0


@implements("scipy.integrate.cumulative_trapezoid")
def cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None
) -> Any:
    totals = np.cumsum(_trapezoids(y, x, dx, axis), -1)
    if initial is not None:
        require(initial == 0, ValueError, "`initial` must be 0 or None")
        totals = np.insert(totals, 0, 0, -1)
    return np.moveaxis(totals, -1, axis).copy()


@implements("scipy.integrate.simpson")
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: Any = -1) -> Any:
    """An odd interval at the end takes its share of the parabola through the last three points."""
    y = as_array(y)
    axis = one_axis(axis, y.ndim)
    n, shape = y.shape[axis], removed(y.shape, axis)
    require(n > 0, IndexError, "`simpson` needs a point")
    grid = as_array(dx if x is None else x)
    if x is not None:
        grid = grid if grid.ndim == 1 else stretch(grid, replaced(y.shape, axis, grid.shape[axis]))
        require_equal(grid.shape, (n,) if grid.ndim == 1 else y.shape, "`x` does not suit `y`")
    dtype = float_dtype(y.dtype) if x is None else (y.dtype(0) * np.float64(1)).dtype

    def along(a: Any, index: Shape, k: Any) -> Any:
        return item(a, (k,) if a.ndim == 1 else inserted(index, axis, k))

    def step(index: Shape, k: Any) -> Any:
        return 1.0 if x is None else np.float64(along(grid, index, k + 1)) - along(grid, index, k)

    def ratio(a: Any, b: Any) -> Any:
        return where(b == 0, 0, a / where(b == 0, 1, b))

    def element(index: Shape) -> Any:
        total = dtype(0) * np.float64(1)
        for k in range(0, n - 2, 2):
            a, b = step(index, k), step(index, k + 1)
            weights = 2 - ratio(b, a), (a + b) * ratio(a + b, a * b), 2 - ratio(a, b)
            total += (a + b) / 6 * sum(w * along(y, index, k + j) for j, w in enumerate(weights))
        if n == 2:
            total += step(index, 0) / 2 * (1.0 * along(y, index, 0) + along(y, index, 1))
        elif n % 2 == 0:
            a, b = step(index, n - 3), step(index, n - 2)
            total += ratio(2 * b * b + 3 * a * b, 6 * (a + b)) * along(y, index, n - 1)
            total += ratio(b * b + 3 * a * b, 6 * a) * along(y, index, n - 2)
            total -= ratio(b * b * b, 6 * a * (a + b)) * along(y, index, n - 3)
        return dtype(total * dx if x is None else total)

    return generate(shape, element) if len(shape) else element(())


@implements("np.unwrap")
def unwrap(p: Any, *, axis: Any = -1, period: Any = math.tau) -> Any:
    p = as_array(p)
    require(
        (p.dtype(0) * period).dtype.kind == "f", TypeError, "`np.unwrap` in a kernel takes floats"
    )
    steps, half = np.diff(p, axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    corrections = np.where(abs(steps) < half, 0, wrapped - steps)
    return p + np.insert(np.cumsum(corrections, axis), 0, 0, axis)


@implements("np.ediff1d")
def ediff1d(ary: Any) -> Any:
    return np.diff(np.ravel(ary))
