"""Conversions between f32 or f64 and the bits of the 16-bit floats, in integer arithmetic."""

import math

from undertow.ir.types import F32, I32, U16, U32
from undertow.language.math.terms import Term, at_most, where


def from_bf16(bits: Term) -> Term:
    return (bits.to(U32) << 16).viewed(F32)


def from_f16(bits: Term) -> Term:
    wide = bits.to(I32)
    size = wide & 0x7FFF
    normal = (size << 13) + where(size < 0x7C00, size.literal(112 << 23), 224 << 23)
    subnormal = (size.to(F32) * 2.0**-24).viewed()
    return (where(size < 0x400, subnormal, normal) | ((wide ^ size) << 16)).viewed()


def _rounded_to_odd(x: Term) -> Term:
    """An f32 whose last bit records that digits were lost, so that it can be rounded again."""
    if x.dtype is F32:
        return x
    near = x.to(F32)
    back = near.to(x.dtype)
    truncated = near.viewed() - (abs(back) > abs(x)).to(I32)
    return (truncated | back.differs(x).to(I32)).viewed()


def _drop_bits(bits: Term, count: int) -> Term:
    """Rounds to nearest, ties to even."""
    return (bits + ((bits >> count) & 1) + (1 << count - 1) - 1) >> count


def to_bf16(x: Term) -> Term:
    x = _rounded_to_odd(x)
    return where(x.equals(x), _drop_bits(x.viewed(U32), 16), 0x7FC0).to(U16)


def to_f16(x: Term) -> Term:
    x = _rounded_to_odd(x)
    size = abs(x)
    normal = at_most(_drop_bits(size.viewed() - (112 << 23), 13), 0x7C00)
    subnormal = (size + 0.5).viewed() - x.literal(0.5).viewed()  # 0.5's last place is f16's
    bits = where(size < 2.0**-14, subnormal, where(size <= math.inf, normal, 0x7E00))
    return (bits | ((x.viewed() >> 16) & 0x8000)).to(U16)
