"""Joins accumulates into neighbouring elements, as in a stencil's adjoint, into one.

    a[k - 1] += x
    a[k] += y           ->      accumulate_window(a, x, y, z, k - 1)        shifts: 0, 1, 2
    a[k + 1] += z

If they stayed separate, each would load part of what the previous one has just stored, which stalls
the processor. Once they are joined, the values are shifted across lanes and summed, and memory is
updated once.
"""

from collections import defaultdict
from collections.abc import Sequence

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges
from undertow.backends.cpu.emit.memory.access import Array, RowAccess
from undertow.backends.cpu.emit.simd import Combine, Register, Simd, Varying, as_register
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.text import Operand, i32, i64, type_of, zero
from undertow.ir.attributes import Atomic, Window
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.types import F32, F64, DType
from undertow.ir.verify import compiler_pass


@compiler_pass
def join_windows(function: Function, contiguities: dict[Value, Contiguity]) -> None:
    """Joins the accumulates of each vector loop, in place."""
    ranges = Ranges(Nest(function.body))
    for loop in ranges.nest.order:
        if loop.code == "for" and loop.attr.lanes:
            _join_in(loop, ranges, contiguities)


def _is_plain_sum(op: Op) -> bool:
    return op.code == "accumulate" and op.attr == "add" and not isinstance(op.attr, Atomic)


def _join_in(loop: Op, ranges: Ranges, contiguities: dict[Value, Contiguity]) -> None:
    nest, body = ranges.nest, loop.body
    groups: dict[tuple[object, ...], list[tuple[int, Op]]] = defaultdict(list)
    for op in filter(_is_plain_sum, body.ops):
        array = op.args[0]
        if not op.indices or array.dtype not in (F32, F64) or nest.is_defined_in(array, loop):
            continue
        *leading, last = (ranges[i] for i in op.indices)
        start = last - ranges[body.params[0]]
        atoms = (atom for p in (*leading, start) for atom in p.atoms())
        if contiguities.get(array) != "strided" and not any(
            nest.is_defined_in(v, loop) for v in atoms
        ):
            groups[array, *leading, start - start.offset].append((start.offset, op))
    for group in groups.values():
        (low, first), (high, _) = (extreme(group, key=lambda m: m[0]) for extreme in (min, max))
        array = first.args[0]
        if 0 < high - low < loop.attr.lanes and all(map(_is_plain_sum, nest.uses_in(array, loop))):
            shifts, members = zip(*((offset - low, op) for offset, op in group), strict=True)
            operands = (array, *(op.args[1] for op in members), *first.indices)
            window = Op("accumulate_window", operands, attr=Window(shifts))
            body.ops[body.ops.index(members[-1])] = window
            body.ops = [op for op in body.ops if op not in members]


class WindowEmitter:
    """Emits one `accumulate_window`. The lanes that are shifted out of a vector enter the next."""

    def __init__(self, simd: Simd, dtype: DType, shifts: Sequence[int], add: Combine) -> None:
        self.simd, self.out, self.dtype, self.shifts, self.add = simd, simd.out, dtype, shifts, add
        self.zeros = zero(type_of(dtype, simd.lanes))
        self.previous = [self.out.alloca(self.zeros.type, self.zeros) for _ in shifts]
        self.end = self.out.alloca("ptr")  # It points just past the last vector.
        # This many elements from there on still need their sums.
        self.pending = self.out.alloca("i32", i32(0))

    def accumulate(
        self, array: Array, values: Sequence[Register], index: Sequence[Register]
    ) -> None:
        simd, out = self.simd, self.out
        total = self._sum_shifted(
            [simd.fill_disabled(simd.as_vector(value), self.zeros) for value in values]
        )
        start, stop = simd.span or (i32(0), i32(simd.lanes))
        reach = out.binary("add", stop, i32(max(self.shifts)))
        place = RowAccess(simd, array, index, 1)
        with simd.with_mask(simd.span and simd.between(start, reach)):
            place.accumulate([as_register(total)], "add", self.add)
        assert isinstance(place.offset, Varying) and place.offset.base
        out.store(place.pointer(out.binary("add", place.offset.base, i64(simd.lanes))), self.end)
        out.store(out.binary("sub", reach, i32(simd.lanes)), self.pending)

    def flush(self) -> None:
        """Adds the sums that are pending after the loop, and resets the window."""
        simd, out = self.simd, self.out
        total = self._sum_shifted([self.zeros] * len(self.shifts))
        pending = out.load("i32", self.pending)
        out.store(i32(0), self.pending)

        def finish() -> None:
            flat = Array(self.dtype, out.load("ptr", self.end), (), [i64(1)])
            place = RowAccess(simd, flat, [simd.ramp(i64(0), 1)], 1)
            with simd.with_mask(simd.between(i32(0), pending)):
                place.accumulate([as_register(total)], "add", self.add)

        out.branch(out.compare("icmp sgt", pending, i32(0)), finish)

    def _sum_shifted(self, values: Sequence[Operand]) -> Operand:
        out, lanes, total = self.out, self.simd.lanes, None
        for value, shift, slot in zip(values, self.shifts, self.previous, strict=True):
            part = out.shuffle(
                out.load(value.type, slot), value, range(lanes - shift, 2 * lanes - shift)
            )
            out.store(value, slot)
            total = self.add(total, part) if total else part
        assert total
        return total
