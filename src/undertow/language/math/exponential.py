"""The functions that are built on exp. Each writes x as n ln 2 + r, with |r| <= ln 2 / 2."""

import math

from undertow.ir.types import F32, F64, U32, U64
from undertow.language.math.coefficients import ERF, ERFC, EXP, EXPM1, LN2, SINH
from undertow.language.math.terms import (
    Term,
    apply,
    at_least,
    at_most,
    copysign,
    fma,
    polynomial,
    round_product,
    where,
)

_LN2 = math.log(2)
_UNSIGNED = {F32: U32, F64: U64}


def _bias(x: Term) -> int:
    return x.finfo.maxexp - 1


def _remainder(x: Term, n: Term) -> Term:
    high, low, _ = LN2[x.dtype]
    return fma(n, -low, fma(n, -high, x))


def _split(x: Term) -> tuple[Term, Term]:
    """Returns r and n."""
    n, _ = round_product(x, 1 / _LN2)
    return _remainder(x, n), n


def _split_to_bits(x: Term, offset: int) -> tuple[Term, Term]:
    """Returns r, and an integer whose low bits are n + offset."""
    n, bits = round_product(x, 1 / _LN2, offset)
    return _remainder(x, n), bits


def _power_of_two(biased: Term, like: Term) -> Term:
    """Returns the power of two with this biased exponent, in the dtype of `like`."""
    return (biased << like.finfo.nmant).bitcast(like.dtype)


def ldexp(x: Term, n: Term) -> Term:
    """Returns x 2^n. It takes two steps, so that subnormal results are rounded only once."""
    bits = round_product(n, 1, 2 * _bias(x))[1].bitcast(_UNSIGNED[x.dtype])
    half = bits >> 1
    return x * _power_of_two(half, x) * _power_of_two(bits - half, x)


def _clamp(x: Term, per_doubling: float) -> Term:
    """Limits `x` to just beyond the range of a result that doubles every `per_doubling`.

    At the lower limit `ldexp` multiplies by zero, which spares exp(-inf) a slow underflow.
    """
    return at_most(at_least(x, -2 * _bias(x) * per_doubling), (_bias(x) + 3) * per_doubling)


def _exp_near_zero(r: Term) -> Term:
    return polynomial(r, (1, *EXP[r.dtype]))


def _expm1_near_zero(r: Term) -> Term:
    return fma(r * r, polynomial(r, EXPM1[r.dtype]), r)


def exp(x: Term) -> Term:
    r, n = _split(_clamp(x, _LN2))
    return apply("ldexp", _exp_near_zero(r), n)


def exp_of_sum(high: Term, low: Term) -> Term:
    """Returns exp(high + low) to within one unit in the last place.

    `low` must be tiny, unless `high` is so large that it does not matter.
    """
    clamped = _clamp(high, _LN2)
    r, n = _split(clamped)
    return apply("ldexp", 1 + _expm1_near_zero(r + where(clamped.equals(high), low, 0)), n)


def exp2(x: Term) -> Term:
    x = _clamp(x, 1)
    n, _ = round_product(x, 1)
    scaled = [c * _LN2**k for k, c in enumerate((1, *EXP[x.dtype]))]
    return apply("ldexp", polynomial(x - n, scaled), n)


def expm1(x: Term) -> Term:
    r, bits = _split_to_bits(at_most(at_least(x, -50), (_bias(x) + 2) * _LN2), _bias(x) - 2)
    quarter, small = _power_of_two(bits, x), _expm1_near_zero(r)  # 2^n itself may overflow
    return where(abs(x) < x.finfo.eps / 4, x, fma(quarter, small, quarter - 0.25) * 4)


def sigmoid(x: Term) -> Term:
    # The exponential is scaled by 2^64, so that it stays normal wherever the result is not zero.
    r, bits = _split_to_bits(at_least(-abs(x), -(_bias(x) + 64) * _LN2), _bias(x) + 64)
    small = (1 + _expm1_near_zero(r)) * _power_of_two(bits, x)
    return where(x < 0, small, 2.0**64) / (small + 2.0**64)


def tanh(x: Term) -> Term:
    n, bits = round_product(doubled := at_most(abs(x), 20) * -2, 1 / _LN2, _bias(x))
    # The error of a one-part ln 2 grows with n, but its effect on the result shrinks as 2^n.
    small = _expm1_near_zero(fma(n, -_LN2, doubled))
    power = _power_of_two(bits, x)
    return copysign(fma(power, small, power - 1) / fma(power, small, power + 1), x)


def _half_exp(x: Term) -> Term:
    """Returns exp(|x|) / 2, even where exp(|x|) itself would overflow."""
    r, n = _split(at_most(abs(x), (_bias(x) + 3) * _LN2))
    return apply("ldexp", 1 + _expm1_near_zero(r), n - 1)


def cosh(x: Term) -> Term:
    half = _half_exp(x)
    return at_least(half + 0.25 / half, 1)


def sinh(x: Term) -> Term:
    half, square = _half_exp(x), x * x
    small = fma(x * square, polynomial(square, SINH[x.dtype]), x)
    return where(square < 1, small, copysign(half - 0.25 / half, x))


def erf(x: Term) -> Term:
    square = x * x
    small = fma(x, polynomial(square, ERF[x.dtype]), x)
    beyond = at_most(abs(x), 4 if x.dtype is F32 else 6) - 1
    r, bits = _split_to_bits(polynomial(beyond, ERFC[x.dtype]), _bias(x))
    return where(square < 1, small, copysign(fma(-_exp_near_zero(r), _power_of_two(bits, x), 1), x))
