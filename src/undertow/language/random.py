"""Random numbers as pure functions of a seed and any number of integer counters.

The seed becomes a state of two 32-bit words, and each counter is stirred into it with 32-bit
arithmetic, which SIMD units and GPUs do at full width. Work on the seed, and on counters that do
not change in a loop, leaves the loop. It is not a cryptographic generator.
"""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func
from undertow.ir.types import F32
from undertow.language.dtypes import f32, i32, u32, u64
from undertow.language.elementwise import sqrt
from undertow.language.intrinsics import bitcast, fma, require, weak
from undertow.language.math.coefficients import COS, LOG1P, SIN

__all__ = ["bits", "normal", "randint", "uniform"]

_UNIFORM, _NORMAL, _RANDINT = 1, 2, 3  # so that one seed gives independent numbers in each
_LOG1P, _SIN, _COS = LOG1P[F32], (1.0, *SIN[F32]), (1.0, *COS[F32])


@func
def _integer(x: Any, role: str) -> Any:
    value = np.array(x)
    require(value.dtype.kind in "iu", TypeError, f"{role} of ut.random must be an integer")
    return u64(value)


@func
def _stir(x: Any) -> Any:
    """The multipliers are those of Chris Wellons's lowbias32."""
    x = x * u32(0x7FEB352D)
    x = (x ^ (x >> 15)) * u32(0x846CA68B)
    return x ^ (x >> 16)


@func
def _words(stream: int, seed: Any, counters: Any) -> Any:
    """Two independent u32s. The seed is spread by SplitMix64."""
    key = _integer(seed, "the seed") + u64(stream * 0x9E3779B97F4A7C15)
    key = (key ^ (key >> 30)) * u64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> 27)) * u64(0x94D049BB133111EB)
    a, b = u32(key ^ (key >> 31)), u32(key >> 32)
    for counter in counters:
        whole = _integer(counter, "a counter")
        low, high = u32(whole), u32(whole >> 32)
        a = _stir(a ^ low ^ high)
        b = _stir((b ^ high) + a)
    return a ^ b, _stir(b)


@func
def bits(seed: Any, *counters: Any) -> Any:
    """32 random bits, as a `u32`. `uniform` is made of the top 24."""
    return _words(_UNIFORM, seed, counters)[0]


@func
def uniform(seed: Any, *counters: Any) -> Any:
    """A float from [0, 1). It is a multiple of 2^-24, so it stays below 1 in float32."""
    return weak(f32(i32(bits(seed, *counters) >> 8)) * 2.0**-24)


@func
def _polynomial(x: Any, coefficients: Any) -> Any:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


@func
def normal(seed: Any, *counters: Any) -> Any:
    """A float from the standard normal distribution, with the precision of float32."""
    # Box and Muller's method. Its log and sine are spelt out so that every backend rounds alike.
    radial, angular = _words(_NORMAL, seed, counters)
    root = bitcast(f32(math.sqrt(0.5)), i32)
    offset = bitcast(f32(i32(radial >> 1) | 1), i32) - root
    f = bitcast((offset & 0x7FFFFF) + root, f32) - 1
    log = fma(f32((offset >> 23) - 31), math.log(2), fma(f * f, _polynomial(f, _LOG1P), f))
    half = f32(i32(angular) | 1) * (math.pi / 4 * 2.0**-31)
    sine = half * _polynomial(half * half, _SIN) * _polynomial(half * half, _COS)
    return weak(sqrt(-8 * log) * sine)


@func
def randint(seed: Any, low: Any, high: Any, *counters: Any) -> Any:
    """An integer from `low` up to, but not including, `high`."""
    start = _integer(low, "`low`")
    span = _integer(high, "`high`") - start
    require(low < high, ValueError, f"ut.random.randint needs low < high, not {low} and {high}")
    require(high <= 2**63, OverflowError, f"ut.random.randint gives an i64, and {high} is too high")
    # The whole part of `span` times a 96-bit fraction; 64 bits would favour some of a wide span.
    first, second = _words(_RANDINT, seed, counters)
    upper, lower, lowest = u64(first), u64(second), u64(_stir(first ^ second))
    span_upper, span_lower = span >> 32, span & 0xFFFFFFFF
    middle = upper * span_lower + (lower * span_lower >> 32)
    carry = (lower * span_upper + (middle & 0xFFFFFFFF) + (lowest * span_upper >> 32)) >> 32
    return weak(start + upper * span_upper + (middle >> 32) + carry)
