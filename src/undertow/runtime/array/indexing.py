"""Views and reshapes of spans."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.runtime.array import copying
from undertow.runtime.memory.host_memory import address_of
from undertow.runtime.memory.layout import (
    Layout,
    Shape,
    broadcast_strides,
    reshaped_strides,
    strided,
)
from undertow.runtime.memory.storage import Span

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
    stand_in = _stand_in(span.layout)
    return _like(span, stand_in, stand_in[key if ... in key else (*key, ...)])


def view_by(f: Callable[..., Any], span: Span, *args: Any, **kwargs: Any) -> Span | list[Span]:
    """Returns the view or the list of views that a function such as `np.flip` makes."""
    stand_in = _stand_in(span.layout)
    found = f(stand_in, *args, **kwargs)
    if isinstance(found, list):
        return [_like(span, stand_in, part) for part in found]
    return _like(span, stand_in, found) if isinstance(found, np.ndarray) else span


@functools.lru_cache(4096)
def _stand_in(layout: Layout) -> np.ndarray:
    """Returns an array of items that take no memory, on which NumPy can work out a view."""
    return np.lib.stride_tricks.as_strided(np.empty((), "V0"), layout.shape, layout.strides)


def _like(span: Span, stand_in: np.ndarray, part: np.ndarray) -> Span:
    shift = address_of(part) - address_of(stand_in) if part.size else 0
    return restride(span, part.shape, part.strides, shift)
