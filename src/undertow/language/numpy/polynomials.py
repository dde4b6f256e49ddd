"""Polynomials, given by their coefficients."""

from typing import Any

import numpy as np

from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    as_array,
    common_dtype,
    constant,
    float_dtype,
    item,
    map_elements,
    require_rank,
)


@implements("np.polyval")
def polyval(p: Any, x: Any) -> Any:
    p = as_array(p)
    require_rank(p, 1, "np.polyval")

    def on_number(x: Any) -> Any:
        total = common_dtype(p, x)(0)
        for k in range(len(p)):
            total = total * x + item(p, (k,))
        return total

    return map_elements(on_number, x)


@implements("np.vander")
def vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    x = as_array(x)
    require_rank(x, 1, "np.vander")
    powers = np.arange(len(x) if N is None else N)
    return x[:, None] ** (powers if constant(increasing) else powers[::-1])


@implements("np.polyfit")
def polyfit(x: Any, y: Any, deg: Any) -> Any:
    require(deg >= 0, ValueError, "the degree must not be negative")
    powers = vander(np.float64(x), deg + 1)
    scales = np.linalg.norm(powers, axis=0)
    return (np.linalg.lstsq(powers / scales, y)[0].T / scales).T


@implements("np.polyder")
def polyder(p: Any, m: Any = 1) -> Any:
    p = as_array(p)
    require_rank(p, 1, "np.polyder")
    require(m >= 0, ValueError, "the order of a derivative must not be negative")
    return p if constant(m) == 0 else polyder(p[:-1] * np.arange(len(p) - 1, 0, -1), m - 1)


def _series(c: Any, x: Any, weights: Any) -> Any:
    """Sums a series by Clenshaw's method.

    Its polynomials are P[k + 1] = a * x * P[k] - b * P[k - 1], where (a, b) is `weights(k)`.
    """
    c = as_array(c)
    require(c.ndim == 1, TypeError, "in a kernel, the coefficients must be a vector")
    require(len(c) > 0, IndexError, "a series needs a coefficient")

    def on_number(x: Any) -> Any:
        dtype = (float_dtype(c.dtype)(0) * x).dtype
        total, later = dtype(item(c, (len(c) - 1,))), dtype(0)
        for k in range(len(c) - 2, -1, -1):
            a, b = weights(k)[0], weights(k + 1)[1]
            dropped = b * later if b else dtype(0)  # `later` may be infinite.
            total, later = dtype(item(c, (k,)) + a * dtype(x) * total - dropped), total
        return total

    return map_elements(on_number, x)


@implements("np.polynomial.chebyshev.chebval")
def chebval(x: Any, c: Any) -> Any:
    return _series(c, x, lambda k: (2 if k else 1, 1))


@implements("np.polynomial.legendre.legval")
def legval(x: Any, c: Any) -> Any:
    return _series(c, x, lambda k: ((2 * k + 1) / (k + 1), k / (k + 1)))


@implements("np.polynomial.polynomial.polyval")
def power_series(x: Any, c: Any) -> Any:
    return _series(c, x, lambda k: (1, 0))
