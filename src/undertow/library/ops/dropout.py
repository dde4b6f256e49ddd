"""Dropout. Its mask is a function of the seed, so derivatives compute it and never store it."""

import numbers
from typing import Any

import numpy as np

import undertow as ut
from undertow.interop import seeds
from undertow.interop.specs import ArraySpec
from undertow.library.ops.arguments import require_choice, require_integer
from undertow.library.ops.arrays import elementwise, is_float
from undertow.library.ops.calling import operator
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.launch.dispatch import is_recording

_MODES = ("upscale_in_train", "downscale_in_infer")


@ut.func
def _scaled(x: Any, scale: Any) -> Any:
    """Multiplies in at least float32, where a large scale neither overflows nor loses digits."""
    return x * ut.f32(1) * scale if scale != 0 else 0.0


@ut.kernel
def drop_elements(x: Any, seed: Any, threshold: Any, scale: Any, out: Any) -> None:
    for i in ut.parallel(x.shape[0]):
        out[i] = x[i] * ut.f32(1) * scale if ut.random.bits(seed, i) >= threshold else 0.0


@ut.func
def _drop_slices(x: Any, seed: Any, threshold: Any, scale: Any, *position: Any) -> Any:
    return x * ut.f32(1) * (scale if ut.random.bits(seed, 0, *position) >= threshold else 0.0)


def _like_x(x: ArraySpec, **_: Any) -> list[ArraySpec]:
    return [x]


def kernel_seed(seed: Any) -> Any:
    """Returns a seed as kernels take it: a 64-bit integer, or an integer array of rank 0."""
    if seed is None:
        return seeds.draw()
    if type(seed) is np.ndarray and is_recording():  # Each call must read it afresh.
        seed = wrap(as_span(seed))
    if type(seed) is ut.Array and not seed.shape and seed.dtype.kind in "iu":
        return seed
    return (require_integer(seed, "seed") + (1 << 63)) % (1 << 64) - (1 << 63)


def _require_floats(x: ut.Array) -> None:
    if not is_float(x.dtype):
        raise TypeError(f"dropout needs an `x` of floats, not of {x.dtype}")


def _positions(x: ut.Array, axis: Any) -> list[ut.Array]:
    """Returns the indices along each axis that the mask varies on, shaped to broadcast."""
    given = [
        require_integer(a, "axis") for a in (axis if isinstance(axis, tuple | list) else [axis])
    ]
    if not all(0 <= a < x.ndim for a in given):
        raise ValueError(f"`axis` must be from 0 to {x.ndim - 1} for shape {x.shape}, not {axis}")
    grids = np.ogrid[tuple(map(slice, x.shape))] if given else ()
    return [ut.asarray(grids[a], device=x.device) for a in sorted(set(given))]


@operator(_like_x, linear=True)
def _dropout_scale(x: Any, scale: float) -> Any:
    _require_floats(x)
    return elementwise(_scaled, x, x, scale)


@operator(_like_x, linear=True)
def _dropout_mask(x: Any, p: float, scale: float, axis: Any, seed: Any) -> Any:
    _require_floats(x)
    positions, seed = None if axis is None else _positions(x, axis), kernel_seed(seed)
    if p == 1:
        return elementwise(_scaled, x, x, 0.0)
    threshold = np.uint32(p * 2**32)
    if positions is not None:
        return elementwise(_drop_slices, x, x, seed, threshold, scale, *positions)
    out = ut.empty(x.size, x.dtype, x.device)
    drop_elements(x.reshape(x.size), seed, threshold, scale, out)
    return out.reshape(x.shape)


def dropout(
    x: Any,
    p: float = 0.5,
    axis: Any = None,
    training: bool = True,
    mode: str = "upscale_in_train",
    seed: Any = None,
) -> Any:
    """In training, sets each element to 0 with probability `p`.

    "upscale_in_train" divides the rest by 1 - p. "downscale_in_infer" instead multiplies by 1 - p
    when not training. The mask varies along `axis`, one or several, and is shared along the others.
    Without a `seed`, one is drawn from PyTorch's generator for a tensor, and else from NumPy's.
    Under `jax.jit`, `scan` and `vmap` a `seed` is required.
    """
    if not isinstance(p, numbers.Real):
        raise TypeError(f"`p` must be a number, not {p!r}")
    if not 0 <= (p := float(p)) <= 1:
        raise ValueError(f"`p` must be from 0 to 1, not {p}")
    if p == 0:
        return x
    upscales = require_choice(mode, _MODES, "mode") == "upscale_in_train"
    if not training:
        return _dropout_scale(x, 1.0 if upscales else 1 - p)
    return _dropout_mask(x, p, 1 / (1 - p) if upscales and p < 1 else 1.0, axis, seed)
