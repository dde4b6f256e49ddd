"""NumPy's functions on `ut.Array`s.

If an argument is active, a function that is listed here or defined in `language/numpy` is
differentiated, and any other is refused. Under `ut.jit` those functions are recorded. Otherwise the
function is NumPy's own and gives NumPy's result.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from undertow.errors import CompileError
from undertow.ir.types import FROM_NUMPY
from undertow.language.numpy import METHODS, find_definition
from undertow.runtime.array import indexing, kernels, operations
from undertow.runtime.array.host_array import (
    Array,
    as_operand,
    as_span,
    deliver,
    is_operand,
    stack,
    wrap,
)
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import for_python, inspect_values, is_recording
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.storage import Span
from undertow.runtime.numpy import functions, launching, subscripts

# `ndarray + Array` and the like call these, so they always give a `ut.Array`.
_OPERATORS = {
    getattr(np, name)
    for name in """add subtract multiply divide floor_divide remainder power bitwise_and bitwise_or
    bitwise_xor left_shift right_shift less less_equal greater greater_equal equal not_equal
    matmul""".split()
}
_VIEWS = {
    getattr(np, name)
    for name in """transpose matrix_transpose swapaxes moveaxis expand_dims squeeze flip flipud
    fliplr diagonal broadcast_to atleast_1d atleast_2d split array_split hsplit vsplit
    atleast_3d rot90""".split()
} | {np.lib.stride_tricks.sliding_window_view}
# A list that is given for one of these is a sequence of separate values, and not an array.
_SEQUENCES = launching.OPTIONS | {
    "arrays",
    "choicelist",
    "condlist",
    "constant_values",
    "pad_width",
    "reps",
    "s",
    "shift",
    "tup",
}

_signature = functools.cache(inspect.signature)

# These functions are piecewise constant, so they have no derivative to lose.
_DISCRETE = {
    getattr(np, name)
    for name in """isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not
    shape ndim size result_type argmin argmax argsort nonzero flatnonzero count_nonzero all any
    isclose allclose array_equal searchsorted shares_memory may_share_memory iscomplexobj
    isrealobj array2string array_str array_repr""".split()
}
_METADATA = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_IN_PLACE = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_CONTENTS_UNREAD = {
    *_METADATA, *_VIEWS, np.reshape, np.ravel, np.shares_memory, np.may_share_memory,
    np.empty_like, np.zeros_like, np.ones_like, np.full_like,
}  # fmt: skip


def _array(x: Any) -> Array:
    return wrap(as_span(x))


def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    """Copies the parts one by one, since a kernel would be compiled for each number of them."""
    parts = [_array(x).ravel() if axis is None else _array(x) for x in arrays]
    axis = normalize_axis_index(axis or 0, parts[0].ndim)
    others = {(*part.shape[:axis], *part.shape[axis + 1 :], part.ndim) for part in parts}
    if len(others) > 1:
        raise ValueError(f"cannot join shapes {[part.shape for part in parts]} along axis {axis}")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    spans = [part._span for part in parts]
    out = functions.empty(shape, operations.promote(spans).numpy, device_among(spans))
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        out[(*[slice(None)] * axis, slice(start, stop))] = part
        start = stop
    return out


def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _view(np.moveaxis, stack(list(map(as_span, arrays))), 0, axis)


def _view(f: Any, span: Span, *args: Any, **kwargs: Any) -> Any:
    found = indexing.view_by(f, span, *args, **kwargs)
    return list(map(wrap, found)) if isinstance(found, list) else wrap(found)


def _elementwise(f: Any, *args: Any) -> Array:
    operands = [kernels.Constant(x, type(x)) if x is None else as_operand(x) for x in args]
    return wrap(operations.combine(f, operands))


def _reduction(name: str) -> Callable[..., Array]:
    def reduce(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        return wrap(functions.reduce(name, a._span, axis, keepdims))

    return reduce


# These need no kernel, or share one between many shapes. Other options go to the definitions.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, x): _reduction(x) for x in ("sum", "mean", "prod", "min", "amin", "max", "amax")
    },
    np.where: lambda condition, x, y: _elementwise(np.where, condition, x, y),
    np.clip: lambda a, a_min, a_max: _elementwise(np.clip, a, a_min, a_max),
    np.dot: lambda a, b: (
        functions.matmul(a, b)
        if np.ndim(a) and 0 < np.ndim(b) <= 2
        else _launch(np.dot, (a, b), {})
    ),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.angle: lambda z, deg=False: _elementwise(np.angle, z) * (180 / np.pi if deg else 1),
    np.copy: lambda a: a.copy(),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.ravel(),
    np.concatenate: _concatenate,
    np.stack: _stack,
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


def _needs_launch(f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether NumPy's own function would lose a derivative or a recording."""
    writes = "out" in kwargs or f.__name__ in _IN_PLACE
    for x in _arrays_in((args, kwargs)):
        span = x._span
        # Under `ut.jit`, a captured array may hold other numbers at the next call.
        may_vary = span.is_active or ((writes or span.layout.dtype.is_inexact) and is_recording())
        if (may_vary and f not in _DISCRETE) or span.storage.is_traced:
            return f not in _METADATA
    return False


def _launch(f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns NotImplemented if no definition takes these arguments."""
    # A function among the arguments of `piecewise` could capture what a launch would not see.
    if f is np.piecewise or not (found := find_definition(f)):
        return NotImplemented
    if any(isinstance(x, slice) for x in (*args, *kwargs.values())):
        return NotImplemented
    definition, first = found
    try:
        bound = _signature(definition).bind(*first, *args, **kwargs)
    except TypeError:
        return NotImplemented
    for name, x in bound.arguments.items():
        bound.arguments[name] = _as_argument(x, name in _SEQUENCES)
    try:
        return _delivered(launching.run(definition, *bound.args, **bound.kwargs))
    except CompileError:
        return NotImplemented


def _as_argument(x: Any, is_sequence: bool) -> Any:
    if isinstance(x, tuple) or (isinstance(x, list) and is_sequence):
        return tuple(_as_argument(item, is_sequence) for item in x)
    if is_sequence and isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        return _as_argument(x.tolist(), is_sequence)
    is_number = isinstance(x, int | float | complex | np.generic)
    return as_span(x) if is_operand(x) and not is_number else x


def _delivered(result: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(type(result), "_make", tuple)(map(_delivered, result))
    return result and deliver(result, None if result.shape else foreign.NUMPY)


def _through_numpy(f: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls NumPy's own function, unless that would lose a derivative."""

    def to_numpy(x: Array) -> Any:
        if f in _METADATA and x._span.storage.is_traced:
            return np.broadcast_to(x.dtype.type(0), x.shape)
        if f not in _CONTENTS_UNREAD:
            for_python(x._span)
        if f in _DISCRETE and x._span.is_active and "out" not in kwargs:
            contents = host_memory.peek(x._span if f in _METADATA else inspect_values(x._span))
            contents.flags.writeable = False
            return contents
        return host_memory.export(x._require_constant(f"np.{name}"))

    return f(*_convert(args, to_numpy), **_convert(kwargs, to_numpy))


def _suits_kernels(x: Any) -> bool:
    return x.dtype in FROM_NUMPY if isinstance(x, np.ndarray | np.generic) else is_operand(x)


def _by_definition(f: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (
        _needs_launch(f, args, kwargs)
        and (result := _launch(f, args, kwargs)) is not NotImplemented
    ):
        return result
    return _through_numpy(f, name, args, kwargs)


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        return _by_definition(getattr(ufunc, method), f"{ufunc.__name__}.{method}", args, kwargs)
    is_ours = ufunc in _OPERATORS or (_needs_launch(ufunc, args, kwargs) and _is_defined(ufunc))
    if is_ours and all(map(_suits_kernels, args)):
        f = functions.matmul if ufunc is np.matmul else functools.partial(_elementwise, ufunc)
        if not kwargs:
            return f(*args)
        if list(kwargs) == ["out"] and type(out := kwargs["out"][0]) is Array:
            out[...] = f(*args)
            return out
    return _by_definition(ufunc, ufunc.__name__, args, kwargs)


@functools.cache
def _is_defined(ufunc: np.ufunc) -> bool:
    """Whether it is defined as a function of numbers, with one result."""
    return ufunc.nout == 1 and not ufunc.signature and find_definition(ufunc) is not None


@functools.lru_cache(1024)
def _takes(f: Callable[..., Any], count: int, *keywords: str) -> bool:
    try:
        _signature(f).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _array_function(
    self: Array, f: Any, types: object, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if (f in _VIEWS or f in _SHORTCUTS) and _needs_launch(f, args, kwargs):
        if f in _SHORTCUTS and _takes(_SHORTCUTS[f], len(args), *kwargs):
            return _SHORTCUTS[f](*args, **kwargs)
        if f in _VIEWS and args and args[0] is self and not list(_arrays_in(args[1:])):
            return _view(f, self._span, *args[1:], **kwargs)
    name = f"{f.__module__}.{f.__name__}".removeprefix("numpy.")
    return _by_definition(f, name, args, kwargs)


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _reduction_method(name: str) -> Callable[..., Any]:
    """Unlike NumPy's function, it gives a `ut.Array` even if nothing is active."""

    def method(self: Array, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        if options:
            return getattr(np, name)(self, axis, keepdims=keepdims, **options)
        return wrap(functions.reduce(name, self._span, axis, keepdims))

    return method


for _name in ("sum", "mean", "min", "max"):
    setattr(Array, _name, _reduction_method(_name))
for _name in METHODS:
    if not hasattr(Array, _name):
        setattr(Array, _name, _as_method(getattr(np, _name)))
Array.__array_ufunc__ = _array_ufunc
Array.__array_function__ = _array_function
Array.__getitem__, Array.__setitem__ = subscripts.read, subscripts.assign
Array.__matmul__ = functions.matmul
Array.__rmatmul__ = lambda self, other: functions.matmul(other, self)
