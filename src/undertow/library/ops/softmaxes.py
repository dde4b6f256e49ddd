"""Softmax along an axis, its output kinds, and its Jacobian.

One kernel computes the value as a constant, and notes each line's peak and sum. Another adds zero,
with the derivatives of the same formula grafted on. That one never runs, and its derivatives are
spared the search for the peak and the sum.
"""

import math
from typing import Any

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import graft
from undertow.library.ops.arrays import axis_of, cast, choice, fold, real, widen
from undertow.library.ops.calling import operator
from undertow.library.ops.masking import seed_of

KINDS = (
    "all",
    "max_val",
    "max_indicator",
    "arg_max",
    "arg_max_indicator",
    "prob",
    "prob_indicator",
)
_LONG = 8192  # elements in a line, past which its sum is taken in float64


@ut.func
def _peak(x: Any, b: Any, k: Any, gain: Any) -> Any:
    """The element of a line at which `gain * x` is greatest, as a constant."""
    sign = -1.0 if gain < 0 else 1.0
    peak = -math.inf
    for i in range(x.shape[1]):
        peak = max(peak, sign * ut.detach(x[b, i, k]))
    return sign * peak


@ut.kernel
def softmax_lines(x: Any, gain: Any, log: ut.Const[bool], notes: Any, out: Any) -> None:
    for b, k in ut.parallel(x.shape[0], x.shape[2]):
        peak, total = _peak(x, b, k, gain), notes.dtype.type(0)
        for i in range(x.shape[1]):
            power = ut.detach(ut.exp(gain * (x[b, i, k] - peak)))
            total += power
            if not log:
                out[b, i, k] = power
        notes[0, b, k], notes[1, b, k] = peak, total
        factor = x.dtype.type(ut.log(total) if log else 1 / total)
        for i in range(x.shape[1]):
            if log:
                out[b, i, k] = ut.detach(gain * (x[b, i, k] - peak)) - factor
            else:
                out[b, i, k] *= factor


@ut.kernel(checked=False)
def softmax_slopes(x: Any, gain: Any, log: ut.Const[bool], notes: Any, out: Any) -> None:
    for b, k in ut.parallel(x.shape[0], x.shape[2]):
        peak, total = x.dtype.type(notes[0, b, k]), notes.dtype.type(0)
        terms = ut.empty(x.shape[1], x.dtype)
        for i in range(x.shape[1]):
            exponent = gain * (x[b, i, k] - peak)
            power = ut.exp(exponent)
            total += power
            terms[i] = exponent if log else power
        total = graft(notes[1, b, k], total)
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


def _require_number(gain: Any) -> None:
    if getattr(gain, "shape", ()):
        raise ValueError(f"`gain` must be a number, not an array of shape {tuple(gain.shape)}")


def _normalised(lines: ut.Array, gain: Any, log: bool = False) -> ut.Array:
    _require_number(gain)
    before, length, after = lines.shape
    notes = ut.empty((2, before, after), ut.f64 if length > _LONG else lines.dtype, lines.device)
    out = ut.empty_like(lines)
    softmax_lines(lines, gain, log, notes, out)
    softmax_slopes(lines, gain, log, notes, out)
    return out


def _like_x(x: ArraySpec, **_: Any) -> list[ArraySpec]:
    return [ArraySpec(x.shape, real(x.dtype))]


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
    out = s = _normalised(lines, gain)
    if kind != "all":
        out = ut.empty_like(s)
        _choose(lines, s, seed_of(seed) if kind.startswith("prob") else 0, kind, out)
    return cast(out, real(x.dtype)).reshape(x.shape)


@operator(_like_x)
def log_softmax(x: Any, axis: int | None = -1, gain: Any = 1.0) -> Any:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    out = _normalised(_lines(x, axis), gain, log=True)
    return cast(out, real(x.dtype)).reshape(x.shape)


def _derivative_forms(
    input: ArraySpec | None, output: ArraySpec | None, axis: int | None, kind: str, **_: Any
) -> list[ArraySpec]:
    given = output or input
    assert given
    count = given.shape[axis] if axis is not None and given.shape else math.prod(given.shape)
    return [
        ArraySpec(
            (*given.shape, count) if kind.lower() == "all" else given.shape, real(given.dtype)
        )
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
    return cast(out, real(given.dtype)).reshape(shape)
