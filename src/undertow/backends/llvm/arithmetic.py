"""Elementwise operations in LLVM, on scalars or vectors, after `expand`.

No operand may make an operation trap or give poison, because disabled SIMD lanes hold garbage.
"""

from collections.abc import Sequence

from undertow.backends.llvm.text import FunctionBuilder, Operand, literal, type_of, vector
from undertow.ir.types import BOOL, DType

_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "round": "roundeven",
    **{name: name for name in ("sqrt", "fma", "floor", "ceil", "trunc", "copysign")},
}
_FLOAT_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}


def arithmetic(
    out: FunctionBuilder, code: str, dtype: DType, args: Sequence[Operand], to: DType
) -> Operand:
    """Emits an operation. `dtype` is the last operand's dtype, and `to` is the result's."""
    if code == "select":
        return out.select(*args)
    if code == "bitcast":
        return out.convert("bitcast", args[0], type_of(to, args[0].lanes))
    if code == "cast":
        return _cast(out, args[0], dtype, to)
    return (_float if dtype.is_float else _integer)(out, code, dtype, *args)


def combining_code(kind: str, dtype: DType) -> str:
    """Returns the operation that an accumulate applies. On bools, + is `or` and * is `and`."""
    return {"add": "max", "mul": "min"}.get(kind, kind) if dtype is BOOL else kind


def _cast(out: FunctionBuilder, x: Operand, source: DType, to: DType) -> Operand:
    type = type_of(to, x.lanes)
    if to is BOOL:
        return arithmetic(out, "ne", source, [x, literal(0, source, x.lanes)], to)
    if source.is_float and to.is_float:
        return out.convert("fpext" if to.size > source.size else "fptrunc", x, type)
    if source.is_float:
        return out(type, f"freeze {out.convert('fptosi' if to.kind == 'i' else 'fptoui', x, type)}")
    if to.is_float:
        return out.convert("sitofp" if source.kind == "i" else "uitofp", x, type)
    if to.size < source.size:
        return out.convert("trunc", x, type)
    return out.convert("sext" if source.kind == "i" else "zext", x, type)


def _float(out: FunctionBuilder, code: str, dtype: DType, a: Operand, *rest: Operand) -> Operand:
    if code in _FLOAT_INTRINSICS:
        return out.intrinsic(_FLOAT_INTRINSICS[code], a, *rest)
    if code == "neg":
        return out(a.type, f"fneg {a}")
    if code == "sign":
        zero = literal(0, dtype, a.lanes)
        unit = out.intrinsic("copysign", literal(1, dtype, a.lanes), a)
        return out.select(out.compare("fcmp one", a, zero), unit, out.binary("fadd", a, zero))
    (b,) = rest
    if code in _FLOAT_PREDICATES:
        return out.compare(f"fcmp {_FLOAT_PREDICATES[code]}", a, b)
    if code in ("min", "max"):  # llvm.maximum also orders zeros, at twice the cost.
        best = out.select(out.compare("fcmp ogt" if code == "max" else "fcmp olt", b, a), b, a)
        return out.select(out.compare("fcmp uno", b, b), b, best)
    return out.binary(f"f{code}", a, b)


def _integer(out: FunctionBuilder, code: str, dtype: DType, a: Operand, *rest: Operand) -> Operand:
    sign = "s" if dtype.kind == "i" else "u"

    def number(value: int) -> Operand:
        return literal(value, dtype, a.lanes)

    match code:
        case "neg":
            return out.binary("sub", number(0), a)
        case "not":
            return out.binary("xor", a, number(-1))
        case "abs":
            return out.intrinsic("abs", a, Operand("i1", "false")) if sign == "s" else a
        case "sign":
            capped = out.intrinsic(f"{sign}min", a, number(1))
            return out.intrinsic("smax", capped, number(-1)) if sign == "s" else capped
        case "eq" | "ne":
            return out.compare(f"icmp {code}", a, *rest)
        case "lt" | "le":
            return out.compare(f"icmp {sign}{code}", a, *rest)
        case "min" | "max":
            return out.intrinsic(f"{sign}{code}", a, *rest)
        case "sub_saturated":
            return out.intrinsic("ssub.sat", a, *rest)
        case "ipow":
            return _power(out, dtype, a, *rest)
        case "floordiv" | "mod":
            return _divide(out, dtype, a, *rest)[code == "mod"]
        case "wrap":
            (period,) = rest
            raised = out.select(
                out.compare("icmp slt", a, number(0)), out.binary("add", a, period), a
            )
            is_over = out.compare("icmp sge", raised, period)
            return out.select(is_over, out.binary("sub", raised, period), raised)
        case "shr" if sign == "s":
            return out.binary("ashr", a, out.intrinsic("umin", *rest, number(8 * dtype.size - 1)))
        case "shl" | "shr":
            fits = out.compare("icmp ult", rest[0], number(8 * dtype.size))
            shifted = out.binary("shl" if code == "shl" else "lshr", a, *rest)
            return out.select(fits, shifted, number(0))
    return out.binary(code, a, *rest)


def _power(out: FunctionBuilder, dtype: DType, base: Operand, exponent: Operand) -> Operand:
    """Squares repeatedly, until no lane has a bit of its exponent left."""
    zero, one = literal(0, dtype, base.lanes), literal(1, dtype, base.lanes)
    all_lanes = f"i{8 * dtype.size * (base.lanes or 1)}"

    def step(product: Operand, square: Operand, bits: Operand) -> Sequence[Operand]:
        is_odd = out.compare("icmp ne", out.binary("and", bits, one), zero)
        product = out.select(is_odd, out.binary("mul", product, square), product)
        bits = out.binary("lshr", bits, one)
        again = out.compare(
            "icmp ne", out.convert("bitcast", bits, all_lanes), Operand(all_lanes, "0")
        )
        return again, product, out.binary("mul", square, square), bits

    return out.loop(
        Operand("i1", "true"), [one, base, out.intrinsic("smax", exponent, zero)], step
    )[0]


def _divide(out: FunctionBuilder, dtype: DType, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Returns Python's quotient and remainder, and avoids the traps of x / 0 and MIN / -1."""
    zero, one = literal(0, dtype, a.lanes), literal(1, dtype, a.lanes)
    if dtype.kind == "u":
        divisor = out.intrinsic("umax", b, one)
        quotient = _quotient(out, dtype, a, divisor, b.is_constant)
        return quotient, out.binary("sub", a, out.binary("mul", quotient, divisor))
    trivial = out.compare("icmp ule", out.binary("add", b, one), one)
    divisor = out.select(trivial, one, b)
    truncated = _quotient(out, dtype, a, divisor, b.is_constant)
    quotient = out.select(trivial, out.binary("sub", zero, a), truncated)
    remainder = out.binary("sub", a, out.binary("mul", truncated, divisor))
    signs_differ = out.compare("icmp slt", out.binary("xor", remainder, b), zero)
    rounded_up = out.binary("and", signs_differ, out.compare("icmp ne", remainder, zero))
    return (
        out.binary("sub", quotient, out.select(rounded_up, one, zero)),
        out.binary("add", remainder, out.select(rounded_up, b, zero)),
    )


def _quotient(
    out: FunctionBuilder, dtype: DType, a: Operand, b: Operand, is_constant: bool
) -> Operand:
    """Rounds towards zero. Processors divide vectors of floats, but not of integers.

    A quotient of 32-bit integers is exact in float64, to well beyond its whole part.
    """
    sign = "s" if dtype.kind == "i" else "u"
    if not a.lanes or (is_constant and dtype.size < 8):  # LLVM multiplies instead.
        return out.binary(f"{sign}div", a, b)

    def by_floats(x: Operand, y: Operand) -> Operand:
        doubles = (out.convert(f"{sign}itofp", v, vector("double", a.lanes)) for v in (x, y))
        return out.convert(f"fpto{sign}i", out.binary("fdiv", *doubles), x.type)

    def narrowed() -> list[Operand]:
        x, y = (out.convert("trunc", v, vector("i32", a.lanes)) for v in (a, b))
        quotient = out.binary(f"{sign}div", x, y) if is_constant else by_floats(x, y)
        return [out.convert("sext" if sign == "s" else "zext", quotient, a.type)]

    if dtype.size < 8:
        return by_floats(a, b)
    shift = literal(1 << 30 if sign == "s" else 0, dtype, a.lanes)
    bits = out.binary("or", out.binary("add", a, shift), out.binary("add", b, shift))
    is_wide = out.compare("icmp uge", bits, literal(1 << 31, dtype, a.lanes))
    lanes = out.bits(out(is_wide.type, f"freeze {is_wide}"))
    fits = out.compare("icmp eq", lanes, Operand(lanes.type, "0"))
    return out.branch(fits, narrowed, lambda: [out.binary(f"{sign}div", a, b)], likely=True)[0]


def to_word(out: FunctionBuilder, value: Operand, dtype: DType) -> Operand:
    """Returns a scalar as 64 bits for a report to Python. `sites.decode` undoes this."""
    if dtype.is_float:
        value = out.convert("bitcast", value, f"i{8 * dtype.size}")
    return out.convert("sext" if dtype.kind == "i" else "zext", value, "i64")
