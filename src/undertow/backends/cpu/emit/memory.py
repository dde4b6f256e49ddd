"""Loads, stores and accumulates in SIMD code.

Each moves a row of one or more adjacent components for each lane. The rows of all lanes are one
and the same (uniform), or follow one another (consecutive), or lie anywhere (scattered).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.cpu.emit.gather_scatter import gather, scatter, spilled
from undertow.backends.cpu.emit.shuffles import components, interleaved
from undertow.backends.cpu.emit.simd import Combine, Register, Simd, Wide, held
from undertow.backends.cpu.layout.caches import DISTANCE, LINE
from undertow.backends.llvm.arithmetic import arithmetic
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
    is_tape: bool = False  # each element is written once
    is_far: bool = False  # from the caches
    descriptor: V | None = None  # See `calls`.


def prefetch(out: Frame, pointer: V, distance: int, nbytes: int) -> None:
    hint = i32(0), i32(3), i32(1)  # data to read and keep
    for ahead in range(distance, distance + nbytes, LINE):
        out.call("void", "llvm.prefetch.p0", out.offset("i8", pointer, i64(ahead)), *hint)


class Place:
    """The rows at `index`, which may leave out trailing axes that hold `width` components."""

    def __init__(self, simd: Simd, array: Array, index: Sequence[Register], width: int) -> None:
        self.simd, self.out, self.array, self.width = simd, simd.out, array, width
        self.dtype, self.element = array.dtype, stored_type(array.dtype)
        # Lanes that are off may rewrite exclusive memory with what it holds, which needs no mask.
        self.exclusive = array.per_lane
        offset: Register = i64(0)
        for i, stride in zip(index, array.strides, strict=False):
            term = simd.compute("mul", I64, [i, stride], I64)
            offset = simd.compute("add", I64, [offset, term], I64)
        if array.per_lane:
            offset = simd.compute("mul", I64, [offset, i64(simd.lanes)], I64)
            offset = simd.compute("add", I64, [offset, simd.ramp(i64(0), 1)], I64)
        self.offset, self.streams = offset, False
        self._is_in_step = not any(isinstance(i, Wide) for i in index)
        self._pick = self._picked(index)

    def _picked(self, index: Sequence[Register]) -> tuple[V, V, V] | None:
        """If one index from memory is all that varies: it, its stride, and the other terms."""
        terms = list(zip(index, self.array.strides, strict=False))
        varying = [(i.source, stride) for i, stride in terms if isinstance(i, Wide)]
        if self.array.per_lane or len(varying) != 1 or not (source := varying[0][0]):
            return None
        out, rest = self.out, i64(0)
        for i, stride in terms:
            if not isinstance(i, Wide):
                rest = out.binary("add", rest, out.binary("mul", i, stride))
        return source, varying[0][1], rest

    def first(self, component: int) -> V | None:
        """The first lane's element, if that can be loaded by itself."""
        offset = self.offset
        if self.simd.mask or not isinstance(offset, Wide) or offset.base is None or offset.when:
            return None
        return self._read(self.element, self._row(offset.base)[component])

    def load(self) -> list[Register]:
        if isinstance(self.offset, Wide):
            loaded = self._by_pattern(self.offset, self._load_consecutive, self._gather)
        else:
            loaded = [self._read(self.element, pointer) for pointer in self._row(self.offset)]
        return [held(self._in_register(value)) for value in loaded]

    def store(self, values: Sequence[Register], streams: bool) -> None:
        simd, offset, self.streams = self.simd, self.offset, streams
        if not isinstance(offset, Wide):
            for pointer, value in zip(self._row(offset), values, strict=True):
                chosen = simd.at(value, simd.first(simd.mask)) if isinstance(value, Wide) else value
                self._write(self._in_memory(chosen), pointer)
            return
        parts = [self._in_memory(simd.wide(value)) for value in values]
        self._by_pattern(
            offset,
            lambda pointer: self._store_consecutive(parts, pointer, None),
            lambda offsets: self._scatter(parts, offsets, None),
        )

    def accumulate(
        self, values: Sequence[Register], kind: str, combine: Combine, is_negated: bool = False
    ) -> None:
        """For threads that do not contend. Lanes may: they take turns, or combine beforehand."""
        simd, offset = self.simd, self.offset
        parts = [simd.wide(value) if simd.lanes else simd.whole(value) for value in values]

        def update(old: V, part: V) -> V:
            if is_negated:
                part = arithmetic(self.out, "neg", self.dtype, [part], self.dtype)
            return combine(old, part)

        if not isinstance(offset, Wide):
            for pointer, part in zip(self._row(offset), parts, strict=True):
                total = simd.reduce(part, kind, self.dtype, combine) if part.lanes else part
                self._write(update(self._read(self.element, pointer), total), pointer)
            return

        def consecutive(pointer: V) -> None:
            neutral = literal(identity(kind, self.dtype), self.dtype, simd.lanes)
            new = [simd.or_else(p, neutral) if self.exclusive else p for p in parts]
            with simd.under(None if self.exclusive else simd.mask):
                self._store_consecutive(new, pointer, update)

        self._by_pattern(offset, consecutive, lambda offsets: self._scatter(parts, offsets, update))

    def accumulate_by_lane(self, value: Register, kind: str, combine: Combine, count: int) -> None:
        """Lane `k` accumulates into the element `k % count` after the one at the index."""
        simd = self.simd
        folded = simd.fold(simd.wide(value), kind, self.dtype, combine, count)
        pointer = self.pointer(simd.whole(self.offset))
        self._write(combine(self._read(folded.type, pointer), folded), pointer)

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
        scattered: Callable[[Wide], Sequence[V] | None],
    ) -> Sequence[V]:
        base = offset.base
        if base is None or offset.step != self.width:
            return scattered(offset) or ()
        if offset.when is None:
            return consecutive(self.pointer(base)) or ()
        fast, slow = lambda: consecutive(self.pointer(base)), lambda: scattered(offset)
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

    def _each_piece(
        self, pointer: V, body: Callable[[int, V, V | None], V | None], tests: bool
    ) -> list[V]:
        """Calls `body(k, pointer, mask)` for each vector of consecutive rows.

        With `tests`, masks are skipped if every lane is on.
        """
        simd, out, lanes = self.simd, self.out, self.simd.lanes

        def pieces(mask: V | None) -> list[V]:
            results = []
            for k in range(self.width):
                owners = [(k * lanes + n) // self.width for n in range(lanes)]
                on = out.shuffle(mask, None, owners) if mask and self.width > 1 else mask
                results.append(body(k, out.offset(self.element, pointer, i64(k * lanes)), on))
            return [result for result in results if result]

        if simd.mask and tests:
            return out.branch(simd.all(simd.mask), lambda: pieces(None), lambda: pieces(simd.mask))
        return pieces(simd.mask)

    def _read_piece(self, pointer: V, mask: V | None) -> V:
        type = vector(self.element, self.simd.lanes)
        if self.array.is_far:
            prefetch(self.out, pointer, DISTANCE, self.simd.lanes * self.dtype.size)
        if mask is None or self.exclusive:
            return self._read(type, pointer)
        args = pointer, i32(self.dtype.size), mask, zero(type)
        loaded = self.out.call(type, f"llvm.masked.load.{mangled(type)}.p0", *args)
        # LLVM 22's InstCombine folds a select on the same mask into the load, and in doing so moves
        # the load down to the select, past any stores. It does not look through a freeze.
        return self.out(type, f"freeze {loaded}")

    def _write_piece(self, value: V, pointer: V, mask: V | None) -> None:
        if mask is None and self.streams:
            self._stream(value, pointer)
        elif mask is None or (self.exclusive and self.array.is_tape and self._is_in_step):
            self._write(value, pointer)
        elif self.exclusive:
            # Without the freeze, LLVM makes a masked store of this.
            old = self.out(value.type, f"freeze {self._read(value.type, pointer)}")
            self._write(self.out.select(mask, value, old), pointer)
        elif self.out.has_blocks and self.simd.head and self.simd.head[0] is mask:
            self._write_head(value, pointer, mask, self.simd.head[1])
        else:
            self._write_masked(value, pointer, mask)

    def _write_masked(self, value: V, pointer: V, mask: V) -> None:
        args = value, pointer, i32(self.dtype.size), mask
        self.out.call("void", f"llvm.masked.store.{mangled(value.type)}.p0", *args)

    def _write_head(self, value: V, pointer: V, mask: V, count: V) -> None:
        """The first `count` lanes, as two plain stores that overlap: AMD's masked ones are slow."""
        out, half = self.out, value.lanes // 2
        if half * self.dtype.size < 16:
            self._write_masked(value, pointer, mask)
            return
        low = out.shuffle(value, None, range(half))

        def overlapping() -> None:
            slot, shift = out.alloca(value.type, align=64), out.binary("sub", count, i32(half))
            out.store(value, slot, 64)
            self._write(low, pointer)
            high = self._read(low.type, out.offset(self.element, slot, shift))
            self._write(high, out.offset(self.element, pointer, shift))

        def shorter() -> None:
            self._write_head(low, pointer, out.shuffle(mask, None, range(half)), count)

        out.branch(out.compare("icmp sge", count, i32(half)), overlapping, shorter)

    def _stream(self, value: V, pointer: V) -> None:
        """Only an aligned store can bypass the caches."""
        out, align = self.out, min(LINE, value.lanes * self.dtype.size)
        excess = out.binary("and", out.convert("ptrtoint", pointer, "i64"), i64(align - 1))
        out.needs_fence = True
        out.branch(
            out.compare("icmp eq", excess, i64(0)),
            lambda: out.do(f"store {value}, {pointer}, align {align}, !nontemporal !{{i32 1}}"),
            lambda: self._write(value, pointer),
        )

    def _load_consecutive(self, pointer: V) -> list[V]:
        tests = not self.exclusive and (self.width > 1 or self.dtype.size < 4)
        pieces = self._each_piece(pointer, lambda _, at, mask: self._read_piece(at, mask), tests)
        return components(self.out, pieces)

    def _store_consecutive(self, parts: Sequence[V], pointer: V, combine: Combine | None) -> None:
        pieces = interleaved(self.out, parts)

        def write(k: int, at: V, mask: V | None) -> None:
            value = combine(self._read_piece(at, mask), pieces[k]) if combine else pieces[k]
            self._write_piece(value, at, mask)

        # A masked store is slow on many processors, even with every lane on.
        self._each_piece(pointer, write, tests=not self.exclusive)

    def _pointers(self, offsets: Wide, unused: V | None) -> Iterator[V]:
        """Of each lane's row, made as it is needed. Lanes that are off get `unused`, or any row."""
        simd, out, lanes = self.simd, self.out, range(self.simd.lanes)
        if self._pick is None or (unused and simd.mask):
            pointers = self.pointer(offsets.build())
            fallback = simd.wide(unused or self.array.pointer)
            return spilled(out, simd.or_else(pointers, fallback), "ptr", lanes)
        index, stride, rest = self._pick
        index = simd.or_else(index, zero(index.type))
        return (
            self.pointer(
                out.binary("add", out.binary("mul", out.convert("zext", i, "i64"), stride), rest)
            )
            for i in spilled(out, index, index.element, lanes)
        )

    def _gather(self, offsets: Wide) -> list[V]:
        simd = self.simd
        if self.width > 1 or self._pick:
            pointers = list(self._pointers(offsets, None))
            return gather(simd, pointers, self.element, self.dtype.size, self.width)
        places = self.pointer(simd.or_else(offsets.build(), zero(vector("i64", simd.lanes))))
        type, on = vector(self.element, simd.lanes), V(vector("i1", simd.lanes), "splat (i1 true)")
        name = f"llvm.masked.gather.{mangled(type)}.{mangled(places.type)}"
        return [self.out.call(type, name, places, i32(self.dtype.size), on, zero(type))]

    def _scatter(self, parts: Sequence[V], offsets: Wide, combine: Combine | None) -> None:
        row = vector(self.element, self.width)
        # Lanes that are off write to a dummy, which spares a branch for each.
        dummy = self.out.alloca(row, zero(row)) if self.simd.mask else None
        scatter(self.simd, self._pointers(offsets, dummy), parts, self.dtype, combine)
