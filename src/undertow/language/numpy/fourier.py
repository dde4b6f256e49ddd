"""Fourier transforms by SciPy. They are linear, so each derivative is another transform."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime, PythonRoutine
from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    add_to,
    as_array,
    common_dtype,
    copied,
    float_dtype,
    for_each,
    generate,
    is_complex,
    item,
    put,
    real_dtype,
    replaced,
    some_axes,
    whole_array,
)

OPPOSITE_NORMS = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


@PythonRoutine
def _transform(x: Any, y: Any, *, kind: str, axes: Shape, norm: str) -> None:
    """Stores in `y` what the function `kind` of `scipy.fft` makes of `x`."""
    import scipy.fft

    signal, is_in_place = y if kind == "irfftn" else x, x.dtype == y.dtype
    if is_in_place:
        y[...] = x
        x = y
    if len(axes) == 1:  # These functions take less time to start.
        result = getattr(scipy.fft, kind[:-1])(x, signal.shape[axes[0]], axes[0], norm, is_in_place)
    else:
        lengths = [signal.shape[k] for k in axes]
        result = getattr(scipy.fft, kind)(x, lengths, axes, norm, is_in_place)
    y[...] = result  # NumPy copies nothing if that is the same memory.


@_transform.forward_rule
def _(x: Any, y: Any, x_tan: Any, y_tan: Any, *, kind: str, axes: Shape, norm: str) -> None:
    _transform(x, y, kind=kind, axes=axes, norm=norm)
    _transform(x_tan, y_tan, kind=kind, axes=axes, norm=norm)


@CompileTime
def _transposed(kind: str, norm: str) -> tuple[str, str]:
    """Returns the transform that goes the other way with the same scale."""
    return kind[1:] if kind.startswith("i") else f"i{kind}", OPPOSITE_NORMS[norm]


def _weighted(spectrum: Any, axis: int, length: Any, weight: float) -> Any:
    """Weights each frequency of a real signal that also stands for its negative."""

    def element(index: Shape) -> Any:
        is_paired = (index[axis] > 0) & (2 * index[axis] < length)
        return item(spectrum, index) * where(is_paired, weight, 1.0)

    return generate(spectrum.shape, element)


@_transform.reverse_rule
def _(x: Any, y: Any, x_adj: Any, y_adj: Any, *, kind: str, axes: Shape, norm: str) -> None:
    (back, other_norm), last = _transposed(kind, norm), axes[-1]
    source = _weighted(y_adj, last, x.shape[last], 0.5) if kind == "rfftn" else y_adj
    result = np.zeros(x.shape, x.dtype)
    _transform(source, result, kind=back, axes=axes, norm=other_norm)
    add_to(x_adj, _weighted(result, last, y.shape[last], 2.0) if kind == "irfftn" else result)


def _resized(a: Any, shape: Shape, dtype: Any) -> Any:
    """Returns a copy that is cut short or padded with zeros."""
    result = np.zeros(shape, dtype)
    shared = tuple([min(n, m) for n, m in zip(a.shape, shape, strict=True)])
    for_each(shared, lambda index: put(result, index, dtype(item(a, index))))
    return result


def _fourier(kind: str, a: Any, s: Any, axes: Any, norm: Any) -> Any:
    a, norm = as_array(a), "backward" if norm is None else norm
    require(norm in ("backward", "ortho", "forward"), ValueError, f"`norm` cannot be {norm}")
    require(kind != "rfftn" or not is_complex(a), TypeError, "`rfft` takes real numbers")
    if axes is None and s is not None:
        axes = tuple(range(a.ndim - len(s), a.ndim))
    axes = some_axes(axes, a.ndim)
    require(len(axes) > 0, IndexError, "a Fourier transform needs an axis")
    last, dtype = axes[-1], common_dtype(float_dtype(a.dtype)(0), np.complex64(0))
    signal = replaced(a.shape, last, 2 * (a.shape[last] - 1)) if kind == "irfftn" else a.shape
    if s is not None:
        require(len(s) == len(axes), ValueError, "`s` and `axes` differ in length")
        for axis, n in zip(axes, s, strict=True):
            signal = replaced(signal, axis, where(n == -1, a.shape[axis], int(n)))
    for axis in axes:
        require(signal[axis] > 0, ValueError, f"cannot transform {signal[axis]} points")
    whole, half = (signal, dtype), (replaced(signal, last, signal[last] // 2 + 1), dtype)
    real = signal, real_dtype(dtype)
    given, made = (
        (real, half) if kind == "rfftn" else (half, real) if kind == "irfftn" else (whole, whole)
    )
    x, y = whole_array(a) if s is None else _resized(a, *given), np.zeros(*made)
    if x is None or x.dtype != given[1]:
        x = copied(a, given[1])
    _transform(x, y, kind=kind, axes=axes, norm=norm)
    return y


def _define(stem: str) -> None:
    """Defines a transform such as "irfft", and its forms for two axes and for any number."""
    kind = f"{stem}n"

    def on_one_axis(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
        if n is not None:
            require(n > 0, ValueError, f"cannot transform {n} points")
        return _fourier(kind, a, None if n is None else (n,), (axis,), norm)

    def on_two_axes(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
        return _fourier(kind, a, s, axes, norm)

    def on_any_axes(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
        return _fourier(kind, a, s, axes, norm)

    for name, definition in ((stem, on_one_axis), (f"{stem}2", on_two_axes), (kind, on_any_axes)):
        definition.__name__ = name
        implements(f"np.fft.{name}")(definition)


for _stem in ("fft", "ifft", "rfft", "irfft"):
    _define(_stem)


@implements("np.fft.fftfreq")
def fftfreq(n: Any, d: Any = 1.0) -> Any:
    k = np.arange(n)
    require(n > 0, ValueError, "`n` must be positive")
    return np.where(2 * k < n, k, k - n) * (1.0 / (n * d))


@implements("np.fft.rfftfreq")
def rfftfreq(n: Any, d: Any = 1.0) -> Any:
    require(n > 0, ValueError, "`n` must be positive")
    return np.arange(n // 2 + 1) * (1.0 / (n * d))


def _shifted(x: Any, axes: Any, direction: int) -> Any:
    x = as_array(x)
    axes = some_axes(axes, x.ndim)
    return np.roll(x, tuple([direction * (x.shape[k] // 2) for k in axes]), axes)


@implements("np.fft.fftshift")
def fftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(x, axes, 1)


@implements("np.fft.ifftshift")
def ifftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(x, axes, -1)
