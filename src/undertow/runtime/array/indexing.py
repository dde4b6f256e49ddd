"""Views, reshapes and NumPy's indexing of spans."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.frontend.definitions.func import Func
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Value
from undertow.ir.types import I64, ArrayType, DType
from undertow.runtime.array import copying
from undertow.runtime.array.kernels import elementwise
from undertow.runtime.launch.dispatch import launch
from undertow.runtime.launch.program import Program, prepare
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import (
    Layout,
    Shape,
    broadcast_strides,
    dense,
    reshaped_strides,
    strided,
)
from undertow.runtime.memory.storage import Span, allocate

Key = tuple[Any, ...]


def restride(span: Span, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Span:
    """Returns a view with another shape and strides, which starts `shift` elements later."""
    layout = span.layout
    role = layout.role if len(shape) <= 2 else "array"
    return span.seen_as(strided(layout.dtype, tuple(shape), tuple(strides), role), shift)


def transpose(span: Span, axes: Sequence[int]) -> Span:
    layout = span.layout
    return restride(span, [layout.shape[a] for a in axes], [layout.strides[a] for a in axes])


def broadcast_to(span: Span, shape: Shape) -> Span:
    if np.broadcast_shapes(span.shape, shape) != shape:
        raise ValueError(f"cannot broadcast shape {span.shape} to {shape}")
    return span.seen_as(strided(span.layout.dtype, shape, broadcast_strides(span.layout, shape)))


def reshape(span: Span, shape: Shape) -> Span:
    """Returns a view if the strides allow one, and otherwise a copy."""
    layout = _reshaped(span.layout, shape)
    return span.seen_as(layout) if layout else reshape(copying.copy(span), shape)


@functools.lru_cache(4096)
def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    known = math.prod(n for n in shape if n != -1)
    full = tuple([layout.size // (known or 1) if n == -1 else n for n in shape])
    if math.prod(full) != layout.size or shape.count(-1) > bool(known) or min(full, default=0) < 0:
        raise ValueError(f"cannot reshape an array of shape {layout.shape} to {shape}")
    strides = reshaped_strides(layout, full)
    return None if strides is None else strided(layout.dtype, full, strides)


def is_basic(key: Key) -> bool:
    """Whether indexing with `key` gives a view."""
    return all(
        item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)
        for item in key
    )


def view(span: Span, key: Key) -> Span:
    """Returns `span[key]`, for a key of integers, slices, None and `...`."""
    layout = span.layout
    used = sum(item is not None and item is not ... for item in key)
    if used > len(layout.shape):
        raise IndexError(f"{used} indices are too many for an array of shape {layout.shape}")
    if key.count(...) > 1:
        raise IndexError("an index can have only one ellipsis")
    at = key.index(...) if ... in key else len(key)
    key = (*key[:at], *[slice(None)] * (len(layout.shape) - used), *key[at + 1 :])
    shape, strides, shift, axis = [], [], 0, 0
    for item in key:
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        n, stride = layout.shape[axis], layout.strides[axis]
        if type(item) is slice:
            taken = range(n)[item]
            shape.append(len(taken))
            strides.append(stride * taken.step)
            shift += stride * taken.start if taken else 0
        elif -n <= (index := operator.index(item)) < n:
            shift += stride * (index % n)
        else:
            raise IndexError(
                f"index {item} is out of range for axis {axis} of shape {layout.shape}"
            )
        axis += 1
    return restride(span, shape, strides, shift)


def gather(span: Span, key: Key) -> Span:
    """Returns a copy of `span[key]`, for any key."""
    flat, offsets = _flat_offsets(span, key)
    out = allocate(dense(span.layout.dtype, offsets.shape), span.storage.device)
    launch(_indexing_program("gather", span.layout.dtype), [flat, _row(offsets), _row(out)])
    return out


def scatter(span: Span, key: Key, value: Any, how: str = "assign") -> None:
    """Does `span[key] = value`. Of repeated elements the last wins, unless `how` is "add"."""
    flat, offsets = _flat_offsets(span, key)
    values = allocate(dense(span.layout.dtype, offsets.shape), span.storage.device)
    copying.assign(values, value)
    launch(_indexing_program(how, span.layout.dtype), [flat, _row(offsets), _row(values)])


def _row(span: Span) -> Span:
    return span.seen_as(dense(span.layout.dtype, (span.layout.size,)))


def _flat_offsets(span: Span, key: Key) -> tuple[Span, Span]:
    """Returns the memory under `span` as one row, and the index there of each of `span[key]`."""
    layout, given = span.layout, key
    key = tuple([np.zeros(x.shape, int) if type(x) is Span else x for x in given])
    first, stop = layout.low // layout.dtype.size, layout.high // layout.dtype.size
    found = np.broadcast_to(np.int64(-first), layout.shape)[key]
    for axis, (n, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        steps = (np.arange(n) * stride).reshape(n, *[1] * (len(layout.shape) - axis - 1))
        found = found + np.broadcast_to(steps, layout.shape)[key]
    offsets = allocate(dense(I64, found.shape))
    host_memory.peek(offsets)[...] = found
    offsets = copying.moved(offsets, span.storage.device)
    for position, item in enumerate(given):
        if type(item) is Span and offsets.layout.size:
            _add_offsets(offsets, layout, key, position, copying.moved(item, span.storage.device))
    return span.seen_as(dense(layout.dtype, (stop - first,)), first), offsets


@Func
def _offset_of(index: Any, extent: Any, stride: Any) -> Any:
    if int(index) < -extent or int(index) >= extent:
        raise IndexError("an index array has an entry that is out of range")
    return int(index) % extent * stride


@Func
def _plus(a: Any, b: Any) -> Any:
    return a + b


def _add_offsets(offsets: Span, layout: Layout, key: Key, position: int, indices: Span) -> None:
    """Adds by launches the offsets that `indices` give, whose place in `key` has zeros."""
    counts = [_axes_taken(item) for item in key]
    has_ellipsis_before = any(item is ... for item in key[:position])
    rank, size = len(layout.shape), indices.layout.size
    axis = rank - sum(counts[position:]) if has_ellipsis_before else sum(counts[:position])
    # NumPy says which of the indices applies to each element of the result.
    numbers = np.arange(size)
    along_axis = numbers.reshape(size, *[1] * (rank - axis - 1))
    shape = (*layout.shape[:axis], size, *layout.shape[axis + 1 :])
    numbered = (*key[:position], numbers.reshape(indices.shape), *key[position + 1 :])
    which = np.broadcast_to(along_axis, shape)[numbered]
    steps = elementwise(_offset_of, [indices, layout.shape[axis], layout.strides[axis]])
    elementwise(_plus, [offsets, gather(reshape(steps, (size,)), (which,))], offsets)


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return np.ndim(item) if np.asarray(item).dtype == bool else 1


@functools.cache
def _indexing_program(how: str, dtype: DType) -> Program:
    """Returns the kernel that does a "gather", an "assign" or an "add" at given offsets."""
    array, values = (Value(ArrayType(dtype, (None,)), name) for name in ("array", "values"))
    offsets = Value(ArrayType(I64, (None,)), "offsets")
    b = Builder((array, offsets, values))

    def move(index: Values) -> None:
        place = [b.load(offsets, index)]
        if how == "gather":
            b.store(values, b.load(array, place), index)
        elif how == "add":
            b.accumulate(array, b.load(values, index), place)
        else:
            b.store(array, b.load(values, index), place)

    if how == "assign":
        b.loop(b.dim(offsets, 0), (), lambda k: move([k]))
    else:
        b.parallel([b.dim(offsets, 0)], move)
    return prepare(Function(how, b.root), how, (2,) if how == "gather" else (), is_builtin=True)
