"""Loads, stores and accumulates in SIMD code.

Each moves a row of one or more adjacent components for each lane. The rows of all lanes are one
and the same (uniform), or follow one another (consecutive), or lie anywhere (scattered).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from undertow.backends.cpu.simd import Combine, Register, Simd, Wide, held
from undertow.backends.llvm.atomics import atomic_update
from undertow.backends.llvm.text import (
    V,
    i32,
    i64,
    literal,
    mangled,
    stored_type,
    type_of,
    vector,
    zero,
)
from undertow.ir.scalar import identity
from undertow.ir.types import I64, DType


@dataclass
class Array:
    dtype: DType
    pointer: V
    shape: Sequence[V]
    strides: Sequence[V]  # in elements
    per_lane: bool = False  # each element is followed by its copies for the other lanes


class Access:
    """The rows at `index`, which may leave out trailing axes that hold `width` components."""

    def __init__(
        self, simd: Simd, array: Array, index: Sequence[Register], width: int, exclusive: bool
    ) -> None:
        self.simd, self.out, self.array, self.width = simd, simd.out, array, width
        self.dtype, self.element = array.dtype, stored_type(array.dtype)
        # Lanes that are off may rewrite exclusive memory with what it holds, which needs no mask.
        self.exclusive = exclusive or array.per_lane
        offset: Register = i64(0)
        for i, stride in zip(index, array.strides, strict=False):
            term = simd.compute("mul", I64, [i, stride], I64)
            offset = simd.compute("add", I64, [offset, term], I64)
        if array.per_lane:
            offset = simd.compute("mul", I64, [offset, i64(simd.lanes)], I64)
            offset = simd.compute("add", I64, [offset, simd.ramp(i64(0), 1)], I64)
        self.offset = offset

    def load(self) -> list[Register]:
        if isinstance(self.offset, Wide):
            loaded = self._by_pattern(self.offset, self._load_consecutive, self._gather)
        else:
            loaded = [self._read(self.element, pointer) for pointer in self._row(self.offset)]
        return [held(self._in_register(value)) for value in loaded]

    def store(self, values: Sequence[Register]) -> None:
        simd, offset = self.simd, self.offset
        if not isinstance(offset, Wide):
            for pointer, value in zip(self._row(offset), values, strict=True):
                chosen = simd.at(value, simd.first(simd.mask)) if isinstance(value, Wide) else value
                self._write(self._in_memory(chosen), pointer)
            return
        parts = [self._in_memory(simd.wide(value)) for value in values]
        self._by_pattern(
            offset,
            lambda pointer: self._store_consecutive(self._interleaved(parts), pointer),
            lambda offsets: self._scatter(parts, offsets, None),
        )

    def accumulate(self, values: Sequence[Register], kind: str, combine: Combine) -> None:
        """For threads that do not contend. Lanes may: they take turns, or combine beforehand."""
        simd, offset = self.simd, self.offset
        parts = [simd.wide(value) if simd.lanes else simd.whole(value) for value in values]
        if not isinstance(offset, Wide):
            for pointer, part in zip(self._row(offset), parts, strict=True):
                total = simd.reduce(part, kind, self.dtype, combine) if part.lanes else part
                self._write(combine(self._read(self.element, pointer), total), pointer)
            return

        def consecutive(pointer: V) -> None:
            neutral = literal(identity(kind, self.dtype), self.dtype, simd.lanes)
            new = self._interleaved(
                [simd.or_else(p, neutral) if self.exclusive else p for p in parts]
            )
            with simd.under(None if self.exclusive else simd.mask):
                self._store_consecutive(combine(self._load_masked(pointer), new), pointer)

        self._by_pattern(
            offset, consecutive, lambda offsets: self._scatter(parts, offsets, combine)
        )

    def update_in_turn(
        self, value: Register, kind: str, combine: Combine, atomic: bool
    ) -> Register:
        """An accumulate by one lane after another, which gives each the element's old value."""
        simd, out = self.simd, self.out
        offsets, operands = simd.whole(self.offset), simd.whole(value)

        def stored(old: V, operand: V) -> V:
            return self._in_memory(combine(self._in_register(old), self._in_register(operand)))

        def turn(lane: V, olds: V) -> list[V]:
            pointer = self.pointer(out.extract(offsets, lane))
            operand = self._in_memory(out.extract(operands, lane))
            if atomic:
                old = atomic_update(out, kind, self.dtype, pointer, operand, stored)
            else:
                old = self._read(self.element, pointer)
                self._write(stored(old, operand), pointer)
            return [out(olds.type, f"insertelement {olds}, {old}, {lane}") if olds.lanes else old]

        (olds,) = simd.each_lane([zero(vector(self.element, simd.lanes))], turn)
        return held(self._in_register(olds))

    def _by_pattern(
        self,
        offset: Wide,
        consecutive: Callable[[V], Sequence[V] | None],
        scattered: Callable[[V], Sequence[V] | None],
    ) -> Sequence[V]:
        base = offset.base
        if base is None or offset.step != self.width:
            return scattered(offset.build()) or ()
        if offset.when is None:
            return consecutive(self.pointer(base)) or ()
        fast, slow = lambda: consecutive(self.pointer(base)), lambda: scattered(offset.build())
        return self.out.branch(offset.when, fast, slow)

    def pointer(self, offset: V) -> V:
        return self.out.offset(self.element, self.array.pointer, offset)

    def _row(self, offset: V) -> list[V]:
        first = self.pointer(offset)
        return [self.out.offset(self.element, first, i64(k)) for k in range(self.width)]

    def _read(self, type: str, pointer: V) -> V:
        return self.out.load(type, pointer, self.dtype.size)

    def _write(self, value: V, pointer: V) -> None:
        self.out.store(value, pointer, self.dtype.size)

    def _in_memory(self, value: V) -> V:
        return self.out.convert("zext", value, stored_type(self.dtype, value.lanes))

    def _in_register(self, value: V) -> V:
        if value.element == type_of(self.dtype):
            return value
        return self.out.compare("icmp ne", value, zero(value.type))

    def _interleaved(self, parts: Sequence[V]) -> V:
        lanes = self.simd.lanes
        if len(parts) == 1:
            return parts[0]
        order = [k * lanes + lane for lane in range(lanes) for k in range(self.width)]
        return self.out.shuffle(self.simd.concatenate(parts), None, order)

    def _components(self, rows: V) -> list[V]:
        if self.width == 1:
            return [rows]
        total = self.simd.lanes * self.width
        return [
            self.out.shuffle(rows, None, range(k, total, self.width)) for k in range(self.width)
        ]

    def _row_mask(self, mask: V) -> V:
        lanes = [lane for lane in range(mask.lanes) for _ in range(self.width)]
        return self.out.shuffle(mask, None, lanes) if self.width > 1 else mask

    def _load_masked(self, pointer: V) -> V:
        simd, out = self.simd, self.out
        type, mask = vector(self.element, simd.lanes * self.width), simd.mask
        if mask is None or self.exclusive:
            return self._read(type, pointer)

        def masked() -> list[V]:
            args = pointer, i32(self.dtype.size), self._row_mask(mask), zero(type)
            return [out.call(type, f"llvm.masked.load.{mangled(type)}.p0", *args)]

        if self.width == 1 and self.dtype.size >= 4:
            return masked()[0]
        return out.branch(simd.all(mask), lambda: [self._read(type, pointer)], masked)[0]

    def _load_consecutive(self, pointer: V) -> list[V]:
        return self._components(self._load_masked(pointer))

    def _store_consecutive(self, value: V, pointer: V) -> None:
        simd, out, mask = self.simd, self.out, self.simd.mask
        if mask is None:
            self._write(value, pointer)
        elif self.exclusive:
            self._write(out.select(mask, value, self._read(value.type, pointer)), pointer)
        else:  # a masked store is slow on many processors, even with every lane on

            def masked() -> None:
                args = value, pointer, i32(self.dtype.size), self._row_mask(mask)
                out.call("void", f"llvm.masked.store.{mangled(value.type)}.p0", *args)

            out.branch(simd.all(mask), lambda: self._write(value, pointer), masked)

    def _lane_pointers(self, pointers: V) -> list[V]:
        """They pass through memory, since a load is cheaper than moving a lane to a register."""
        out, slot = self.out, self.out.alloca(pointers.type, align=64)
        out.do(f"store volatile {pointers}, {slot}, align 64")
        places = (out.offset("ptr", slot, i64(lane)) for lane in range(self.simd.lanes))
        return [out("ptr", f"load volatile ptr, {place}, align 8") for place in places]

    def _gather(self, offsets: V) -> list[V]:
        simd = self.simd
        pointers = self.pointer(simd.or_else(offsets, zero(offsets.type)))
        if self.width > 1:
            row = vector(self.element, self.width)
            rows = [self._read(row, pointer) for pointer in self._lane_pointers(pointers)]
            return self._components(simd.concatenate(rows))
        type, on = vector(self.element, simd.lanes), V(vector("i1", simd.lanes), "splat (i1 true)")
        name = f"llvm.masked.gather.{mangled(type)}.{mangled(pointers.type)}"
        return [self.out.call(type, name, pointers, i32(self.dtype.size), on, zero(type))]

    def _scatter(self, parts: Sequence[V], offsets: V, combine: Combine | None) -> None:
        simd, out = self.simd, self.out
        pointers = self.pointer(offsets)
        if simd.mask:  # lanes that are off write to a dummy, which spares a branch for each
            row = vector(self.element, self.width)
            pointers = simd.or_else(pointers, simd.wide(out.alloca(row, zero(row))))
        rows = self._interleaved(parts)
        for lane, pointer in enumerate(self._lane_pointers(pointers)):
            if self.width == 1:
                value = out.extract(rows, i32(lane))
            else:
                value = out.shuffle(rows, None, range(lane * self.width, (lane + 1) * self.width))
            self._write(
                combine(self._read(value.type, pointer), value) if combine else value, pointer
            )
