"""hypot, and Python's % and // on floats."""

import math

from undertow.language.math.terms import (
    Term,
    apply,
    at_least,
    call,
    copysign,
    fma,
    repeat,
    unless,
    where,
)


def hypot(x: Term, y: Term) -> Term:
    a, b = abs(x), abs(y)
    larger, far = at_least(a, b), 2.0 ** (x.format.maxexp * 3 // 4)
    huge = 2.0 ** (x.format.maxexp * 3 // 8)
    scale = where(larger > huge, 1 / far, where(larger < 1 / huge, x.literal(far), 1))
    unscale = (x.literal(1).viewed() * 2 - scale.viewed()).viewed()
    a_scaled, b_scaled = a * scale, b * scale
    length = apply("sqrt", fma(a_scaled, a_scaled, b_scaled * b_scaled)) * unscale
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, length)


def _short_remainder(a: Term, b: Term) -> Term:
    """Exact for positive operands whose quotient a float can hold. Rounding may overstate it."""
    left = fma(-apply("trunc", a / b), b, a)
    return where(a < b, a, where(left < 0, left + b, left))


def _long_remainder(a: Term, b: Term) -> Term:
    """Long division, by multiples of `b` that fall to it in steps of nearly a float's digits."""
    places = a.format.nmant
    stride = places - 2

    def step(_: Term, left: Term) -> list[Term]:
        # Adding to the exponent field needs a normal number, so `b` is first raised if it can be.
        base = where(b < 1, b * 2.0**places, b)
        gap = (left.viewed() >> places) - (base.viewed() >> places) - stride
        divisor = (base.viewed() + (at_least(gap, 0) << places)).viewed()
        return [_short_remainder(left, divisor)]

    span = (a.viewed() >> places) - (b.viewed() >> places) + places
    (left,) = repeat(apply("floordiv", span, stride) + 1, step, a)
    return _short_remainder(left, b)


def _truncated_remainder(x: Term, y: Term) -> tuple[Term, Term]:
    """C's fmod, and whether Python's differs from it by `y`."""
    a, b = abs(x), abs(y)
    far = (a / b > 2.0**x.format.nmant) & (b > 0) & (a < math.inf)
    left = unless(far, _short_remainder(a, b), lambda: call(_long_remainder, a, b))
    left = where(a < math.inf, left, math.nan)
    return copysign(left, x), (left > 0) & ((x.viewed() ^ y.viewed()) < 0)


def fmod(x: Term, y: Term) -> Term:
    left, opposed = _truncated_remainder(x, y)
    return copysign(where(opposed, left + y, left), y)


def fdiv(x: Term, y: Term) -> Term:
    left, opposed = _truncated_remainder(x, y)
    quotient = (x - left) / y
    quotient = where(opposed, quotient - 1, quotient)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(y.equals(0), x / y, copysign(whole, x / y))
