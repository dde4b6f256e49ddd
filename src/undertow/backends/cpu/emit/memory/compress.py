"""Stores some lanes of a vector side by side. Outside a vector loop there is one lane."""

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.cpu.emit.memory.unmasked import spare_slot
from undertow.backends.llvm.text import Operand, i32, integers, mangled, zero

_REGISTER = 64  # An AVX-512 register has this many bytes.


def count_lanes(out: Frame, mask: Operand) -> Operand:
    count = out.intrinsic("ctpop", out.bits(mask)) if mask.lanes else mask
    return out.convert("zext", count, "i64")


def store_compressed(
    out: Frame, value: Operand, mask: Operand, pointer: Operand, size: int, has_avx512: bool
) -> None:
    """Elements have `size` bytes. Nothing is written beyond those of the lanes in `mask`."""
    if not value.lanes:
        out.store(value, out.select(mask, pointer, spare_slot(out, value.type)), size)
    elif has_avx512 and size >= 4:
        lanes = min(value.lanes, _REGISTER // size)
        for first in range(0, value.lanes, lanes):
            part, taken = (out.shuffle(v, None, range(first, first + lanes)) for v in (value, mask))
            pointer = _store_register(out, part, taken, pointer, size)
    else:
        _store_each(out, value, out.bits(mask), pointer, size)


def _store_register(
    out: Frame, value: Operand, mask: Operand, pointer: Operand, size: int
) -> Operand:
    """Returns the next address. To compress straight into memory is very slow on AMD's Zen 4."""
    name, count = mangled(value.type), count_lanes(out, mask)
    args = value, mask, Operand(value.type, "poison")
    packed = out.call(value.type, f"llvm.experimental.vector.compress.{name}", *args)
    limit = out.splat(out.convert("trunc", count, "i32"), value.lanes)
    head = out.compare("icmp slt", integers(range(value.lanes)), limit)
    out.call("void", f"llvm.masked.store.{name}.p0", packed, pointer, i32(size), head)
    return out.offset(value.element, pointer, count)


def _store_each(out: Frame, value: Operand, bits: Operand, pointer: Operand, size: int) -> None:
    slot, none = out.alloca(value.type, align=64), zero(bits.type)
    out.store(value, slot, 64)

    def store_lowest(bits: Operand, pointer: Operand) -> list[Operand]:
        lane = out.convert("zext", out.intrinsic("cttz", bits, Operand("i1", "true")), "i64")
        out.store(out.load(value.element, out.offset(value.element, slot, lane), 1), pointer, size)
        rest = out.binary("and", bits, out.binary("sub", bits, Operand(bits.type, "1")))
        return [
            out.compare("icmp ne", rest, none),
            rest,
            out.offset(value.element, pointer, i32(1)),
        ]

    out.loop(out.compare("icmp ne", bits, none), [bits, pointer], store_lowest)
