"""The function lgamma and its derivatives. They are computed in f64, whatever their dtype."""

import math

from undertow.ir.types import F32, F64
from undertow.language.math import coefficients
from undertow.language.math.logarithm import log, precise_log
from undertow.language.math.terms import (
    Operand,
    Term,
    apply,
    branch,
    call_outlined,
    exact_product,
    exact_sum,
    fma,
    loop,
    polynomial,
    replace_where,
    where,
)
from undertow.language.math.trigonometric import sin

# These are the Bernoulli numbers B2, B4 and so on. From _ASYMPTOTIC upwards, the asymptotic series
# that are made of them are exact to the precision of f64.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_ASYMPTOTIC = 12


def _positive_lgamma(x: Term) -> Term:
    high, low = precise_log(x)
    inverse = 1 / x
    remainder = inverse * polynomial(inverse * inverse, coefficients.STIRLING[F64])
    rest = fma(x - 0.5, low, remainder + (math.log(2 * math.pi) - 1) / 2)
    stirling = fma(x - 0.5, high - 1, rest)
    # Below 3/4, lgamma(x) is lgamma(x + 1) - log(x). Then a polynomial about 1 or 2 applies.
    is_shifted = x < 0.75
    about_one = (x < 0.5) | (~is_shifted & (x < 1.5))
    t = where(x < 0.5, x, where(x < 1.5, x - 1, x - 2))
    slope = where(
        about_one,
        polynomial(t, coefficients.LGAMMA_1[F64]),
        polynomial(t, coefficients.LGAMMA_2[F64]),
    )
    small = where(is_shifted, fma(t, slope, -low) - high, fma(t, slope, 0))
    return where(x.equals(0) | x.equals(math.inf), math.inf, where(x < 3, small, stirling))


def _reflected_lgamma(x: Term, mirrored: Term) -> Term:
    """Returns lgamma(x) by the reflection formula, given `mirrored`, which is lgamma(-x)."""
    sine = sin(math.pi * (x - apply("round", x)))
    result = -log(abs(x * sine) / math.pi) - mirrored
    return where(x.equals(apply("round", x)), math.inf, result)


def _multiply_pair(high: Term, low: Term, factor: Term, plus: Operand = 0) -> list[Term]:
    """Returns (high + low) * factor + plus, again as a sum of two floats."""
    product, lost = exact_product(high, factor)
    return [product, fma(low, factor, lost) + plus]


def _negative_lgamma(x: Term) -> Term:
    """Returns lgamma(x) from 1 / gamma(x), which it finds to twice the precision of f64.

    The reflection formula would lose digits to cancellation near the zeros of lgamma.
    """
    whole = apply("round", x)
    t = x - whole
    high = low = x.literal(0)
    for term, term_low in reversed(coefficients.RECIPROCAL_GAMMA):
        high, low = _multiply_pair(high, low, t, term_low)
        high, lost = exact_sum(high, term)
        low = low + lost
    high, low = loop(1 - whole, lambda k, a, b: _multiply_pair(a, b, t - k.cast(F64)), high, low)
    return where(t.equals(0), math.inf, -log(abs(high)) - low / high)


def lgamma(x: Term) -> Term:
    wide = x.cast(F64)
    result = _positive_lgamma(abs(wide))
    # For an f32 result, reflection in f64 is accurate enough even near the zeros.
    near = x.literal(0) if x.dtype is F32 else -100
    mirrored = replace_where(
        (x < 0) & (x <= near), result, lambda: call_outlined(_reflected_lgamma, wide, result)
    )
    if x.dtype is F32:
        return mirrored.cast(F32)
    return replace_where((x < 0) & (x > near), mirrored, lambda: call_outlined(_negative_lgamma, x))


def _digamma(x: Term) -> Term:
    """Uses the asymptotic series for a large `x`, and else a polynomial about the root.

    The recurrence first brings `x` to between 1 and 2, where that root lies.
    """

    def lower(_: Term, z: Term, total: Term) -> list[Term]:
        return [where(z > 2, z - 1, z), where(z > 2, total + 1 / (z - 1), total)]

    z, total = loop(_ASYMPTOTIC - 2, lower, x, where(x < 1, -1 / abs(x), 0))
    root, root_low, _ = coefficients.DIGAMMA_ROOT[F64]
    t = (z - where(x < 1, x.literal(root - 1), root)) - root_low
    small = fma(t, polynomial(t, coefficients.DIGAMMA[F64]), total)
    inverse, series = 1 / x, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    large = fma(-inverse, fma(inverse, polynomial(inverse * inverse, series), 0.5), log(x))
    return where(x < _ASYMPTOTIC, small, large)


def _higher_polygamma(n: Term, x: Term) -> Term:
    """Returns the sum over k of (-1)^(n + 1) n! / (x + k)^(n + 1).

    The tail of the sum comes from the formula of Euler and Maclaurin.
    """

    def term(z: Term) -> Term:
        """Returns the term at `z` times z^2, which underflows no sooner than the sum does."""
        return loop(n - 1, lambda k, product: [product * (k.cast(F64) + 2) / -z], x.literal(1))[0]

    def add(k: Term, total: Term) -> list[Term]:
        z = x + (count - 1 - k.cast(F64))
        return [total + term(z) / z / z]

    count = n + _ASYMPTOTIC
    far, series = x + count, x.literal(0)
    for k, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        rising = (n + (2 * k - 2)) * (n + (2 * k - 1))
        series = (series + bernoulli / math.factorial(2 * k)) * rising / (far * far)
    tail = term(far) / far * ((1 + series) / n + 0.5 / far)
    return loop(count, add, x.literal(0))[0] + tail


def _positive_polygamma(n: Term, x: Term) -> Term:
    return branch(n < 1, lambda: _digamma(x), lambda: _higher_polygamma(n, x))


def _negative_polygamma(n: Term, x: Term) -> Term:
    """Uses reflection, with the derivative of the cotangent written as two more polygammas."""
    below = apply("floor", x)
    fraction, rest, mirrored = (
        call_outlined(_positive_polygamma, n, z) for z in (x - below, (below + 1) - x, 1 - x)
    )
    even = apply("floor", n * 0.5).equals(n * 0.5)
    return where(even, (fraction - rest) + mirrored, (fraction + rest) - mirrored)


def polygamma(order: Term, x: Term) -> Term:
    n, wide = order.cast(F64), x.cast(F64)
    result = _positive_polygamma(n, abs(wide))
    return replace_where(x < 0, result, lambda: call_outlined(_negative_polygamma, n, wide)).cast(
        x.dtype
    )
