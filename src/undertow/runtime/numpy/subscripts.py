"""Reads and assigns `array[key]`. Slices give views, and arrays of indices launch a kernel."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from undertow.language.numpy.indexing import gather, gather_copy, scatter
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import Array, as_operand, as_span, wrap
from undertow.runtime.array.indexing import Key
from undertow.runtime.launch.dispatch import is_recording, outermost
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span
from undertow.runtime.numpy import launching

_ALL = slice(None)


def read(array: Array, key: Any) -> Array:
    key = _key(key)
    if indexing.is_basic(key):
        part = indexing.view(array._span, key)
        return wrap(part if part.shape or ... in key else copying.copy(part))
    span, kinds, indices = _selection(array._span, key)
    if ":" in kinds and not any(k and k.shape for k in indices) and (recorder := outermost()):
        return wrap(
            recorder.in_place_of_view(span, launching.run(gather_copy, span, kinds, indices))
        )
    return wrap(launching.run(gather, span, kinds, indices))


def assign(array: Array, key: Any, value: Any) -> None:
    key, value = _key(key), as_operand(value)
    if type(value) is Span:
        while value.shape[:1] == (1,):  # NumPy lets the value have extra leading axes.
            value = indexing.view(value, (0,))
    if indexing.is_basic(key):
        copying.assign(indexing.view(array._span, key), value)
        return
    if type(value) is Span:
        value = copying.moved(value, array.device)
    else:
        value = as_span(value if isinstance(value, complex) else array.dtype.type(value))
    launching.run(scatter, *_selection(array._span, key), value)


def _key(key: Any) -> Key:
    items = key if type(key) is tuple else (key,)
    return tuple([_key_item(x) if type(x) in (Array, np.ndarray) else x for x in items])


def _key_item(x: Any) -> Any:
    """Under `ut.jit` even one integer stays a span, since each call must read it afresh."""
    if x.dtype.kind in "iu" and (x.ndim or is_recording()):
        return as_span(x)
    if x.dtype == bool and (recorder := outermost()) and recorder.is_recorder:
        recorder.depends_on(as_span(x))
    return (host_memory.peek(x._span) if type(x) is Array else x)[()]


def _selection(span: Span, key: Key) -> tuple[Span, tuple[str, ...], tuple[Span | None, ...]]:
    """Applies the slices of a key. Returns that view, and the rest as `gather` takes it."""
    items = [x if _is_basic_or_span(x) else _as_index_array(x) for x in key]
    spare = len(span.shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {span.shape}")
    if spare and not any(x is ... for x in items):
        items.append(...)
    basic: list[Any] = []
    steps: list[tuple[str, Span | None]] = []
    axis = 0
    for x in items:
        count = spare if x is ... else _axes_taken(x)
        if x is ... or x is None or type(x) is slice:
            basic.append(x)
            steps.append(("..." if x is ... and not spare else ":", None))
            steps += [(":", None)] * (count - 1)
        else:
            basic += [_ALL] * count or [None]
            for k in _index_spans(x, span.shape[axis : axis + count]):
                steps.append(("index", copying.moved(k, span.storage.device) if k.shape else k))
        axis += count
    kinds, indices = zip(*steps, strict=True)
    return indexing.view(span, tuple(basic)), kinds, indices


def _is_basic_or_span(x: Any) -> bool:
    return x is None or x is ... or type(x) in (slice, Span)


def _as_index_array(x: Any) -> np.ndarray:
    array = np.asarray(x)
    if array.dtype.kind in "biu":
        return array
    if array.size or isinstance(x, np.ndarray):
        raise IndexError(f"an index must hold integers or bools, not {array.dtype}")
    return array.astype(int)


def _axes_taken(x: Any) -> int:
    if x is None or x is ...:
        return 0
    return x.ndim if isinstance(x, np.ndarray) and x.dtype == bool else 1


def _index_spans(x: Span | np.ndarray, shape: tuple[int, ...]) -> Iterator[Span]:
    """Yields the indices along each axis that an integer array or a mask takes."""
    if isinstance(x, Span):
        yield x
    elif x.dtype != bool:
        yield copying.copy(as_span(x))
    elif x.shape != shape:
        raise IndexError(f"a mask of shape {x.shape} cannot index axes of shape {shape}")
    else:
        yield from (copying.copy(as_span(k)) for k in np.atleast_1d(x).nonzero())
