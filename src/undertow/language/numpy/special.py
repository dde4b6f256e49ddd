"""SciPy's special functions, and its normal distribution."""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func, jvp_of
from undertow.language.elementwise import (
    detach,
    erf,
    exp,
    isfinite,
    lgamma,
    log,
    log1p,
    sigmoid,
    where,
)
from undertow.language.intrinsics import polygamma
from undertow.language.numpy import implements
from undertow.language.numpy.elementwise import arctanh, on_python_float
from undertow.language.numpy.primitives import as_array, float_dtype, map_elements
from undertow.language.numpy.reductions import folded, sum_

_ERFC_TERMS = 50


@func
def _erfc(x: Any) -> Any:
    """In the tail, where `1 - erf(x)` cancels, it sums a continued fraction."""
    if not x > 1.5:
        return 1 - erf(x)
    x = min(x, x.dtype(30))  # The result is 0 by then, and the sums below stay finite.
    above, below = 2 * x * x + (4 * _ERFC_TERMS + 1), x.dtype(1)
    for k in range(_ERFC_TERMS, 0, -1):
        above, below = (2 * x * x + (4 * k - 3)) * above - (2 * k - 1) * 2 * k * below, above
    return exp(-x * x) * (2 / math.sqrt(math.pi) * x * below / above)


@jvp_of(_erfc)
def _(x: Any, x_tan: Any) -> Any:
    return _erfc(x), -2 / math.sqrt(math.pi) * exp(-x * x) * x_tan


def _gamma(x: Any) -> Any:
    """It moves `x` between 1 and 2 first, since `exp(lgamma(x))` is accurate only there."""
    if x < 0 and x == np.floor(x):
        return np.float64(math.nan)
    product, rest = np.float64(1), x
    while rest >= 2 and product < math.inf:
        rest -= 1
        product *= rest
    while rest < 1 and product != 0:
        product /= rest
        rest += 1
    return product * exp(lgamma(rest)) if product != 0 else product


def _logit(x: Any) -> Any:
    return 2 * arctanh(2 * x - 1) if 0.25 < x < 0.75 else log(x / (1 - x))


def _normal_cdf(x: Any) -> Any:
    return _erfc(-x / math.sqrt(2)) / 2


@func
def _normal_quantile(p: Any) -> Any:
    """Refines a rough value by Halley's method, from whichever form of the equation is exact."""
    if not 0 < p < 1:
        return p.dtype(-math.inf if p == 0 else math.inf if p == 1 else math.nan)
    tail = min(p, 1 - p)
    root = np.sqrt(-2 * log(tail))
    x = (2.30753 + 0.27061 * root) / (1 + (0.99229 + 0.04481 * root) * root) - root
    for _ in range(3):
        error = _normal_cdf(x) - tail if tail < 0.25 else erf(x / math.sqrt(2)) / 2 + (0.5 - tail)
        growth = exp(x * x / 4)  # Its square may overflow.
        step = error * growth * growth * math.sqrt(math.tau)
        x -= step / (1 + x * step / 2)
    return p.dtype(0) if p == 0.5 else x if p < 0.5 else -x


@jvp_of(_normal_quantile)
def _(p: Any, p_tan: Any) -> Any:
    x = _normal_quantile(p)
    return x, math.sqrt(math.tau) * exp(x * x / 2) * p_tan


def _log_expit(x: Any) -> Any:
    return x - log1p(exp(x)) if x < 0 else -log1p(exp(-x))


def _xlogy(x: Any, y: Any) -> Any:
    dtype = (x * y * 1.0).dtype
    return dtype(0 if x == 0 and not 0 < y < math.inf and y == y else x * log(dtype(y)))


def _xlog1py(x: Any, y: Any) -> Any:
    return np.float64(0) if x == 0 and not -1 < y < math.inf and y == y else x * log1p(y)


def _relative_entropy(x: Any, y: Any) -> Any:
    if x > 0 and y > 0:
        if 0.5 < x / y < 2:
            return x * log1p((x - y) / y)
        return x * log(x / y) if 1e-300 < x / y < 1e300 else x * (log(x) - log(y))
    return np.float64(math.nan if x != x or y != y else 0 if x == 0 and y >= 0 else math.inf)


def _entropy(x: Any) -> Any:
    return np.float64(-math.inf if x < 0 else 0 if x == 0 else -x * log(x))


def _inverse_erfc(y: Any) -> Any:
    return 0 - _normal_quantile(y / 2) / math.sqrt(2)


@func
def _inverse_erf(y: Any) -> Any:
    """Near zero, where `1 - y` would be rounded, it uses Halley's method."""
    if not abs(y) < 0.5:
        return np.copysign(_inverse_erfc(1 - abs(y)), y)
    x = y * (math.sqrt(math.pi) / 2)
    for _ in range(3):
        step = (erf(x) - y) * exp(x * x) * (math.sqrt(math.pi) / 2)
        x -= step / (1 + x * step)
    return x


@jvp_of(_inverse_erf)
def _(y: Any, y_tan: Any) -> Any:
    x = _inverse_erf(y)
    return x, math.sqrt(math.pi) / 2 * exp(x * x) * y_tan


def _digamma(x: Any) -> Any:
    if x <= 0 and x == np.floor(x):
        return np.float64(math.nan if x < 0 else -1 / x)
    return polygamma(0.0, x)


def _log_beta(a: Any, b: Any) -> Any:
    """For a large argument, Stirling's series gives the difference of two terms that cancel."""
    small, large = (a, b) if a < b else (b, a)
    if small <= 0 and small == np.floor(small):  # A pole of gamma(a + b) may cancel this one.
        if not (large > 0 and large == np.floor(large) and a + b < 1):
            return np.float64(math.inf if large == large else math.nan)
        small, large = min(large, 1 - a - b), max(large, 1 - a - b)
    total = small + large
    if large == math.inf and abs(small) < math.inf:
        return -small * large
    if not (large > 100 and total > 100):
        return lgamma(small) + lgamma(large) - lgamma(total)

    def remainder(x: Any) -> Any:
        r = 1 / x
        return r * (1 / 12 - r * r * (1 / 360 - r * r / 1260))

    share = small / large  # If this is tiny, the derivative of its `log1p` would underflow.
    growth = large * log1p(share) if abs(share) > 1e-8 else small * (1 - share / 2)
    leading = small - growth + log1p(share) / 2 - small * log(total)
    return lgamma(small) + leading + (remainder(large) - remainder(total))


def _both_in_float64(f: Any) -> Any:
    def on_numbers(x: Any, y: Any) -> Any:
        dtype = np.float32 if (x * y).dtype == np.float32 else np.float64
        return dtype(f(np.float64(x), np.float64(y)))

    return on_numbers


def _in_float64(f: Any) -> Any:
    """Returns `f` with SciPy's dtypes: float32 stays, and everything else becomes float64."""
    return lambda x: (np.float32 if x.dtype == np.float32 else np.float64)(f(np.float64(x)))


_UFUNCS: dict[str, Any] = {
    "scipy.special.gamma": _in_float64(_gamma),
    "scipy.special.erf": _in_float64(erf),
    "scipy.special.erfc": _in_float64(_erfc),
    "scipy.special.expit": _in_float64(sigmoid),
    "scipy.special.logit": _in_float64(_logit),
    "scipy.special.gammaln": _in_float64(lambda x: where(np.isinf(x), x, lgamma(x))),
    "scipy.special.ndtr": _in_float64(_normal_cdf),
    "scipy.special.ndtri": _in_float64(_normal_quantile),
    "scipy.special.log_expit": _in_float64(_log_expit),
    "scipy.special.xlogy": _xlogy,
    "scipy.special.xlog1py": _both_in_float64(_xlog1py),
    "scipy.special.entr": _in_float64(_entropy),
    "scipy.special.rel_entr": _both_in_float64(_relative_entropy),
    "scipy.special.erfinv": _in_float64(_inverse_erf),
    "scipy.special.erfcinv": _in_float64(_inverse_erfc),
    "scipy.special.psi": _in_float64(_digamma),
    "scipy.special.betaln": _both_in_float64(_log_beta),
}

for _name, _definition in _UFUNCS.items():
    implements(_name)(_definition)
implements("math.erfc")(on_python_float(_erfc))
implements("math.gamma")(on_python_float(_gamma))


@implements("scipy.special.logsumexp")
def logsumexp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    a = as_array(a)
    largest = folded("max", as_array(detach(a)), axis, float_dtype(a.dtype), True)
    shift = where(isfinite(largest), largest, 0)
    terms = np.exp(a - shift)
    return np.log(sum_(terms, axis, keepdims=keepdims)) + sum_(shift, axis, keepdims=keepdims)


@implements("scipy.special.softmax")
def softmax(x: Any, axis: Any = None) -> Any:
    x = as_array(x)
    terms = np.exp(x - folded("max", x, axis, float_dtype(x.dtype), True))
    return terms / sum_(terms, axis, keepdims=True)


@implements("scipy.special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Any:
    x = as_array(x)
    shifted = x - folded("max", as_array(detach(x)), axis, float_dtype(x.dtype), True)
    return shifted - np.log(sum_(np.exp(shifted), axis, keepdims=True))


def _of_normal(f: Any) -> Any:
    """Returns a method of `scipy.stats.norm`, given its function of a score and a scale."""

    def on_numbers(x: Any, loc: Any, scale: Any) -> Any:
        return f((np.float64(x) - loc) / scale, scale) if scale > 0 else np.float64(math.nan)

    return lambda x, loc=0, scale=1: map_elements(on_numbers, x, loc, scale)


_NORMAL = {
    "pdf": lambda z, scale: exp(-z * z / 2) / (math.sqrt(math.tau) * scale),
    "logpdf": lambda z, scale: -z * z / 2 - log(math.sqrt(math.tau) * scale),
    "cdf": lambda z, scale: _normal_cdf(z),
    "sf": lambda z, scale: _normal_cdf(-z),
}
for _name, _definition in _NORMAL.items():
    implements(f"scipy.stats.norm.{_name}")(_of_normal(_definition))


@implements("scipy.stats.norm.ppf")
def normal_quantile(q: Any, loc: Any = 0, scale: Any = 1) -> Any:
    def on_numbers(q: Any, loc: Any, scale: Any) -> Any:
        return _normal_quantile(np.float64(q)) * scale + loc if scale > 0 else np.float64(math.nan)

    return map_elements(on_numbers, q, loc, scale)
