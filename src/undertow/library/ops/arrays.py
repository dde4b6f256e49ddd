"""Views and dtypes that several operators share."""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.runtime.array import kernels
from undertow.runtime.array.host_array import as_operand, wrap
from undertow.runtime.array.indexing import broadcast_to


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


def accumulation_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the dtype to compute in, which is float32 for 16-bit floats."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the dtype of a real function, such as a sine, of numbers of this dtype."""
    return dtype if is_float(dtype) else np.dtype(np.float64)


def cast(x: ut.Array, dtype: np.dtype[Any]) -> ut.Array:
    return x if x.dtype == dtype else x.astype(dtype)


def widen(x: ut.Array) -> ut.Array:
    """Returns `x` in its accumulation dtype, so that its adjoint is summed accurately too."""
    return cast(x, accumulation_dtype(x.dtype))


def as_three_axes(x: ut.Array, axis: int | None) -> ut.Array:
    """Reshapes `x` to three axes: all those before `axis`, that one, and all those after it."""
    if axis is None:
        return x.reshape(1, x.size, 1)
    shape = x.shape
    return x.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def broadcast(x: ut.Array, shape: tuple[int, ...]) -> ut.Array:
    return x if x.shape == shape else wrap(broadcast_to(x._span, shape))


def unbroadcast(x: ut.Array) -> ut.Array:
    """Undoes `broadcast`: each axis along which `x` repeats itself gets an extent of 1."""
    strides = x._span.layout.strides
    if not x.size or all(step or n == 1 for step, n in zip(strides, x.shape, strict=True)):
        return x
    return x[tuple([slice(None if step else 1) for step in strides])]


def elementwise(f: Any, like: ut.Array, *operands: Any) -> ut.Array:
    """Applies the func `f` to broadcast operands. The result has `like`'s dtype and device."""
    values = [as_operand(x) for x in operands]
    shape = np.broadcast_shapes(*[getattr(x, "shape", ()) for x in values])
    out = ut.empty(shape, like.dtype, like.device)
    kernels.elementwise(f, values, out._span)
    return out
