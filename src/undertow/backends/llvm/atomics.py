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
        found = atomic_swap(out, "", pointer, new, seen)
        return [out.compare("icmp ne", found, seen), found]

    first = out(bits, f"load atomic {bits}, {pointer} monotonic, align {dtype.size}")
    return out.convert("bitcast", out.loop(Operand("i1", "true"), [first], attempt)[0], value.type)


def swapped(out: FunctionBuilder, old: Operand, new: Operand, *expected: Operand) -> Operand:
    """Returns what an exchange, or with `expected` a compare-and-swap, leaves in an element."""
    return out.select(out.compare("icmp eq", old, *expected), new, old) if expected else new


def atomic_swap(
    out: FunctionBuilder, scope: str, pointer: Operand, new: Operand, *expected: Operand
) -> Operand:
    """Exchanges an integer, or with `expected` compares and swaps it. Returns the old one."""
    if not expected:
        return out(new.type, f"atomicrmw xchg {pointer}, {new} {scope} monotonic")
    operands = f"{pointer}, {expected[0]}, {new} {scope} monotonic monotonic"
    pair = out(f"{{{new.type}, i1}}", f"cmpxchg {operands}")
    return out(new.type, f"extractvalue {pair}, 0")
