"""Atomic updates in LLVM."""

from collections.abc import Callable, Sequence

from undertow.backends.llvm.text import FunctionBuilder, Operand
from undertow.ir.types import DType


def atomic_update(
    out: FunctionBuilder,
    kind: str,
    dtype: DType,
    pointer: Operand,
    value: Operand,
    combine: Callable[[Operand, Operand], Operand],
) -> Operand:
    """Combines `value` into memory and returns the old element. Both have their stored type."""
    if not dtype.is_float and kind != "mul" and (kind, dtype.kind) != ("add", "b"):
        opcode = kind if kind == "add" or dtype.kind == "i" else f"u{kind}"
        return out(value.type, f"atomicrmw {opcode} {pointer}, {value} monotonic")
    bits = f"i{8 * dtype.size}"  # Comparing bits instead of values lets a NaN end the loop.

    def attempt(seen: Operand) -> Sequence[Operand]:
        new = out.convert("bitcast", combine(out.convert("bitcast", seen, value.type), value), bits)
        pair = out(f"{{{bits}, i1}}", f"cmpxchg {pointer}, {seen}, {new} monotonic monotonic")
        found = out(bits, f"extractvalue {pair}, 0")
        return [out.compare("icmp ne", found, seen), found]

    first = out(bits, f"load atomic {bits}, {pointer} monotonic, align {dtype.size}")
    return out.convert("bitcast", out.loop(Operand("i1", "true"), [first], attempt)[0], value.type)
