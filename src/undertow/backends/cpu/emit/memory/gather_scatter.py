"""Gathers and scatters rows that lie anywhere in memory, one lane at a time.

Values go from vectors to scalars by way of memory, since a load is cheaper than an extraction.
"""

from collections.abc import Iterable, Iterator, Sequence

from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.cpu.emit.memory.shuffles import from_blocks, permuted
from undertow.backends.cpu.emit.simd import Combine, Simd
from undertow.backends.llvm.text import Operand, i64, vector
from undertow.ir.types import DType

_BLOCK = 16  # Shuffles are cheap within this many bytes.


def spilled(out: Frame, source: Operand, type: str, order: Sequence[int]) -> Iterator[Operand]:
    """Stores a vector, and yields the parts of this `type` at the positions in `order`."""
    slot = out.alloca(source.type, align=64)
    out.append(f"store volatile {source}, {slot}, align 64")
    for position in order:
        yield out(type, f"load volatile {type}, {out.offset(type, slot, i64(position))}, align 1")


def gather(
    simd: Simd, pointers: Sequence[Operand], element: str, size: int, width: int
) -> list[Operand]:
    """Returns the components of rows of `width` elements. Four-byte elements load in pairs."""
    out, lanes, found = simd.out, simd.lanes, list[Operand]()
    while (first := len(found)) < width:
        places = [out.offset(element, pointer, i64(first)) for pointer in pointers]
        if size != 4 or first + 1 == width or lanes < 4:
            found.append(simd.pack([out.load(element, place, size) for place in places]))
            continue
        pairs = [out.load("double", place, size) for place in places]
        # Of every four lanes, the first two go to `low` and the other two to `high`.
        halves = ([pair for k, pair in enumerate(pairs) if k % 4 // 2 == n] for n in (0, 1))
        low, high = (out.convert("bitcast", simd.pack(h), vector(element, lanes)) for h in halves)
        found += [from_blocks(out, low, high, picks) for picks in ((0, 2, 0, 2), (1, 3, 1, 3))]
    return found


def scatter(
    simd: Simd,
    pointers: Iterable[Operand],
    parts: Sequence[Operand],
    dtype: DType,
    combine: Combine | None,
) -> None:
    out, lanes, width = simd.out, simd.lanes, len(parts)
    padded = 1 << (width - 1).bit_length()
    # Each row gets a slot of its own, which is chosen so that its elements stay in their block.
    group, rows = min(lanes, _BLOCK // dtype.size), list(range(lanes))
    if 1 < padded <= group:
        rows.sort(key=lambda lane: lane % group * padded // group)
    order = [min(k, width - 1) * lanes + lane for lane in rows for k in range(padded)]
    slots = out.concatenate(permuted(out, parts, order))
    type = vector(slots.element, padded if padded > 1 else 0)
    values = spilled(out, slots, type, [rows.index(lane) for lane in range(lanes)])
    for pointer, row in zip(pointers, values, strict=True):
        _write_row(out, pointer, row, width, dtype, combine)


def scatter_in_loop(
    simd: Simd, pointers: Operand, parts: Sequence[Operand], dtype: DType, combine: Combine | None
) -> None:
    """Does what `scatter` does for a vector of pointers, more slowly and in less code."""
    out, lanes, width = simd.out, simd.lanes, len(parts)
    padded = 1 << (width - 1).bit_length()
    order = [min(k, width - 1) * lanes + lane for lane in range(lanes) for k in range(padded)]
    rows = out.concatenate(permuted(out, parts, order))
    types = "ptr", vector(rows.element, padded if padded > 1 else 0)
    slots = [out.alloca(value.type, align=64) for value in (pointers, rows)]
    for value, slot in zip((pointers, rows), slots, strict=True):
        out.store(value, slot, 64)

    def two_lanes(first: Operand) -> Sequence[Operand]:
        for lane in (first, out.binary("or", first, i64(1)))[:lanes]:
            pointer, row = (
                out.load(t, out.offset(t, s, lane)) for t, s in zip(types, slots, strict=True)
            )
            _write_row(out, pointer, row, width, dtype, combine)
        return ()

    out.counted_loop(i64(0), i64(lanes), 2, (), two_lanes)


def _write_row(
    out: Frame, pointer: Operand, row: Operand, width: int, dtype: DType, combine: Combine | None
) -> None:
    value = out.shuffle(row, None, range(width)) if row.lanes else row
    if combine:
        value = combine(out.load(value.type, pointer, dtype.size), value)
    out.store(value, pointer, dtype.size)
