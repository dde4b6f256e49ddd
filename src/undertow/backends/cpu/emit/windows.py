"""Joins the accumulates of a stencil's adjoint along the lanes into one.

    a[k - 1] += x
    a[k] += y           ->      accumulate_window(a, x, y, z, k - 1)        attr: (0, 1, 2)
    a[k + 1] += z

Apart, each would load what the one before has just stored in part, which stalls the processor.
Joined, the values are shifted across lanes and summed, and memory is updated once.
"""

from collections import defaultdict
from collections.abc import Sequence

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges
from undertow.backends.cpu.emit.memory import Array, Place
from undertow.backends.cpu.emit.simd import Combine, Register, Simd, Wide, held
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.text import V, i32, i64, type_of, zero
from undertow.ir.nodes import Atomic, Function, Op, Value
from undertow.ir.types import F32, F64, DType
from undertow.ir.verify import compiler_pass


@compiler_pass
def join_windows(function: Function, contiguities: dict[Value, Contiguity]) -> None:
    """Works in place."""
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
            body.ops[body.ops.index(members[-1])] = Op("accumulate_window", operands, attr=shifts)
            body.ops = [op for op in body.ops if op not in members]


class Window:
    """Emits one such operation. What is shifted out of one vector enters the next."""

    def __init__(self, simd: Simd, dtype: DType, shifts: Sequence[int], add: Combine) -> None:
        self.simd, self.out, self.dtype, self.shifts, self.add = simd, simd.out, dtype, shifts, add
        self.nothing = zero(type_of(dtype, simd.lanes))
        self.earlier = [self.out.alloca(self.nothing.type, self.nothing) for _ in shifts]
        self.end = self.out.alloca("ptr")  # the element after the last vector
        self.pending = self.out.alloca("i32", i32(0))  # how many from there on are still owed

    def accumulate(
        self, array: Array, values: Sequence[Register], index: Sequence[Register]
    ) -> None:
        simd, out = self.simd, self.out
        total = self._shifted([simd.or_else(simd.wide(value), self.nothing) for value in values])
        start, stop = simd.span or (i32(0), i32(simd.lanes))
        reach = out.binary("add", stop, i32(max(self.shifts)))
        place = Place(simd, array, index, 1)
        with simd.under(simd.span and simd.between(start, reach)):
            place.accumulate([held(total)], "add", self.add)
        assert isinstance(place.offset, Wide) and place.offset.base
        out.store(place.pointer(out.binary("add", place.offset.base, i64(simd.lanes))), self.end)
        out.store(out.binary("sub", reach, i32(simd.lanes)), self.pending)

    def flush(self) -> None:
        """After the loop. It leaves the window as it was before it."""
        simd, out = self.simd, self.out
        total, pending = (
            self._shifted([self.nothing] * len(self.shifts)),
            out.load("i32", self.pending),
        )
        out.store(i32(0), self.pending)

        def finish() -> None:
            flat = Array(self.dtype, out.load("ptr", self.end), (), [i64(1)])
            place = Place(simd, flat, [simd.ramp(i64(0), 1)], 1)
            with simd.under(simd.between(i32(0), pending)):
                place.accumulate([held(total)], "add", self.add)

        out.branch(out.compare("icmp sgt", pending, i32(0)), finish)

    def _shifted(self, values: Sequence[V]) -> V:
        out, lanes, total = self.out, self.simd.lanes, None
        for value, shift, slot in zip(values, self.shifts, self.earlier, strict=True):
            part = out.shuffle(
                out.load(value.type, slot), value, range(lanes - shift, 2 * lanes - shift)
            )
            out.store(value, slot)
            total = self.add(total, part) if total else part
        assert total
        return total
