"""Emits loads, stores and accumulates in SIMD code.

For each lane, an access moves a row of one or more adjacent components. The lanes' rows may all be
the same (uniform), follow one another with at most short gaps (consecutive), or lie anywhere
(scattered).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.cpu.emit.memory.gather_scatter import (
    gather,
    scatter,
    scatter_in_loop,
    spilled,
)
from undertow.backends.cpu.emit.memory.shuffles import components, interleaved
from undertow.backends.cpu.emit.memory.unmasked import load_lanes, store_lanes
from undertow.backends.cpu.emit.simd import Combine, Register, Simd, Varying, as_register
from undertow.backends.cpu.layout.caches import LINE, PREFETCH_DISTANCE
from undertow.backends.cpu.layout.rows import MOST_STEP
from undertow.backends.llvm.arithmetic import arithmetic
from undertow.backends.llvm.atomics import atomic_swap, atomic_update, swapped
from undertow.backends.llvm.text import (
    Operand,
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
    pointer: Operand
    shape: Sequence[Operand]
    strides: Sequence[Operand]  # They count elements, not bytes.
    per_lane: bool = False  # Each element is followed by its copies for the other lanes.
    is_tape: bool = False  # Each element is written once.
    reads_ahead: bool = False  # It is too large for the caches, so vector loads also prefetch.
    descriptor: Operand | None = None  # See `calls`.


def prefetch(out: Frame, pointer: Operand, distance: int, nbytes: int) -> None:
    hint = i32(0), i32(3), i32(1)  # These ask for data that is to be read, and kept in every cache.
    for ahead in range(distance, distance + nbytes, LINE):
        out.call("void", "llvm.prefetch.p0", out.offset("i8", pointer, i64(ahead)), *hint)


class RowAccess:
    """An access to the rows at `index`, which may omit trailing axes of `width` components."""

    def __init__(self, simd: Simd, array: Array, index: Sequence[Register], width: int) -> None:
        self.simd, self.out, self.array, self.width = simd, simd.out, array, width
        self.dtype, self.element = array.dtype, stored_type(array.dtype)
        # In exclusive memory, a disabled lane may write back what it read, so no mask is needed.
        self.exclusive = array.per_lane
        offset: Register = i64(0)
        for i, stride in zip(index, array.strides, strict=False):
            term = simd.compute("mul", I64, [i, stride], I64)
            offset = simd.compute("add", I64, [offset, term], I64)
        if array.per_lane:
            offset = simd.compute("mul", I64, [offset, i64(simd.lanes)], I64)
            offset = simd.compute("add", I64, [offset, simd.ramp(i64(0), 1)], I64)
        self.offset, self.streams = offset, False
        self._step = width  # The rows of neighbouring lanes start this many elements apart.
        self._has_uniform_index = not any(isinstance(i, Varying) for i in index)
        self._indirect = self._find_indirect(index)

    def _find_indirect(self, index: Sequence[Register]) -> tuple[Operand, Operand, Operand] | None:
        """Returns (index, stride, other terms) if only a loaded index varies across lanes."""
        terms = list(zip(index, self.array.strides, strict=False))
        varying = [(i.source, stride) for i, stride in terms if isinstance(i, Varying)]
        if self.array.per_lane or len(varying) != 1 or not (source := varying[0][0]):
            return None
        out, rest = self.out, i64(0)
        for i, stride in terms:
            if not isinstance(i, Varying):
                rest = out.binary("add", rest, out.binary("mul", i, stride))
        return source, varying[0][1], rest

    def first(self, component: int) -> Operand | None:
        """Returns the first lane's element, if that can be loaded by itself."""
        offset = self.offset
        if (
            self.simd.mask
            or not isinstance(offset, Varying)
            or offset.base is None
            or offset.linear_if
        ):
            return None
        return self._read(self.element, self._row(offset.base)[component])

    def load(self) -> list[Register]:
        if isinstance(self.offset, Varying):
            loaded = self._by_pattern(self.offset, self._load_consecutive, self._gather)
        else:
            loaded = [self._read(self.element, pointer) for pointer in self._row(self.offset)]
        return [as_register(self._in_register(value)) for value in loaded]

    def store(self, values: Sequence[Register], streams: bool) -> None:
        simd, offset, self.streams = self.simd, self.offset, streams
        if not isinstance(offset, Varying):
            for pointer, value in zip(self._row(offset), values, strict=True):
                chosen = (
                    simd.lane_value(value, simd.first(simd.mask))
                    if isinstance(value, Varying)
                    else value
                )
                self._write(self._in_memory(chosen), pointer)
            return
        parts = [self._in_memory(simd.as_vector(value)) for value in values]
        self._by_pattern(
            offset,
            lambda pointer: self._store_consecutive(parts, pointer, None),
            lambda offsets: self._scatter(parts, offsets, None),
        )

    def accumulate(
        self, values: Sequence[Register], kind: str, combine: Combine, is_negated: bool = False
    ) -> None:
        """Accumulates without atomics. Lanes that collide take turns, or are combined first."""
        simd, offset = self.simd, self.offset
        parts = [*map(simd.in_lanes, values)]

        def update(old: Operand, part: Operand) -> Operand:
            if is_negated:
                part = arithmetic(self.out, "neg", self.dtype, [part], self.dtype)
            return combine(old, part)

        if not isinstance(offset, Varying):
            for pointer, part in zip(self._row(offset), parts, strict=True):
                total = simd.reduce(part, kind, self.dtype, combine) if part.lanes else part
                self._write(update(self._read(self.element, pointer), total), pointer)
            return

        def consecutive(pointer: Operand) -> None:
            neutral = literal(identity(kind, self.dtype), self.dtype, simd.lanes)
            new = [simd.fill_disabled(p, neutral) if self.exclusive else p for p in parts]
            with simd.with_mask(None if self.exclusive else simd.mask):
                self._store_consecutive(new, pointer, update)

        self._by_pattern(offset, consecutive, lambda offsets: self._scatter(parts, offsets, update))

    def accumulate_by_lane(self, value: Register, kind: str, combine: Combine, count: int) -> None:
        """Accumulates lane `k` into the element that is `k % count` past the index."""
        simd = self.simd
        folded = simd.fold(simd.as_vector(value), kind, self.dtype, combine, count)
        pointer = self.pointer(simd.as_operand(self.offset))
        self._write(combine(self._read(folded.type, pointer), folded), pointer)

    def update_in_turn(
        self, value: Register, kind: str, combine: Combine, atomic: bool
    ) -> Register:
        """Accumulates one lane after another, and returns the old element that each lane saw."""

        def stored(old: Operand, operand: Operand) -> Operand:
            return self._in_memory(combine(self._in_register(old), self._in_register(operand)))

        def atomically(pointer: Operand, operand: Operand) -> Operand:
            return atomic_update(self.out, kind, self.dtype, pointer, operand, stored)

        return self._in_turn([value], stored, atomically if atomic else None)

    def swap_in_turn(self, values: Sequence[Register], atomic: bool) -> Register:
        """Does what `update_in_turn` does, for an exchange or a compare-and-swap."""
        atomically = partial(atomic_swap, self.out, "") if atomic else None
        return self._in_turn(values, partial(swapped, self.out), atomically)

    def _in_turn(
        self,
        values: Sequence[Register],
        stored: Callable[..., Operand],
        atomically: Callable[..., Operand] | None,
    ) -> Register:
        simd, out = self.simd, self.out
        offsets, columns = simd.as_operand(self.offset), [simd.as_operand(v) for v in values]

        def turn(lane: Operand, olds: Operand) -> list[Operand]:
            pointer = self.pointer(out.extract(offsets, lane))
            operands = [self._in_memory(out.extract(column, lane)) for column in columns]
            if atomically:
                old = atomically(pointer, *operands)
            else:
                old = self._read(self.element, pointer)
                self._write(stored(old, *operands), pointer)
            return [out(olds.type, f"insertelement {olds}, {old}, {lane}") if olds.lanes else old]

        (olds,) = simd.each_lane([zero(vector(self.element, simd.lanes))], turn)
        return as_register(self._in_register(olds))

    def _by_pattern(
        self,
        offset: Varying,
        consecutive: Callable[[Operand], Sequence[Operand] | None],
        scattered: Callable[[Varying], Sequence[Operand] | None],
    ) -> Sequence[Operand]:
        """Emits the consecutive or the scattered form, or both with a test between them."""
        base = offset.base
        self._step = offset.step
        has_gaps = self.width == 1 and 1 < offset.step <= MOST_STEP and self.dtype.size >= 4
        if base is None or not (offset.step == self.width or (has_gaps and self._can_skip())):
            return scattered(offset) or ()
        if offset.linear_if is None:
            return consecutive(self.pointer(base)) or ()
        fast, slow = lambda: consecutive(self.pointer(base)), lambda: scattered(offset)
        return self.out.branch(offset.linear_if, fast, slow)

    def _can_skip(self) -> bool:
        """Whether masks can leave out the elements between the lanes' own."""
        return self.out.has_masked_memory and not self.exclusive

    def _each_with_gaps(self, pointer: Operand) -> Iterator[tuple[Operand, Operand, list[int]]]:
        """Yields the vectors that hold every few elements: address, mask, and each one's lane."""
        simd, out, lanes, step = self.simd, self.out, self.simd.lanes, self._step
        enabled = simd.mask or simd.as_vector(Operand("i1", "true"))
        for start in range(0, (lanes - 1) * step + 1, lanes):
            owners = [lanes if k % step else k // step for k in range(start, start + lanes)]
            mask = out.shuffle(enabled, zero(enabled.type), owners)
            yield out.offset(self.element, pointer, i64(start)), mask, [k % lanes for k in owners]

    def pointer(self, offset: Operand) -> Operand:
        return self.out.offset(self.element, self.array.pointer, offset)

    def _row(self, offset: Operand) -> list[Operand]:
        first = self.pointer(offset)
        return [self.out.offset(self.element, first, i64(k)) for k in range(self.width)]

    def _read(self, type: str, pointer: Operand) -> Operand:
        return self.out.load(type, pointer, self.dtype.size)

    def _write(self, value: Operand, pointer: Operand) -> None:
        self.out.store(value, pointer, self.dtype.size)

    def _in_memory(self, value: Operand) -> Operand:
        return self.out.convert("zext", value, stored_type(self.dtype, value.lanes))

    def _in_register(self, value: Operand) -> Operand:
        if value.element == type_of(self.dtype):
            return value
        return self.out.compare("icmp ne", value, zero(value.type))

    def _each_piece(
        self,
        pointer: Operand,
        body: Callable[[int, Operand, Operand | None], Operand | None],
        tests_mask: bool,
    ) -> list[Operand]:
        """Calls `body(k, pointer, mask)` for each vector of consecutive rows.

        With `tests_mask`, an unmasked copy of the code runs if every lane is enabled.
        """
        simd, out, lanes = self.simd, self.out, self.simd.lanes

        def pieces(mask: Operand | None) -> list[Operand]:
            results = []
            for k in range(self.width):
                owners = [(k * lanes + n) // self.width for n in range(lanes)]
                enabled = out.shuffle(mask, None, owners) if mask and self.width > 1 else mask
                results.append(body(k, out.offset(self.element, pointer, i64(k * lanes)), enabled))
            return [result for result in results if result]

        if simd.mask and tests_mask:
            return out.branch(simd.all(simd.mask), lambda: pieces(None), lambda: pieces(simd.mask))
        return pieces(simd.mask)

    def _read_piece(self, pointer: Operand, mask: Operand | None) -> Operand:
        type = vector(self.element, self.simd.lanes)
        if self.array.reads_ahead:
            prefetch(self.out, pointer, PREFETCH_DISTANCE, self.simd.lanes * self.dtype.size)
        if mask is None or self.exclusive:
            return self._read(type, pointer)
        if self._avoids_branches():
            return load_lanes(self.out, type, pointer, mask, self.dtype.size)
        args = pointer, i32(self.dtype.size), mask, zero(type)
        loaded = self.out.call(type, f"llvm.masked.load.{mangled(type)}.p0", *args)
        # LLVM 22's InstCombine folds a select on the same mask into the load, and in doing so moves
        # the load down to the select, past any stores. It does not look through a freeze.
        return self.out(type, f"freeze {loaded}")

    def _write_piece(self, value: Operand, pointer: Operand, mask: Operand | None) -> None:
        if mask is None and self.streams:
            self._stream(value, pointer)
        elif mask is None or (self.exclusive and self.array.is_tape and self._has_uniform_index):
            self._write(value, pointer)
        elif self.exclusive:
            # Without the freeze, LLVM makes a masked store of this.
            old = self.out(value.type, f"freeze {self._read(value.type, pointer)}")
            self._write(self.out.select(mask, value, old), pointer)
        elif self.out.shuffles_by_blocks and self.simd.head and self.simd.head[0] is mask:
            self._write_head(value, pointer, mask, self.simd.head[1])
        elif self._avoids_branches():
            store_lanes(self.out, value, pointer, mask, self.dtype.size)
        else:
            self._write_masked(value, pointer, mask)

    def _avoids_branches(self) -> bool:
        """Whether to use `unmasked`. At the end of a loop, branches on lanes are predictable."""
        simd = self.simd
        return not (self.out.has_masked_memory or (simd.head and simd.head[0] is simd.mask))

    def _write_masked(self, value: Operand, pointer: Operand, mask: Operand) -> None:
        args = value, pointer, i32(self.dtype.size), mask
        self.out.call("void", f"llvm.masked.store.{mangled(value.type)}.p0", *args)

    def _write_head(self, value: Operand, pointer: Operand, mask: Operand, count: Operand) -> None:
        """Stores the first `count` lanes by two overlapping stores. AMD's masked ones are slow."""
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

    def _stream(self, value: Operand, pointer: Operand) -> None:
        """Stores past the caches if the pointer is aligned, as that instruction requires."""
        out, align = self.out, min(LINE, value.lanes * self.dtype.size)
        excess = out.binary("and", out.convert("ptrtoint", pointer, "i64"), i64(align - 1))
        out.needs_fence = True
        out.branch(
            out.compare("icmp eq", excess, i64(0)),
            lambda: out.append(f"store {value}, {pointer}, align {align}, !nontemporal !{{i32 1}}"),
            lambda: self._write(value, pointer),
        )

    def _load_consecutive(self, pointer: Operand) -> list[Operand]:
        if self._step > self.width:
            pieces = [self._read_piece(at, mask) for at, mask, _ in self._each_with_gaps(pointer)]
            picks = range(0, self.simd.lanes * self._step, self._step)
            return [self.out.shuffle(self.out.concatenate(pieces), None, picks)]
        is_slow = self.width > 1 or self.dtype.size < 4 or not self.out.has_masked_memory
        tests_mask = is_slow and not self.exclusive
        pieces = self._each_piece(
            pointer, lambda _, at, mask: self._read_piece(at, mask), tests_mask
        )
        return components(self.out, pieces)

    def _store_consecutive(
        self, parts: Sequence[Operand], pointer: Operand, combine: Combine | None
    ) -> None:
        if self._step > self.width:
            for at, mask, owners in self._each_with_gaps(pointer):
                value = self.out.shuffle(parts[0], None, owners)
                value = combine(self._read_piece(at, mask), value) if combine else value
                self._write_masked(value, at, mask)
            return
        pieces = interleaved(self.out, parts)

        def write(k: int, at: Operand, mask: Operand | None) -> None:
            value = combine(self._read_piece(at, mask), pieces[k]) if combine else pieces[k]
            self._write_piece(value, at, mask)

        # A masked store is slow on many processors, even with every lane enabled.
        self._each_piece(pointer, write, tests_mask=not self.exclusive)

    def _pointers(self, offsets: Varying, unused: Operand | None) -> Iterator[Operand]:
        """Yields the address of each lane's row. Disabled lanes get `unused`, or any valid row."""
        simd, out, lanes = self.simd, self.out, range(self.simd.lanes)
        if self._indirect is None or (unused and simd.mask):
            pointers = self.pointer(offsets.build())
            fallback = simd.as_vector(unused or self.array.pointer)
            return spilled(out, simd.fill_disabled(pointers, fallback), "ptr", lanes)
        index, stride, rest = self._indirect
        index = simd.fill_disabled(index, zero(index.type))
        return (
            self.pointer(
                out.binary("add", out.binary("mul", out.convert("zext", i, "i64"), stride), rest)
            )
            for i in spilled(out, index, index.element, lanes)
        )

    def _gather(self, offsets: Varying) -> list[Operand]:
        simd = self.simd
        if (self.width > 1 or self._indirect) and not simd.is_compact:
            pointers = list(self._pointers(offsets, None))
            return gather(simd, pointers, self.element, self.dtype.size, self.width)
        places = self.pointer(simd.fill_disabled(offsets.build(), zero(vector("i64", simd.lanes))))
        type, enabled = (
            vector(self.element, simd.lanes),
            Operand(vector("i1", simd.lanes), "splat (i1 true)"),
        )
        name = f"llvm.masked.gather.{mangled(type)}.{mangled(places.type)}"
        columns = [self.out.offset(self.element, places, i64(k)) for k in range(self.width)]
        return [
            self.out.call(type, name, c, i32(self.dtype.size), enabled, zero(type)) for c in columns
        ]

    def _scatter(self, parts: Sequence[Operand], offsets: Varying, combine: Combine | None) -> None:
        row = vector(self.element, self.width)
        # Disabled lanes write to a dummy, which saves a branch for each lane.
        dummy = self.out.alloca(row, zero(row)) if self.simd.mask else None
        if not self.simd.is_compact:
            scatter(self.simd, self._pointers(offsets, dummy), parts, self.dtype, combine)
            return
        pointers = self.pointer(offsets.build())
        pointers = (
            self.simd.fill_disabled(pointers, self.simd.as_vector(dummy)) if dummy else pointers
        )
        scatter_in_loop(self.simd, pointers, parts, self.dtype, combine)
