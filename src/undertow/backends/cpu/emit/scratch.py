"""Memory for scratch arrays and tapes: on the stack if small, else a heap block that is reused."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.cpu.emit.memory import Array
from undertow.backends.llvm.prologue import dense_strides
from undertow.backends.llvm.text import V, i64
from undertow.ir.types import DType

_MOST_ON_STACK = 4096  # bytes


def size_in_bytes(out: Frame, shape: Sequence[V], item: int) -> V:
    return out.size([*(out.intrinsic("smax", n, i64(0)) for n in shape), i64(item)])


def allocate(out: Frame, dtype: DType, shape: Sequence[V], lanes: int, zeroed: bool) -> Array:
    """With `lanes`, there is a copy for each."""
    item = dtype.size * max(lanes, 1)
    static = all(n.is_constant for n in shape)
    if static and (count := item * prod(max(0, int(n.text)) for n in shape)) <= _MOST_ON_STACK:
        size, pointer = i64(count), out.alloca(f"[{max(count, 1)} x i8]", align=64)
    else:
        size = size_in_bytes(out, shape, item)
        pointer = out.grow(out.slot(), size, keep=False)
    if zeroed:
        out.call("void", "llvm.memset.p0.i64", pointer, V("i8", "0"), size, V("i1", "false"))
    return Array(dtype, pointer, shape, dense_strides(out, shape), bool(lanes))


class Tape:
    """Its address and capacity are mirrored in variables, which LLVM can keep in registers."""

    def __init__(self, out: Frame, dtype: DType, lanes: int) -> None:
        self._out, self._slot, self._item = out, out.slot(), i64(dtype.size * max(lanes, 1))
        pointer = out.alloca("ptr", V("ptr", "null"))
        self._array = Array(dtype, pointer, (), [i64(1)], bool(lanes), is_tape=True)
        self._capacity, self._length = out.alloca("i64", i64(0)), out.alloca("i64")
        out.store(i64(0), self._length)

    def array(self) -> Array:
        return replace(self._array, pointer=self._out.load("ptr", self._array.pointer))

    def length(self) -> V:
        return self._out.load("i64", self._length)

    def reserve(self, rows: V) -> None:
        out = self._out

        def enlarge() -> None:
            out.store(
                out.grow(self._slot, out.size([rows, self._item]), keep=True), self._array.pointer
            )
            out.store(out.binary("udiv", out.capacity(self._slot), self._item), self._capacity)

        out.store(out.intrinsic("smax", self.length(), rows), self._length)
        fits = out.compare("icmp sle", rows, out.load("i64", self._capacity))
        out.branch(fits, tuple, enlarge, likely=True)
