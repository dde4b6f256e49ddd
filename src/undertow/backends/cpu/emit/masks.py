"""Masks on an x86 without mask registers.

There a mask is the sign bits of a vector as wide as the data. LLVM instead packs one into bytes
whenever it is combined with another or passes a join, and unpacks it for each use. So masks are
combined and carried as integer vectors, whose origin is hidden from LLVM, and a vector of `i1` is
only ever a test of their signs.
"""

from collections.abc import Callable, Sequence

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import Arm, Module, V, vector, zero

_BITS = 256


def frame_for(module: Module, header: str, machine: Machine) -> Frame:
    is_avx2 = machine.vector_bits == _BITS and "+avx2" in machine.features.split(",")
    return (_SignMasks if is_avx2 else Frame)(module, header, machine)


def _is_mask(value: V) -> bool:
    return value.element == "i1" and value.lanes >= 4


class _SignMasks(Frame):
    has_blocks = True

    def __init__(self, module: Module, header: str, machine: Machine) -> None:
        super().__init__(module, header, machine)
        self._signs: dict[V, V] = {}  # the vector that a mask tests
        self._from_doubles: set[V] = set()

    def compare(self, predicate: str, a: V, b: V) -> V:
        mask = super().compare(predicate, a, b)
        if a.element == "double":
            self._from_doubles.add(mask)
        return mask

    def _element(self, *masks: V) -> str:
        is_wide = masks[0].lanes == 4 or self._from_doubles.issuperset(masks)
        return "i64" if is_wide else "i32"

    def _registers(self, value: V) -> list[V]:
        lanes = _BITS // (32 if value.element == "float" else int(value.element[1:]))
        return [
            self.shuffle(value, None, range(k, k + lanes)) for k in range(0, value.lanes, lanes)
        ]

    def _widened(self, mask: V, element: str) -> V:
        known = self._signs.get(mask)
        if known and known.element == element:
            return known
        signs = self.convert("sext", mask, vector(element, mask.lanes))
        return self.opaque(signs) if not mask.is_constant else signs

    def opaque(self, value: V) -> V:
        return self.concatenate(
            [
                self(part.type, f'call {part.type} asm "", "=x,0"({part}) {_PURE}')
                for part in self._registers(value)
            ]
        )

    def _tested(self, signs: V) -> V:
        mask = self.compare("icmp slt", signs, zero(signs.type))
        self._signs[mask] = signs
        if signs.element == "i64":
            self._from_doubles.add(mask)
        return mask

    def binary(self, opcode: str, a: V, b: V) -> V:
        if opcode not in ("and", "or", "xor") or not _is_mask(a):
            return super().binary(opcode, a, b)
        if opcode == "xor" and b.is_constant and a not in self._signs:
            return super().binary(opcode, a, b)  # LLVM turns the comparison round
        element = self._element(a, *[b] * (not b.is_constant))
        operands = self._widened(a, element), self._widened(b, element)
        return self._tested(super().binary(opcode, *operands))

    def across(self, opcode: str, mask: V) -> V:
        if not _is_mask(mask):
            return super().across(opcode, mask)
        total, *rest = self._registers(self._widened(mask, self._element(mask)))
        for part in rest:
            total = self.binary(opcode, total, part)
        return super().across(opcode, self.compare("icmp slt", total, zero(total.type)))

    def _carried(self, values: Sequence[V]) -> list[V]:
        return [
            self._widened(v, "i64" if v.lanes == 4 else "i32") if _is_mask(v) else v for v in values
        ]

    def _restored(self, values: Sequence[V], like: Sequence[V]) -> list[V]:
        return [
            self._tested(v) if _is_mask(old) else v for v, old in zip(values, like, strict=True)
        ]

    def branch(
        self, condition: V, then: Arm, otherwise: Arm = tuple, likely: bool = False
    ) -> list[V]:
        given: list[V] = []

        def carrying(arm: Arm) -> Sequence[V]:
            given[:] = arm() or ()
            return self._carried(given)

        merged = super().branch(
            condition, lambda: carrying(then), lambda: carrying(otherwise), likely
        )
        return self._restored(merged, given)

    def loop(
        self, enter: V, inits: Sequence[V], body: Callable[..., Sequence[V]], unroll: bool = False
    ) -> list[V]:
        def iteration(*state: V) -> Sequence[V]:
            return self._carried(body(*self._restored(state, inits)))

        return self._restored(super().loop(enter, self._carried(inits), iteration, unroll), inits)


_PURE = "nounwind willreturn memory(none)"
