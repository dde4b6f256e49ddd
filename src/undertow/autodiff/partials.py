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


def _unless_zero(b: Builder, x: Value, partial: Value) -> Value:
    return b("select", b("eq", x, 0), 0, partial)


def _extremum(sign: int) -> Rule:
    def share(b: Builder, mine: Value, other: Value) -> Value:
        tie = b("select", b("eq", mine, other), const(0.5, mine.dtype), 0)
        return b("select", b("lt", *(other, mine)[::sign]), 1, tie)

    return lambda b, y, p, q: (lambda: share(b, p, q), lambda: share(b, q, p))


def _divide(b: Builder, y: Value, p: Value, q: Value) -> tuple[Partial, ...]:
    return lambda: b("div", 1, q), lambda: b("neg", b("mul", y, b("div", 1, q)))


def _power(b: Builder, y: Value, x: Value, n: Value) -> tuple[Partial, ...]:
    def by_base() -> Value:
        steep = b("and", b("eq", x, 0), b("lt", n, 1))
        return b("select", steep, 0, b("mul0", n, b("pow", x, b("sub", n, 1))))

    return by_base, lambda: _unless_zero(b, x, b("mul0", y, b("log", x)))


def _atan2(b: Builder, angle: Value, y: Value, x: Value) -> tuple[Partial, ...]:
    def over_square(v: Value) -> Value:  # dividing twice keeps the square from underflowing
        length = b("hypot", y, x)
        return _unless_zero(b, length, b("div", b("div", v, length), length))

    return lambda: over_square(x), lambda: b("neg", over_square(y))


def _hypot(b: Builder, y: Value, p: Value, q: Value) -> tuple[Partial, ...]:
    return lambda: _unless_zero(b, y, b("div", p, y)), lambda: _unless_zero(b, y, b("div", q, y))


def _arcsine(b: Builder, y: Value, x: Value) -> Value:
    return b("rsqrt", b("mul", b("sub", 1, x), b("add", x, 1)))


def _erf(b: Builder, y: Value, x: Value) -> Value:
    return b("mul", b("exp", b("neg", b("mul", x, x))), 2 / math.sqrt(math.pi))


def _copysign(b: Builder, y: Value, x: Value, s: Value) -> tuple[Partial, ...]:
    return lambda: b("mul", b("sign", x), b("sign", y)), None


PRODUCTS = frozenset({"mul", "fma"})  # `linearize` takes a chain of these as a whole
CONSTANT_LAST = frozenset({"rsqrt"})  # the partial ends in a product with a constant

PARTIALS: dict[str, Rule] = {
    "add": lambda b, y, p, q: (lambda: 1, lambda: 1),
    "sub": lambda b, y, p, q: (lambda: 1, lambda: -1),
    "mul0": lambda b, y, p, q: (lambda: q, lambda: p),
    "graft": lambda b, y, p, q: (None, lambda: 1),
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
    "abs": _unary(lambda b, y, x: b("sign", x)),
    "sqrt": _unary(lambda b, y, x: _unless_zero(b, x, b("mul", b("div", 1, y), 0.5))),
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
