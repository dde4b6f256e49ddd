"""SciPy's convolutions of images."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    as_tuple,
    common_dtype,
    conjugated,
    copied,
    fold,
    generate,
    item,
    replaced,
)

# These are the names of `np.pad` for SciPy's ways to extend an image.
_NDIMAGE_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}
_NDIMAGE_MODES |= {"wrap": "wrap", "constant": "constant"}
_SIGNAL_MODES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


@CompileTime
def _pad_mode(mode: str, is_signal: bool) -> str:
    modes = _SIGNAL_MODES if is_signal else _NDIMAGE_MODES
    if mode not in modes:
        raise ValueError(f"the boundary must be one of {list(modes)}, not {mode!r}")
    return modes[mode]


def _correlated(padded: Any, weights: Any, dtype: Any) -> Any:
    """Returns the weighted sum of each window that lies wholly inside `padded`."""
    padded, weights = as_array(padded), as_array(weights)
    working = common_dtype(padded, weights)

    def element(index: Shape) -> Any:
        def term(offset: Shape) -> Any:
            place = [k + j for k, j in zip(index, offset, strict=True)]
            return item(padded, place) * item(weights, offset)

        return dtype(fold("add", weights.shape, term, working))

    shape = [max(n - m + 1, 0) for n, m in zip(padded.shape, weights.shape, strict=True)]
    return generate(tuple(shape), element)


@implements("scipy.signal.convolve2d")
def convolve2d(
    in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0
) -> Any:
    a, weights = as_array(in1), as_array(in2)
    require(a.ndim == weights.ndim == 2, ValueError, "`convolve2d` takes two matrices")
    require(mode in ("full", "same", "valid"), ValueError, f"`convolve2d` has no mode {mode}")
    dtype = common_dtype(a, weights)
    if mode == "valid":
        fits = (len(a) >= len(weights)) & (a.shape[1] >= weights.shape[1])
        require(fits, ValueError, "in a kernel, the first matrix must be the larger for this mode")
    else:
        widths = [
            (n - 1, n - 1) if mode == "full" else (n // 2, (n - 1) // 2) for n in weights.shape
        ]
        a = np.pad(copied(a, dtype), widths, _pad_mode(boundary, True), constant_values=fillvalue)
    return _correlated(a, np.flip(weights), dtype)


def _filtered(image: Any, weights: Any, is_flipped: bool, mode: Any, cval: Any) -> Any:
    image, weights = as_array(image), as_array(weights)
    require(image.dtype.kind in ("f", "c"), TypeError, "a filter in a kernel takes floats")
    require(image.ndim == weights.ndim, ValueError, "the image and the weights differ in rank")
    befores = [(n - 1) // 2 if is_flipped else n // 2 for n in weights.shape]
    widths = [(k, n - 1 - k) for k, n in zip(befores, weights.shape, strict=True)]
    padded = np.pad(image, widths, _pad_mode(mode, False), constant_values=cval)
    dtype = common_dtype(image, weights) if weights.dtype.kind == "c" else image.dtype
    return _correlated(padded, np.flip(weights) if is_flipped else conjugated(weights), dtype)


def _along(image: Any, weights: Any, axis: int, mode: Any, cval: Any) -> Any:
    line = as_array(weights)[replaced((None,) * np.ndim(image), axis, slice(None))]
    return _filtered(image, line, False, mode, cval)


@implements("scipy.ndimage.correlate")
def correlate(input: Any, weights: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, weights, False, mode, cval)


@implements("scipy.ndimage.convolve")
def convolve(input: Any, weights: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, weights, True, mode, cval)


@implements("scipy.ndimage.laplace")
def laplace(input: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    return sum([_along(input, (1, -2, 1), k, mode, cval) for k in range(np.ndim(input))])


@implements("scipy.ndimage.gaussian_filter")
def gaussian_filter(
    input: Any, sigma: Any, *, mode: Any = "reflect", cval: Any = 0.0, truncate: Any = 4.0
) -> Any:
    image, sigmas = input, as_tuple(sigma)
    sigmas = sigmas * np.ndim(image) if np.isscalar(sigma) else sigmas
    require(len(sigmas) == np.ndim(image), ValueError, "`sigma` needs a number for each axis")
    for axis, width in enumerate(sigmas):
        radius = int(truncate * max(width, 0) + 0.5)
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(width, 1e-15)) ** 2)
        image = _along(image, weights / np.sum(weights), axis, mode, cval)
    return image
