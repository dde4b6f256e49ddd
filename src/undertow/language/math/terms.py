"""IR values with Python's operators, in which the functions of this package are written.

The operators call the builder directly, which is far quicker than tracing source at a kernel's
first call. Every operation rounds as written, because no later stage fuses a product with a sum.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from undertow.ir.builder import Builder
from undertow.ir.nodes import Callee, Function, Value, const
from undertow.ir.types import F32, F64, I32, I64, DType

_SAME_WIDTH = {F32: I32, F64: I64, I32: F32, I64: F64}


def _operator(code: str, swapped: bool = False) -> Callable[["Term", "Term | float"], "Term"]:
    if swapped:
        return lambda self, other: apply(code, other, self)
    return lambda self, other: apply(code, self, other)


class Term:
    """An IR value together with the builder that its operators emit into."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __invert__(self) -> "Term":
        return apply("not", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def finfo(self) -> "np.finfo[Any]":
        return np.finfo(self.dtype.numpy)

    def literal(self, number: float) -> "Term":
        return Term(self.builder, const(number, self.dtype))

    def cast(self, dtype: DType) -> "Term":
        return apply("cast", self, attr=dtype)

    def bitcast(self, dtype: DType | None = None) -> "Term":
        """Returns the same bits as `dtype`, by default the integer or float of equal width."""
        return apply("bitcast", self, attr=dtype or _SAME_WIDTH[self.dtype])


Operand = Term | float


def apply(code: str, *operands: Operand, attr: DType | None = None) -> Term:
    builder = next(x.builder for x in operands if isinstance(x, Term))
    values = [x.value if isinstance(x, Term) else x for x in operands]
    return Term(builder, builder(code, *values, attr=attr))


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    return apply("fma", a, b, c)


def where(condition: Term, a: Operand, b: Operand) -> Term:
    return apply("select", condition, a, b)


def copysign(magnitude: Operand, sign: Term) -> Term:
    return apply("copysign", magnitude, sign)


def at_least(x: Term, bound: Operand) -> Term:
    """Returns the maximum, or NaN if `x` is NaN. Unlike the IR's `max`, it is one instruction."""
    return where(x < bound, bound, x)


def at_most(x: Term, bound: Operand) -> Term:
    return where(x > bound, bound, x)


def polynomial(x: Term, coefficients: Sequence[Operand]) -> Term:
    """Evaluates a polynomial by Horner's rule. The coefficients start at the constant term.

    A long one is split into two chains in x * x, which the processor can run side by side.
    """
    if len(coefficients) > 9:
        square, tail = x * x, coefficients[2:]
        joined = fma(_horner(square, tail[1::2]), x, _horner(square, tail[::2]))
        coefficients = (*coefficients[:2], joined)
    return _horner(x, coefficients)


def _horner(x: Term, coefficients: Sequence[Operand]) -> Term:
    total = fma(coefficients[-1], x, coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def round_product(x: Term, factor: float, offset: int = 0) -> tuple[Term, Term]:
    """Returns n = round(x * factor), and an integer whose low bits are those of n + offset.

    Adding a number so large that its last place is 1 does the rounding and the conversion at once.
    """
    shifter = 1.5 * 2.0**x.finfo.nmant + offset
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return shifted - shifter, shifted.bitcast()


def exact_sum(a: Term, b: Operand) -> tuple[Term, Term]:
    """Returns the rounded sum and its rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def exact_ordered_sum(large: Term, small: Term) -> tuple[Term, Term]:
    """Returns `exact_sum` more cheaply, given that `large` is zero or the greater in magnitude."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Term, b: Operand) -> tuple[Term, Term]:
    """Returns the rounded product and its rounding error."""
    product = a * b
    return product, fma(a, b, -product)


@cache
def build_function(body: Callable[..., Term], *dtypes: DType) -> Function:
    """Returns the IR function that `body` computes from parameters of these dtypes."""
    builder = Builder([Value(dtype) for dtype in dtypes])
    result = body(*(Term(builder, param) for param in builder.root.params))
    builder.root.yields = (result.value,)
    return Function(f"{body.__name__.strip('_')}_{dtypes[0]}", builder.root)


def call_outlined(body: Callable[..., Term], *args: Term) -> Term:
    """Emits `body(*args)` as a real call, which keeps its code out of the kernel's loops."""
    function, builder = build_function(body, *(x.dtype for x in args)), args[0].builder
    values, types = [x.value for x in args], [function.body.yields[0].type]
    op = builder.emit("call", values, types, attr=Callee(function, outline=True))
    return Term(builder, op.result)


def branch(condition: Term, then: Callable[[], Term], otherwise: Callable[[], Term]) -> Term:
    builder = condition.builder
    arms = (lambda: [then().value]), (lambda: [otherwise().value])
    return Term(builder, builder.branch(condition.value, *arms)[0])


def replace_where(rare: Term, usual: Term, instead: Callable[[], Term]) -> Term:
    """Returns `usual`, except where `rare` holds. Only there does `instead` run."""
    return branch(rare, instead, lambda: usual)


def loop(count: Term | int, step: Callable[..., Sequence[Term]], *state: Term) -> list[Term]:
    """Emits a loop in which `step(k, *state)` returns the next state, and returns the last one."""
    builder = state[0].builder

    def body(*params: Value) -> list[Value]:
        return [x.value for x in step(*(Term(builder, param) for param in params))]

    trips = count.cast(I64).value if isinstance(count, Term) else const(count)
    return [Term(builder, x) for x in builder.loop(trips, [x.value for x in state], body)]
