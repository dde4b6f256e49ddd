"""Emits an atomic update as one instruction if the device has it, or by compare-and-swap."""

from collections.abc import Callable, Sequence

from undertow.backends.llvm.atomics import atomic_swap, swapped
from undertow.backends.llvm.text import FunctionBuilder, Operand, i32, i64, literal
from undertow.ir.types import BF16, F32, DType

# `atom.add.f32` flushes subnormal operands and results to zero. Neither matters for a term of at
# least this size: a subnormal operand is lost in the rounding, and the sum is 0 or a normal number.
_LEAST_NATIVE_F32 = 2.0**-100


class Atomics:
    def __init__(self, out: FunctionBuilder, scope: str, has_add: Callable[[DType], bool]) -> None:
        self.out, self.scope, self.has_add = out, scope, has_add

    def read(self, type: str, pointer: Operand) -> Operand:
        order = f"{self.scope} monotonic, align {int(type[1:]) // 8}"
        return self.out(type, f"load atomic {type}, {pointer} {order}")

    def swap(self, dtype: DType, pointer: Operand, *operands: Operand) -> Operand:
        """Does what `atomic_swap` does, for an integer of any width."""
        if dtype.size >= 4:
            return atomic_swap(self.out, self.scope, pointer, *operands)
        return self._swap_loop(
            dtype, pointer, operands[0].type, lambda old: swapped(self.out, old, *operands)
        )

    def update(
        self,
        kind: str,
        dtype: DType,
        pointer: Operand,
        value: Operand,
        updated: Callable[[Operand], Operand],
    ) -> Operand:
        """Replaces an element by `updated(old)`. It returns the old one only for integers."""
        out = self.out
        if dtype.is_integer and dtype.size >= 4 and kind != "mul":
            return self._native(
                kind if kind == "add" or dtype.kind == "i" else f"u{kind}", pointer, value
            )
        if not (dtype.is_float and kind == "add" and self.has_add(dtype)):
            return self._swap_loop(dtype, pointer, value.type, updated)
        if dtype.is_half:
            half = "bfloat" if dtype is BF16 else "half"
            return self._native("fadd", pointer, out.convert("bitcast", value, half))
        if dtype is not F32:
            return self._native("fadd", pointer, value)

        def native() -> None:
            self._native("fadd", pointer, value)

        def exact() -> None:
            self._swap_loop(dtype, pointer, value.type, updated)

        def tiny() -> None:
            out.branch(out.compare("fcmp oeq", value, literal(0, F32)), tuple, exact, likely=True)

        size, least = out.intrinsic("fabs", value), literal(_LEAST_NATIVE_F32, F32)
        out.branch(out.compare("fcmp uge", size, least), native, tiny, likely=True)
        return value

    def _native(self, opcode: str, pointer: Operand, value: Operand) -> Operand:
        return self.out(value.type, f"atomicrmw {opcode} {pointer}, {value} {self.scope} monotonic")

    def _swap_loop(
        self, dtype: DType, pointer: Operand, type: str, updated: Callable[[Operand], Operand]
    ) -> Operand:
        """Updates by compare-and-swap, on the enclosing word if the type is narrow.

        It compares bits, so a NaN ends the loop too.
        """
        out, bits = self.out, f"i{8 * dtype.size}"
        word, shift = "i64" if dtype.size == 8 else "i32", None
        if dtype.size < 4:
            byte = out.binary("and", out.convert("ptrtoint", pointer, "i64"), i64(3))
            pointer = out.offset("i8", pointer, out.binary("sub", i64(0), byte))
            shift = out.binary("shl", out.convert("trunc", byte, "i32"), i32(3))

        def element(seen: Operand) -> Operand:
            return out.convert("trunc", out.binary("lshr", seen, shift), bits) if shift else seen

        def attempt(seen: Operand) -> Sequence[Operand]:
            old = element(seen)
            new = out.convert("bitcast", updated(out.convert("bitcast", old, type)), bits)
            change = out.convert("zext", out.binary("xor", old, new), word)
            wanted = out.binary("xor", seen, out.binary("shl", change, shift) if shift else change)
            # Most operands of a minimum or maximum change nothing, and need no write.
            (found,) = out.branch(
                out.compare("icmp eq", old, new),
                lambda: [seen],
                lambda: [atomic_swap(out, self.scope, pointer, wanted, seen)],
            )
            return [out.compare("icmp ne", found, seen), found]

        (last,) = out.loop(Operand("i1", "true"), [self.read(word, pointer)], attempt)
        return out.convert("bitcast", element(last), type)
