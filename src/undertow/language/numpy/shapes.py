"""Functions that rearrange, join and extend arrays."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime
from undertow.language.elementwise import where
from undertow.language.intrinsics import require, unrolled, weak
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    as_tuple,
    as_view,
    broadcast_shapes,
    common_dtype,
    constant,
    copied,
    delivered,
    flat_unless,
    for_each,
    generate,
    inserted,
    is_in_registers,
    is_one,
    is_short,
    is_tuple,
    item,
    one_axis,
    put,
    removed,
    replaced,
    require_equal,
    require_rank,
    slide,
    some_axes,
    unroll_if_short,
)

_ALL, _REVERSED = slice(None), slice(None, None, -1)


def _viewable(a: Any) -> Any:
    """A vector or matrix stays itself, so that a view of it is known to be one."""
    return a if is_in_registers(a) else as_array(a)


@implements("np.shape")
def shape(a: Any) -> Any:
    return as_array(a).shape


@implements("np.ndim")
def ndim(a: Any) -> Any:
    return as_array(a).ndim


@implements("np.size")
def size(a: Any, axis: Any = None) -> Any:
    return as_array(a).size if axis is None else as_array(a).shape[axis]


@implements("ndarray.item")
def only_item(a: Any) -> Any:
    a = as_array(a)
    require(a.size == 1, ValueError, "only an array of one element has an `item()`")
    return weak(item(a, (0,) * a.ndim))


@implements("np.ravel")
def ravel(a: Any, order: Any = "C") -> Any:
    return _viewable(a).ravel(order)


@implements("np.swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    a = _viewable(a)
    i, j = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    return a.transpose(tuple([j if k == i else i if k == j else k for k in range(a.ndim)]))


@CompileTime
def _order_after_move(source: Any, destination: Any, rank: int) -> tuple[int, ...]:
    distinct_extents = np.broadcast_to(0, range(rank))
    return np.moveaxis(distinct_extents, source, destination).shape


@implements("np.moveaxis")
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = _viewable(a)
    return a.transpose(_order_after_move(source, destination, a.ndim))


@implements("np.expand_dims")
def expand_dims(a: Any, axis: Any) -> Any:
    a = _viewable(a)
    rank = a.ndim + len(as_tuple(axis))
    added = some_axes(axis, rank)
    return a[tuple([None if k in added else _ALL for k in range(rank)])]


@implements("np.squeeze")
def squeeze(a: Any, axis: Any = None) -> Any:
    a = _viewable(a)
    if axis is None:
        dropped = [k for k in range(a.ndim) if is_one(a.shape[k])]
        message = f"`squeeze` of shape {a.shape} needs an `axis` in a kernel"
        for k in unrolled(a.ndim):
            require(k in dropped or a.shape[k] != 1, ValueError, message)
    else:
        dropped = some_axes(axis, a.ndim)
        for k in dropped:
            require(a.shape[k] == 1, ValueError, f"cannot squeeze axis {k} of shape {a.shape}")
    return a[tuple([0 if k in dropped else _ALL for k in range(a.ndim)])]


def atleast_1d(a: Any) -> Any:
    a = _viewable(a)
    return a if a.ndim else a[None]


def atleast_2d(a: Any) -> Any:
    a = atleast_1d(a)
    return a if a.ndim > 1 else a[None]


@implements("np.flip")
def flip(m: Any, axis: Any = None) -> Any:
    m = _viewable(m)
    axes = some_axes(axis, m.ndim)
    return m[tuple([_REVERSED if k in axes else _ALL for k in range(m.ndim)])]


@implements("np.flipud")
def flipud(m: Any) -> Any:
    return flip(m, 0)


@implements("np.fliplr")
def fliplr(m: Any) -> Any:
    return flip(m, 1)


def _copy_into(result: Any, part: Any, axis: int, start: Any) -> None:
    def move(index: Shape) -> None:
        put(result, replaced(index, axis, index[axis] + start), item(part, index))

    for_each(part.shape, move)


@implements("np.concatenate")
def concatenate(arrays: Any, axis: Any = 0, out: Any = None) -> Any:
    require(len(arrays) > 0, ValueError, "there are no arrays to join")
    if not is_tuple(arrays):
        return delivered(_joined_rows(np.array(arrays), axis), out)
    parts = [flat_unless(a, axis)[0] for a in arrays]
    first = parts[0]
    axis = 0 if axis is None else one_axis(axis, first.ndim)
    for part in parts[1:]:
        message = f"cannot join shapes {first.shape} and {part.shape} along axis {axis}"
        require(part.ndim == first.ndim, ValueError, message)
        require_equal(removed(first.shape, axis), removed(part.shape, axis), message)
    length = sum(part.shape[axis] for part in parts)
    result, start = np.empty(replaced(first.shape, axis, length), common_dtype(*parts)), 0
    for part in parts:
        _copy_into(result, part, axis, start)
        start += part.shape[axis]
    return delivered(result, out)


def _joined_rows(rows: Any, axis: Any) -> Any:
    if axis is None:
        return rows.flatten()
    shape, axis = rows.shape[1:], one_axis(axis, rows.ndim - 1)
    moved = as_array(moveaxis(rows, 0, axis).copy())
    return moved.reshape(replaced(shape, axis, len(rows) * shape[axis]))


@implements("np.stack")
def stack(arrays: Any, axis: Any = 0, out: Any = None) -> Any:
    if not is_tuple(arrays):
        return delivered(moveaxis(np.array(arrays), 0, axis).copy(), out)
    return concatenate([expand_dims(as_array(a), axis) for a in arrays], axis, out)


@implements("np.vstack")
def vstack(tup: Any) -> Any:
    return concatenate([atleast_2d(as_array(a)) for a in tup])


@implements("np.hstack")
def hstack(tup: Any) -> Any:
    parts = [atleast_1d(as_array(a)) for a in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@implements("np.column_stack")
def column_stack(tup: Any) -> Any:
    parts = [atleast_1d(as_array(a)) for a in tup]
    return concatenate([a[:, None] if a.ndim == 1 else a for a in parts], 1)


@implements("np.append")
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate((arr, values), axis)


@implements("np.array_split")
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    a = _viewable(ary)
    axis = one_axis(axis, a.ndim)
    if not np.isscalar(indices_or_sections):
        return _parts(a, axis, (0, *indices_or_sections, a.shape[axis]))
    count = constant(indices_or_sections)
    require(count > 0, ValueError, "the number of parts must be positive")
    size, longer = divmod(a.shape[axis], count)
    return _parts(a, axis, [k * size + min(k, longer) for k in range(count + 1)])


@implements("np.split")
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    if not np.isscalar(indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    a, count = _viewable(ary), constant(indices_or_sections)
    axis = one_axis(axis, a.ndim)
    is_even = count > 0 and a.shape[axis] % count == 0
    require(is_even, ValueError, f"cannot split {a.shape[axis]} items in {count} equal parts")
    return _parts(a, axis, [k * (a.shape[axis] // count) for k in range(count + 1)])


def _parts(a: Any, axis: int, bounds: Any) -> Any:
    moved = swapaxes(a, 0, axis)
    return [swapaxes(moved[bounds[k] : bounds[k + 1]], 0, axis) for k in range(len(bounds) - 1)]


@implements("np.hsplit")
def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return split(ary, indices_or_sections, min(np.ndim(ary) - 1, 1))


@implements("np.vsplit")
def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    require(np.ndim(ary) > 1, ValueError, "`np.vsplit` takes an array of rank 2 or more")
    return split(ary, indices_or_sections)


@implements("np.rot90")
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    m = _viewable(m)
    first, second = some_axes(axes, m.ndim)
    for _ in unrolled(constant(k % 4)):
        m = swapaxes(flip(m, second), first, second)
    return m


@implements("np.broadcast_arrays")
def broadcast_arrays(*args: Any) -> Any:
    common = broadcast_shapes(*[np.shape(a) for a in args])
    return tuple([np.broadcast_to(a, common) for a in args])


@implements("np.lib.stride_tricks.sliding_window_view")
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, widths = as_view(x), as_tuple(window_shape)
    axes = [one_axis(k, x.ndim) for k in (range(x.ndim) if axis is None else as_tuple(axis))]
    require(len(axes) == len(widths), ValueError, "a window needs a width for each of its axes")
    for k, width in zip(axes, widths, strict=True):
        fits = (width >= 0) & (width <= x.shape[k])
        require(fits, ValueError, f"a window of {width} does not fit in {x.shape[k]} items")
        x = slide(x, k, width)
    return x


@implements("np.roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None:
        return roll(a.reshape(-1), sum(as_tuple(shift)), 0).reshape(a.shape)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    count = max(len(shifts), len(axes))
    shifts, axes = [x * count if len(x) == 1 else x for x in (shifts, axes)]
    require(len(shifts) == len(axes), ValueError, "`shift` and `axis` differ in length")
    for steps, each in zip(shifts, axes, strict=True):
        a = _rolled(a, int(steps), one_axis(each, a.ndim))
    return a


def _rolled(a: Any, shift: Any, axis: int) -> Any:
    """The shift is at most the length, so that the remainder needs no division."""
    n = a.shape[axis]
    shift = shift if is_short(abs(shift)) else shift % max(n, 1)
    result = np.empty(a.shape, a.dtype)

    def move(index: Shape) -> None:
        put(result, index, item(a, replaced(index, axis, (index[axis] - shift) % n)))

    for_each(a.shape, move)
    return result


def _repeated(a: Any, axis: int, count: Any) -> Any:
    result = np.empty(replaced(a.shape, axis, a.shape[axis] * count), a.dtype)

    def move(index: Shape) -> None:
        source = removed(index, axis + 1)
        put(result, replaced(source, axis, index[axis] * count + index[axis + 1]), item(a, source))

    for_each(inserted(a.shape, axis + 1, count), move)
    return result


@implements("np.repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = flat_unless(a, axis)
    counts, n = as_array(repeats), a.shape[axis]
    require(counts.dtype.kind != "f", TypeError, "`repeats` must be integers")
    require(np.all(counts >= 0), ValueError, "`repeats` must not be negative")
    if counts.ndim == 0:
        return _repeated(a, axis, int(repeats))
    counts = np.broadcast_to(counts, (n,))
    sources, start = np.empty(np.sum(counts, dtype=np.int64), np.int64), 0
    for k in range(n):
        for _ in range(int(item(counts, (k,)))):
            put(sources, (start,), k)
            start += 1
    shape = replaced(a.shape, axis, len(sources))
    return generate(shape, lambda i: item(a, replaced(i, axis, item(sources, (i[axis],)))))


@implements("np.tile")
def tile(A: Any, reps: Any) -> Any:
    a, reps = as_array(A), as_tuple(reps)
    a = as_array(a[(*(None,) * (len(reps) - a.ndim), ...)])
    reps = (1,) * (a.ndim - len(reps)) + tuple(reps)
    result = np.empty(tuple([n * int(k) for n, k in zip(a.shape, reps, strict=True)]), a.dtype)

    def move(index: Shape) -> None:
        source = [k % max(n, 1) for k, n in zip(index, a.shape, strict=True)]
        put(result, index, item(a, source))

    for_each(result.shape, move)
    return result


@implements("np.take")
def take(a: Any, indices: Any, axis: Any = None) -> Any:
    a, axis = flat_unless(a, axis)
    indices, n = as_array(indices), a.shape[axis]
    stop = axis + indices.ndim

    def element(index: Shape) -> Any:
        k = item(indices, index[axis:stop])
        require((-n <= k) & (k < n), IndexError, f"index {k} is out of bounds for size {n}")
        return item(a, (*index[:axis], int(k) + where(k < 0, n, 0), *index[stop:]))

    require(indices.dtype.kind != "f", TypeError, "the indices of `take` must be integers")
    return generate(a.shape[:axis] + indices.shape + a.shape[axis + 1 :], element)


def _for_each_side(value: Any, rank: int) -> Any:
    """Returns a (before, after) pair for each axis, from any form that `np.pad` accepts."""
    rows = value if is_tuple(value) and is_tuple(value[0]) else (as_tuple(value),)
    pairs = [row * 2 if len(row) == 1 else row for row in rows]
    fits = len(pairs) in (1, rank) and all([len(pair) == 2 for pair in pairs])  # noqa: C419
    require(fits, ValueError, "`np.pad` takes a number, a pair, or a pair for each axis")
    return pairs * rank if len(pairs) == 1 else pairs


def _padded_source(mode: str, k: Any, n: Any) -> Any:
    """Returns the position within an extent of `n` that stands for `k`, which may lie outside."""
    if mode == "wrap":
        return k % max(n, 1)
    if mode in ("reflect", "symmetric"):
        mirror = 2 * n - (2 if mode == "reflect" else 1)
        k = k % max(2 * n - 2 if mode == "reflect" else 2 * n, 1)
        return where(k < n, k, mirror - k)
    return min(max(k, 0), n - 1)


@implements("np.pad")
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    a = as_array(array)
    is_known = mode in ("constant", "edge", "wrap", "reflect", "symmetric")
    require(is_known, TypeError, f"`np.pad` has no mode {mode} in a kernel; pad with slices")
    widths, values = _for_each_side(pad_width, a.ndim), _for_each_side(constant_values, a.ndim)
    for n, (before, after) in zip(a.shape, widths, strict=True):
        require(min(before, after) >= 0, ValueError, "a width of `np.pad` must not be negative")
        if mode != "constant":
            require((n > 0) | (before + after == 0), ValueError, "cannot extend an empty axis")
    padded = [n + int(p) + int(q) for n, (p, q) in zip(a.shape, widths, strict=True)]
    result = np.empty(tuple(padded), a.dtype)

    def inside(index: Shape) -> Any:
        return [k - int(width[0]) for k, width in zip(index, widths, strict=True)]

    def extend(index: Shape) -> None:
        source = [_padded_source(mode, k, n) for k, n in zip(inside(index), a.shape, strict=True)]
        put(result, index, item(a, source))

    def fill_border(index: Shape) -> None:
        value = a.dtype(0)
        for k, n, (before, after) in zip(inside(index), a.shape, values, strict=True):
            value = where(k < 0, a.dtype(before), where(k >= n, a.dtype(after), value))
        put(result, index, value)

    def move(index: Shape) -> None:
        target = [k + int(width[0]) for k, width in zip(index, widths, strict=True)]
        put(result, target, item(a, index))

    if mode == "constant":
        for_each(result.shape, fill_border)
        for_each(a.shape, move)
    else:
        for_each(result.shape, extend)
    return result


@implements("np.diff")
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    a = as_array(a)
    axis = one_axis(axis, a.ndim)
    if constant(n) and not (prepend is None and append is None):
        edge = replaced(a.shape, axis, 1)
        parts = [
            x if np.ndim(x) else np.full(edge, x) for x in (prepend, a, append) if x is not None
        ]
        a = as_array(concatenate(parts, axis))
    require(n >= 0, ValueError, "the order of `np.diff` must not be negative")
    subtract = np.not_equal if a.dtype.kind == "b" else np.subtract
    for _ in unrolled(constant(n)):
        moved = swapaxes(a, 0, axis)
        a = as_array(subtract(swapaxes(moved[1:], 0, axis), swapaxes(moved[:-1], 0, axis)))
    return a


@implements("ndarray.fill")
def fill(a: Any, value: Any) -> None:
    a[...] = value


@implements("np.fill_diagonal")
def fill_diagonal(a: Any, val: Any) -> None:
    require_rank(a, 2, "np.fill_diagonal")
    values = as_array(val)
    values = copied(as_array(values.reshape(-1)), a.dtype)
    if len(values) > 0:
        for k in unroll_if_short(range(min(a.shape))):
            a[k, k] = item(values, (k % len(values),))


def atleast_3d(a: Any) -> Any:
    a = atleast_2d(a)
    return a if a.ndim > 2 else a[..., None]


def _for_each_array(f: Any) -> Any:
    return lambda first, *rest: tuple([f(a) for a in (first, *rest)]) if rest else f(first)


for _function in (atleast_1d, atleast_2d, atleast_3d):
    implements(f"np.{_function.__name__}")(_for_each_array(_function))


@implements("np.dstack")
def dstack(tup: Any) -> Any:
    return concatenate([atleast_3d(as_array(a)) for a in tup], 2)


@implements("np.take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    (a, axis), indices = flat_unless(arr, axis), as_array(indices)
    require(a.ndim == indices.ndim, ValueError, "the array and its indices differ in rank")
    return a[replaced(np.ix_(*[np.arange(n) for n in a.shape]), axis, indices)]
