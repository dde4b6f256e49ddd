"""Random numbers as pure functions of a seed and any number of integer counters.

The seed becomes a state of two 32-bit words, and each counter is mixed into it with 32-bit
arithmetic, which SIMD units and GPUs do at full width. The compiler moves the work on the seed out
of loops, and likewise the work on counters that do not change in them.
"""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func
from undertow.ir.types import F32, F64
from undertow.language.dtypes import f32, f64, i32, i64, u32, u64
from undertow.language.elementwise import sqrt
from undertow.language.intrinsics import bitcast, fma, require, weak
from undertow.language.math.coefficients import ATANH, COS, LOG1P, SIN

# Each function has its own streams, so that one seed gives independent numbers in all of them.
_UNIFORM, _NORMAL, _RANDINT, _NORMAL_LOW_BITS = 1, 2, 3, 4

_LOG1P_32, _SIN_32, _COS_32 = LOG1P[F32], (1.0, *SIN[F32]), (1.0, *COS[F32])
_ATANH_64, _SIN_64, _COS_64 = (2.0, *ATANH[F64]), (1.0, *SIN[F64]), (1.0, *COS[F64])


@func
def _integer(x: Any, role: str) -> Any:
    value = np.array(x)
    require(value.dtype.kind in "iu", TypeError, f"{role} of ut.random must be an integer")
    return u64(value)


@func
def _mix(x: Any) -> Any:
    """Mixes the bits of a u32. The multipliers are those of Chris Wellons's lowbias32."""
    x = x * u32(0x7FEB352D)
    x = (x ^ (x >> 15)) * u32(0x846CA68B)
    return x ^ (x >> 16)


@func
def _words(stream: int, seed: Any, counters: Any) -> Any:
    """Returns two independent u32s. SplitMix64 turns the seed into the first state."""
    key = _integer(seed, "the seed") + u64(stream * 0x9E3779B97F4A7C15)
    key = (key ^ (key >> 30)) * u64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> 27)) * u64(0x94D049BB133111EB)
    a, b = u32(key ^ (key >> 31)), u32(key >> 32)
    for counter in counters:
        whole = _integer(counter, "a counter")
        low, high = u32(whole), u32(whole >> 32)
        a = _mix(a ^ low ^ high)
        b = _mix((b ^ high) + a)
    return a ^ b, _mix(b)


@func
def bits(seed: Any, *counters: Any) -> Any:
    """Returns 32 random bits, as a `u32`. `uniform` is made of the top 24."""
    return _words(_UNIFORM, seed, counters)[0]


@func
def _precision(dtype: Any) -> Any:
    """Returns the number of significant bits in a result of `dtype`, which may be None."""
    if dtype is None:
        return 24
    is_float = np.array(0, dtype).dtype.kind not in "biu"
    require(is_float, TypeError, "`dtype` of ut.random must be a float type")
    return np.finfo(dtype).nmant + 1


@func
def _as_result(x: Any, dtype: Any) -> Any:
    return weak(x) if dtype is None else np.array(x, dtype)


@func
def _join(high: Any, low: Any) -> Any:
    """Returns `high` plus a fraction of 21 bits from `low`. Both have 32 bits, so it is exact."""
    return f64(high) + f64(i32(low >> 11)) * 2.0**-21


@func
def uniform(seed: Any, *counters: Any, dtype: Any = None) -> Any:
    """Returns a float from [0, 1).

    By default it is weak and a multiple of 2^-24, so it stays below 1 in float32. With `dtype`, it
    has that type and as many random bits as the type holds: 53 for `ut.f64`.
    """
    first, second = _words(_UNIFORM, seed, counters)
    precision = _precision(dtype)
    if precision > 32:
        return _join(first, second) * 2.0**-32
    return _as_result(f32(i32(first >> (32 - precision))) * 2.0**-precision, dtype)


@func
def _polynomial(x: Any, coefficients: Any) -> Any:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


@func
def normal(seed: Any, *counters: Any, dtype: Any = None) -> Any:
    """Returns a float from the standard normal distribution.

    By default it is weak and has the precision of float32. With `dtype`, it has that type, and for
    `ut.f64` that precision.
    """
    radial, angular = _words(_NORMAL, seed, counters)
    if _precision(dtype) > 32:
        radial_low, angular_low = _words(_NORMAL_LOW_BITS, seed, counters)
        return _box_muller_64(_join(radial, radial_low), _join(i32(angular), angular_low))
    return _as_result(_box_muller_32(radial, angular), dtype)


# Box and Muller's method gives sqrt(-2 log(u)) sin(2 half), for u in (0, 1] and |half| < pi / 4.
# The logarithm and the sine are spelt out as polynomials, so that every backend rounds alike.


@func
def _box_muller_32(radial: Any, angular: Any) -> Any:
    root = bitcast(f32(math.sqrt(0.5)), i32)
    offset = bitcast(f32(i32(radial >> 1) | 1), i32) - root
    f = bitcast((offset & 0x7FFFFF) + root, f32) - 1
    log = fma(f32((offset >> 23) - 31), math.log(2), fma(f * f, _polynomial(f, _LOG1P_32), f))
    half = f32(i32(angular) | 1) * (math.pi / 4 * 2.0**-31)
    sine = half * _polynomial(half * half, _SIN_32) * _polynomial(half * half, _COS_32)
    return sqrt(-8 * log) * sine


@func
def _box_muller_64(radial: Any, angular: Any) -> Any:
    """`radial` is from [0, 2^32) and `angular` from [-2^31, 2^31), both in steps of 2^-21."""
    root = bitcast(f64(math.sqrt(0.5)), i64)
    offset = bitcast(radial + 2.0**-21, i64) - root
    f = bitcast((offset & (1 << 52) - 1) + root, f64) - 1
    s = f / (2 + f)
    log = fma(f64(i32(offset >> 52) - 32), math.log(2), s * _polynomial(s * s, _ATANH_64))
    half = (angular + 2.0**-22) * (math.pi / 4 * 2.0**-31)
    sine = half * _polynomial(half * half, _SIN_64) * _polynomial(half * half, _COS_64)
    return sqrt(-8 * log) * sine


@func
def randint(seed: Any, low: Any, high: Any, *counters: Any) -> Any:
    """Returns an integer from `low` up to, but not including, `high`."""
    start = _integer(low, "`low`")
    span = _integer(high, "`high`") - start
    require(low < high, ValueError, f"ut.random.randint needs low < high, not {low} and {high}")
    require(high <= 2**63, OverflowError, f"ut.random.randint gives an i64, and {high} is too high")
    # The offset is the whole part of `span` times a random fraction. The fraction has 96 bits,
    # because with 64 some integers of a wide span would be more likely than others.
    first, second = _words(_RANDINT, seed, counters)
    upper, lower, lowest = u64(first), u64(second), u64(_mix(first ^ second))
    span_upper, span_lower = span >> 32, span & 0xFFFFFFFF
    middle = upper * span_lower + (lower * span_lower >> 32)
    carry = (lower * span_upper + (middle & 0xFFFFFFFF) + (lowest * span_upper >> 32)) >> 32
    return weak(start + upper * span_upper + (middle >> 32) + carry)
