"""Sums and products of floats as sums of integers, which give the same bits in any order.

Each total has a rank, the greatest of its terms' ranks. That of a finite term is its exponent. A
term is scaled to the rank of its total, and cut into digits of `width` bits. A digit leaves enough
of its 64 bits free that adding all the terms cannot overflow it.

A product is the sum of its factors' logarithms, which are taken with 12 extra bits. Its first digit
counts the negative factors.

Three ranks lie above the finite ones. `_LOW` stands for -inf in a sum and for 0 in a product, and
`_HIGH` for inf. A total that has both is NaN, so at those ranks a digit counts the low terms.
"""

import math
from collections.abc import Sequence

from undertow.ir.types import F64, I64, DType
from undertow.language.math.exponential import exp_of_sum, ldexp
from undertow.language.math.logarithm import precise_log
from undertow.language.math.terms import Term, apply, at_least, at_most, exact_sum, fma, where

_BIAS = 1022  # A number of rank r is less than 2 ** (r - _BIAS).
_LOW, _HIGH, _NAN = 2047, 2048, 2049
_OF_LOGARITHMS = _BIAS + 10  # No float has a logarithm of 2 ** 10.
_WIDEST = 40


def digit_count(kind: str, dtype: DType) -> int:
    return (2 if dtype is F64 else 1) + (2 if kind == "mul" else 0)


def width_for(count: Term) -> Term:
    """Returns the bits in a digit, given the number of terms in all totals."""
    return at_most(62 + _BIAS - _exponent(count.cast(F64)), _WIDEST)


def rank_of(kind: str, x: Term) -> Term:
    """Returns a term's rank, which is never 0."""
    if kind == "add":
        rank, size = at_least(_exponent(x), 1), x  # The exponent of -inf is `_LOW`.
    else:
        rank, size = where(x.equals(0), _exponent(x).literal(_LOW), _OF_LOGARITHMS), abs(x)
    return where(x.differs(x), _NAN, where(size.equals(math.inf), _HIGH, rank))


def split(kind: str, x: Term, rank: Term, width: Term, count: int) -> list[Term]:
    """Returns the `count` digits of a term of a total of this rank."""
    signs = [(x.bitcast() < 0).cast(I64)] if kind == "mul" else []
    high, low = precise_log(abs(x)) if signs else (x, x.literal(0))
    shift, digits = (width + _BIAS - rank).cast(F64), list[Term]()
    for _ in range(count - len(signs)):
        high, low, shift = ldexp(high, shift), ldexp(low, shift), width.cast(F64)
        digit = apply("round", high)
        high, low = exact_sum(high - digit, low)
        digits.append(digit.cast(I64))
    is_low = rank_of(kind, x).equals(_LOW).cast(I64)
    return signs + [where(rank < _LOW, digit, is_low) for digit in digits]


def join(kind: str, digits: Sequence[Term], rank: Term, width: Term) -> Term:
    """Returns the total with these digits."""
    high, low = _as_two_floats(digits[kind == "mul" :], width)
    shift = (rank - _BIAS - width).cast(F64)
    high, low = ldexp(high, shift), ldexp(low, shift)
    is_high = rank.equals(_HIGH) & digits[-1].equals(0)
    lowest = -math.inf if kind == "add" else 0
    special = where(rank.equals(_LOW), lowest, where(is_high, high.literal(math.inf), math.nan))
    if kind == "add":
        return where(rank < _LOW, high, special)
    size = where(rank < _LOW, _exp_rounded(high, low), special)
    return where((digits[0] & 1).equals(0), size, -size)


def _exponent(x: Term) -> Term:
    return (x.bitcast() >> 52) & 2047


def _as_two_floats(digits: Sequence[Term], width: Term) -> tuple[Term, Term]:
    """Returns a number in units of its first digit, as its nearest float and the remainder."""
    high = low = width.cast(F64).literal(0)
    shift = -width.cast(F64)
    for digit in reversed(digits):
        rounded = digit.cast(F64)
        rest = (digit - rounded.cast(I64)).cast(F64) + ldexp(low, shift)
        high, lost = exact_sum(rounded, ldexp(high, shift))
        high, low = exact_sum(high, lost + rest)
    return high, low


def _exp_rounded(high: Term, low: Term) -> Term:
    """Returns exp(high + low), after a Newton step that makes 2 * 3 come out as exactly 6."""
    rough = exp_of_sum(high, low)
    log_high, log_low = precise_log(rough)
    better = fma(rough, (high - log_high) + (low - log_low), rough)
    return where((rough > 0) & (rough < math.inf), better, rough)
