"""lgamma and its derivatives. They are worked out in f64, whatever the type of the result."""

import math

from undertow.ir.types import F32, F64
from undertow.language.math import coefficients as known
from undertow.language.math.logarithm import log, precise_log
from undertow.language.math.terms import (
    Operand,
    Term,
    apply,
    branch,
    call,
    exact_product,
    exact_sum,
    fma,
    polynomial,
    repeat,
    unless,
    where,
)
from undertow.language.math.trigonometric import sin

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_ASYMPTOTIC = 12  # from here on, series in those numbers are exact to f64


def _positive_lgamma(x: Term) -> Term:
    high, low = precise_log(x)
    inverse = 1 / x
    remainder = inverse * polynomial(inverse * inverse, known.STIRLING[F64])
    rest = fma(x - 0.5, low, remainder + (math.log(2 * math.pi) - 1) / 2)
    stirling = fma(x - 0.5, high - 1, rest)
    # Below 3/4, lgamma(x) is lgamma(x + 1) - log(x). Then a polynomial about 1 or 2 applies.
    raised = x < 0.75
    about_one = (x < 0.5) | (~raised & (x < 1.5))
    t = where(x < 0.5, x, where(x < 1.5, x - 1, x - 2))
    slope = where(about_one, polynomial(t, known.LGAMMA_1[F64]), polynomial(t, known.LGAMMA_2[F64]))
    small = where(raised, fma(t, slope, -low) - high, fma(t, slope, 0))
    return where(x.equals(0) | x.equals(math.inf), math.inf, where(x < 3, small, stirling))


def _reflected_lgamma(x: Term, mirrored: Term) -> Term:
    """lgamma(x), given lgamma(-x)."""
    sine = sin(math.pi * (x - apply("round", x)))
    result = -log(abs(x * sine) / math.pi) - mirrored
    return where(x.equals(apply("round", x)), math.inf, result)


def _times(high: Term, low: Term, factor: Term, plus: Operand = 0) -> list[Term]:
    product, lost = exact_product(high, factor)
    return [product, fma(low, factor, lost) + plus]


def _negative_lgamma(x: Term) -> Term:
    """Reflection cancels near the zeros of lgamma, so this finds 1 / gamma(x) to twice f64."""
    whole = apply("round", x)
    t = x - whole
    high = low = x.literal(0)
    for term, term_low in reversed(known.RECIPROCAL_GAMMA):
        high, low = _times(high, low, t, term_low)
        high, lost = exact_sum(high, term)
        low = low + lost
    high, low = repeat(1 - whole, lambda k, a, b: _times(a, b, t - k.to(F64)), high, low)
    return where(t.equals(0), math.inf, -log(abs(high)) - low / high)


def lgamma(x: Term) -> Term:
    wide = x.to(F64)
    result = _positive_lgamma(abs(wide))
    near = x.literal(0) if x.dtype is F32 else -100  # f64 has digits enough for any f32 result
    mirrored = unless((x < 0) & (x <= near), result, lambda: call(_reflected_lgamma, wide, result))
    if x.dtype is F32:
        return mirrored.to(F32)
    return unless((x < 0) & (x > near), mirrored, lambda: call(_negative_lgamma, x))


def _digamma(x: Term) -> Term:
    """Recurrence brings x to between 1 and 2, about the zero, unless it is large."""

    def lower(_: Term, z: Term, total: Term) -> list[Term]:
        return [where(z > 2, z - 1, z), where(z > 2, total + 1 / (z - 1), total)]

    z, total = repeat(_ASYMPTOTIC - 2, lower, x, where(x < 1, -1 / abs(x), 0))
    root, root_low, _ = known.DIGAMMA_ROOT[F64]
    t = (z - where(x < 1, x.literal(root - 1), root)) - root_low
    small = fma(t, polynomial(t, known.DIGAMMA[F64]), total)
    inverse, series = 1 / x, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    large = fma(-inverse, fma(inverse, polynomial(inverse * inverse, series), 0.5), log(x))
    return where(x < _ASYMPTOTIC, small, large)


def _higher_polygamma(n: Term, x: Term) -> Term:
    """The sum of (-1)^(n + 1) n! / (x + k)^(n + 1) over k. Its tail is by Euler and Maclaurin."""

    def term(z: Term) -> Term:  # z^2 times that of z, which underflows no sooner than the sum
        return repeat(n - 1, lambda k, product: [product * (k.to(F64) + 2) / -z], x.literal(1))[0]

    def add(k: Term, total: Term) -> list[Term]:
        z = x + (count - 1 - k.to(F64))
        return [total + term(z) / z / z]

    count = n + _ASYMPTOTIC
    far, series = x + count, x.literal(0)
    for k, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        rising = (n + (2 * k - 2)) * (n + (2 * k - 1))
        series = (series + bernoulli / math.factorial(2 * k)) * rising / (far * far)
    tail = term(far) / far * ((1 + series) / n + 0.5 / far)
    return repeat(count, add, x.literal(0))[0] + tail


def _positive_polygamma(n: Term, x: Term) -> Term:
    return branch(n < 1, lambda: _digamma(x), lambda: _higher_polygamma(n, x))


def _negative_polygamma(n: Term, x: Term) -> Term:
    """Reflection, with the derivative of the cotangent written as two more polygammas."""
    below = apply("floor", x)
    fraction, rest, mirrored = (
        call(_positive_polygamma, n, z) for z in (x - below, (below + 1) - x, 1 - x)
    )
    even = apply("floor", n * 0.5).equals(n * 0.5)
    return where(even, (fraction - rest) + mirrored, (fraction + rest) - mirrored)


def polygamma(order: Term, x: Term) -> Term:
    n, wide = order.to(F64), x.to(F64)
    result = _positive_polygamma(n, abs(wide))
    return unless(x < 0, result, lambda: call(_negative_polygamma, n, wide)).to(x.dtype)
