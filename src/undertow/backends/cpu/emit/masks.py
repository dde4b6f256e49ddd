"""Represents masks on an x86 processor that has no mask registers.

On such a processor, a mask is the sign bits of a vector as wide as the data. LLVM instead packs a
mask into bytes whenever it is combined with another or crosses a join, and unpacks it for each use.
So masks are combined and carried here as integer vectors whose origin is hidden from LLVM, and a
vector of `i1` is only ever a test of their signs.
"""

from collections.abc import Callable, Sequence

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import Arm, Module, Operand, vector, zero

_BITS = 256
_PURE = "nounwind willreturn memory(none)"


def frame_for(module: Module, header: str, machine: Machine) -> Frame:
    is_avx2 = machine.vector_bits == _BITS and "+avx2" in machine.features.split(",")
    return (_SignMasks if is_avx2 else Frame)(module, header, machine)


def _is_mask(value: Operand) -> bool:
    return value.element == "i1" and value.lanes >= 4


class _SignMasks(Frame):
    shuffles_by_blocks = True

    def __init__(self, module: Module, header: str, machine: Machine) -> None:
        super().__init__(module, header, machine)
        # This gives the integer vector that each mask tests.
        self._signs: dict[Operand, Operand] = {}
        self._from_doubles: set[Operand] = set()

    def compare(self, predicate: str, a: Operand, b: Operand) -> Operand:
        mask = super().compare(predicate, a, b)
        if a.element == "double":
            self._from_doubles.add(mask)
        return mask

    def _element(self, *masks: Operand) -> str:
        is_wide = masks[0].lanes == 4 or self._from_doubles.issuperset(masks)
        return "i64" if is_wide else "i32"

    def _registers(self, value: Operand) -> list[Operand]:
        lanes = _BITS // (32 if value.element == "float" else int(value.element[1:]))
        return [
            self.shuffle(value, None, range(k, k + lanes)) for k in range(0, value.lanes, lanes)
        ]

    def _widened(self, mask: Operand, element: str) -> Operand:
        known = self._signs.get(mask)
        if known and known.element == element:
            return known
        signs = self.convert("sext", mask, vector(element, mask.lanes))
        return self.opaque(signs) if not mask.is_constant else signs

    def opaque(self, value: Operand) -> Operand:
        return self.concatenate(
            [
                self(part.type, f'call {part.type} asm "", "=x,0"({part}) {_PURE}')
                for part in self._registers(value)
            ]
        )

    def _tested(self, signs: Operand) -> Operand:
        mask = self.compare("icmp slt", signs, zero(signs.type))
        self._signs[mask] = signs
        if signs.element == "i64":
            self._from_doubles.add(mask)
        return mask

    def binary(self, opcode: str, a: Operand, b: Operand) -> Operand:
        if opcode not in ("and", "or", "xor") or not _is_mask(a):
            return super().binary(opcode, a, b)
        if opcode == "xor" and b.is_constant and a not in self._signs:
            return super().binary(opcode, a, b)  # LLVM inverts the comparison instead.
        element = self._element(a) if b.is_constant else self._element(a, b)
        operands = self._widened(a, element), self._widened(b, element)
        return self._tested(super().binary(opcode, *operands))

    def reduce_mask(self, opcode: str, mask: Operand) -> Operand:
        if not _is_mask(mask):
            return super().reduce_mask(opcode, mask)
        total, *rest = self._registers(self._widened(mask, self._element(mask)))
        for part in rest:
            total = self.binary(opcode, total, part)
        return super().reduce_mask(opcode, self.compare("icmp slt", total, zero(total.type)))

    def _carried(self, values: Sequence[Operand]) -> list[Operand]:
        return [
            self._widened(v, "i64" if v.lanes == 4 else "i32") if _is_mask(v) else v for v in values
        ]

    def _restored(self, values: Sequence[Operand], like: Sequence[Operand]) -> list[Operand]:
        return [
            self._tested(v) if _is_mask(old) else v for v, old in zip(values, like, strict=True)
        ]

    def branch(
        self, condition: Operand, then: Arm, otherwise: Arm = tuple, likely: bool = False
    ) -> list[Operand]:
        originals: list[Operand] = []

        def carrying(arm: Arm) -> Sequence[Operand]:
            originals[:] = arm() or ()
            return self._carried(originals)

        merged = super().branch(
            condition, lambda: carrying(then), lambda: carrying(otherwise), likely
        )
        return self._restored(merged, originals)

    def loop(
        self,
        enter: Operand,
        inits: Sequence[Operand],
        body: Callable[..., Sequence[Operand]],
        unroll: bool = False,
    ) -> list[Operand]:
        def iteration(*state: Operand) -> Sequence[Operand]:
            return self._carried(body(*self._restored(state, inits)))

        return self._restored(super().loop(enter, self._carried(inits), iteration, unroll), inits)
