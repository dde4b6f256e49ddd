"""Local identities, applied as each elementwise operation is built.

A rule may not change a float's value, NaN and infinities included, nor any derivative.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from undertow.ir.nodes import FALSE, TRUE, Const, Value, const
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL, F32, F64, DType


class Emit(Protocol):
    def __call__(self, code: str, *args: Value | float, attr: Any = None) -> Value: ...


def fold(emit: Emit, code: str, args: tuple[Value, ...], attr: Any, type: DType) -> Value | None:
    """Returns a simpler value equal to `code(*args)`, or None. Constants come last in `args`."""
    if code == "singular":  # The mark stays at its point, even if both operands are constants.
        return args[0] if isinstance(args[1], Const) and args[1].value != 0 else None
    literals = [a.dtype.numpy.type(a.value) for a in args if isinstance(a, Const)]
    if len(literals) == len(args):
        with np.errstate(all="ignore"):
            extra = [attr] if code in ("cast", "bitcast") else []
            return const(SCALAR[code].reference(*literals, *extra), type)
    if code in ("cast", "bitcast"):
        return _convert(emit, code, args[0], type)
    if args[-1].dtype.is_complex and code != "select":
        return None
    rule = _RULES.get(code)
    return rule(emit, *args) if rule else None


def _is(value: Value, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def _operand(value: Value, code: str) -> Value | None:
    return value.op.args[0] if value.op and value.op.code == code else None


def _convert(emit: Emit, code: str, x: Value, to: DType) -> Value | None:
    if x.dtype is to:
        return x
    if code == "cast" and to is F32 and x.op and x.op.code in ("mul", "mul0"):
        # A product of two f32 is exact in f64, so it is rounded only once either way.
        factors = [_operand(factor, "cast") for factor in x.op.args]
        narrow = [factor for factor in factors if factor and factor.dtype is F32]
        if x.dtype is F64 and len(narrow) == 2:
            return emit(x.op.code, *narrow, attr=x.op.attr)
    source = _operand(x, code)
    if source is None:
        return None
    widened = source.dtype.kind == x.dtype.kind and source.dtype.size < x.dtype.size
    return emit(code, source, attr=to) if widened or code == "bitcast" else None


def _add(emit: Emit, a: Value, b: Value) -> Value | None:
    if not isinstance(b, Const):
        negated = _operand(b, "neg")
        return negated and emit("sub", a, negated)
    if a.dtype.is_float:  # Only -0.0 is neutral, since -0.0 + 0.0 is 0.0.
        return a if b.value == 0 and math.copysign(1, b.value) < 0 else None
    if a.op and a.op.code == "add" and isinstance(offset := a.op.args[1], Const):
        return emit("add", a.op.args[0], offset.value + b.value)
    return a if b.value == 0 else None


def _sub(emit: Emit, a: Value, b: Value) -> Value | None:
    if isinstance(b, Const):
        return emit("add", a, -b.value)
    if a.dtype.is_integer:
        if a is b:
            return const(0, a.dtype)
        if a.op and a.op.code == "add" and b in a.op.args:
            return a.op.args[a.op.args[0] is b]
    negated = _operand(b, "neg")
    return negated and emit("add", a, negated)


def _mul(emit: Emit, a: Value, b: Value) -> Value | None:
    if _is(b, 1):
        return a
    if _is(b, -1):
        return emit("neg", a)
    return b if a.dtype.is_integer and _is(b, 0) else None


def _mul0(emit: Emit, a: Value, b: Value) -> Value | None:
    if _is(b, 0):
        return b
    return emit("mul", a, b) if isinstance(b, Const) and math.isfinite(b.value) else None


def _div(emit: Emit, a: Value, b: Value) -> Value | None:
    if isinstance(b, Const) and abs(math.frexp(b.value)[0]) == 0.5 and 1e-4 < abs(b.value) < 1e4:
        return emit("mul", a, 1 / b.value)
    return None


def _power_of_two(b: Value) -> int:
    """Returns the value of `b` if it is a constant power of two, and otherwise 0."""
    return int(b.value) if isinstance(b, Const) and b.value > 0 and b.value.bit_count() == 1 else 0


def _floordiv(emit: Emit, a: Value, b: Value) -> Value | None:
    return emit("shr", a, n.bit_length() - 1) if (n := _power_of_two(b)) else None


def _mod(emit: Emit, a: Value, b: Value) -> Value | None:
    return emit("and", a, n - 1) if (n := _power_of_two(b)) else None


def _and(emit: Emit, a: Value, b: Value) -> Value | None:
    return b if _is(b, 0) else a if b is TRUE or a is b else None


def _or(emit: Emit, a: Value, b: Value) -> Value | None:
    return b if b is TRUE else a if _is(b, 0) or a is b else None


def _select(emit: Emit, condition: Value, a: Value, b: Value) -> Value | None:
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if opposite := _operand(condition, "not"):
        return emit("select", opposite, b, a)
    if a.dtype is BOOL and isinstance(a, Const):
        return emit("or", condition, b) if a.value else emit("and", emit("not", condition), b)
    if a.dtype is BOOL and isinstance(b, Const):
        return emit("or", emit("not", condition), a) if b.value else emit("and", condition, a)
    return None


_RULES: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "mul0": _mul0,
    "div": _div,
    "floordiv": _floordiv,
    "mod": _mod,
    "ipow": lambda emit, x, n: emit("shl", 1, emit("max", n, 0)) if _is(x, 2) else None,
    "and": _and,
    "or": _or,
    "select": _select,
    "eq": lambda emit, a, b: TRUE if a is b and not a.dtype.is_float else None,
    "neg": lambda emit, x: _operand(x, "neg"),
    "not": lambda emit, x: _operand(x, "not"),
    "shl": lambda emit, x, count: x if _is(count, 0) else None,
    "shr": lambda emit, x, count: x if _is(count, 0) else None,
}
