"""Searching and counting."""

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
    copied,
    flat_unless,
    float_dtype,
    fold,
    for_each,
    generate,
    is_complex,
    is_tuple,
    item,
    put,
    require_equal,
    require_rank,
)
from undertow.language.numpy.sorting import precedes


def _insertion_point(a: Any, x: Any, side: str) -> Any:
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) >> 1
        y = item(a, (middle,))
        is_below = precedes(y, x) if side == "left" else not precedes(x, y)
        low, high = where(is_below, middle + 1, low), where(is_below, high, middle)
    return np.int64(low)


@implements("np.searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left") -> Any:
    a, v = as_array(a), as_array(v)
    require_rank(a, 1, "np.searchsorted")
    require(side in ("left", "right"), ValueError, '`side` must be "left" or "right"')
    return generate(v.shape, lambda index: _insertion_point(a, item(v, index), side))


@implements("np.interp")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = as_array(x), as_array(xp), as_array(fp)
    if is_complex(fp):
        ends = [(None, None) if z is None else (z.real, z.imag) for z in (left, right)]
        real, imag = [interp(x, xp, *part) for part in zip((fp.real, fp.imag), *ends, strict=True)]
        return real + 1j * imag
    require_rank(xp, 1, "np.interp")
    require_equal(xp.shape, fp.shape, "`xp` and `fp` differ in length")
    require(len(xp) > 0, ValueError, "`np.interp` needs at least one point")
    last = len(xp) - 1

    def point(k: Any) -> Any:
        return np.float64(item(xp, (k,))), np.float64(item(fp, (k,)))

    def element(index: Shape) -> Any:
        at = np.float64(item(x, index))
        k = _insertion_point(xp, at, "right") - 1
        (x0, y0), (x1, y1) = point(max(k, 0)), point(min(k + 1, last))
        if at != at:
            return at
        if k < 0:
            return y0 if left is None else np.float64(left)
        if k == last:
            return y0 if right is None or at == x0 else np.float64(right)
        y = (y1 - y0) / (x1 - x0) * (at - x0) + y0
        if y != y:  # An infinite value lies at one end.
            return y0 if at == x0 or y0 == y1 else (y1 - y0) / (x1 - x0) * (at - x1) + y1
        return y

    return generate(x.shape, element)


@implements("np.flatnonzero")
def flatnonzero(a: Any) -> Any:
    a, _ = flat_unless(a, None)
    result, count = np.empty(np.count_nonzero(a), np.int64), 0
    for k in range(len(a)):
        if item(a, (k,)) != 0:
            put(result, (count,), k)
            count += 1
    return result


@implements("np.nonzero", "np.where")
def nonzero(a: Any) -> Any:
    a = as_array(a)
    require(a.ndim > 0, ValueError, "`nonzero` takes an array, not a number")
    return _unravelled(flatnonzero(a), a.shape)


def _unravelled(rest: Any, shape: Shape) -> Any:
    later: Any = ()
    for n in reversed(shape[1:]):
        rest, later = rest // max(n, 1), (rest % max(n, 1), *later)
    return (rest, *later)


def _bin_totals(count: Any, n: Any, weights: Any, dtype: Any, bin_of: Any) -> Any:
    """Adds the weight of each position below `n` to its bin, unless that is negative."""
    totals = np.zeros(count, np.float64 if dtype.kind == "f" else dtype)

    def include(index: Shape) -> None:
        k = bin_of(index)
        if k >= 0:
            put(totals, (k,), 1 if weights is None else item(weights, index), "add")

    for_each((n,), include)
    return totals if totals.dtype == dtype else copied(totals, dtype)


@implements("np.bincount")
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    x = as_array(x)
    require_rank(x, 1, "np.bincount")
    require(x.dtype.kind != "f", TypeError, "`np.bincount` counts integers")
    if weights is not None:
        weights = as_array(weights)
        require_equal(x.shape, weights.shape, "the weights and the values differ in length")
    lowest = fold("min", x.shape, lambda index: item(x, index), np.int64)
    highest = fold("max", x.shape, lambda index: item(x, index), np.int64)
    require(min(lowest, minlength) >= 0, ValueError, "`np.bincount` takes no negative number")
    require(highest < 2**48, MemoryError, "`np.bincount` would need too many bins")
    dtype = np.int64 if weights is None else np.float64
    count = max(highest + 1, minlength)
    return _bin_totals(count, len(x), weights, dtype, lambda index: np.int64(item(x, index)))


def _even_edges(a: Any, count: Any, bounds: Any) -> Any:
    require(count > 0, ValueError, "`bins` must be positive")
    dtype = float_dtype(a.dtype)
    if bounds is not None:
        low, high = [x * 1.0 for x in bounds]
    elif len(a) > 0:
        low, high = dtype(np.min(a)), dtype(np.max(a))
    else:
        low, high = dtype(0), dtype(1)
    is_valid = np.isfinite(low) & np.isfinite(high) & (low <= high)
    require(is_valid, ValueError, f"a histogram cannot range from {low} to {high}")
    margin = where(low == high, 0.5, 0.0)
    return np.linspace(low - margin, high + margin, count + 1, dtype=dtype)


def _edges(a: Any, bins: Any, bounds: Any) -> Any:
    if as_array(bins).ndim == 0:
        return _even_edges(a, bins, bounds)
    edges = as_array(bins)
    require_rank(edges, 1, "bins")
    is_valid = len(edges) > 0 and not np.any(np.diff(edges) < 0)
    require(is_valid, ValueError, "the edges of the bins must rise")
    return edges


def _bin_of(x: Any, edges: Any, is_even: bool) -> Any:
    """Returns -1 for a number outside the bins. The last one includes its upper edge."""
    count = len(edges) - 1
    if is_even:  # A division usually finds the right one.
        low, high = item(edges, (0,)), item(edges, (count,))
        guess = (x - low) * (count / (high - low))
        k = int(where((guess > 0) & (guess < count), guess, 0))
        if item(edges, (k,)) <= x < item(edges, (k + 1,)):
            return k
    k = min(int(_insertion_point(edges, x, "right")), count) - 1
    return where(x <= item(edges, (count,)), k, -1)


@implements("np.histogram")
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if weights is not None:
        require_equal(np.shape(a), np.shape(weights), "the weights and the values differ in shape")
        weights, _ = flat_unless(weights, None)
    a, _ = flat_unless(a, None)
    edges, is_even = _edges(a, bins, range), as_array(bins).ndim == 0
    dtype = np.int64 if weights is None else weights.dtype
    totals = _bin_totals(
        len(edges) - 1, len(a), weights, dtype, lambda i: _bin_of(item(a, i), edges, is_even)
    )
    if constant(density):
        return totals / np.float64(np.diff(edges)) / np.sum(totals), edges
    return totals, edges


@implements("np.histogram2d")
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x, y, weights = as_array(x), as_array(y), None if weights is None else as_array(weights)
    require_rank(x, 1, "np.histogram2d")
    for other in (y,) if weights is None else (y, weights):
        require_equal(x.shape, other.shape, "the arguments of `np.histogram2d` differ in length")
    if is_tuple(bins) and len(bins) == 2:
        pair = bins
    else:
        is_clear = np.shape(bins) != (2,)
        require(is_clear, ValueError, "in a kernel, `bins` for two axes must be a tuple or a list")
        pair = bins, bins
    bounds = (None, None) if range is None else range
    dtype = float_dtype((x.dtype(0) * y.dtype(0)).dtype)
    rows, columns = [
        _edges(copied(a, dtype if bounds[k] is None else np.float64), pair[k], bounds[k])
        for k, a in enumerate((x, y))
    ]
    m, n = len(rows) - 1, len(columns) - 1

    def bin_of(index: Shape) -> Any:
        i = _bin_of(item(x, index), rows, as_array(pair[0]).ndim == 0)
        j = _bin_of(item(y, index), columns, as_array(pair[1]).ndim == 0)
        return where((i >= 0) & (j >= 0), i * n + j, -1)

    totals = _bin_totals(m * n, len(x), weights, np.float64, bin_of).reshape(m, n)
    if constant(density):
        return totals / np.diff(rows)[:, None] / np.diff(columns) / np.sum(totals), rows, columns
    return totals, rows, columns


@implements("np.argwhere")
def argwhere(a: Any) -> Any:
    return np.stack(nonzero(a), 1)


@implements("np.unravel_index")
def unravel_index(indices: Any, shape: Any) -> Any:
    is_inside = np.all((indices >= 0) & (indices < math.prod(shape)))
    require(is_inside, ValueError, f"an index is out of bounds for shape {shape}")
    return _unravelled(np.int64(indices), shape)


@implements("np.ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    require(len(multi_index) == len(dims), ValueError, f"shape {dims} needs an index for each axis")
    total = np.int64(0)
    for axis, n in enumerate(dims):
        k = np.array(multi_index[axis], np.int64)
        require(np.all((k >= 0) & (k < n)), ValueError, f"an index is out of bounds for {dims}")
        total = total * n + k
    return total


@implements("np.digitize")
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    bins, side = as_array(bins), "left" if constant(right) else "right"
    if np.all(np.diff(bins) >= 0):
        return searchsorted(bins, x, side)
    require(np.all(np.diff(bins) <= 0), ValueError, "the bins must rise or fall throughout")
    return len(bins) - searchsorted(bins[::-1], x, side)


@implements("np.isin")
def isin(element: Any, test_elements: Any) -> Any:
    ordered = np.sort(test_elements, None)
    is_found = searchsorted(ordered, element, "right") > searchsorted(ordered, element)
    return is_found & ~np.isnan(element)


@implements("np.unique")
def unique(
    ar: Any, return_index: Any = False, return_inverse: Any = False, return_counts: Any = False
) -> Any:
    a, _ = flat_unless(ar, None)
    if not (constant(return_index) or constant(return_inverse) or constant(return_counts)):
        ordered = np.sort(a)
        return np.concatenate((ordered[:1], ordered[1:][precedes(ordered[:-1], ordered[1:])]))
    order = np.argsort(a)

    def starts_group(index: Shape) -> Any:
        x, y = [item(a, (item(order, (k,)),)) for k in (max(index[0] - 1, 0), index[0])]
        return (index[0] == 0) | precedes(x, y)

    is_first = generate(a.shape, starts_group)
    starts = flatnonzero(is_first)
    extras: Any = (order[starts],) if constant(return_index) else ()
    if constant(return_inverse):
        inverse = np.empty(a.shape, np.int64)
        inverse[order] = np.cumsum(is_first) - 1
        extras = (*extras, inverse.reshape(np.shape(ar)))
    if constant(return_counts):
        extras = (*extras, np.diff(np.append(starts, len(a))))
    return (a[order[starts]], *extras)
