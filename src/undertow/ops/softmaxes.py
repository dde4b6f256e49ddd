"""Softmax along an axis, its output kinds, and its Jacobian."""

import math
from typing import Any

import undertow as ut
from undertow.frameworks.forms import Form
from undertow.ops.arrays import axis_of, cast, choice, fold, real, widen
from undertow.ops.calling import operator
from undertow.ops.masking import seed_of

KINDS = (
    "all",
    "max_val",
    "max_indicator",
    "arg_max",
    "arg_max_indicator",
    "prob",
    "prob_indicator",
)


@ut.func
def _peak(x: Any, b: Any, k: Any, gain: Any) -> Any:
    """The element of a line at which `gain * x` is greatest, as a constant."""
    sign = -1.0 if gain < 0 else 1.0
    peak = -math.inf
    for i in range(x.shape[1]):
        peak = max(peak, sign * ut.detach(x[b, i, k]))
    return sign * peak


@ut.func
def _exponential_sum(x: Any, b: Any, k: Any, gain: Any, peak: Any) -> Any:
    total = ut.f64(0)
    for i in range(x.shape[1]):
        total += ut.exp(gain * (x[b, i, k] - peak))
    return total


@ut.kernel
def softmax_lines(x: Any, gain: Any, out: Any) -> None:
    for b, k in ut.parallel(x.shape[0], x.shape[2]):
        peak = _peak(x, b, k, gain)
        scale = float(1 / _exponential_sum(x, b, k, gain, peak))
        for i in range(x.shape[1]):
            out[b, i, k] = ut.exp(gain * (x[b, i, k] - peak)) * scale


@ut.kernel
def log_softmax_lines(x: Any, gain: Any, out: Any) -> None:
    for b, k in ut.parallel(x.shape[0], x.shape[2]):
        peak = _peak(x, b, k, gain)
        rest = float(ut.log(_exponential_sum(x, b, k, gain, peak)))
        for i in range(x.shape[1]):
            out[b, i, k] = gain * (x[b, i, k] - peak) - rest


@ut.func
def _first_maximum(s: Any, b: Any, k: Any) -> Any:
    first = 0
    for i in range(1, s.shape[1]):
        if s[b, i, k] > s[b, first, k]:
            first = i
    return first


@ut.func
def _drawn(s: Any, b: Any, k: Any, seed: Any) -> Any:
    """A position with probability `s`; the last possible one if rounding leaves the sum short."""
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
        chosen = _drawn(s, b, k, seed) if is_drawn else _first_maximum(s, b, k)
        for i in range(s.shape[1]):
            share = s[b, i, k]
            is_kept = share == s[b, chosen, k] if kind in KINDS[1:3] else i == chosen
            value = x[b, i, k] if kind == "prob" else share if kind in KINDS[1:4:2] else 1.0
            out[b, i, k] = share if ut.isnan(share) else value if is_kept else 0.0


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
    """`x` as floats to compute in, with the lines to normalise along its middle axis of three."""
    is_whole = axis is None or (not x.shape and axis in (0, -1))
    return fold(widen(cast(x, real(x.dtype))), None if is_whole else axis_of(x, axis, "axis"))


def _apply(kernel: Any, lines: ut.Array, gain: Any) -> ut.Array:
    if getattr(gain, "shape", ()):
        raise ValueError(f"`gain` must be a number, not an array of shape {tuple(gain.shape)}")
    out = ut.empty_like(lines)
    kernel(lines, gain, out)
    return out


def _like_x(x: Form, **_: Any) -> list[Form]:
    return [Form(x.shape, real(x.dtype))]


@operator(_like_x)
def softmax(
    x: Any, axis: int | None = -1, gain: Any = 1.0, kind: str = "all", *, seed: Any = None
) -> Any:
    """s = softmax(gain * x) along `axis`, or over the whole array if that is None.

    `kind` is "all" for s itself. The others are 0 except at chosen positions: "max_val" keeps s at
    every maximum, "arg_max" at the first, and "prob" keeps `x` at one position that is drawn from s
    with `seed`. "max_indicator", "arg_max_indicator" and "prob_indicator" put 1 there instead.
    """
    kind, lines = choice(kind, KINDS, "kind"), _lines(x, axis)
    out = s = _apply(softmax_lines, lines, gain)
    if kind != "all":
        out = ut.empty_like(s)
        _choose(lines, s, seed_of(seed) if kind.startswith("prob") else 0, kind, out)
    return cast(out, real(x.dtype)).reshape(x.shape)


@operator(_like_x)
def log_softmax(x: Any, axis: int | None = -1, gain: Any = 1.0) -> Any:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    out = _apply(log_softmax_lines, _lines(x, axis), gain)
    return cast(out, real(x.dtype)).reshape(x.shape)


def _derivative_forms(
    input: Form | None, output: Form | None, axis: int | None, kind: str, **_: Any
) -> list[Form]:
    given = output or input
    assert given
    count = given.shape[axis] if axis is not None and given.shape else math.prod(given.shape)
    return [
        Form((*given.shape, count) if kind.lower() == "all" else given.shape, real(given.dtype))
    ]


@operator(_derivative_forms)
def softmax_derivative(
    input: Any = None, output: Any = None, axis: int | None = -1, gain: Any = 1.0, kind: str = "all"
) -> Any:
    """The Jacobian of `softmax`, from its `output` of the kind "all", or else from its `input`.

    For "all" it has one more axis, last, for the element of the line that is varied. For "max_val"
    and "arg_max" it is the row of the first maximum, and for the indicators 0, in the given shape.
    """
    kind, given = choice(kind, KINDS, "kind"), input if output is None else output
    if given is None:
        raise TypeError("softmax_derivative needs `input` or `output`")
    if kind.startswith("prob"):
        raise ValueError(f"`kind` {kind!r} is a random draw, which has no derivative")
    s, shape = _lines(given, axis), given.shape
    if output is None:
        s = _apply(softmax_lines, s, gain)
    if kind == "all":
        out, shape = ut.empty((*s.shape, s.shape[1]), s.dtype, s.device), (*shape, s.shape[1])
        _jacobian(s, gain, out)
    else:
        out = ut.zeros_like(s) if kind.endswith("indicator") else _apply(_row_of_maximum, s, gain)
    return cast(out, real(given.dtype)).reshape(shape)
