"""Allocates scratch arrays and tapes: on the stack if small, or else in a reused heap block."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.cpu.emit.memory.access import Array
from undertow.backends.llvm.prologue import dense_strides
from undertow.backends.llvm.text import Operand, i64
from undertow.ir.types import DType

_MOST_ON_STACK = 4096  # An array of more bytes goes on the heap.


def size_in_bytes(out: Frame, shape: Sequence[Operand], item_size: int) -> Operand:
    return out.checked_product([*(out.intrinsic("smax", n, i64(0)) for n in shape), i64(item_size)])


def allocate(out: Frame, dtype: DType, shape: Sequence[Operand], lanes: int, zeroed: bool) -> Array:
    """Allocates a scratch array. If `lanes` is not 0, each lane gets a copy."""
    item_size = dtype.size * max(lanes, 1)
    static = all(n.is_constant for n in shape)
    if static and (count := item_size * prod(max(0, int(n.text)) for n in shape)) <= _MOST_ON_STACK:
        size, pointer = i64(count), out.alloca(f"[{max(count, 1)} x i8]", align=64)
    else:
        size = size_in_bytes(out, shape, item_size)
        pointer = out.grow(out.slot(), size, keep=False)
    if zeroed:
        out.call(
            "void", "llvm.memset.p0.i64", pointer, Operand("i8", "0"), size, Operand("i1", "false")
        )
    return Array(dtype, pointer, shape, dense_strides(out, shape), bool(lanes))


class Tape:
    """A growable array, whose address and capacity LLVM can keep in registers."""

    def __init__(self, out: Frame, dtype: DType, lanes: int) -> None:
        self._out, self._slot, self._item_size = out, out.slot(), i64(dtype.size * max(lanes, 1))
        pointer = out.alloca("ptr", Operand("ptr", "null"))
        self._array = Array(dtype, pointer, (), [i64(1)], bool(lanes), is_tape=True)
        self._capacity, self._length = out.alloca("i64", i64(0)), out.alloca("i64")
        out.store(i64(0), self._length)

    def array(self) -> Array:
        return replace(self._array, pointer=self._out.load("ptr", self._array.pointer))

    def length(self) -> Operand:
        return self._out.load("i64", self._length)

    def reserve(self, rows: Operand) -> None:
        out = self._out

        def enlarge() -> None:
            size = out.checked_product([rows, self._item_size])
            out.store(out.grow(self._slot, size, keep=True), self._array.pointer)
            out.store(out.binary("udiv", out.capacity(self._slot), self._item_size), self._capacity)

        out.store(out.intrinsic("smax", self.length(), rows), self._length)
        fits = out.compare("icmp sle", rows, out.load("i64", self._capacity))
        out.branch(fits, tuple, enlarge, likely=True)
