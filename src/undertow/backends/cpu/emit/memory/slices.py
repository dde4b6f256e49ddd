"""Moves each lane's dense slice into or out of a scratch array, by transposing square blocks."""

from collections.abc import Sequence

from undertow.backends.cpu.emit.memory.access import Array, RowAccess
from undertow.backends.cpu.emit.simd import Register, Simd
from undertow.backends.cpu.emit.unit import KernelUnit
from undertow.backends.llvm.arithmetic import arithmetic
from undertow.backends.llvm.text import FunctionBuilder, Operand, i64, type_of, vector, zero
from undertow.ir.types import DType

_PARAMETERS = [
    *(Operand("ptr", f"%{n}") for n in ("copy", "starts", "masks")),
    Operand("i64", "%n"),
]


def copy_slice(
    unit: KernelUnit,
    simd: Simd,
    action: str,
    copy: Array,
    array: Array,
    leading: Sequence[Register],
) -> None:
    out, lanes, dtype = simd.out, simd.lanes, array.dtype
    side = min(lanes, unit.machine.vector_bits // (8 * dtype.size))
    name = f"{action}_slices_{dtype}_{lanes}"
    unit.add_routine(name, _PARAMETERS, lambda out: _define(out, action, dtype, lanes, side))
    place = RowAccess(simd, array, leading, 1)
    # A disabled lane keeps to a dummy block, since its offsets are masked to 0.
    block = type_of(dtype, side)
    dummy = simd.as_vector(out.alloca(block, zero(block)))
    starts = simd.fill_disabled(place.pointer(simd.as_vector(place.offset)), dummy)
    masks = simd.fill_disabled(simd.as_vector(i64(-1)), zero(vector("i64", lanes)))
    slots = [out.alloca(value.type, align=64) for value in (starts, masks)]
    for value, slot in zip((starts, masks), slots, strict=True):
        out.store(value, slot, 64)
    out.call("void", name, copy.pointer, *slots, copy.shape[0])


def _define(out: FunctionBuilder, action: str, dtype: DType, lanes: int, side: int) -> None:
    copy, starts, masks, count = _PARAMETERS
    element, row = type_of(dtype), type_of(dtype, side)

    def block(first: Operand, lane: Operand) -> Sequence[Operand]:
        rows, columns = [], []
        for n in range(side):
            number = out.binary("add", lane, i64(n))
            start, mask = (
                out.load(type, out.offset(type, table, number), 8)
                for type, table in (("ptr", starts), ("i64", masks))
            )
            rows.append(out.offset(element, start, out.binary("and", first, mask)))
            position = out.binary("mul", out.binary("add", first, i64(n)), i64(lanes))
            columns.append(out.offset(element, copy, out.binary("add", position, lane)))
        sources, targets = (rows, columns) if action == "load" else (columns, rows)
        values = _transposed(out, [out.load(row, source, dtype.size) for source in sources])
        for value, source, target in zip(values, sources, targets, strict=True):
            if action == "accumulate":  # The last block may overlap this one.
                out.store(zero(row), source, dtype.size)
                value = arithmetic(
                    out, "add", dtype, [out.load(row, target, dtype.size), value], dtype
                )
            out.store(value, target, dtype.size)
        return ()

    def blocks(first: Operand) -> Sequence[Operand]:
        first = out.intrinsic("smin", first, out.binary("sub", count, i64(side)))
        return out.counted_loop(i64(0), i64(lanes), side, (), lambda lane: block(first, lane))

    out.counted_loop(i64(0), count, side, (), blocks)


def _transposed(out: FunctionBuilder, rows: list[Operand]) -> list[Operand]:
    """Each round swaps the off-diagonal quarters of blocks that are twice as large."""
    side = len(rows)
    for step in (1 << n for n in range(side.bit_length() - 1)):
        low = [side + k - step if k & step else k for k in range(side)]
        high = [side + k if k & step else k + step for k in range(side)]
        rows = [
            out.shuffle(rows[n & ~step], rows[n | step], high if n & step else low)
            for n in range(side)
        ]
    return rows
