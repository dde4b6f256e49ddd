"""Softmax along an axis, its output kinds, and its Jacobian.

A line is the set of elements that are normalised together. One kernel computes the softmax as a
constant, and saves each line's maximum and sum. A second kernel adds a zero that has the softmax's
derivatives. That kernel itself never runs, and its derivatives read the saved maximum and sum
instead of computing them again.
"""

import math
from typing import Any

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import graft
from undertow.library.ops.arguments import require_axis, require_choice
from undertow.library.ops.arrays import as_three_axes, cast, float_dtype, widen
from undertow.library.ops.calling import operator
from undertow.library.ops.dropout import kernel_seed

KINDS = (
    "all",
    "max_val",
    "max_indicator",
    "arg_max",
    "arg_max_indicator",
    "prob",
    "prob_indicator",
)
_EVERY_MAXIMUM = ("max_val", "max_indicator")  # These kinds keep all tied maxima.
_KEEP_SOFTMAX = ("max_val", "arg_max")  # These kinds keep the softmax's own value.
_LONG_LINE = 8192  # A line with more elements than this is summed in float64.


@ut.func
def _line_maximum(x: Any, b: Any, k: Any, gain: Any) -> Any:
    """Returns the element of a line at which `gain * x` is greatest, as a constant."""
    sign = -1.0 if gain < 0 else 1.0
    maximum = -math.inf
    for i in range(x.shape[1]):
        maximum = max(maximum, sign * ut.detach(x[b, i, k]))
    return sign * maximum


@ut.kernel
def softmax_lines(x: Any, gain: Any, log: ut.Const[bool], saved: Any, out: Any) -> None:
    for b, k in ut.parallel(x.shape[0], x.shape[2]):
        maximum, total = _line_maximum(x, b, k, gain), saved.dtype.type(0)
        for i in range(x.shape[1]):
            power = ut.detach(ut.exp(gain * (x[b, i, k] - maximum)))
            total += power
            if not log:
                out[b, i, k] = power
        saved[0, b, k], saved[1, b, k] = maximum, total
        factor = x.dtype.type(ut.log(total) if log else 1 / total)
        for i in range(x.shape[1]):
            if log:
                out[b, i, k] = ut.detach(gain * (x[b, i, k] - maximum)) - factor
            else:
                out[b, i, k] *= factor


@ut.kernel(checked=False)
def softmax_slopes(x: Any, gain: Any, log: ut.Const[bool], saved: Any, out: Any) -> None:
    for b, k in ut.parallel(x.shape[0], x.shape[2]):
        maximum, total = x.dtype.type(saved[0, b, k]), saved.dtype.type(0)
        terms = ut.empty(x.shape[1], x.dtype)
        for i in range(x.shape[1]):
            exponent = gain * (x[b, i, k] - maximum)
            power = ut.exp(exponent)
            total += power
            terms[i] = exponent if log else power
        total = graft(saved[1, b, k], total)
        factor = x.dtype.type(ut.log(total) if log else 1 / total)
        for i in range(x.shape[1]):
            out[b, i, k] += graft(-0.0, terms[i] - factor if log else terms[i] * factor)


@ut.func
def _first_maximum(s: Any, b: Any, k: Any) -> Any:
    first = 0
    for i in range(1, s.shape[1]):
        if s[b, i, k] > s[b, first, k]:
            first = i
    return first


@ut.func
def _draw_position(s: Any, b: Any, k: Any, seed: Any) -> Any:
    """Draws a position with probabilities `s`. If they sum to under 1, the last takes the rest."""
    rest, position = ut.f64(ut.random.uniform(seed, b, k)), 0
    for i in range(s.shape[1]):
        if rest >= 0 and s[b, i, k] > 0:
            position = i
        rest -= s[b, i, k]
    return position


@ut.kernel
def _choose(x: Any, s: Any, seed: Any, kind: ut.Const[str], out: Any) -> None:
    for b, k in ut.parallel(s.shape[0], s.shape[2]):
        is_drawn = kind in ("prob", "prob_indicator")
        chosen = _draw_position(s, b, k, seed) if is_drawn else _first_maximum(s, b, k)
        for i in range(s.shape[1]):
            probability = s[b, i, k]
            is_kept = probability == s[b, chosen, k] if kind in _EVERY_MAXIMUM else i == chosen
            value = x[b, i, k] if kind == "prob" else probability if kind in _KEEP_SOFTMAX else 1.0
            out[b, i, k] = probability if ut.isnan(probability) else value if is_kept else 0.0


@ut.kernel
def _jacobian(s: Any, gain: Any, out: Any) -> None:
    for b, i, k, j in ut.parallel(*out.shape):
        out[b, i, k, j] = gain * s[b, i, k] * ((1.0 if i == j else 0.0) - s[b, j, k])


@ut.kernel
def _row_of_maximum(s: Any, gain: Any, out: Any) -> None:
    for b, k in ut.parallel(s.shape[0], s.shape[2]):
        i = _first_maximum(s, b, k)
        for j in range(s.shape[1]):
            out[b, j, k] = gain * s[b, i, k] * ((1.0 if i == j else 0.0) - s[b, j, k])


def _lines(x: ut.Array, axis: Any) -> ut.Array:
    """Returns `x` in the accumulation dtype, with three axes and its lines along the middle one."""
    is_whole = axis is None or (not x.shape and axis in (0, -1))
    return as_three_axes(
        widen(cast(x, float_dtype(x.dtype))), None if is_whole else require_axis(x, axis, "axis")
    )


def _require_number(gain: Any) -> None:
    if getattr(gain, "shape", ()):
        raise ValueError(f"`gain` must be a number, not an array of shape {tuple(gain.shape)}")


def _normalised(lines: ut.Array, gain: Any, log: bool = False) -> ut.Array:
    _require_number(gain)
    before, length, after = lines.shape
    saved = ut.empty(
        (2, before, after), ut.f64 if length > _LONG_LINE else lines.dtype, lines.device
    )
    out = ut.empty_like(lines)
    softmax_lines(lines, gain, log, saved, out)
    softmax_slopes(lines, gain, log, saved, out)
    return out


def _like_x(x: ArraySpec, **_: Any) -> list[ArraySpec]:
    return [ArraySpec(x.shape, float_dtype(x.dtype))]


@operator(_like_x)
def softmax(
    x: Any, axis: int | None = -1, gain: Any = 1.0, kind: str = "all", *, seed: Any = None
) -> Any:
    """Returns s = softmax(gain * x) along `axis`, or over the whole array if that is None.

    `kind` is "all" for s itself. The others are 0 except at chosen positions: "max_val" keeps s at
    every maximum, "arg_max" at the first, and "prob" keeps `x` at one position that is drawn from s
    with `seed`. "max_indicator", "arg_max_indicator" and "prob_indicator" put 1 there instead.
    """
    kind, lines = require_choice(kind, KINDS, "kind"), _lines(x, axis)
    out = s = _normalised(lines, gain)
    if kind != "all":
        out = ut.empty_like(s)
        _choose(lines, s, kernel_seed(seed) if kind.startswith("prob") else 0, kind, out)
    return cast(out, float_dtype(x.dtype)).reshape(x.shape)


@operator(_like_x)
def log_softmax(x: Any, axis: int | None = -1, gain: Any = 1.0) -> Any:
    """Returns the logarithm of `softmax`, which stays finite where `softmax` underflows."""
    out = _normalised(_lines(x, axis), gain, log=True)
    return cast(out, float_dtype(x.dtype)).reshape(x.shape)


def _derivative_specs(
    input: ArraySpec | None, output: ArraySpec | None, axis: int | None, kind: str, **_: Any
) -> list[ArraySpec]:
    given = output or input
    assert given
    count = given.shape[axis] if axis is not None and given.shape else math.prod(given.shape)
    shape = (*given.shape, count) if kind.lower() == "all" else given.shape
    return [ArraySpec(shape, float_dtype(given.dtype))]


@operator(_derivative_specs)
def softmax_derivative(
    input: Any = None, output: Any = None, axis: int | None = -1, gain: Any = 1.0, kind: str = "all"
) -> Any:
    """Returns the Jacobian of `softmax`, from its `output` of the kind "all" or its `input`.

    For "all" the result has one more axis, last, for the element of the line that is varied. For
    "max_val" and "arg_max" it is the row of the first maximum, and for the indicators it is 0.
    These have the shape of the array that was given.
    """
    kind, given = require_choice(kind, KINDS, "kind"), input if output is None else output
    if given is None:
        raise TypeError("softmax_derivative needs `input` or `output`")
    if kind.startswith("prob"):
        raise ValueError(f"`kind` {kind!r} is a random draw, which has no derivative")
    s, shape = _lines(given, axis), given.shape
    _require_number(gain)
    if output is None:
        s = _normalised(s, gain)
    if kind == "all":
        out, shape = ut.empty((*s.shape, s.shape[1]), s.dtype, s.device), (*shape, s.shape[1])
        _jacobian(s, gain, out)
    else:
        out = ut.zeros_like(s)
        if not kind.endswith("indicator"):
            _row_of_maximum(s, gain, out)
    return cast(out, float_dtype(given.dtype)).reshape(shape)
