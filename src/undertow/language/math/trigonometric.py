"""Circular functions and their inverses. The former write |x| as q pi / 2 + r, |r| <= pi / 4."""

import math

from undertow.ir.types import F32, F64
from undertow.language.math import coefficients as known
from undertow.language.math.terms import (
    Term,
    apply,
    call,
    copysign,
    exact_product,
    exact_sum,
    fma,
    nearest,
    polynomial,
    repeat,
    unless,
    where,
)

# Up to here three parts of pi / 2 are enough, and q is off by little enough for the polynomials.
_MODERATE = {F32: 2.0**18, F64: 2.0**45}


def _odd(x: Term, table: known.Table) -> Term:
    square = x * x
    return fma(x * square, polynomial(square, table[x.dtype]), x)


def _reduce(size: Term) -> tuple[Term, Term]:
    """r, and q in the low bits of an integer."""
    q, bits = nearest(size, 2 / math.pi)
    for part in known.HALF_PI[size.dtype]:
        size = fma(q, -part, size)
    return size, bits


def _reduce_huge(size: Term) -> tuple[Term, Term]:
    """Payne and Hanek's reduction: a long multiplication by 2 / pi that drops whole turns."""
    limbs = known.TWO_OVER_PI[: 5 if size.dtype is F32 else None]

    def add_limb(k: Term, scaled: Term, q: Term, high: Term, low: Term) -> list[Term]:
        limb = scaled.literal(0)
        for place, value in enumerate(limbs):
            limb = where(k.equals(place), value, limb)
        for part in exact_product(scaled, limb):
            total, lost = exact_sum(high, fma(apply("round", part * 0.25), -4, part))
            whole = apply("round", total)
            high, lost = exact_sum(total - whole, lost)
            q, low = q + whole, low + lost
        return [where(scaled < 2.0**-200, 0, scaled) * 2.0**-known.LIMB_BITS, q, high, low]

    wide = size.to(F64)
    _, q, high, low = repeat(len(limbs), add_limb, wide, *[wide.literal(0)] * 3)
    half_pi, half_pi_low, _ = known.HALF_PI[F64]
    r = fma(high, half_pi, fma(low, half_pi, high * half_pi_low))
    return r.to(size.dtype), nearest(q.to(size.dtype), 1)[1]


def _negated(x: Term, sign: Term) -> Term:
    """-x where the top bit of the integer `sign` is set."""
    return (x.viewed() ^ (sign & x.literal(-0.0).viewed())).viewed()


def _sine(r: Term, q: Term) -> Term:
    top = 8 * r.dtype.size - 1
    cosine = polynomial(r * r, (1, *known.COS[r.dtype]))
    return _negated(where((q << top) < 0, cosine, _odd(r, known.SIN)), q << top - 1)


def _tangent(r: Term, q: Term) -> Term:
    ratio = _odd(r, known.TAN)
    return where((q << 8 * r.dtype.size - 1) < 0, -1 / ratio, ratio)


def _huge_sine(size: Term, quarters: Term) -> Term:
    r, q = _reduce_huge(size)
    return _sine(r, q + quarters)


def _huge_tangent(size: Term) -> Term:
    return _tangent(*_reduce_huge(size))


def _shifted_sine(size: Term, quarters: int) -> Term:
    """The rare branch comes last, so that sin and cos of one angle share all that is before it."""
    r, q = _reduce(size)
    huge = size > _MODERATE[size.dtype]
    return unless(huge, _sine(r, q + quarters), lambda: call(_huge_sine, size, q.literal(quarters)))


def sin(x: Term) -> Term:
    return _negated(_shifted_sine(abs(x), 0), x.viewed())


def cos(x: Term) -> Term:
    return _shifted_sine(abs(x), 1)


def tan(x: Term) -> Term:
    size = abs(x)
    huge = size > _MODERATE[x.dtype]
    result = unless(huge, _tangent(*_reduce(size)), lambda: call(_huge_tangent, size))
    return _negated(result, x.viewed())


def _from_right_angles(count: int, angle: Term) -> Term:
    """count pi / 2 - angle."""
    high, low, _ = known.HALF_PI[angle.dtype]
    return count * high - (angle - count * low)


def _arcsine(x: Term) -> tuple[Term, Term]:
    """Whether |x| <= 1/2, and there asin |x|; elsewhere acos |x| / 2, by the half-angle formula."""
    small = abs(x) <= 0.5
    square = where(small, x * x, fma(abs(x), -0.5, 0.5))
    root = where(small, abs(x), apply("sqrt", square))
    return small, fma(root * square, polynomial(square, known.ASIN[x.dtype]), root)


def asin(x: Term) -> Term:
    small, angle = _arcsine(x)
    return copysign(where(small, angle, _from_right_angles(1, angle + angle)), x)


def acos(x: Term) -> Term:
    small, angle = _arcsine(x)
    outer = where(x < 0, _from_right_angles(2, angle + angle), angle + angle)
    return where(small, _from_right_angles(1, copysign(angle, x)), outer)


def atan(x: Term) -> Term:
    steep = abs(x) > 1
    angle = _odd(where(steep, 1 / abs(x), abs(x)), known.ATAN)
    return copysign(where(steep, _from_right_angles(1, angle), angle), x)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise.equals(run), where(rise.equals(0), rise, 1), slope)  # 0 / 0 and inf / inf
    angle = _odd(slope, known.ATAN)
    angle = where(steep, _from_right_angles(1, angle), angle)
    return copysign(where(x.viewed() < 0, _from_right_angles(2, angle), angle), y)
