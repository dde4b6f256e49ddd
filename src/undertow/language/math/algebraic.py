"""The function `hypot`, and Python's `%` and `//` on floats."""

import math

from undertow.language.math.terms import (
    Term,
    apply,
    at_least,
    call_outlined,
    copysign,
    fma,
    loop,
    replace_where,
    where,
)


def hypot(x: Term, y: Term) -> Term:
    """Scales very large or small operands by a power of two, so their squares stay in range."""
    a, b = abs(x), abs(y)
    larger, rescale = at_least(a, b), 2.0 ** (x.finfo.maxexp * 3 // 4)
    huge = 2.0 ** (x.finfo.maxexp * 3 // 8)
    scale = where(larger > huge, 1 / rescale, where(larger < 1 / huge, x.literal(rescale), 1))
    unscale = (x.literal(1).bitcast() * 2 - scale.bitcast()).bitcast()
    a_scaled, b_scaled = a * scale, b * scale
    length = apply("sqrt", fma(a_scaled, a_scaled, b_scaled * b_scaled)) * unscale
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, length)


def _short_remainder(a: Term, b: Term) -> Term:
    """Returns a % b exactly, for positive operands whose whole quotient fits in a float.

    The rounded quotient may be one too large, and then the remainder is corrected.
    """
    remainder = fma(-apply("trunc", a / b), b, a)
    return where(a < b, a, where(remainder < 0, remainder + b, remainder))


def _long_remainder(a: Term, b: Term) -> Term:
    """Returns a % b by long division. Each step removes nearly as many bits as a float has."""
    places = a.finfo.nmant
    stride = places - 2

    def step(_: Term, remainder: Term) -> list[Term]:
        # Adding to the exponent field needs a normal number, so a small `b` is scaled up first.
        base = where(b < 1, b * 2.0**places, b)
        gap = (remainder.bitcast() >> places) - (base.bitcast() >> places) - stride
        divisor = (base.bitcast() + (at_least(gap, 0) << places)).bitcast()
        return [_short_remainder(remainder, divisor)]

    span = (a.bitcast() >> places) - (b.bitcast() >> places) + places
    (remainder,) = loop(apply("floordiv", span, stride) + 1, step, a)
    return _short_remainder(remainder, b)


def _truncated_remainder(x: Term, y: Term) -> tuple[Term, Term]:
    """Returns C's fmod, and whether Python's `%` differs from that by `y`."""
    a, b = abs(x), abs(y)
    is_long = (a / b > 2.0**x.finfo.nmant) & (b > 0) & (a < math.inf)
    remainder = replace_where(
        is_long, _short_remainder(a, b), lambda: call_outlined(_long_remainder, a, b)
    )
    remainder = where(a < math.inf, remainder, math.nan)
    return copysign(remainder, x), (remainder > 0) & ((x.bitcast() ^ y.bitcast()) < 0)


def fmod(x: Term, y: Term) -> Term:
    remainder, signs_differ = _truncated_remainder(x, y)
    return copysign(where(signs_differ, remainder + y, remainder), y)


def fdiv(x: Term, y: Term) -> Term:
    remainder, signs_differ = _truncated_remainder(x, y)
    quotient = (x - remainder) / y
    quotient = where(signs_differ, quotient - 1, quotient)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(y.equals(0), x / y, copysign(whole, x / y))
