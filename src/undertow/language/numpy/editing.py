"""Functions that add, remove, replace or piece together the parts of arrays."""

from typing import Any

import numpy as np

from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    as_array,
    as_tuple,
    flat_unless,
    generate,
    is_tuple,
    item,
    replaced,
    require_rank,
)


def _position(k: Any, n: Any, last: Any) -> Any:
    require(k.dtype.kind in ("i", "u"), TypeError, "a position must be an integer")
    require((-n <= k) & (k <= last), IndexError, f"index {k} is out of bounds for size {n}")
    return int(k) + where(k < 0, n, 0)


@implements("np.delete")
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    a, axis = flat_unless(arr, axis)
    n = a.shape[axis]
    if np.isscalar(obj):
        k = _position(obj, n, n - 1)
        shape = replaced(a.shape, axis, max(n - 1, 0))
        return generate(shape, lambda i: item(a, replaced(i, axis, i[axis] + (i[axis] >= k))))
    is_kept = np.ones(n, bool)
    is_kept[obj if isinstance(obj, slice) else as_array(obj)] = False
    return np.take(a, np.flatnonzero(is_kept), axis)


@implements("np.insert")
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    require(np.isscalar(obj), TypeError, "`np.insert` in a kernel takes one position")
    a, axis = flat_unless(arr, axis)
    k, rows = _position(obj, a.shape[axis], a.shape[axis]), np.moveaxis(a, axis, 0)
    given = as_array(values)
    count = len(given) if given.ndim == a.ndim else 1
    result = np.empty(replaced(a.shape, axis, len(rows) + count), a.dtype)
    new_rows = np.moveaxis(result, axis, 0)
    new_rows[np.arange(len(rows)) + count * (np.arange(len(rows)) >= k)] = rows
    new_rows[k + np.arange(count)] = given
    return result


def _depth(blocks: Any) -> Any:
    return 1 + _depth(blocks[0]) if is_tuple(blocks) else 0


def _rank(blocks: Any) -> Any:
    return max([_rank(x) for x in blocks]) if is_tuple(blocks) else np.ndim(blocks)


def _joined(blocks: Any, depth: int, rank: int) -> Any:
    require(_depth(blocks) == depth, ValueError, "the lists of `np.block` differ in depth")
    if depth == 0:
        return np.array(blocks, ndmin=rank)
    return np.concatenate([_joined(x, depth - 1, rank) for x in blocks], -depth)


@implements("np.block")
def block(arrays: Any) -> Any:
    return _joined(arrays, _depth(arrays), max(_depth(arrays), _rank(arrays)))


@implements("scipy.linalg.block_diag")
def block_diag(*arrs: Any) -> Any:
    blocks = [as_array(np.atleast_2d(a)) for a in arrs]
    shape = sum(len(a) for a in blocks), sum(a.shape[1] for a in blocks)
    result, row, column = np.zeros(shape, np.result_type(*blocks)), 0, 0
    for a in blocks:
        result[row:, column:][: len(a), : a.shape[1]] = a
        row, column = row + len(a), column + a.shape[1]
    return result


@implements("scipy.linalg.toeplitz")
def toeplitz(c: Any, r: Any = None) -> Any:
    column, row = as_array(c), as_array(np.conjugate(c) if r is None else r)
    require(column.ndim == row.ndim == 1, TypeError, "`toeplitz` in a kernel takes vectors")
    diagonals = as_array(np.concatenate((row[:0:-1], column)))
    return generate(
        (len(column), len(row)), lambda i: item(diagonals, (len(row) - 1 + i[0] - i[1],))
    )


@implements("np.piecewise")
def piecewise(x: Any, condlist: Any, funclist: Any) -> Any:
    masks = as_tuple(condlist)
    masks = [as_array(np.atleast_1d(mask)) != 0 for mask in masks]
    if len(funclist) == len(masks) + 1:
        masks = [*masks, ~np.any(masks, 0)]
    require(len(funclist) == len(masks), ValueError, "`funclist` and `condlist` differ in length")
    points = as_array(np.atleast_1d(x))
    result = np.zeros(points.shape, points.dtype)
    for mask, f in zip(masks, funclist, strict=True):
        result[mask] = f(points[mask]) if callable(f) else f
    return result if np.ndim(x) else result[0]


@implements("np.put_along_axis")
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    require(arr.ndim == np.ndim(indices), ValueError, "the array and its indices differ in rank")
    arr[replaced(np.ix_(*[np.arange(n) for n in arr.shape]), axis % arr.ndim, indices)] = values


@implements("np.setdiff1d")
def setdiff1d(ar1: Any, ar2: Any) -> Any:
    values = np.unique(ar1)
    return values[~np.isin(values, ar2)]


@implements("np.union1d")
def union1d(ar1: Any, ar2: Any) -> Any:
    return np.unique(np.concatenate((ar1, ar2), None))


@implements("np.put")
def put(a: Any, ind: Any, v: Any) -> None:
    positions, values = as_array(np.ravel(ind)), as_array(np.ravel(v).copy())
    is_inside = np.all((-a.size <= positions) & (positions < a.size))
    require(is_inside, IndexError, f"an index is out of bounds for size {a.size}")
    places = np.unravel_index(np.where(positions < 0, positions + a.size, positions), a.shape)
    for k in range(len(positions) if len(values) else 0):
        a[tuple([x[k] for x in places])] = values[k % len(values)]


@implements("np.putmask")
def putmask(a: Any, mask: Any, values: Any) -> None:
    is_taken = (np.reshape(mask, a.shape) != 0) & (np.size(values) > 0)
    np.copyto(a, values if np.isscalar(values) else resize(values, a.shape), where=is_taken)


@implements("np.resize")
def resize(a: Any, new_shape: Any) -> Any:
    values, shape = as_array(np.ravel(a)), as_tuple(new_shape)
    result, n = np.zeros(shape, values.dtype), len(values)
    if n > 0:
        result[...] = values[np.arange(result.size) % n].reshape(shape)
    return result


@implements("np.compress")
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    require_rank(as_array(condition), 1, "np.compress")
    return np.take(a, np.flatnonzero(condition), axis)


@implements("np.extract")
def extract(condition: Any, arr: Any) -> Any:
    return np.take(arr, np.flatnonzero(condition))


@implements("np.choose")
def choose(a: Any, choices: Any) -> Any:
    require(as_array(a).dtype.kind != "f", TypeError, "the indices of `choose` must be integers")
    require(np.all((0 <= a) & (a < len(choices))), ValueError, "there is no such choice")
    if is_tuple(choices):
        return np.select([a == k for k in range(len(choices))], choices, choices[0])
    return choices[(a + 0, *np.ix_(*[np.arange(n) for n in choices.shape[1:]]))]


@implements("np.diagflat")
def diagflat(v: Any, k: Any = 0) -> Any:
    return np.diag(np.ravel(v), k)


@implements("scipy.linalg.circulant")
def circulant(c: Any) -> Any:
    return toeplitz(c, np.roll(as_array(c)[::-1], 1))
