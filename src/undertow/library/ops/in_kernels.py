"""The definitions of `softmax`, `log_softmax`, `relu` and `angle` for vectors inside a kernel."""

from typing import Any

import undertow as ut
from undertow.frontend.definitions.builtin import define
from undertow.language.intrinsics import require, unrolled
from undertow.library.ops import softmax as on_arrays
from undertow.library.ops import transfer
from undertow.library.ops.softmax import KINDS


@ut.func
def _centred(x: Any, axis: Any, gain: Any) -> Any:
    """Returns `gain * x` minus its maximum."""
    require(len(x.shape) == 1, TypeError, "in a kernel, a softmax takes a vector")
    require(axis is None or axis in (0, -1), ValueError, "the `axis` of a vector is 0, -1 or None")
    return gain * (x - ut.detach(ut.amin(x) if gain < 0 else ut.amax(x)))


@ut.func
def _first_maximum(s: Any) -> Any:
    first, maximum = 0, s[0]
    for i in unrolled(1, len(s)):
        if s[i] > maximum:
            first, maximum = i, s[i]
    return first


@ut.func
def _draw_position(s: Any, seed: Any) -> Any:
    rest, position = ut.f64(ut.random.uniform(seed, 0, 0)), 0
    for i in unrolled(len(s)):
        if rest >= 0 and s[i] > 0:
            position = i
        rest -= s[i]
    return position


@ut.func
def softmax(x: Any, axis: Any = -1, gain: Any = 1.0, kind: Any = "all", seed: Any = None) -> Any:
    name = kind.lower()
    require(name in KINDS, ValueError, f"`kind` must be one of {KINDS}, not {kind}")
    exponentials = ut.exp(_centred(x, axis, gain))
    s = exponentials / ut.sum(exponentials)
    if name == "all":
        return s
    positions = ut.vec(*unrolled(len(s)))
    if name in ("max_val", "max_indicator"):
        is_kept = s == ut.amax(s)
    elif name in ("arg_max", "arg_max_indicator"):
        is_kept = positions == _first_maximum(s)
    else:
        require(seed is not None, TypeError, "in a kernel, a random `kind` needs a `seed`")
        is_kept = positions == _draw_position(s, seed)
    values = x if name == "prob" else s if name in ("max_val", "arg_max") else 1.0
    return ut.where(ut.isnan(s), s, ut.where(is_kept, values, 0.0))


@ut.func
def log_softmax(x: Any, axis: Any = -1, gain: Any = 1.0) -> Any:
    centred = _centred(x, axis, gain)
    return centred - ut.log(ut.sum(ut.exp(centred)))


@ut.func
def angle(x: Any, legacy: ut.Const[bool] = False) -> Any:
    n, sines = len(x), 1.0
    require(n > legacy, ValueError, "the legacy `angle` needs at least 2 angles")
    y = ut.vec(*ut.cos(x), 1.0)
    for j in unrolled(n - 1, 0, -1) if legacy else unrolled(n):
        y[j] *= sines
        sines *= ut.sin(x[j])
    y[n] = sines
    return y


define(on_arrays.softmax, softmax)
define(on_arrays.log_softmax, log_softmax)
define(transfer.relu, transfer.rectify)
define(transfer.angle, angle)
