"""Logarithms and powers. Each writes x as 2^e (1 + f), with 1 + f within a factor sqrt 2 of 1."""

import math

from undertow.ir.types import F32, U64
from undertow.language.math import coefficients
from undertow.language.math.exponential import exp_of_sum
from undertow.language.math.terms import (
    Term,
    apply,
    copysign,
    exact_ordered_sum,
    exact_product,
    fma,
    polynomial,
    round_product,
    where,
)


def _split_normal(x: Term) -> tuple[Term, Term]:
    """Returns e and f for a positive, normal number."""
    places, root = x.finfo.nmant, x.literal(math.sqrt(0.5)).bitcast()
    offset = x.bitcast() - root
    f = ((offset & (1 << places) - 1) + root).bitcast() - 1
    if x.dtype is F32:
        return (offset >> places).cast(F32), f
    # AVX2 can neither shift nor convert signed 64-bit lanes, so e becomes a float's low bits.
    biased = (offset + (1 << 62)).bitcast(U64) >> places
    return (biased | x.literal(2.0**places).bitcast(U64)).bitcast(x.dtype) - (2.0**places + 1024), f


def _split(x: Term) -> tuple[Term, Term]:
    """Returns e and f for any positive number."""
    subnormal, places = x < x.finfo.tiny, x.finfo.nmant
    e, f = _split_normal(where(subnormal, x * 2.0**places, x))
    return e - where(subnormal, x.literal(places), 0), f


def _log1p_correction(f: Term) -> tuple[Term, Term]:
    """Returns two factors whose product is log1p(f) - f."""
    if f.dtype is F32:
        return f * f, polynomial(f, coefficients.LOG1P[F32])
    s = f / (2 + f)
    square = s * s
    return s, fma(square, polynomial(square, coefficients.ATANH[f.dtype]), -f)


def _with_special_values(x: Term, logarithm: Term) -> Term:
    """Returns `logarithm` if `x` is positive and finite, and otherwise the special log of `x`."""
    limit = where(x.equals(0), x.literal(-math.inf), math.nan)
    return where(x > 0, where(x < math.inf, logarithm, x), limit)


def log(x: Term) -> Term:
    e, f = _split(x)
    return _with_special_values(x, fma(e, math.log(2), fma(*_log1p_correction(f), f)))


def log2(x: Term) -> Term:
    e, f = _split(x)
    return _with_special_values(x, fma(fma(*_log1p_correction(f), f), 1 / math.log(2), e))


def log10(x: Term) -> Term:
    """Carries enough digits that powers of ten give whole numbers."""
    (e, f), (a, a_low, _), (b, b_low, _) = (
        _split(x),
        coefficients.LOG10_2[x.dtype],
        coefficients.LOG10_E[x.dtype],
    )
    first, second = _log1p_correction(f)
    rest = fma(f, b, fma(first * second, b, fma(f, b_low, e * a_low)))
    return _with_special_values(x, fma(e, a, rest))


def log1p(x: Term) -> Term:
    total = 1 + x
    e, f = _split_normal(total)
    lost = (x - (total - 1)) / total
    result = _with_special_values(total, fma(e, math.log(2), fma(*_log1p_correction(f), lost) + f))
    return where(x.equals(0), x, result)


def precise_log(x: Term) -> tuple[Term, Term]:
    """Returns the log of a positive, finite number, as two floats that hold 12 extra bits."""
    e, f = _split(x)
    inverse = 1 / (2 + f)
    s = f * inverse  # log1p(f) is 2 atanh(s + s_low)
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third, third_low, _ = coefficients.TWO_THIRDS[x.dtype]
    cubic, low = exact_product(cube, third)
    low = fma(fma(square_low, s, cube_low), third, low)
    low = fma(s_low + s_low, fma(square, square, square) + 1, low)
    low = fma(
        cube, fma(square, polynomial(square, coefficients.ATANH_FINE[x.dtype]), third_low), low
    )
    ln2, ln2_low, _ = coefficients.LN2[x.dtype]
    whole_part, whole_part_low = exact_product(e, ln2)
    fraction, lost = exact_ordered_sum(s + s, cubic)
    high, also_lost = exact_ordered_sum(whole_part, fraction)
    return exact_ordered_sum(high, fma(e, ln2_low, whole_part_low) + also_lost + (lost + low))


def power(x: Term, y: Term) -> Term:
    size = abs(x)
    high, low = precise_log(size)
    product, lost = exact_product(_with_special_values(size, high), y)
    result = exp_of_sum(product, fma(low, y, lost))
    whole, half = apply("trunc", y).equals(y), y * 0.5
    result = where(whole & apply("trunc", half).differs(half), copysign(result, x), result)
    result = where(~whole & (x < 0) & (x > -math.inf), math.nan, result)
    return where(y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf)), 1, result)


def cbrt(x: Term) -> Term:
    e, f = _split(size := abs(x))
    third, bits = round_product(e, 1 / 3, x.finfo.maxexp - 1)
    left = fma(third, -3, e)
    reduced = (1 + f) * polynomial(left, (1, 0.75, 0.25))  # the polynomial is 2^left here
    root = polynomial(reduced, coefficients.CBRT[x.dtype])
    for _ in range(2 if x.dtype is F32 else 3):
        square = root * root
        root = root - fma(square, root, -reduced) / (3 * square)
    root = root * (bits << x.finfo.nmant).bitcast()
    return where((size > 0) & (size < math.inf), copysign(root, x), x)
