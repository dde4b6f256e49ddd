"""The one table of partial derivatives. Both modes, and every order, come from it.

A rule takes the builder, the result and the operands, and gives a function per operand that
builds the partial, or None where it is 0. An operation that is absent is piecewise constant,
or one of `PRODUCTS`. The conventions at singular points are those of docs/differentiation.md.
"""

import math
from collections.abc import Callable

from undertow.ir.builder import Builder
from undertow.ir.nodes import Value, const

Partial = Callable[[], Value | float] | None
Rule = Callable[..., tuple[Partial, ...]]


def _unary(partial: Callable[[Builder, Value, Value], Value | float]) -> Rule:
    return lambda b, y, x: (lambda: partial(b, y, x),)


def mark_singular(b: Builder, partial: Value, probe: Value, point: str) -> Value:
    """Returns `partial`, marked as a mere convention where `probe` is 0, for `debug=True`."""
    return b("singular", partial, b("detach", probe), attr=point)


def _unless_zero(b: Builder, x: Value, partial: Value, point: str) -> Value:
    return mark_singular(b, b("select", b("eq", x, 0), 0, partial), x, point)


def _extremum(sign: int) -> Rule:
    def share(b: Builder, mine: Value, other: Value) -> Value:
        tie = b("select", b("eq", mine, other), const(0.5, mine.dtype), 0)
        partial = b("select", b("lt", *(other, mine)[::sign]), 1, tie)
        if mine is other:
            return partial
        point = f"a tie in `{'max' if sign > 0 else 'min'}`"
        return mark_singular(b, partial, b("sub", mine, other), point)

    return lambda b, y, p, q: (lambda: share(b, p, q), lambda: share(b, q, p))


def _divide(b: Builder, y: Value, p: Value, q: Value) -> tuple[Partial, ...]:
    return lambda: b("div", 1, q), lambda: b("neg", b("mul", y, b("div", 1, q)))


def _power(b: Builder, y: Value, x: Value, n: Value) -> tuple[Partial, ...]:
    def by_base() -> Value:
        steep = b("and", b("eq", x, 0), b("lt", n, 1))
        partial = b("select", steep, 0, b("mul0", n, b("pow", x, b("sub", n, 1))))
        probe = b("select", b("and", steep, b("ne", n, 0)), const(0, x.dtype), 1)
        return mark_singular(b, partial, probe, "`pow` of 0")

    return by_base, lambda: _unless_zero(b, x, b("mul0", y, b("log", x)), "`pow` of 0")


def _atan2(b: Builder, angle: Value, y: Value, x: Value) -> tuple[Partial, ...]:
    def over_square(v: Value) -> Value:  # Dividing twice keeps the square from underflowing.
        length = b("hypot", y, x)
        return _unless_zero(b, length, b("div", b("div", v, length), length), "`atan2(0, 0)`")

    return lambda: over_square(x), lambda: b("neg", over_square(y))


def _hypot(b: Builder, y: Value, p: Value, q: Value) -> tuple[Partial, ...]:
    def over_length(v: Value) -> Value:
        return _unless_zero(b, y, b("div", v, y), "`hypot(0, 0)`")

    return lambda: over_length(p), lambda: over_length(q)


def _sqrt(b: Builder, y: Value, x: Value) -> Value:
    return _unless_zero(b, x, b("mul", b("div", 1, y), 0.5), "`sqrt(0)`")


def _arcsine(b: Builder, y: Value, x: Value) -> Value:
    return b("rsqrt", b("mul", b("sub", 1, x), b("add", x, 1)))


def _erf(b: Builder, y: Value, x: Value) -> Value:
    return b("mul", b("exp", b("neg", b("mul", x, x))), 2 / math.sqrt(math.pi))


def _copysign(b: Builder, y: Value, x: Value, s: Value) -> tuple[Partial, ...]:
    return lambda: b("mul", b("sign", x), b("sign", y)), None


PRODUCTS = frozenset({"mul", "fma"})  # `linearize` takes a chain of these as a whole.
CONSTANT_LAST = frozenset({"rsqrt"})  # The partial of each ends in a product with a constant.

PARTIALS: dict[str, Rule] = {
    "add": lambda b, y, p, q: (lambda: 1, lambda: 1),
    "sub": lambda b, y, p, q: (lambda: 1, lambda: -1),
    "mul0": lambda b, y, p, q: (lambda: q, lambda: p),
    "graft": lambda b, y, p, q: (None, lambda: 1),
    "singular": lambda b, y, p, q: (lambda: 1, None),
    "fmod": lambda b, y, p, q: (lambda: 1, lambda: b("neg", b("fdiv", p, q))),
    "polygamma": lambda b, y, n, x: (None, lambda: b("polygamma", b("add", n, 1), x)),
    "div": _divide,
    "pow": _power,
    "min": _extremum(-1),
    "max": _extremum(1),
    "atan2": _atan2,
    "hypot": _hypot,
    "copysign": _copysign,
    "neg": _unary(lambda b, y, x: -1),
    "abs": _unary(lambda b, y, x: mark_singular(b, b("sign", x), x, "`abs(0)`")),
    "sqrt": _unary(_sqrt),
    "rsqrt": _unary(lambda b, y, x: b("mul", b("mul", b("mul", y, y), y), -0.5)),
    "cbrt": _unary(lambda b, y, x: b("div", 1 / 3, b("mul", y, y))),
    "sin": _unary(lambda b, y, x: b("cos", x)),
    "cos": _unary(lambda b, y, x: b("neg", b("sin", x))),
    "tan": _unary(lambda b, y, x: b("add", b("mul", y, y), 1)),
    "asin": _unary(_arcsine),
    "acos": _unary(lambda b, y, x: b("neg", _arcsine(b, y, x))),
    "atan": _unary(lambda b, y, x: b("div", 1, b("add", b("mul", x, x), 1))),
    "sinh": _unary(lambda b, y, x: b("cosh", x)),
    "cosh": _unary(lambda b, y, x: b("sinh", x)),
    "tanh": _unary(lambda b, y, x: b("sub", 1, b("mul", y, y))),
    "exp": _unary(lambda b, y, x: y),
    "exp2": _unary(lambda b, y, x: b("mul", y, math.log(2))),
    "expm1": _unary(lambda b, y, x: b("exp", x)),
    "log": _unary(lambda b, y, x: b("div", 1, x)),
    "log2": _unary(lambda b, y, x: b("div", 1 / math.log(2), x)),
    "log10": _unary(lambda b, y, x: b("div", 1 / math.log(10), x)),
    "log1p": _unary(lambda b, y, x: b("div", 1, b("add", x, 1))),
    "erf": _unary(_erf),
    "lgamma": _unary(lambda b, y, x: b("polygamma", 0, x)),
    "sigmoid": _unary(lambda b, y, x: b("mul", y, b("sub", 1, y))),
}
