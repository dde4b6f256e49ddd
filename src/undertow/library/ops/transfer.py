"""The transfer functions `relu`, and `angle`, which maps angles to a point on a sphere."""

from typing import Any

import numpy as np

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import require
from undertow.library.ops.arrays import as_three_axes, cast, elementwise, float_dtype, widen
from undertow.library.ops.calling import operator


@ut.func
def _is_unscaled(z: Any, leak: Any) -> Any:
    """Returns whether z > leak * z, without a product that could round or be 0 * inf."""
    return ut.where(leak < 1, z > 0, z < 0) & (leak != 1)


@ut.func
def rectify(x: Any, gain: Any = 1.0, bias: Any = 0.0, leak: Any = 0.0) -> Any:
    z = gain * (x - bias)
    leaked = leak * ut.where(ut.isinf(z) & (leak == 0), 0.0, z) + 0.0  # This avoids -0.0.
    return ut.where(_is_unscaled(z, leak), z, leaked)


@ut.func
def _slope_at_input(x: Any, gain: Any, bias: Any, leak: Any) -> Any:
    return gain if _is_unscaled(gain * (x - bias), leak) else gain * leak


@ut.func
def _slope_at_output(y: Any, gain: Any, bias: Any, leak: Any) -> Any:
    require(leak >= 0, ValueError, f"with `leak` {leak}, an output fits two inputs; give `input`")
    return gain if _is_unscaled(y, leak) else gain * leak


@ut.kernel
def spherical(x: Any, y: Any) -> None:
    n = x.shape[1]
    for b in ut.parallel(x.shape[0]):
        sines = 1.0
        for j in range(n):
            y[b, j, 0] = sines * ut.cos(x[b, j, 0])
            sines *= ut.sin(x[b, j, 0])
        y[b, n, 0] = sines


@ut.kernel
def legacy_spherical(x: Any, y: Any) -> None:
    n = x.shape[1]
    for b in ut.parallel(x.shape[0]):
        sines = 1.0
        for j in range(n - 1, 0, -1):
            y[b, j, 0] = sines * ut.cos(x[b, j, 0])
            sines *= ut.sin(x[b, j, 0])
        y[b, 0, 0], y[b, n, 0] = ut.cos(x[b, 0, 0]), sines


def _broadcast_specs(**arguments: Any) -> list[ArraySpec]:
    if arguments.get("input"):
        del arguments["output"]
    specs = [x for x in arguments.values() if isinstance(x, ArraySpec)]
    shaped = [spec.shape for spec in specs if spec.shape]
    shape = shaped[0] if len(shaped) == 1 else np.broadcast_shapes(*shaped)
    return [ArraySpec(shape, float_dtype(specs[0].dtype))]


@operator(_broadcast_specs)
def relu(x: Any, gain: Any = 1.0, bias: Any = 0.0, leak: Any = 0.0) -> Any:
    """Returns max(z, leak * z) for z = gain * (x - bias). At z = 0 the slope is gain * leak."""
    x = cast(x, float_dtype(x.dtype))
    return elementwise(rectify, x, x, gain, bias, leak)


@operator(_broadcast_specs)
def relu_derivative(
    input: Any = None, output: Any = None, gain: Any = 1.0, bias: Any = 0.0, leak: Any = 0.0
) -> Any:
    """Returns the slope of `relu` at `input`, or else at `output`, which needs `leak >= 0`."""
    given, slope = (output, _slope_at_output) if input is None else (input, _slope_at_input)
    if given is None:
        raise TypeError("relu_derivative needs `input` or `output`")
    given = cast(given, float_dtype(given.dtype))
    return elementwise(slope, given, given, gain, bias, leak)


def _angle_specs(x: ArraySpec, **_: Any) -> list[ArraySpec]:
    return [ArraySpec((*x.shape[:-1], x.shape[-1] + 1), float_dtype(x.dtype))]


@operator(_angle_specs)
def angle(x: Any, legacy: bool = False) -> Any:
    """Returns the point on the unit sphere, with n + 1 coordinates, for n angles on the last axis.

    y[j] = sin(x[0]) ... sin(x[j - 1]) cos(x[j]), and y[n] is the product of all the sines. With
    `legacy`, y[0] = cos(x[0]) and the sines run from the other end, so y is not of length 1.
    """
    least = 2 if legacy else 1
    if not x.shape or x.shape[-1] < least:
        raise ValueError(f"`x` needs at least {least} angles along its last axis: shape {x.shape}")
    dtype, n = float_dtype(x.dtype), x.shape[-1]
    angles = as_three_axes(widen(cast(x, dtype)), x.ndim - 1)
    y = ut.empty((len(angles), n + 1, 1), angles.dtype, x.device)
    (legacy_spherical if legacy else spherical)(angles, y)
    return cast(y, dtype).reshape(*x.shape[:-1], n + 1)
