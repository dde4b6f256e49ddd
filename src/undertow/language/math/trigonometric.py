"""The circular functions and their inverses.

Sine, cosine and tangent write |x| as q pi / 2 + r, with |r| <= pi / 4.
"""

import math

from undertow.ir.types import F32, F64
from undertow.language.math import coefficients
from undertow.language.math.terms import (
    Term,
    apply,
    call_outlined,
    copysign,
    exact_product,
    exact_sum,
    fma,
    loop,
    polynomial,
    replace_where,
    round_product,
    where,
)

# Up to this angle, three floats hold enough of pi / 2, and r stays within the polynomials' range.
_HUGE_ANGLE = {F32: 2.0**18, F64: 2.0**45}


def _odd_polynomial(x: Term, table: coefficients.Table) -> Term:
    square = x * x
    return fma(x * square, polynomial(square, table[x.dtype]), x)


def _reduce(size: Term) -> tuple[Term, Term]:
    """Returns r, and an integer whose low bits are q."""
    q, bits = round_product(size, 2 / math.pi)
    for part in coefficients.HALF_PI[size.dtype]:
        size = fma(q, -part, size)
    return size, bits


def _reduce_huge(size: Term) -> tuple[Term, Term]:
    """Works as `_reduce` does, by Payne and Hanek's method.

    That is a long multiplication by 2 / pi, which drops whole turns as it goes.
    """
    limbs = coefficients.TWO_OVER_PI[: 5 if size.dtype is F32 else None]

    def add_limb(k: Term, scaled: Term, q: Term, high: Term, low: Term) -> list[Term]:
        limb = scaled.literal(0)
        for place, value in enumerate(limbs):
            limb = where(k.equals(place), value, limb)
        for part in exact_product(scaled, limb):
            total, lost = exact_sum(high, fma(apply("round", part * 0.25), -4, part))
            whole = apply("round", total)
            high, lost = exact_sum(total - whole, lost)
            q, low = q + whole, low + lost
        return [where(scaled < 2.0**-200, 0, scaled) * 2.0**-coefficients.LIMB_BITS, q, high, low]

    wide = size.cast(F64)
    _, q, high, low = loop(len(limbs), add_limb, wide, *[wide.literal(0)] * 3)
    half_pi, half_pi_low, _ = coefficients.HALF_PI[F64]
    r = fma(high, half_pi, fma(low, half_pi, high * half_pi_low))
    return r.cast(size.dtype), round_product(q.cast(size.dtype), 1)[1]


def _flip_sign(x: Term, sign: Term) -> Term:
    """Returns -x where the top bit of the integer `sign` is set, and otherwise x."""
    return (x.bitcast() ^ (sign & x.literal(-0.0).bitcast())).bitcast()


def _sine(r: Term, q: Term) -> Term:
    """Returns sin(q pi / 2 + r)."""
    top = 8 * r.dtype.size - 1
    cosine = polynomial(r * r, (1, *coefficients.COS[r.dtype]))
    return _flip_sign(
        where((q << top) < 0, cosine, _odd_polynomial(r, coefficients.SIN)), q << top - 1
    )


def _tangent(r: Term, q: Term) -> Term:
    """Returns tan(q pi / 2 + r)."""
    ratio = _odd_polynomial(r, coefficients.TAN)
    return where((q << 8 * r.dtype.size - 1) < 0, -1 / ratio, ratio)


def _huge_sine(size: Term, quarters: Term) -> Term:
    r, q = _reduce_huge(size)
    return _sine(r, q + quarters)


def _huge_tangent(size: Term) -> Term:
    return _tangent(*_reduce_huge(size))


def _shifted_sine(size: Term, quarters: int) -> Term:
    """Returns sin(size + quarters pi / 2).

    The rare branch comes last, so that the sine and cosine of one angle share all code before it.
    """
    r, q = _reduce(size)
    huge = size > _HUGE_ANGLE[size.dtype]
    return replace_where(
        huge, _sine(r, q + quarters), lambda: call_outlined(_huge_sine, size, q.literal(quarters))
    )


def sin(x: Term) -> Term:
    return _flip_sign(_shifted_sine(abs(x), 0), x.bitcast())


def cos(x: Term) -> Term:
    return _shifted_sine(abs(x), 1)


def tan(x: Term) -> Term:
    size = abs(x)
    huge = size > _HUGE_ANGLE[x.dtype]
    result = replace_where(
        huge, _tangent(*_reduce(size)), lambda: call_outlined(_huge_tangent, size)
    )
    return _flip_sign(result, x.bitcast())


def _right_angles_minus(count: int, angle: Term) -> Term:
    """Returns count pi / 2 - angle."""
    high, low, _ = coefficients.HALF_PI[angle.dtype]
    return count * high - (angle - count * low)


def _arcsine(x: Term) -> tuple[Term, Term]:
    """Returns whether |x| <= 1/2, and then asin |x| if so and acos |x| / 2 if not."""
    small = abs(x) <= 0.5
    square = where(small, x * x, fma(abs(x), -0.5, 0.5))
    root = where(small, abs(x), apply("sqrt", square))
    return small, fma(root * square, polynomial(square, coefficients.ASIN[x.dtype]), root)


def asin(x: Term) -> Term:
    small, angle = _arcsine(x)
    return copysign(where(small, angle, _right_angles_minus(1, angle + angle)), x)


def acos(x: Term) -> Term:
    small, angle = _arcsine(x)
    outer = where(x < 0, _right_angles_minus(2, angle + angle), angle + angle)
    return where(small, _right_angles_minus(1, copysign(angle, x)), outer)


def atan(x: Term) -> Term:
    steep = abs(x) > 1
    angle = _odd_polynomial(where(steep, 1 / abs(x), abs(x)), coefficients.ATAN)
    return copysign(where(steep, _right_angles_minus(1, angle), angle), x)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    # The quotient is NaN for 0 / 0 and inf / inf, which have the slopes 0 and 1 here.
    slope = where(rise.equals(run), where(rise.equals(0), rise, 1), slope)
    angle = _odd_polynomial(slope, coefficients.ATAN)
    angle = where(steep, _right_angles_minus(1, angle), angle)
    return copysign(where(x.bitcast() < 0, _right_angles_minus(2, angle), angle), y)
