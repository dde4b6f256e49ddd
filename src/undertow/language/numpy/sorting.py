"""Sorting. On the CPU, NumPy itself sorts large arrays, with the SIMD code that it has for that."""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import PythonRoutine
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    add_to,
    as_array,
    constant,
    copied,
    flat_unless,
    float_dtype,
    for_each,
    generate,
    in_parallel,
    inserted,
    is_tuple,
    item,
    one_axis,
    put,
    removed,
    some_axes,
)

_LEAST_FOR_NUMPY = 1000  # An array with fewer elements is not worth a call of Python.
_MERGED_AT_ONCE = 250  # With a power of two, the parts would share cache sets.


def precedes(x: Any, y: Any) -> Any:
    """Compares as NumPy's sort does, which puts NaN last."""
    return (x < y) | ((y != y) & (x == x))


def _merge_part(keys: Any, positions: Any, line: Shape, row: Any, width: Any, first: Any) -> None:
    """Merges sorted runs of `width` from one row into the other, but only from position `first`.

    A search finds how much of each run comes before that, so all the parts are independent.
    """
    n = keys.shape[-1]

    def key(k: Any) -> Any:
        return item(keys, (row, *line, min(k, n - 1)))

    start = first & -(2 * width)
    middle, stop = min(start + width, n), min(start + 2 * width, n)
    i, high = max(start, first - (stop - middle)), min(first, middle)
    while i < high:
        guess = (i + high) >> 1
        is_past = precedes(key(middle + first - guess - 1), key(guess))
        i, high = where(is_past, i, guess + 1), where(is_past, guess, high)
    j = middle + first - i
    for k in range(first, min(first + _MERGED_AT_ONCE, n)):
        is_next_pair = k == stop
        middle = where(is_next_pair, min(k + width, n), middle)
        stop = where(is_next_pair, min(k + 2 * width, n), stop)
        i, j = where(is_next_pair, k, i), where(is_next_pair, middle, j)
        left, right = key(i), key(j)
        takes_right = (i >= middle) | ((j < stop) & precedes(right, left))
        source = item(positions, (row, *line, where(takes_right, j, i)))
        put(keys, (1 - row, *line, k), where(takes_right, right, left))
        put(positions, (1 - row, *line, k), source)
        i, j = where(takes_right, i, i + 1), where(takes_right, j + 1, j)


def _merge_sort(lines: Any) -> Any:
    """Returns the stable order of each line. Each round of merging is one parallel loop."""
    n = lines.shape[-1]
    keys = np.empty((2, *lines.shape), lines.dtype)
    positions = np.empty(keys.shape, np.int64)

    def load(index: Shape) -> None:
        put(keys, (0, *index), detach(item(lines, index)))
        put(positions, (0, *index), index[-1])

    def merge_all(row: Any, width: Any) -> None:
        def merge(index: Shape) -> None:
            _merge_part(keys, positions, index[:-1], row, width, index[-1] * _MERGED_AT_ONCE)

        for_each((*lines.shape[:-1], (n - 1) // _MERGED_AT_ONCE + 1), merge)

    for_each(lines.shape, load)
    width, row = 1, 0
    while width < n:
        merge_all(row, width)
        width, row = 2 * width, 1 - row
    return generate(lines.shape, lambda index: item(positions, (row, *index)))


def _in_order(lines: Any, order: Any) -> Any:
    return generate(lines.shape, lambda index: item(lines, (*index[:-1], item(order, index))))


@PythonRoutine
def _store_order(lines: Any, order: Any) -> None:
    # NumPy's stable sort is several times slower than two of its default ones. The second of
    # these sorts the positions within each run of ties.
    order[...] = np.argsort(lines)
    ordered, n = np.take_along_axis(lines, order, -1), lines.shape[-1]
    rises = precedes(ordered[..., :-1], ordered[..., 1:])
    if n > 2**32:
        order[...] = np.argsort(lines, kind="stable")
    elif not rises.all():
        offsets = np.zeros(lines.shape, np.uint64)
        offsets[..., 1:] = np.cumsum(rises, -1, np.uint64) * n
        order[...] = np.sort(offsets + order.view(np.uint64)) - offsets


@_store_order.portable_form
def _(lines: Any, order: Any) -> None:
    order[...] = _merge_sort(lines)


_store_order.forward_rule(lambda lines, order, *shadows: _store_order(lines, order))
_store_order.reverse_rule(lambda *arrays: None)


@PythonRoutine
def _store_sorted(lines: Any, result: Any) -> None:
    result[...] = lines
    result.sort()


@_store_sorted.portable_form
def _(lines: Any, result: Any) -> None:
    result[...] = _in_order(lines, _merge_sort(lines))


@_store_sorted.forward_rule
def _(lines: Any, result: Any, lines_tan: Any, result_tan: Any) -> None:
    order = argsort(lines)
    result[...] = _in_order(lines, order)
    result_tan[...] = _in_order(lines_tan, order)


@_store_sorted.reverse_rule
def _(lines: Any, result: Any, lines_adj: Any, result_adj: Any) -> None:
    order, ranks = argsort(lines), np.empty(lines.shape, np.int64)
    for_each(lines.shape, lambda index: put(ranks, (*index[:-1], item(order, index)), index[-1]))
    add_to(lines_adj, _in_order(result_adj, ranks))


def _along(a: Any, axis: Any, dtype: Any, by_merging: Any, routine: Any) -> Any:
    """Applies a function or, to a large array, its routine. Both work along the last axis."""
    a, axis = flat_unless(a, axis)
    lines = np.moveaxis(a, axis, -1)
    result = np.zeros(lines.shape, dtype)
    if in_parallel() or a.size < _LEAST_FOR_NUMPY:
        result[...] = by_merging(lines)
    else:
        routine(copied(lines, a.dtype), result)
    return result if axis == a.ndim - 1 else copied(np.moveaxis(result, -1, axis), dtype)


@implements("np.argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _along(detach(as_array(a)), axis, np.int64, _merge_sort, _store_order)


@implements("np.sort")
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a = as_array(a)
    return _along(a, axis, a.dtype, lambda x: _in_order(x, _merge_sort(x)), _store_sorted)


@implements("ndarray.sort")
def sort_in_place(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = sort(a, one_axis(axis, a.ndim))


@PythonRoutine
def _store_partition(lines: Any, ranks: Any, order: Any) -> None:
    order[...] = np.argpartition(lines, ranks)


@_store_partition.portable_form
def _(lines: Any, ranks: Any, order: Any) -> None:
    order[...] = _merge_sort(lines)


_store_partition.forward_rule(lambda *arrays: _store_partition(*arrays[:3]))
_store_partition.reverse_rule(lambda *arrays: None)


@implements("np.argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    given, n = as_array(np.ravel(kth)), np.size(a, axis)
    require(given.dtype.kind in ("i", "u"), TypeError, "`kth` must be integers")
    ranks = as_array(copied(given, np.int64))
    require(np.all((ranks >= -n) & (ranks < n)), ValueError, f"`kth` is out of bounds for size {n}")

    def store(lines: Any, order: Any) -> None:
        _store_partition(lines, ranks, order)

    return _along(detach(as_array(a)), axis, np.int64, _merge_sort, store)


@implements("np.partition")
def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    return np.take_along_axis(a, argpartition(a, kth, axis), axis)


def _with_one_axis(a: Any, axis: Any) -> Any:
    """Returns the array and the axis to work along. Several axes are merged into a last one."""
    if not is_tuple(axis):
        return flat_unless(a, axis)
    axes = some_axes(axis, np.ndim(a))
    kept = np.ndim(a) - len(axes)
    moved = np.moveaxis(a, axes, tuple(range(kept, np.ndim(a))))
    return as_array(moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))), kept


@implements("np.median")
def median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if constant(keepdims):
        return np.expand_dims(median(a, axis), some_axes(axis, np.ndim(a)))
    a, axis = _with_one_axis(a, axis)
    n, dtype, ordered = a.shape[axis], float_dtype(a.dtype), sort(a, axis)
    require(n > 0, ValueError, "an empty array has no median")

    def element(others: Shape) -> Any:
        positions = (n - 1) // 2, n // 2, n - 1
        low, high, last = [dtype(item(ordered, inserted(others, axis, k))) for k in positions]
        return where(last != last, last, where(n % 2 == 1, low, (low + high) / 2))

    return generate(removed(a.shape, axis), element)


@implements("np.quantile")
def quantile(a: Any, q: Any, axis: Any = None) -> Any:
    (a, axis), levels = _with_one_axis(a, axis), as_array(q)
    n, dtype, ordered = (
        a.shape[axis],
        (float_dtype(a.dtype)(0) * (levels if is_tuple(q) else q)).dtype,
        sort(a, axis),
    )
    require(n > 0, IndexError, "an empty array has no quantile")
    require(np.all((levels >= 0) & (levels <= 1)), ValueError, "a quantile must be from 0 to 1")

    def element(index: Shape) -> Any:
        position, others = (
            np.float64(item(levels, index[: levels.ndim])) * (n - 1),
            index[levels.ndim :],
        )
        k = int(position)
        places = k, min(k + 1, n - 1), n - 1
        low, high, last = [dtype(item(ordered, inserted(others, axis, j))) for j in places]
        return where(last != last, last, dtype(low + (high - low) * (position - k)))

    return generate(levels.shape + removed(a.shape, axis), element)


@implements("np.percentile")
def percentile(a: Any, q: Any, axis: Any = None) -> Any:
    return quantile(a, (np.array(q) if is_tuple(q) else q) / 100, axis)


@implements("np.lexsort")
def lexsort(keys: Any) -> Any:
    require(np.ndim(keys[0]) == 1, TypeError, "in a kernel, the keys of `lexsort` must be vectors")
    order = np.arange(len(keys[0]))
    for key in keys:
        require(len(key) == len(order), ValueError, "the keys differ in length")
        order = order[np.argsort(as_array(key)[order])]
    return order
