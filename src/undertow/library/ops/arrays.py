"""Views, dtypes and checks of arguments that several operators share."""

import math
from collections.abc import Collection
from operator import index as to_index
from typing import Any

import numpy as np

import undertow as ut
from undertow.runtime.array import kernels
from undertow.runtime.array.host_array import as_operand, wrap
from undertow.runtime.array.indexing import broadcast_to


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


def wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to compute in."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def real(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of a real function of such numbers."""
    return dtype if is_float(dtype) else np.dtype(np.float64)


def cast(x: ut.Array, dtype: np.dtype[Any]) -> ut.Array:
    return x if x.dtype == dtype else x.astype(dtype)


def widen(x: ut.Array) -> ut.Array:
    """`x` as a kernel should read it if the terms of its adjoint are to be added accurately."""
    return cast(x, wide(x.dtype))


def fold(x: ut.Array, axis: int | None) -> ut.Array:
    """`x` with three axes: all those before `axis`, that one, and all those after it."""
    if axis is None:
        return x.reshape(1, x.size, 1)
    shape = x.shape
    return x.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def stretch(x: ut.Array, shape: tuple[int, ...]) -> ut.Array:
    return x if x.shape == shape else wrap(broadcast_to(x._span, shape))


def compact(x: ut.Array) -> ut.Array:
    """The reverse of `stretch`: an axis along which `x` repeats itself gets extent 1."""
    strides = x._span.layout.strides
    if not x.size or all(step or n == 1 for step, n in zip(strides, x.shape, strict=True)):
        return x
    return x[tuple([slice(None if step else 1) for step in strides])]


def each(f: Any, like: ut.Array, *operands: Any) -> ut.Array:
    """The func `f` on broadcast operands, with the dtype and device of `like`."""
    values = [as_operand(x) for x in operands]
    shape = np.broadcast_shapes(*[getattr(x, "shape", ()) for x in values])
    out = ut.empty(shape, like.dtype, like.device)
    kernels.elementwise(f, values, out._span)
    return out


def integer(value: Any, name: str) -> int:
    try:
        return to_index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}") from None


def axis_of(x: ut.Array, axis: Any, name: str) -> int:
    """`axis`, counted from the start."""
    if not -x.ndim <= (axis := integer(axis, name)) < x.ndim:
        raise np.exceptions.AxisError(f"`{name}` is {axis}, but the array has shape {x.shape}")
    return int(axis % x.ndim)


def choice(value: Any, choices: Collection[str], name: str) -> str:
    """One of `choices`, given in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()
