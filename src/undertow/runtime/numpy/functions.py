"""The public functions on whole arrays, and what the language's builtins do on the host."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from undertow.frontend.definitions import struct_array
from undertow.frontend.definitions.builtin import Builtin, ScalarType, define
from undertow.frontend.hooks import hooks
from undertow.language.numpy import definition_of
from undertow.runtime.array import copying, indexing, kernels, operations
from undertow.runtime.array.host_array import (
    Array,
    as_operand,
    as_span,
    deliver,
    kind_among,
    require_dtype,
    wrap,
)
from undertow.runtime.devices import require_device
from undertow.runtime.launch.dispatch import inspect_values, is_recording, replaying
from undertow.runtime.memory.layout import MOST_STATIC, Layout, Shape, coalesce, dense, strided
from undertow.runtime.memory.storage import Span
from undertow.runtime.numpy import launching

ShapeLike = int | Sequence[int]

_LEAST_BLAS_WORK = 1 << 16  # A product with fewer multiplications is not worth loading SciPy for.
_MOST_COMPONENTS = 256  # Each component of a vector or matrix is a variable in compiled code.


def _new(make: Callable[[Layout, str], Span], shape: Any, dtype: Any, device: str) -> Array:
    """Makes an array, whose `dtype` may also be a struct, or the type of a vector or matrix."""
    try:
        is_sequence = isinstance(shape, tuple | list) or np.ndim(shape)
        extents = tuple(map(operator.index, shape if is_sequence else (shape,)))
    except TypeError:
        raise TypeError(f"`shape` must be an integer or a tuple of them, not {shape!r}") from None
    if any(n < 0 for n in extents):
        raise ValueError(f"`shape` cannot have a negative extent: {shape!r}")
    if math.prod(n or 1 for n in extents) >= 1 << 56:
        raise MemoryError(f"an array of shape {extents} is too large")
    if struct_array.is_element_type(dtype):
        made = struct_array.make(dtype, lambda last, each: _new(make, extents + last, each, device))
        return cast(Array, made)
    layout = dense(require_dtype(float if dtype is None else dtype), extents)
    return wrap(make(layout, require_device(device)))


def empty(shape: ShapeLike, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an uninitialised array, of float64 by default."""
    return _new(copying.empty, shape, dtype, device)


def zeros(shape: ShapeLike, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an array of zeros, of float64 by default."""
    return _new(copying.zeros, shape, dtype, device)


def ones(shape: ShapeLike, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an array of ones, of float64 by default."""
    return full(shape, 1.0, dtype, device)


def full(shape: ShapeLike, fill_value: Any, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an array of `fill_value`, by default with the dtype of that value."""
    if dtype is None:
        dtype = as_span(fill_value, "`fill_value`").layout.dtype.numpy

    def filled(layout: Layout, device: str) -> Span:
        span = copying.empty(layout, device)
        copying.assign(span, as_operand(fill_value, "`fill_value`"))
        return span

    return _new(filled, shape, dtype, device)


def _like(x: Any, dtype: Any, device: str | None) -> tuple[tuple[int, ...], Any, str]:
    if isinstance(x, struct_array.StructArray):
        first = _like(next(iter(vars(x).values())), None, device)
        return x.shape, x.__element__ if dtype is None else dtype, first[2]
    span = as_span(x, "`x`")
    dtype = span.layout.dtype.numpy if dtype is None else dtype
    return span.shape, dtype, device or span.storage.device


def empty_like(x: Any, dtype: Any = None, device: str | None = None) -> Array:
    """As `empty`, with the shape of `x` and by default its dtype and device."""
    return empty(*_like(x, dtype, device))


def zeros_like(x: Any, dtype: Any = None, device: str | None = None) -> Array:
    """As `zeros`, with the shape of `x` and by default its dtype and device."""
    return zeros(*_like(x, dtype, device))


def ones_like(x: Any, dtype: Any = None, device: str | None = None) -> Array:
    """As `ones`, with the shape of `x` and by default its dtype and device."""
    return ones(*_like(x, dtype, device))


def full_like(x: Any, fill_value: Any, dtype: Any = None, device: str | None = None) -> Array:
    """As `full`, with the shape of `x` and by default its dtype and device."""
    shape, dtype, device = _like(x, dtype, device)
    return full(shape, fill_value, dtype, device)


def reduce(name: str, span: Span, axis: Any = None, keepdims: bool = False) -> Span:
    """Launches a reduction such as "sum". Axes are merged first, so few kernels are needed."""
    layout, axes, shape = _merged(
        span.layout, tuple(axis) if type(axis) is list else axis, keepdims
    )
    result: Span = launching.run(definition_of(f"np.{name}"), span.seen_as(layout), axes)
    return result if result.shape == shape else indexing.reshape(result, shape)


@functools.lru_cache(4096)
def _merged(layout: Layout, axis: Any, keepdims: bool) -> tuple[Layout, Shape, Shape]:
    """Returns the view with the fewest axes, those of them to reduce, and the result's shape."""
    rank = len(layout.shape)
    axes = normalize_axis_tuple(range(rank) if axis is None else axis, rank)
    extents, strides, reduced = list[int](), list[int](), list[int]()
    long_axes = [k for k in range(rank) if layout.shape[k] != 1]
    for is_reduced, group in itertools.groupby(long_axes, axes.__contains__):
        run_shape, run_strides = zip(*[(layout.shape[k], layout.strides[k]) for k in group])  # noqa: B905
        merged, (steps,) = coalesce(run_shape, [run_strides])
        reduced += range(len(extents), len(extents) + len(merged)) if is_reduced else ()
        extents += merged
        strides += steps
    shape = [1 if k in axes else n for k, n in enumerate(layout.shape) if keepdims or k not in axes]
    return strided(layout.dtype, tuple(extents), tuple(strides)), tuple(reduced), tuple(shape)


def _reduce(name: str, x: Any, axis: Any, keepdims: bool) -> Any:
    return deliver(reduce(name, as_span(x, "`x`"), axis, keepdims), kind_among([x]))


def sum(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the sum over `axis`, by default over all axes. Floats are added in float64."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the mean over `axis`, by default over all axes."""
    return _reduce("mean", x, axis, keepdims)


def amin(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the least element along `axis`. Tied elements share the derivative equally."""
    return _reduce("min", x, axis, keepdims)


def amax(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the greatest element along `axis`. Tied elements share the derivative equally."""
    return _reduce("max", x, axis, keepdims)


def matmul(x1: Any, x2: Any) -> Array:
    from undertow.language.numpy.products import large_matmul, small_matmul

    spans = [as_span(x1), as_span(x2)]
    if "weak" in (spans[0].layout.role, spans[1].layout.role):
        dtype = operations.promote(spans).numpy
        spans = [wrap(span).astype(dtype)._span for span in spans]
    a, b = spans
    if min(len(a.shape), len(b.shape)) < 2 or a.layout.size * b.shape[-1] < _LEAST_BLAS_WORK:
        return wrap(launching.run(small_matmul, a, b))
    # A matrix that is stored by columns is passed as its transpose, which needs no copy.
    flips = tuple(len(x.shape) == 2 and x.layout.strides[0] == 1 for x in spans)
    pairs = zip(spans, flips, strict=True)
    a, b = (indexing.transpose(x, (1, 0)) if flip else x for x, flip in pairs)
    return wrap(launching.run(large_matmul, a, b, flips))


def _call_builtin(builtin: Builtin, args: tuple[Any, ...]) -> Any:
    name = f"an operand of {builtin!r}"
    if builtin.name == "parallel" or builtin.name.startswith("atomic_"):
        return builtin.python(*args)
    if not builtin.elementwise:
        return _call_on_vectors(builtin, args)
    if builtin.name == "detach" and len(args) == 1:
        span = inspect_values(as_span(args[0], name))
        by_launch = span.storage.is_traced or replaying
        span = kernels.elementwise(builtin, [span]) if by_launch else copying.snapshot(span)
        return wrap(span) if type(args[0]) is Array else deliver(span, kind_among(args))
    if isinstance(builtin, ScalarType) and len(args) == 1:
        result = wrap(as_span(args[0], name)).astype(builtin)._span
    else:
        result = operations.combine(builtin, [as_operand(x, name) for x in args])
    return deliver(result, kind_among(args))


def _call_on_vectors(builtin: Builtin, args: tuple[Any, ...]) -> Any:
    """Calls a builtin on vectors and matrices. A few, such as `dot`, take arrays of any size."""
    name, label = builtin.name, f"an operand of {builtin!r}"
    if name in ("dot", "outer", "trace") and len(args) == 2 - (name == "trace"):
        spans = [as_span(x, label) for x in args]
        return deliver(_ON_WHOLE_ARRAYS[name](*map(wrap, spans))._span, kind_among(args))
    if name in ("norm", "normalize"):
        span = as_span(args[0], label)
        if args[1:] or not 0 < span.layout.size <= MOST_STATIC:
            result = launching.run(definition_of(f"ut.{name}"), span, *args[1:])
            return deliver(result, kind_among(args[:1]))
    result = kernels.apply(builtin, _as_values(args, builtin))
    if type(result) is not Array and isinstance(result, np.ndarray | np.generic):
        return deliver(copying.copy(as_span(result)), kind_among(args))
    return result


def _as_values(x: Any, builtin: Builtin) -> Any:
    """Returns the operands as views that a kernel takes for vectors and matrices."""
    if isinstance(x, tuple | list):
        return tuple([_as_values(item, builtin) for item in x])
    span = as_operand(x, f"an operand of {builtin!r}")
    if type(span) is not Span:
        return span
    layout = span.layout
    if len(layout.shape) > 2 or not 0 < layout.size <= _MOST_COMPONENTS:
        raise TypeError(f"{builtin!r} takes small vectors and matrices, not shape {layout.shape}")
    role = "value" if layout.role == "array" else layout.role
    return wrap(span.seen_as(strided(layout.dtype, layout.shape, layout.strides, role)))


def _trace(x: Array) -> Any:
    if x.ndim != 2:
        raise ValueError(f"ut.trace takes a matrix, not shape {x.shape}")
    return wrap(launching.run(definition_of("np.trace"), x._span))


def _dot(a: Array, b: Array) -> Any:
    if b.ndim > 2:
        raise ValueError(f"dot takes vectors and matrices, not shape {b.shape}; use @")
    return a @ b if a.ndim and b.ndim else a * b


_ON_WHOLE_ARRAYS: dict[str, Any] = {
    "dot": _dot,
    "outer": lambda a, b: a.reshape(-1, 1) * b.reshape(-1),
    "trace": _trace,
}

hooks.zeros = zeros
hooks.is_recording = is_recording
hooks.call_builtin = _call_builtin
for _function in (empty, zeros, ones, full, empty_like, zeros_like, ones_like, full_like):
    define(_function, _function.__name__)
for _reduction in (sum, mean, amin, amax):
    define(_reduction, _reduction.__name__)
