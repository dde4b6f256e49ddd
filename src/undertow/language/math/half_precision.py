"""Conversions between f32 or f64 and the bits of the 16-bit floats, in integer arithmetic."""

import math

from undertow.ir.types import F32, I32, U16, U32
from undertow.language.math.terms import Term, at_most, where


def from_bf16(bits: Term) -> Term:
    return (bits.cast(U32) << 16).bitcast(F32)


def from_f16(bits: Term) -> Term:
    wide = bits.cast(I32)
    size = wide & 0x7FFF
    normal = (size << 13) + where(size < 0x7C00, size.literal(112 << 23), 224 << 23)
    subnormal = (size.cast(F32) * 2.0**-24).bitcast()
    return (where(size < 0x400, subnormal, normal) | ((wide ^ size) << 16)).bitcast()


def _rounded_to_odd(x: Term) -> Term:
    """Returns an f32 whose last bit is set if digits were lost, so it can be rounded again."""
    if x.dtype is F32:
        return x
    near = x.cast(F32)
    back = near.cast(x.dtype)
    truncated = near.bitcast() - (abs(back) > abs(x)).cast(I32)
    return (truncated | back.differs(x).cast(I32)).bitcast()


def _drop_bits(bits: Term, count: int) -> Term:
    """Drops the low `count` bits, rounding to nearest with ties to even."""
    return (bits + ((bits >> count) & 1) + (1 << count - 1) - 1) >> count


def to_bf16(x: Term) -> Term:
    x = _rounded_to_odd(x)
    return where(x.equals(x), _drop_bits(x.bitcast(U32), 16), 0x7FC0).cast(U16)


def to_f16(x: Term) -> Term:
    x = _rounded_to_odd(x)
    size = abs(x)
    normal = at_most(_drop_bits(size.bitcast() - (112 << 23), 13), 0x7C00)
    # The last place of 0.5 in f32 is that of a subnormal f16, so this sum does the rounding.
    subnormal = (size + 0.5).bitcast() - x.literal(0.5).bitcast()
    bits = where(size < 2.0**-14, subnormal, where(size <= math.inf, normal, 0x7E00))
    return (bits | ((x.bitcast() >> 16) & 0x8000)).cast(U16)
