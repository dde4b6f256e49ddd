"""Masked loads and stores of consecutive elements, for processors that have none, such as ARM's.

LLVM would branch on each lane, which is slow if the mask is irregular. Here a disabled lane
accesses a spare slot on the stack instead.
"""

from collections.abc import Iterator

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm.text import Operand, i32, i64, zero


def load_lanes(out: Frame, type: str, pointer: Operand, mask: Operand, size: int) -> Operand:
    """Returns a vector of this type, whose disabled lanes are zero."""
    result = zero(type)
    for lane, place in enumerate(_places(out, result.element, pointer, mask)):
        element = out.load(result.element, place, size)
        result = out(type, f"insertelement {result}, {element}, {i32(lane)}")
    return out.select(mask, result, zero(type))


def store_lanes(out: Frame, value: Operand, pointer: Operand, mask: Operand, size: int) -> None:
    for lane, place in enumerate(_places(out, value.element, pointer, mask)):
        out.store(out.extract(value, i32(lane)), place, size)


def spare_slot(out: Frame, type: str) -> Operand:
    """Hiding the slot's address keeps LLVM from making branches of the selections again."""
    slot = out.alloca(type)
    return out("ptr", f'call ptr asm "", "=r,0"({slot}) nounwind willreturn memory(none)')


def _places(out: Frame, element: str, pointer: Operand, mask: Operand) -> Iterator[Operand]:
    spare = spare_slot(out, f"[{mask.lanes} x {element}]")
    for lane in range(mask.lanes):
        yield out.offset(
            element, out.select(out.extract(mask, i32(lane)), pointer, spare), i64(lane)
        )
