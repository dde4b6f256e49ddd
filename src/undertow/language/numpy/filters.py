"""SciPy's convolutions and filters of signals and images."""

import math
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
    float_dtype,
    fold,
    for_each,
    generate,
    inserted,
    is_complex,
    is_inexact,
    item,
    one_axis,
    put,
    removed,
    replaced,
    require_rank,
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


def _widths(a: Any, weights: Any, mode: Any) -> Any:
    """Returns the padding of each axis that a convolution needs in one of SciPy's modes."""
    require(a.ndim == weights.ndim, ValueError, "the arrays of a convolution differ in rank")
    require(mode in ("full", "same", "valid"), ValueError, f"a convolution has no mode {mode}")
    require(a.size > 0 and weights.size > 0, ValueError, "an array of a convolution is empty")
    if mode == "valid":
        for n, m in zip(a.shape, weights.shape, strict=True):
            require(
                n >= m, ValueError, "in a kernel, the first array must be the larger for this mode"
            )
        return [(0, 0)] * a.ndim
    return [(n - 1, n - 1) if mode == "full" else (n // 2, (n - 1) // 2) for n in weights.shape]


def _convolved(a: Any, weights: Any, mode: Any, boundary: Any, fillvalue: Any) -> Any:
    widths, dtype = _widths(a, weights, mode), common_dtype(a, weights)
    if mode != "valid":
        a = np.pad(copied(a, dtype), widths, _pad_mode(boundary, True), constant_values=fillvalue)
    return _correlated(a, np.flip(weights), dtype)


@implements("scipy.signal.convolve")
def convolve_signals(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Any:
    if method == "fft":
        dtype = common_dtype(as_array(in1), as_array(in2))
        require(is_inexact(dtype), TypeError, 'in a kernel, integers need `method="direct"`')
        return fftconvolve(in1, in2, mode)
    require(method in ("auto", "direct"), ValueError, f"a convolution has no method {method}")
    return _convolved(as_array(in1), as_array(in2), mode, "fill", 0)


@implements("scipy.signal.correlate")
def correlate_signals(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Any:
    return convolve_signals(in1, np.flip(conjugated(as_array(in2))), mode, method)


@implements("scipy.signal.convolve2d")
def convolve2d(
    in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0
) -> Any:
    require_rank(as_array(in1), 2, "convolve2d")
    return _convolved(as_array(in1), as_array(in2), mode, boundary, fillvalue)


@implements("scipy.signal.correlate2d")
def correlate2d(
    in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0
) -> Any:
    """With weights of an even size, its centre is not that of `scipy.signal.correlate`."""
    mirrored = np.flip(in1), conjugated(as_array(in2))
    return np.flip(convolve2d(*mirrored, mode, boundary, fillvalue)).copy()


@implements("scipy.signal.fftconvolve")
def fftconvolve(in1: Any, in2: Any, mode: Any = "full") -> Any:
    a, weights = as_array(in1), as_array(in2)
    widths, axes = _widths(a, weights, mode), tuple(range(a.ndim))
    extents = [n + m - 1 for n, m in zip(a.shape, weights.shape, strict=True)]
    shape = tuple([_fast_length(n) for n in extents])
    is_real = not (is_complex(a) or is_complex(weights))
    forward, inverse = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
    whole = inverse(forward(a, shape, axes) * forward(weights, shape, axes), shape, axes)
    parts = tuple(zip(a.shape, weights.shape, widths, strict=True))
    return whole[tuple([slice(m - 1 - low, n + high) for n, m, (low, high) in parts])].copy()


def _fast_length(n: Any) -> Any:
    """Rounds up to a power of 2 times a number below 17, which has no large prime factor."""
    step = 1 << max(int(np.ceil(np.log2(max(n, 1)))) - 4, 0)
    return (n + step - 1) // step * step


@implements("scipy.signal.lfilter")
def lfilter(b: Any, a: Any, x: Any, axis: Any = -1) -> Any:
    b, a, x = as_array(np.atleast_1d(b)), as_array(np.atleast_1d(a)), as_array(x)
    require(a.ndim == b.ndim == 1, ValueError, "the coefficients of `lfilter` must be vectors")
    require(len(a) > 0 and a[0] != 0, ValueError, "the first coefficient of `a` must not be 0")
    axis, dtype = one_axis(axis, x.ndim), float_dtype(common_dtype(b, a, x))
    y = np.empty(x.shape, dtype)

    def filter_line(others: Shape) -> None:
        for n in range(x.shape[axis]):
            total = dtype(0)
            for k in range(min(len(b), n + 1)):
                total += dtype(item(b, (k,))) * item(x, inserted(others, axis, n - k))
            for k in range(1, min(len(a), n + 1)):
                total -= item(a, (k,)) * item(y, inserted(others, axis, n - k))
            put(y, inserted(others, axis, n), total / item(a, (0,)))

    for_each(removed(x.shape, axis), filter_line)
    return y


def _filtered(image: Any, weights: Any, is_flipped: bool, mode: Any, cval: Any) -> Any:
    image, weights = as_array(image), as_array(weights)
    require(is_inexact(image.dtype), TypeError, "a filter in a kernel takes floats")
    require(image.ndim == weights.ndim, ValueError, "the image and the weights differ in rank")
    befores = [(n - 1) // 2 if is_flipped else n // 2 for n in weights.shape]
    widths = [(k, n - 1 - k) for k, n in zip(befores, weights.shape, strict=True)]
    padded = np.pad(image, widths, _pad_mode(mode, False), constant_values=cval)
    dtype = common_dtype(image, weights) if weights.dtype.kind == "c" else image.dtype
    return _correlated(padded, np.flip(weights) if is_flipped else conjugated(weights), dtype)


def _define_rank_filter(name: str, reduce: Any) -> None:
    def rank_filter(input: Any, size: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
        image = as_array(input)
        sizes = as_tuple(size) * (image.ndim if len(as_tuple(size)) == 1 else 1)
        require(len(sizes) == image.ndim, ValueError, "`size` needs a number for each axis")
        require(min(*sizes, 1) > 0, ValueError, "`size` must be positive")
        widths = [(n // 2, (n - 1) // 2) for n in sizes]
        padded = np.pad(image, widths, _pad_mode(mode, False), constant_values=cval)
        windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(sizes))
        return reduce(windows, image.ndim)

    rank_filter.__name__ = name
    implements(f"scipy.ndimage.{name}")(rank_filter)


def _upper_median(windows: Any, rank: int) -> Any:
    count = math.prod(windows.shape[rank:])
    return np.sort(windows.reshape(*windows.shape[:rank], count))[..., count // 2].copy()


_define_rank_filter("maximum_filter", lambda a, rank: a.max(tuple(range(rank, 2 * rank))))
_define_rank_filter("minimum_filter", lambda a, rank: a.min(tuple(range(rank, 2 * rank))))
_define_rank_filter("median_filter", _upper_median)


def _line(weights: Any, axis: Any, rank: int) -> Any:
    return as_array(weights)[replaced((None,) * rank, one_axis(axis, rank), slice(None))]


@implements("scipy.ndimage.correlate1d")
def correlate1d(
    input: Any, weights: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    return _filtered(input, _line(weights, axis, np.ndim(input)), False, mode, cval)


@implements("scipy.ndimage.convolve1d")
def convolve1d(
    input: Any, weights: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    return _filtered(input, _line(weights, axis, np.ndim(input)), True, mode, cval)


@implements("scipy.ndimage.correlate")
def correlate(input: Any, weights: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, weights, False, mode, cval)


@implements("scipy.ndimage.convolve")
def convolve(input: Any, weights: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    return _filtered(input, weights, True, mode, cval)


@implements("scipy.ndimage.laplace")
def laplace(input: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    axes = range(np.ndim(input))
    return sum([correlate1d(input, (1, -2, 1), k, mode=mode, cval=cval) for k in axes])


@implements("scipy.ndimage.sobel")
def sobel(input: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    image, rank = correlate1d(input, (-1, 0, 1), axis, mode=mode, cval=cval), np.ndim(input)
    for other in removed(tuple(range(rank)), one_axis(axis, rank)):
        image = correlate1d(image, (1, 2, 1), other, mode=mode, cval=cval)
    return image


def _for_each_axis(sizes: Any, image: Any) -> Any:
    sizes = (sizes,) * np.ndim(image) if np.isscalar(sizes) else as_tuple(sizes)
    require(len(sizes) == np.ndim(image), ValueError, "the filter needs a size for each axis")
    return sizes


@implements("scipy.ndimage.uniform_filter1d")
def uniform_filter1d(
    input: Any, size: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    require(size > 0, ValueError, "the size of a filter must be positive")
    return correlate1d(input, np.full(size, 1 / size), axis, mode=mode, cval=cval)


@implements("scipy.ndimage.uniform_filter")
def uniform_filter(input: Any, size: Any = 3, *, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    image = input
    for axis, n in enumerate(_for_each_axis(size, image)):
        image = uniform_filter1d(image, max(n, 1), axis, mode=mode, cval=cval)
    return image


@implements("scipy.ndimage.gaussian_filter1d")
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: Any = -1,
    *,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
) -> Any:
    radius = int(truncate * max(sigma, 0) + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 1e-15)) ** 2)
    return correlate1d(input, weights / np.sum(weights), axis, mode=mode, cval=cval)


@implements("scipy.ndimage.gaussian_filter")
def gaussian_filter(
    input: Any, sigma: Any, *, mode: Any = "reflect", cval: Any = 0.0, truncate: Any = 4.0
) -> Any:
    image = input
    for axis, width in enumerate(_for_each_axis(sigma, image)):
        image = gaussian_filter1d(image, width, axis, mode=mode, cval=cval, truncate=truncate)
    return image
