"""The elementwise operations, each with its meaning as a function of NumPy scalars.

None has an effect or can fail. Operands share one type, which is also the result's, except that
comparisons give a bool, `select` takes one first, and `cast` and `bitcast` have the new type as
their attr. Integers wrap. Division of integers by zero, and a cast to an integer of a float that
does not fit, give an unspecified value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from undertow.ir.types import DType


class Scalar(NamedTuple):
    arity: int
    kinds: str  # These are the `DType.kind`s that it takes.
    reference: Callable[..., Any]
    cost: int = 1  # The cost is a rough count of additions.


def _through_python(f: Callable[[float], float]) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        try:
            return type(x)(f(float(x)))
        except (ValueError, OverflowError):  # It is at a pole, or the result is too large.
            return type(x)(math.inf)

    return apply


def _fma(a: Any, b: Any, c: Any) -> Any:
    from fractions import Fraction

    rough = float(a) * float(b) + float(c)
    if not math.isfinite(rough) or a == 0 or b == 0:
        return type(a)(rough)
    # The product is exact, and an odd last bit keeps the sum from rounding twice.
    if a.itemsize < 8:
        lost = math.fsum((float(a) * float(b), float(c), -rough))
        is_moved = lost and rough / math.ulp(rough) % 2 == 0
        return type(a)(math.nextafter(rough, lost * math.inf) if is_moved else rough)
    return type(a)(float(Fraction(a) * Fraction(b) + Fraction(c)))


def _sub_saturated(a: Any, b: Any) -> Any:
    """Returns `a - b`, or the nearest integer of their type if that would overflow."""
    limits = np.iinfo(type(a))
    return type(a)(max(limits.min, min(limits.max, int(a) - int(b))))


def _sigmoid(x: Any) -> Any:
    small = np.exp(-abs(np.float64(x)))
    return type(x)((1 if x >= 0 else small) / (1 + small))


def _polygamma(order: Any, x: Any) -> Any:
    """Uses reflection, then recurrence up to where the asymptotic series is exact to float64."""
    n, z = int(order), np.float64(x)
    if not z > 0:
        cotangent = np.polynomial.Polynomial([0, 1])
        for _ in range(n):
            cotangent = cotangent.deriv() * np.polynomial.Polynomial([-1, 0, -1])
        pole = np.pi ** (n + 1) * cotangent(1 / np.tan(np.pi * (z - np.round(z))))
        return type(x)((-1) ** n * _polygamma(n, 1 - z) - pole) if np.isfinite(z) else x * np.nan
    total = np.float64(0)
    while z < 20 + n:
        total += math.factorial(n) / z ** (n + 1)
        z += 1
    total += math.factorial(n - 1) / z**n if n else -np.log(z)
    total += math.factorial(n) / (2 * z ** (n + 1))
    for k, bernoulli in enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6), 1):
        ratio = math.factorial(2 * k + n - 1) / math.factorial(2 * k)
        total += bernoulli * ratio / z ** (2 * k + n)
    return type(x)((-1) ** (n + 1) * total)


# Backends have no instruction for these; `language` defines them in terms of the rest.
TRANSCENDENTAL: dict[str, Scalar] = {
    "sin": Scalar(1, "f", np.sin, 20),
    "cos": Scalar(1, "f", np.cos, 20),
    "tan": Scalar(1, "f", np.tan, 30),
    "asin": Scalar(1, "f", np.arcsin, 30),
    "acos": Scalar(1, "f", np.arccos, 30),
    "atan": Scalar(1, "f", np.arctan, 30),
    "atan2": Scalar(2, "f", np.arctan2, 40),
    "sinh": Scalar(1, "f", np.sinh, 30),
    "cosh": Scalar(1, "f", np.cosh, 25),
    "tanh": Scalar(1, "f", np.tanh, 25),
    "exp": Scalar(1, "f", np.exp, 15),
    "exp2": Scalar(1, "f", np.exp2, 15),
    "expm1": Scalar(1, "f", np.expm1, 20),
    "log": Scalar(1, "f", np.log, 20),
    "log2": Scalar(1, "f", np.log2, 20),
    "log10": Scalar(1, "f", np.log10, 20),
    "log1p": Scalar(1, "f", np.log1p, 25),
    "cbrt": Scalar(1, "f", np.cbrt, 30),
    "pow": Scalar(2, "f", np.power, 60),
    "hypot": Scalar(2, "f", np.hypot, 20),
    "erf": Scalar(1, "f", _through_python(math.erf), 30),
    "lgamma": Scalar(1, "f", _through_python(math.lgamma), 100),
    "polygamma": Scalar(2, "f", _polygamma, 100),  # polygamma(n, x) is derivative n + 1 of lgamma.
    "sigmoid": Scalar(1, "f", _sigmoid, 20),
    "fmod": Scalar(2, "f", np.mod, 20),  # This is Python's % on floats.
    "fdiv": Scalar(2, "f", np.floor_divide, 25),  # This is Python's // on floats.
}

COMPARISONS: dict[str, Scalar] = {
    "lt": Scalar(2, "biuf", np.less),
    "le": Scalar(2, "biuf", np.less_equal),
    "eq": Scalar(2, "biuf", np.equal),
    "ne": Scalar(2, "biuf", np.not_equal),
}

SCALAR: dict[str, Scalar] = {
    "add": Scalar(2, "iuf", np.add),
    "sub": Scalar(2, "iuf", np.subtract),
    "mul": Scalar(2, "iuf", np.multiply),
    "neg": Scalar(1, "iuf", np.negative),
    "abs": Scalar(1, "iuf", np.abs),
    "sign": Scalar(1, "iuf", np.sign, 2),
    "min": Scalar(2, "biuf", np.minimum, 2),  # The result is NaN if either operand is.
    "max": Scalar(2, "biuf", np.maximum, 2),
    "div": Scalar(2, "f", np.divide, 6),
    "sqrt": Scalar(1, "f", np.sqrt, 8),
    "rsqrt": Scalar(1, "f", lambda x: np.reciprocal(np.sqrt(x)), 14),
    "fma": Scalar(3, "f", _fma),  # It computes a * b + c, and rounds once.
    "floor": Scalar(1, "f", np.floor),
    "ceil": Scalar(1, "f", np.ceil),
    "trunc": Scalar(1, "f", np.trunc),
    "round": Scalar(1, "f", np.rint),  # Ties go to the even neighbour.
    "copysign": Scalar(2, "f", np.copysign),
    # This product is 0 when either factor is, even if the other is NaN or infinite.
    "mul0": Scalar(2, "f", lambda a, b: type(a)(0) if a == 0 or b == 0 else a * b, 3),
    # It gives x * 2^n for a whole n. It appears only after differentiation, and has no derivative.
    "ldexp": Scalar(2, "f", lambda x, n: x * n if np.isnan(n) else np.ldexp(x, int(n)), 2),
    "detach": Scalar(1, "f", lambda x: x, 0),
    # It has the value of `a` and the derivatives of `b`.
    "graft": Scalar(2, "f", lambda a, b: a, 0),
    # It has the value `a`, a part of a derivative that holds only by convention where `b` is 0.
    # The attr describes that singular point, and `debug=True` warns of it.
    "singular": Scalar(2, "f", lambda a, b: a, 0),
    # It is its operand, but a backend that cannot prove that true when compiling may make it false.
    # A kernel and its derivative could then disagree, so only a `Routine`'s own function has it.
    "provable": Scalar(1, "b", lambda x: x, 0),
    "sub_saturated": Scalar(2, "i", _sub_saturated, 2),
    # It is an integer to the power of another, and 1 if that is negative.
    "ipow": Scalar(2, "i", lambda a, n: np.power(a, max(n, type(n)(0))), 20),
    "floordiv": Scalar(2, "iu", np.floor_divide, 20),
    "mod": Scalar(2, "iu", np.mod, 20),
    # It is `x % n`, given that -n <= x < 2 n. It appears only after differentiation.
    "wrap": Scalar(2, "i", np.mod, 3),
    "and": Scalar(2, "biu", np.bitwise_and),
    "or": Scalar(2, "biu", np.bitwise_or),
    "xor": Scalar(2, "biu", np.bitwise_xor),
    "not": Scalar(1, "biu", np.invert),
    "shl": Scalar(2, "iu", np.left_shift),  # A count that is out of range shifts every bit out.
    "shr": Scalar(2, "iu", np.right_shift),
    "select": Scalar(3, "biuf", lambda c, a, b: a if c else b),
    "cast": Scalar(1, "biuf", lambda x, to: x.astype(to.numpy)),
    "bitcast": Scalar(1, "iuf", lambda x, to: x.view(to.numpy), 0),
    **COMPARISONS,
    **TRANSCENDENTAL,
}

COMMUTATIVE = frozenset({"add", "mul", "mul0", "min", "max", "and", "or", "xor", "eq", "ne"})


def identity(kind: str, dtype: DType) -> float:
    """Returns the operand with which an accumulate of this kind changes no element."""
    if kind == "mul":
        return 1
    if kind == "add":
        return 0
    if dtype.is_float:
        return math.inf if kind == "min" else -math.inf
    if dtype.kind == "b":
        return kind == "min"
    limits = np.iinfo(dtype.numpy)
    return limits.max if kind == "min" else limits.min
