"""Arithmetic on numbers, with NumPy 2's promotion and Python's division."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    MixedInt,
    Number,
    Scalar,
    describe,
    kind_of,
    known,
    number,
)
from undertow.ir.attributes import Failure
from undertow.ir.builder import Builder
from undertow.ir.nodes import FALSE, TRUE, Value, const
from undertow.ir.types import BF16, BOOL, C64, F16, F32, F64, FROM_NUMPY, I8, I64, U64, DType

_KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
# These give the same result whether or not their operands were wrapped first.
_MODULAR = {"add", "sub", "mul", "and", "or", "xor", "shl"}
_BITWISE = {"and", "or", "xor", "shl", "shr"}
# These are the operations of the IR that take complex numbers.
_COMPLEX = {"add", "sub", "mul", "div", "pow", "round", "detach", "graft", "sqrt", "rsqrt"}
_COMPLEX |= {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid"}
_COMPLEX |= {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"}


@functools.cache
def _promote_pair(a: Kind, b: Kind) -> Kind:
    if a.weak != b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        if weak.dtype.is_complex and strong.dtype.is_float:
            return _promote_pair(strong, Kind(C64))
        return (
            Kind(weak.dtype)
            if _KIND_ORDER[weak.dtype.kind] > _KIND_ORDER[strong.dtype.kind]
            else strong
        )
    pair = (a.dtype, b.dtype)
    dtype = FROM_NUMPY[np.promote_types(*(F16.numpy if d is BF16 else d.numpy for d in pair))]
    if dtype is F16 and BF16 in pair:
        dtype = F32 if F16 in pair else BF16
    return Kind(dtype, a.weak)


def promote(kinds: Iterable[Kind]) -> Kind:
    # Strong kinds go first, so that a weak float takes the width that they settle on.
    return functools.reduce(_promote_pair, sorted(kinds, key=lambda kind: kind.weak))


def floating(kind: Kind) -> Kind:
    """Returns the kind in which NumPy evaluates a function such as `sin` of `kind`."""
    if kind.dtype.is_inexact:
        return kind
    return Kind(F64, True) if kind.weak else _promote_pair(kind, Kind(F16))


def wrapped(value: int, dtype: DType) -> Any:
    """Returns the Python number that `value` becomes in `dtype`."""
    return known(Number(const(value, dtype)))


def fits(value: int, dtype: DType) -> bool:
    return bool(wrapped(value, dtype) == value)


def is_complex(x: Scalar) -> bool:
    return kind_of(x).dtype.is_complex


def require_defined(code: str, dtype: DType) -> None:
    """Refuses to apply to complex numbers an operation that is defined only for real ones."""
    if dtype.is_complex and code not in _COMPLEX:
        name = {"lt": "<", "le": "<=", "floordiv": "//", "mod": "%"}.get(code, code)
        raise mistyped(
            f"`{name}` does not take complex numbers", "apply it to `.real`, `.imag` or `abs(...)`"
        )


def parts(b: Builder, x: Scalar) -> tuple[Scalar, ...]:
    """Returns the real and the imaginary part of any number."""
    return tuple(number(part, kind_of(x).weak) for part in b.parts(value_of(b, x)))


def from_parts(b: Builder, real: Scalar, imag: Scalar) -> Scalar:
    dtype, weak = promote((kind_of(real), kind_of(imag), kind_of(1j)))
    return number(b.complex(*(convert(b, x, dtype.part) for x in (real, imag))), weak)


def convert(b: Builder, x: Scalar, dtype: DType) -> Value:
    """Returns `x` in a dtype that it promotes to. A literal that does not fit is refused."""
    if is_complex(x) and not dtype.is_complex:
        raise mistyped(
            f"a complex number cannot become a {dtype}, which would lose its imaginary part",
            "take its `.real` or its `abs`, or make what receives it complex",
        )
    if isinstance(x, Number):
        return b.cast(x.value, dtype)
    if isinstance(x, int) and (x.bit_length() > 1023 or (dtype.is_integer and not fits(x, dtype))):
        shown = x if x.bit_length() < 200 else f"of {x.bit_length()} bits"
        raise Unsupported(f"the integer {shown} does not fit in {dtype}", "use a wider dtype")
    return const(x, dtype)


def convert_exactly(b: Builder, x: Scalar, dtype: DType) -> Value:
    """Returns `convert(b, x, dtype)`, but raises where that would wrap an integer."""
    if isinstance(x, Number) and x.value.dtype.is_integer and dtype.is_integer:
        require_fit(b, x, dtype)
    return convert(b, x, dtype)


def as_kind(b: Builder, x: Scalar, kind: Kind) -> Scalar:
    """Returns `x` as `kind`. As in NumPy, a Python int that does not fit raises."""
    own = kind_of(x)
    if own == kind:
        return x
    return number((convert_exactly if own.weak else convert)(b, x, kind.dtype), kind.weak)


def is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.size < 8


def is_python_int(x: Scalar) -> Value:
    """Returns whether the integer `x` is weak on the path that runs."""
    return x.is_python if isinstance(x, MixedInt) else const(kind_of(x).weak, BOOL)


def _on_mixed(b: Builder, operation: Callable[..., Scalar], *operands: Scalar) -> Scalar:
    """Applies `operation` to operands among which is a `MixedInt`."""
    dtype = promote(Kind(x.narrow) if isinstance(x, MixedInt) else kind_of(x) for x in operands)[0]
    if not is_narrow(dtype):
        return operation(*(Number(convert(b, x, dtype)) for x in operands))
    exact = value_of(b, operation(*(Number(convert(b, x, I64)) for x in operands)))
    if exact.dtype is not I64:
        return Number(exact)
    is_python = functools.reduce(functools.partial(b, "and"), map(is_python_int, operands))
    if is_python is FALSE:
        return Number(b.cast(exact, dtype))
    value = b("select", is_python, exact, b.cast(b.cast(exact, dtype), I64))
    return MixedInt(value, False, is_python, dtype, frozenset([exact]))


def value_of(b: Builder, x: Scalar) -> Value:
    return convert(b, x, kind_of(x).dtype)


def check(b: Builder, ok: Value, error: type[Exception], template: str, *values: Value) -> None:
    """Raises `error` at run time unless `ok`. The `values` fill the message's `template`."""
    if ok is not TRUE:
        b.emit("check", (ok, *values), attr=Failure(error, template))


def require_fit(b: Builder, x: Scalar, dtype: DType) -> None:
    """Raises `OverflowError` at run time unless the integer `x` keeps its value in `dtype`."""
    value = value_of(b, x)
    own, wanted = np.iinfo(value.dtype.numpy), np.iinfo(dtype.numpy)
    low = b("le", wanted.min, value) if own.min < wanted.min else TRUE
    high = b("le", value, wanted.max) if own.max > wanted.max else TRUE
    message = f"the integer {{}} does not fit in {dtype}"
    check(b, b("and", low, high), OverflowError, message, value)


def cast(context: Context, x: Scalar, dtype: DType) -> Value:
    """Returns `x` in any dtype. A float that no integer can hold raises, as it does in Python."""
    b, source = context.b, kind_of(x).dtype
    if dtype is BOOL:
        return truth(b, x)
    if not (source.is_float and dtype.is_integer):
        return convert(b, x, dtype)
    value = value_of(b, x)
    if not context.checked:
        return b.cast(value, dtype)
    value = b.cast(value, F32) if source.size < 4 else value
    check(b, b("eq", value, value), ValueError, "cannot convert NaN to an integer")
    if dtype is U64:
        inside = b("and", b("lt", -1.0, value), b("lt", value, 2.0**64))
    else:
        inside = b("and", b("le", -(2.0**63), value), b("lt", value, 2.0**63))
    check(b, inside, OverflowError, f"cannot convert {{}} to {dtype}", value)
    return b.cast(b.cast(value, U64 if dtype is U64 else I64), dtype)


def truth(b: Builder, x: Scalar) -> Value:
    if not isinstance(x, Number):
        return TRUE if x else FALSE
    return x.value if x.value.dtype is BOOL else b("ne", x.value, 0)


def as_index(b: Builder, x: Any, what: str) -> Value:
    """Returns an integer as an i64. A u64 saturates, so that it cannot turn negative."""
    if not isinstance(x, Scalar) or not kind_of(x).dtype.is_integer:
        hint = "convert it with `int(...)`" if isinstance(x, Scalar) else None
        raise mistyped(f"{what} must be an integer, not {describe(x)}", hint)
    value = value_of(b, x)
    return b.cast(b("min", value, 2**63 - 1) if value.dtype is U64 else value, I64)


def binary(b: Builder, code: str, x: Scalar, y: Scalar) -> Scalar:
    """Applies a binary operator, `min` or `max`. `code` is the IR's name for it."""
    if isinstance(x, int) and isinstance(y, int) and _python_can_fold(code, y):
        return _EXACT[code](x, y)  # type: ignore[no-any-return]
    if isinstance(x, MixedInt) or isinstance(y, MixedInt):
        if code in ("min", "max"):  # These cannot overflow, so they need not wrap.
            return binary(
                b, code, *(Number(n.value) if isinstance(n, MixedInt) else n for n in (x, y))
            )
        return _on_mixed(b, functools.partial(binary, b, code), x, y)
    kind = promote((kind_of(x), kind_of(y)))
    require_defined(code, kind.dtype)
    if code == "div" and not kind.dtype.is_inexact:
        kind = Kind(F64, kind.weak)
    if kind.dtype is BOOL and code not in ("and", "or", "xor", "min", "max"):
        if not kind.weak and code == "sub":
            raise mistyped("bools cannot be subtracted, as in NumPy", "convert one with `int(...)`")
        if not kind.weak and code in ("add", "mul"):
            return binary(b, "or" if code == "add" else "and", x, y)
        kind = Kind(I64, True) if kind.weak else Kind(I8)
    if code == "pow":
        return _power(b, x, y, kind)
    dtype = kind.dtype
    if dtype.is_float:
        if code in _BITWISE:
            raise mistyped(f"bit operators cannot take {describe(x)} and {describe(y)}")
        code = {"floordiv": "fdiv", "mod": "fmod"}.get(code, code)
    elif code in _MODULAR and kind.weak:
        x, y = (wrapped(n, dtype) if isinstance(n, int) else n for n in (x, y))
    elif code not in _MODULAR and is_narrow(dtype) and _has_weak_variable(x, y):
        dtype = I64  # The weak operand may not fit in `dtype`, so only the result is narrowed.
    to_dtype = convert if code in _MODULAR else convert_exactly
    left, right = to_dtype(b, x, dtype), to_dtype(b, y, dtype)
    if code in ("floordiv", "mod"):
        check(b, b("ne", right, 0), ZeroDivisionError, "integer division or modulo by zero")
    narrow = convert_exactly if code in ("min", "max", "mod") else convert
    return number(narrow(b, Number(b(code, left, right)), kind.dtype), kind.weak)


def _has_weak_variable(*operands: Scalar) -> bool:
    return any(isinstance(x, Number) and x.weak for x in operands)


def _python_can_fold(code: str, y: int) -> bool:
    """Returns whether Python can work out this operator on two constant integers."""
    if code in ("pow", "shl", "shr"):
        return 0 <= y <= 1024
    return y != 0 if code in ("floordiv", "mod") else code in _EXACT


def _power(b: Builder, x: Scalar, y: Scalar, kind: Kind) -> Scalar:
    exponent = known(y)
    if kind.dtype.is_complex:
        return number(_complex_power(b, convert(b, x, kind.dtype), y), kind.weak)
    if kind.weak and exponent is not None and exponent < 0:
        kind = Kind(F64, True)
    base = convert(b, x, kind.dtype)
    if not kind.dtype.is_float:
        if exponent is not None and exponent >= 0:
            return number(_repeated_product(b, base, int(exponent)), kind.weak)
        return number(_integer_power(b, base, as_index(b, binary(b, "add", y, 0), "")), kind.weak)
    small = range(-4, 9) if kind.dtype.size > 2 else range(3)  # Each product adds rounding.
    if exponent in small and exponent >= 0:
        result = _repeated_product(b, base, int(exponent))
    elif exponent in small:  # At 0, the derivative of a negative power is 0.
        result = _repeated_product(b, b("div", 1.0, base), -int(exponent))
        result = b("select", b("eq", base, 0), b("detach", result), result)
    elif exponent == 0.5:
        result = b("select", b("eq", base, -math.inf), math.inf, b("add", b("sqrt", base), 0.0))
    else:
        result = b("pow", base, convert(b, y, kind.dtype))
    return number(result, kind.weak)


def _complex_power(b: Builder, base: Value, y: Scalar) -> Value:
    """A whole power is a product, as in NumPy, and so is exact on the axes."""
    exponent = known(y)
    if exponent == 0.5:
        return b("sqrt", base)
    if exponent in range(-99, 100):
        product = _repeated_product(b, base, abs(int(exponent.real)))
        return product if exponent.real >= 0 else b("div", 1, product)
    if not kind_of(y).dtype.is_integer:
        return b("pow", base, convert(b, y, base.dtype))
    count = as_index(b, y, "")
    product = _by_squaring(b, base, b("abs", count))
    return b.branch(b("lt", count, 0), lambda: [b("div", 1, product)], lambda: [product])[0]


def _repeated_product(b: Builder, base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else const(1, base.dtype)
    half = _repeated_product(b, base, exponent // 2)
    square = b("mul", half, half)
    return b("mul", square, base) if exponent % 2 else square


def _by_squaring(b: Builder, base: Value, exponent: Value) -> Value:
    """Returns `base ** exponent`."""
    inits = (const(1, base.dtype), base, exponent)
    types = [I64, *(v.type for v in inits)]
    with b.block([Value(type) for type in types], is_loop=True) as block:
        _, product, square, bits = block.params
        product = b("select", b("ne", b("and", bits, 1), 0), b("mul", product, square), product)
        block.yields = (b("lt", 1, bits), product, b("mul", square, square), b("shr", bits, 1))
    starts = b("lt", 0, exponent)
    return b.emit("while", (starts, *inits), types, (block,)).results[1]


def _integer_power(b: Builder, base: Value, exponent: Value) -> Value:
    message = "an integer cannot be raised to the negative power {}; make either one a float"
    check(b, b("le", 0, exponent), ValueError, message, exponent)
    return b.cast(b("ipow", b.cast(base, I64), exponent), base.dtype)


def compare(b: Builder, code: str, x: Scalar, y: Scalar) -> Scalar:
    """Compares by "lt", "le", "eq" or "ne". Integers compare by value, whatever their dtypes."""
    test = getattr(operator, code)
    for operand in (x, y) if code in ("lt", "le") else ():
        require_defined(code, kind_of(operand).dtype)
    if not isinstance(x, Number) and not isinstance(y, Number):
        return bool(test(x, y))
    kinds = kind_of(x), kind_of(y)
    dtype, weak = promote(kinds)
    if all(kind.dtype.is_integer for kind in kinds):
        if any(isinstance(n, int) and not fits(n, dtype) for n in (x, y)):
            # The literal lies beyond the other operand's dtype, so any value of that will do.
            answer = test(*(n if isinstance(n, int) else 0 for n in (x, y)))
            return number(const(answer, BOOL), weak)
        signed = [isinstance(n, Number) and n.value.dtype.kind == "i" for n in (x, y)]
        if any(signed) and U64 in (kinds[0].dtype, kinds[1].dtype):
            negative = b("lt", value_of(b, x if signed[0] else y), 0)
            unsigned = b(code, convert(b, x, U64), convert(b, y, U64))
            if_negative = test(-1, 0) if signed[0] else test(0, -1)
            return Number(b("select", negative, const(if_negative, BOOL), unsigned))
        if _has_weak_variable(x, y):
            dtype = I64
    return number(b(code, convert(b, x, dtype), convert(b, y, dtype)), weak)


def unary(b: Builder, code: str, x: Scalar) -> Scalar:
    """Applies "neg", "pos", "invert" or "abs"."""
    if isinstance(x, MixedInt):
        return _on_mixed(b, functools.partial(unary, b, code), x)
    dtype, weak = kind_of(x)
    if code == "invert" and dtype.is_inexact:
        raise mistyped(f"`~` cannot take {describe(x)}")
    if not isinstance(x, Number):
        return getattr(operator, code)(x)  # type: ignore[no-any-return]
    if dtype.is_complex and code == "abs":
        return number(b("hypot", *b.parts(x.value)), weak)
    if dtype is BOOL and not weak and code != "invert":
        if code != "abs":
            raise mistyped("a bool has no sign, as in NumPy", "use `not`, or `int(...)`")
        return x
    value = b.cast(x.value, I64) if dtype is BOOL and weak else x.value
    return number(value if code == "pos" else b("not" if code == "invert" else code, value), weak)


def select(b: Builder, condition: Value, x: Scalar, y: Scalar) -> Scalar:
    dtype, weak = promote((kind_of(x), kind_of(y)))
    wide = I64 if is_narrow(dtype) and _has_weak_variable(x, y) else dtype
    chosen = b("select", condition, convert(b, x, wide), convert(b, y, wide))
    return number(convert_exactly(b, Number(chosen), dtype), weak)


def float_operation(b: Builder, code: str, *operands: Scalar, attr: Any = None) -> Scalar:
    """Applies an IR operation on floats, to which integers convert as they do in NumPy."""
    dtype, weak = floating(promote(map(kind_of, operands)))
    require_defined(code, dtype)
    return number(b(code, *(convert(b, x, dtype) for x in operands), attr=attr), weak)
