"""Atomic updates in LLVM."""

from collections.abc import Callable, Sequence

from undertow.backends.llvm.text import Body, V
from undertow.ir.types import DType


def atomic_update(
    out: Body, kind: str, dtype: DType, pointer: V, value: V, combine: Callable[[V, V], V]
) -> V:
    """Combines `value` into memory, and returns what was there. Both are in their stored type."""
    if not dtype.is_float and kind != "mul" and (kind, dtype.kind) != ("add", "b"):
        opcode = kind if kind == "add" or dtype.kind == "i" else f"u{kind}"
        return out(value.type, f"atomicrmw {opcode} {pointer}, {value} monotonic")
    bits = f"i{8 * dtype.size}"  # bits are compared, not values, so that a NaN ends the loop

    def attempt(seen: V) -> Sequence[V]:
        new = out.convert("bitcast", combine(out.convert("bitcast", seen, value.type), value), bits)
        pair = out(f"{{{bits}, i1}}", f"cmpxchg {pointer}, {seen}, {new} monotonic monotonic")
        found = out(bits, f"extractvalue {pair}, 0")
        return [out.compare("icmp ne", found, seen), found]

    first = out(bits, f"load atomic {bits}, {pointer} monotonic, align {dtype.size}")
    return out.convert("bitcast", out.loop(V("i1", "true"), [first], attempt)[0], value.type)
