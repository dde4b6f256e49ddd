"""The elementwise operations on complex numbers, each as a function of the operands' parts.

Where a formula takes a magnitude, it multiplies by a constant sign, so that its derivative holds
on the axes too. The formulas for `sqrt`, `tanh`, `asin` and `acos` are Kahan's.
"""

import math
from typing import Any

from undertow.language import elementwise as real
from undertow.language.intrinsics import copysign, mul0

Parts = tuple[Any, Any]


def _sign(x: Any) -> Any:
    return copysign(1, real.detach(x))


def mul(a: Any, b: Any, c: Any, d: Any) -> Parts:
    return a * c - b * d, a * d + b * c


def div(a: Any, b: Any, c: Any, d: Any) -> Parts:
    """Smith's method, which never squares the divisor."""
    if abs(c) < abs(d):
        a, b, c, d = b, -a, d, -c
    ratio = d / real.where(c == 0, 1, c)
    scale = 1 / (c + d * ratio)
    return (a + b * ratio) * scale, (b - a * ratio) * scale


def exp(x: Any, y: Any) -> Parts:
    size = real.exp(x)
    return size * real.cos(y), mul0(size, real.sin(y))


def exp2(x: Any, y: Any) -> Parts:
    size, angle = real.exp2(x), y * math.log(2)
    return size * real.cos(angle), mul0(size, real.sin(angle))


def expm1(x: Any, y: Any) -> Parts:
    return real.expm1(x) * real.cos(y) - 2 * real.sin(y / 2) ** 2, mul0(real.exp(x), real.sin(y))


def log(x: Any, y: Any) -> Parts:
    return real.log(real.hypot(x, y)), real.atan2(y, x)


def log2(x: Any, y: Any) -> Parts:
    return real.log2(real.hypot(x, y)), real.atan2(y, x) / math.log(2)


def log10(x: Any, y: Any) -> Parts:
    return real.log10(real.hypot(x, y)), real.atan2(y, x) / math.log(10)


def log1p(x: Any, y: Any) -> Parts:
    size, angle = log(1 + x, y)
    return real.log1p(x * (2 + x) + y * y) / 2 if abs(size) < 0.5 else size, angle


def sqrt(x: Any, y: Any) -> Parts:
    larger = real.sqrt(_sign(x) * x / 2 + real.hypot(x / 2, y / 2))
    if real.isinf(y):
        return abs(y), y
    if larger == 0:
        return larger, real.detach(y)
    smaller = y / (2 * larger)
    return (larger, smaller) if _sign(x) > 0 else (_sign(y) * smaller, _sign(y) * larger)


def pow(x: Any, y: Any, u: Any, v: Any) -> Parts:
    if x == 0 and y == 0 and v == 0 and u >= 0:
        # Products give a whole power its derivatives here. Any other power has none.
        a, b = x.dtype(u == real.floor(u)), x.dtype(0)
        for _ in range(int(min(u, 16))):
            a, b = mul(a, b, x, y)
        return a, b
    size, angle = log(x, y)
    size, angle = real.exp(u * size - mul0(v, angle)), u * angle + mul0(v, size)
    return mul0(size, real.cos(angle)), mul0(size, real.sin(angle))


def sinh(x: Any, y: Any) -> Parts:
    return real.sinh(x) * real.cos(y), mul0(real.cosh(x), real.sin(y))


def cosh(x: Any, y: Any) -> Parts:
    return real.cosh(x) * real.cos(y), mul0(real.sinh(x), real.sin(y))


def tanh(x: Any, y: Any) -> Parts:
    if abs(x) > 20:
        small = 2 * real.exp(-2 * abs(x))
        return _sign(x) * (1 - small * real.cos(2 * y)), small * real.sin(2 * y)
    s, c = real.sinh(x), real.cos(y)
    size = s * s + c * c
    return s * real.cosh(x) / size, real.sin(y) * c / size


def sin(x: Any, y: Any) -> Parts:
    a, b = sinh(-y, x)
    return b, -a


def cos(x: Any, y: Any) -> Parts:
    return cosh(-y, x)


def tan(x: Any, y: Any) -> Parts:
    a, b = tanh(-y, x)
    return b, -a


def _real_asinh(x: Any) -> Any:
    size = _sign(x) * x
    return _sign(x) * real.log1p(size + size * (size / (1 + real.hypot(1, size))))


def asin(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    return real.atan2(x, a * c - b * d), _real_asinh(a * d - b * c)


def acos(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    return 2 * real.atan2(a, c), _real_asinh(c * b - d * a)


def atan(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = log1p(-y, x), log1p(y, -x)
    return (b - d) / 2, (c - a) / 2


def sigmoid(x: Any, y: Any) -> Parts:
    a, b = exp(-_sign(x) * x, -_sign(x) * y)
    return div(1, 0, 1 + a, b) if _sign(x) > 0 else div(a, b, 1 + a, b)


def rsqrt(x: Any, y: Any) -> Parts:
    return div(1, 0, *sqrt(x, y))
