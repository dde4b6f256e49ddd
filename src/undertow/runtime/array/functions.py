"""The public functions on whole arrays, and what the language's builtins do on the host."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import Builtin, ScalarType, define
from undertow.frontend.hooks import hooks
from undertow.language import elementwise
from undertow.language.intrinsics import array_scale
from undertow.runtime.array import copying, definitions, indexing, kernels, operations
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
from undertow.runtime.memory.layout import MOST_STATIC, Layout, dense, strided
from undertow.runtime.memory.storage import Span

ShapeLike = int | Sequence[int]

_MOST_COMPONENTS = 256  # Each component of a vector or matrix is a variable in compiled code.


def _dense_layout(shape: Any, dtype: Any) -> Layout:
    try:
        is_sequence = isinstance(shape, tuple | list) or np.ndim(shape)
        extents = tuple(map(operator.index, shape if is_sequence else (shape,)))
    except TypeError:
        raise TypeError(f"`shape` must be an integer or a tuple of them, not {shape!r}") from None
    if any(n < 0 for n in extents):
        raise ValueError(f"`shape` cannot have a negative extent: {shape!r}")
    if math.prod(n or 1 for n in extents) >= 1 << 56:
        raise MemoryError(f"an array of shape {extents} is too large")
    return dense(require_dtype(float if dtype is None else dtype), extents)


def empty(shape: ShapeLike, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an uninitialised array, of float64 by default."""
    return wrap(copying.empty(_dense_layout(shape, dtype), require_device(device)))


def zeros(shape: ShapeLike, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an array of zeros, of float64 by default."""
    return wrap(copying.zeros(_dense_layout(shape, dtype), require_device(device)))


def ones(shape: ShapeLike, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an array of ones, of float64 by default."""
    return full(shape, 1.0, dtype, device)


def full(shape: ShapeLike, fill_value: Any, dtype: Any = None, device: str = "cpu") -> Array:
    """Returns an array of `fill_value`, by default with the dtype of that value."""
    if dtype is None:
        dtype = as_span(fill_value, "`fill_value`").layout.dtype.numpy
    out = empty(shape, dtype, device)
    copying.assign(out._span, as_operand(fill_value, "`fill_value`"))
    return out


def _like(x: Any, dtype: Any, device: str | None) -> tuple[tuple[int, ...], Any, str]:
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


def _reduce(kind: kernels.Reduction, x: Any, axis: Any, keepdims: bool) -> Any:
    return deliver(operations.reduce(kind, as_span(x, "`x`"), axis, keepdims), kind_among([x]))


def sum(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the sum over `axis`, by default over all axes. Floats are added in float64."""
    return _reduce("add", x, axis, keepdims)


def mean(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the mean over `axis`, by default over all axes."""
    return _reduce("mean", x, axis, keepdims)


def amin(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the least element along `axis`. Tied elements share the derivative equally."""
    return _reduce("min", x, axis, keepdims)


def amax(x: Any, axis: ShapeLike | None = None, keepdims: bool = False) -> Any:
    """Returns the greatest element along `axis`. Tied elements share the derivative equally."""
    return _reduce("max", x, axis, keepdims)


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
    if builtin.name in ("norm", "normalize") and len(args) == 2:
        result = definitions.call(builtin, (wrap(as_span(args[0])), args[1]), {})
        if result is NotImplemented:
            raise TypeError(f"{builtin!r} cannot take the axis {args[1]!r}")
        return deliver(as_span(result), kind_among(args))
    whole = _ON_WHOLE_ARRAYS.get((builtin.name, len(args)))
    if whole:
        arrays = [wrap(as_span(x, f"an operand of {builtin!r}")) for x in args]
        if not (builtin.name.startswith("norm") and 0 < arrays[0].size <= MOST_STATIC):
            return deliver(whole(*arrays)._span, kind_among(args))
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


def _scaled_length(x: Array) -> tuple[Any, Any, Any]:
    """Returns a scale, `x` times that scale in float64, and the length of that product."""
    scale: Any = 1.0
    if x.dtype == np.float64 and x.size:  # The squares of all other dtypes fit in float64.
        scale = array_scale(amax(abs(elementwise.detach(x))))
        scaled = x * scale
    else:
        scaled = x.astype(np.float64)
    return scale, scaled, elementwise.sqrt(sum(scaled * scaled))


def _as_float_like(result: Array, x: Array) -> Array:
    is_narrow_float = x.dtype.kind not in "biu" and x.dtype != result.dtype
    return result.astype(x.dtype) if is_narrow_float else result


def _norm(x: Array) -> Any:
    scale, _, length = _scaled_length(x)
    return _as_float_like(length / scale, x)


def _normalize(x: Array) -> Any:
    _, scaled, length = _scaled_length(x)
    return _as_float_like(scaled * elementwise.where(length == 0, length, 1 / length), x)


def _trace(x: Array) -> Any:
    if x.ndim != 2:
        raise ValueError(f"ut.trace takes a matrix, not shape {x.shape}")
    rows, columns = x._span.layout.strides
    return sum(wrap(indexing.restride(x._span, [min(x.shape)], [rows + columns])))


def _dot(a: Array, b: Array) -> Any:
    if b.ndim > 2:
        raise ValueError(f"dot takes vectors and matrices, not shape {b.shape}; use @")
    return a @ b if a.ndim and b.ndim else a * b


_ON_WHOLE_ARRAYS: dict[tuple[str, int], Any] = {
    ("dot", 2): _dot,
    ("outer", 2): lambda a, b: a.reshape(-1, 1) * b.reshape(-1),
    ("trace", 1): _trace,
    ("norm", 1): _norm,
    ("normalize", 1): _normalize,
}

hooks.is_recording = is_recording
hooks.call_builtin = _call_builtin
for _function in (empty, zeros, ones, full, empty_like, zeros_like, ones_like, full_like):
    define(_function, _function.__name__)
for _reduction in (sum, mean, amin, amax):
    define(_reduction, _reduction.__name__)
