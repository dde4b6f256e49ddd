"""Functions of integers. Where Python's result would not fit in 64 bits, they raise."""

import math
from typing import Any

import numpy as np

from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements

_GREATEST = 2**63 - 1


def _integer(x: Any, name: str) -> Any:
    require(x.dtype.kind in "biu", TypeError, f"`{name}` takes integers")
    return x


def _count(x: Any, name: str) -> Any:
    require(_integer(x, name) >= 0, ValueError, f"`{name}` takes no negative number")
    return int(x)


def _product(x: Any, y: Any, name: str) -> Any:
    require(x <= _GREATEST // max(y, 1), OverflowError, f"`{name}` does not fit in 64 bits here")
    return x * y


@implements("np.gcd")
def _gcd(x: Any, y: Any) -> Any:
    dtype = _integer(x + y, "gcd").dtype
    x, y = dtype(x), dtype(y)
    while y != 0:
        x, y = y, x % y
    return abs(x)


@implements("np.lcm")
def _lcm(x: Any, y: Any) -> Any:
    divisor = _gcd(x, y)
    return abs(x) // where(divisor == 0, 1, divisor) * abs(y)


@implements("math.gcd")
def gcd(*integers: Any) -> Any:
    result = 0
    for x in integers:
        result = int(_gcd(result, int(_integer(x, "gcd"))))
    return result


@implements("math.lcm")
def lcm(*integers: Any) -> Any:
    result = 1
    for x in integers:
        result = _product(result // max(gcd(result, x), 1), abs(int(x)), "lcm")
    return result


@implements("math.isqrt")
def isqrt(n: Any, /) -> Any:
    root = int(math.sqrt(_count(n, "isqrt")))  # It may be one too large, but never too small.
    return root - int(root * root > int(n))


@implements("math.perm")
def perm(n: Any, k: Any = None, /) -> Any:
    n, k = _count(n, "perm"), _count(n if k is None else k, "perm")
    result = int(k <= n)
    for step in range(k * result):
        result = _product(result, n - step, "perm` or `factorial")
    return result


@implements("math.factorial")
def factorial(n: Any, /) -> Any:
    return perm(_count(n, "factorial"))


@implements("math.comb")
def comb(n: Any, k: Any, /) -> Any:
    n, k = _count(n, "comb"), _count(k, "comb")
    result = int(k <= n)
    for step in range(1, min(k, n - k) + 1):
        common = gcd(result, step)  # Dividing first avoids an overflow on the way.
        result = _product(result // common, (n - step + 1) // (step // common), "comb")
    return result


@implements("np.bitwise_count")
def _bitwise_count(x: Any) -> Any:
    rest, count = np.uint64(where(_integer(x, "bitwise_count") < 0, -np.int64(x), np.int64(x))), 0
    while rest != 0:
        rest, count = rest & (rest - 1), count + 1
    return np.uint8(count)
