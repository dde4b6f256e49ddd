"""NumPy's functions on `ut.Array`s.

If an argument is active, a function that is listed here or defined in `language/numpy` is
differentiated, and any other is refused. If none is active, the function is NumPy's own and gives
NumPy's result.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from undertow.ir.types import FROM_NUMPY
from undertow.language import elementwise, vectors
from undertow.language.numpy import METHODS
from undertow.runtime.array import definitions, functions, indexing, operations
from undertow.runtime.array.host_array import Array, as_operand, as_span, is_operand, stack, wrap
from undertow.runtime.launch.dispatch import inspect_values
from undertow.runtime.memory import host_memory

Table = dict[Any, Callable[..., Any]]


def _combining(f: Any) -> Callable[..., Array]:
    return lambda *args: wrap(operations.combine(f, [as_operand(x) for x in args]))


def _array(x: Any) -> Array:
    return wrap(as_span(x))


# `ndarray + Array` and the like call these, so they always give a `ut.Array`.
_OPERATORS: Table = {
    getattr(np, name): _combining(getattr(operations, name))
    for name in """add subtract multiply divide floor_divide remainder power bitwise_and bitwise_or
    bitwise_xor left_shift right_shift less less_equal greater greater_equal equal
    not_equal""".split()
} | {np.matmul: lambda a, b: _array(a) @ b}

_UFUNCS: Table = {
    getattr(np, name): getattr(elementwise, name)
    for name in """sin cos tan asin acos atan atan2 sinh cosh tanh exp exp2 expm1 log log2 log10
    log1p sqrt cbrt hypot abs sign floor ceil minimum maximum""".split()
} | {
    np.negative: lambda x: -x,
    np.positive: lambda x: +x,
    np.conjugate: lambda x: +x,
    np.fabs: elementwise.abs,
    np.rint: elementwise.round,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
}

# These functions are piecewise constant, so they have no derivative to lose.
_DISCRETE = {
    getattr(np, name)
    for name in """isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not
    shape ndim size result_type argmin argmax argsort nonzero flatnonzero count_nonzero all any
    isclose allclose array_equal searchsorted shares_memory may_share_memory iscomplexobj
    isrealobj array2string array_str array_repr""".split()
}
_METADATA = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    parts = [_array(x).ravel() if axis is None else _array(x) for x in arrays]
    axis = normalize_axis_index(axis or 0, parts[0].ndim)
    others = {(*part.shape[:axis], *part.shape[axis + 1 :], part.ndim) for part in parts}
    if len(others) > 1:
        raise ValueError(f"cannot join shapes {[part.shape for part in parts]} along axis {axis}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out = functions.empty(shape, operations.promote([part._span for part in parts]).numpy)
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        out[(*[slice(None)] * axis, slice(start, stop))] = part
        start = stop
    return out


def _moveaxis(a: Array, source: Any, destination: Any) -> Array:
    moved, places = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return a.transpose(order)


def _reshaping(f: Callable[..., Any]) -> Callable[..., Array]:
    return lambda a, axis=None: a.reshape(f(host_memory.peek(a._span), axis).shape)


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if a_min is not None and a_max is not None:
        return elementwise.clamp(a, a_min, a_max)
    return elementwise.max(a, a_min) if a_max is None else elementwise.min(a, a_max)


def _reducing(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: f(a, axis, keepdims)


_FUNCTIONS: Table = {
    np.sum: _reducing(functions.sum),
    np.mean: _reducing(functions.mean),
    np.min: _reducing(functions.amin),
    np.amin: _reducing(functions.amin),
    np.max: _reducing(functions.amax),
    np.amax: _reducing(functions.amax),
    np.where: lambda condition, x, y: elementwise.where(condition, x, y),
    np.clip: _clip,
    np.dot: lambda a, b: (
        vectors.dot(a, b) if np.ndim(b) <= 2 else definitions.call(np.dot, (a, b), {})
    ),
    np.outer: lambda a, b: vectors.outer(a, b),
    np.trace: lambda a: vectors.trace(a),
    np.linalg.norm: lambda x: vectors.norm(x),
    np.copy: lambda a: a.copy(),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.ravel(),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.moveaxis: _moveaxis,
    np.squeeze: _reshaping(np.squeeze),
    np.expand_dims: _reshaping(np.expand_dims),
    np.concatenate: _concatenate,
    np.stack: lambda arrays, axis=0: _moveaxis(wrap(stack(list(map(as_span, arrays)))), 0, axis),
    np.broadcast_to: lambda array, shape: wrap(
        indexing.broadcast_to(array._span, np.broadcast_shapes(shape))
    ),
    np.zeros_like: lambda a, dtype=None: functions.zeros_like(a, dtype),
    np.ones_like: lambda a, dtype=None: functions.ones_like(a, dtype),
    np.empty_like: lambda a, dtype=None: functions.empty_like(a, dtype),
    np.full_like: lambda a, fill_value, dtype=None: functions.full_like(a, fill_value, dtype),
}


def _arrays_in(x: Any) -> Iterator[Array]:
    if type(x) is Array:
        yield x
    elif isinstance(x, list | tuple | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from _arrays_in(item)


def _convert(x: Any, to_numpy: Callable[[Array], Any]) -> Any:
    if type(x) is Array:
        return to_numpy(x)
    if isinstance(x, dict):
        return {name: _convert(item, to_numpy) for name, item in x.items()}
    return type(x)(_convert(item, to_numpy) for item in x) if type(x) in (list, tuple) else x


def _by_definition(f: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Launches the function's definition if NumPy's would lose a derivative or a recording."""
    is_traced = any(x._span.storage.is_traced for x in _arrays_in((args, kwargs)))
    if (is_traced and f not in _METADATA) or (f not in _DISCRETE and _any_active(args, kwargs)):
        result = definitions.call(f, args, kwargs)
        if result is not NotImplemented:
            return result
    return _through_numpy(f, name, args, kwargs)


def _through_numpy(f: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls NumPy's own function, unless that would lose a derivative."""

    def to_numpy(x: Array) -> Any:
        if f in _METADATA and x._span.storage.is_traced:
            return np.broadcast_to(x.dtype.type(0), x.shape)
        if f in _DISCRETE and x._span.is_active and "out" not in kwargs:
            contents = host_memory.peek(x._span if f in _METADATA else inspect_values(x._span))
            contents.flags.writeable = False
            return contents
        return host_memory.export(x._require_constant(f"np.{name}"))

    return f(*_convert(args, to_numpy), **_convert(kwargs, to_numpy))


def _any_active(*values: Any) -> bool:
    return any(x._span.is_active for x in _arrays_in(values))


def _suits_kernels(x: Any) -> bool:
    return x.dtype in FROM_NUMPY if isinstance(x, np.ndarray | np.generic) else is_operand(x)


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        return _by_definition(getattr(ufunc, method), f"{ufunc.__name__}.{method}", args, kwargs)
    f = _OPERATORS.get(ufunc) or (_UFUNCS.get(ufunc) if _any_active(args, kwargs) else None)
    if f and all(map(_suits_kernels, args)):
        if not kwargs:
            return f(*args)
        if list(kwargs) == ["out"] and type(out := kwargs["out"][0]) is Array:
            out[...] = f(*args)
            return out
    return _by_definition(ufunc, ufunc.__name__, args, kwargs)


def _array_function(
    self: Array, function: Any, types: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if (f := _FUNCTIONS.get(function)) and _any_active(args, kwargs):
        try:
            inspect.signature(f).bind(*args, **kwargs)
        except TypeError:
            pass  # The call has an option that cannot be differentiated.
        else:
            return f(*args, **kwargs)
    return _by_definition(function, function.__name__, args, kwargs)


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


for _name in METHODS:
    if not hasattr(Array, _name):
        setattr(Array, _name, _as_method(getattr(np, _name)))
Array.__array_ufunc__ = _array_ufunc
Array.__array_function__ = _array_function
