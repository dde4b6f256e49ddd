"""Emits the operations that allocate or access arrays."""

from collections.abc import Sequence
from dataclasses import replace

from undertow.backends.cpu.emit.avx512 import has_avx512
from undertow.backends.cpu.emit.blocks import BlockEmitter
from undertow.backends.cpu.emit.descriptors import (
    allocate_described,
)
from undertow.backends.cpu.emit.matrix_product import product_routine
from undertow.backends.cpu.emit.memory.access import RowAccess
from undertow.backends.cpu.emit.memory.compress import store_compressed
from undertow.backends.cpu.emit.memory.indices import detect_consecutive
from undertow.backends.cpu.emit.memory.windows import WindowEmitter
from undertow.backends.cpu.emit.scratch import Tape, allocate
from undertow.backends.cpu.emit.simd import Register, Varying
from undertow.backends.llvm.text import Operand, i32, i64, stored_type
from undertow.ir.attributes import Access, Atomic
from undertow.ir.nodes import Op
from undertow.ir.operations import SWAPS
from undertow.ir.types import BOOL


class ArrayEmitter(BlockEmitter):
    def scratch(self, op: Op) -> Sequence[Register]:
        if op.results and op.result.is_array:
            dtype, lanes = op.result.dtype, self.simd.lanes * (op.result in self.varying)
            shape = [self.simd.greatest(self[n]) for n in op.args]
            if op.code == "tape":
                self.arrays[op.result] = Tape(self.out, dtype, lanes)
            elif op.result in self.unit.passed_to_callees and None in op.result.shape:
                self.arrays[op.result] = allocate_described(self.out, dtype, shape, op.attr)
            else:
                self.arrays[op.result] = allocate(self.out, dtype, shape, lanes, op.attr)
            return ()
        tape = self.arrays[op.args[0]]
        assert isinstance(tape, Tape)
        if op.code == "length":
            return [tape.length()]
        tape.reserve(self.simd.greatest(self[op.args[1]]))
        return ()

    def address(self, op: Op) -> Operand:
        index = [self[i] for i in op.args[1:]]
        place = RowAccess(self.simd, self.array(op.args[0]), index, 1)
        return place.pointer(self.simd.as_operand(place.offset))

    def append(self, op: Op) -> None:
        simd, array = self.simd, self.array(op.args[0])
        value, is_taken = (simd.in_lanes(self[v]) for v in op.args[1:3])
        value = self.out.convert("zext", value, stored_type(array.dtype, simd.lanes))
        place = RowAccess(simd, array, [self[i] for i in op.args[3:]], 1)
        pointer, mask = place.pointer(simd.as_operand(place.offset)), simd.enabled_where(is_taken)
        is_native = has_avx512(self.unit.machine)
        store_compressed(self.out, value, mask, pointer, array.dtype.size, is_native)

    def share(self, op: Op) -> None:
        """Selects the array itself for task 0, and a private copy for every other task."""
        out, array, copies = self.out, self.array(op.args[0]), self.array(op.args[1])
        task = self.simd.as_operand(self[op.args[2]])
        offset = out.binary("mul", out.binary("sub", task, i64(1)), copies.strides[0])
        copy = out.offset(stored_type(array.dtype), copies.pointer, offset)
        pointer = out.select(out.compare("icmp eq", task, i64(0)), array.pointer, copy)
        self.arrays[op.result] = replace(array, pointer=pointer)

    def matrix_product(self, op: Op) -> None:
        out, dtype = self.out, op.args[0].dtype
        operands, tables = (list(map(self.array, op.args[n : n + 3])) for n in (0, 3))
        starts = [
            out.offset(stored_type(dtype), array.pointer, self.simd.as_operand(self[offset]))
            for array, offset in zip(operands, op.args[6:], strict=True)
        ]
        args = [*starts, *(t.pointer for t in tables), *(t.shape[0] for t in tables)]
        out.call("void", product_routine(self.unit, dtype, op.attr), *args)
        out.count_iterations(i64(op.attr.cycles))

    def window(self, op: Op) -> None:
        array, operands = self.array(op.args[0]), [self[v] for v in op.args[1:]]
        shifts, add = op.attr.shifts, self.combiner("add", array.dtype)
        if op not in self.windows:
            self.windows[op] = WindowEmitter(self.simd, array.dtype, shifts, add)
        self.windows[op].accumulate(array, operands[: len(shifts)], operands[len(shifts) :])

    def access(self, op: Op, access: Access) -> Sequence[Register]:
        code, kind, width = access.action, access.kind or "", access.width
        array, operands = op.args[0], op.args[1:]
        if kind in SWAPS:
            place = RowAccess(self.simd, self.array(array), [self[i] for i in op.indices], 1)
            return [place.swap_in_turn([self[v] for v in op.operands], isinstance(kind, Atomic))]
        values, index = (operands[:width], operands[width:]) if code != "load" else ((), operands)
        place = RowAccess(self.simd, self.array(array), [self[i] for i in index], width)
        if code == "load":
            return self.load(op, place)
        if code == "store":
            place.store([self[v] for v in values], access.streaming)
            return ()
        combine, atomic = self.combiner(kind, array.dtype), isinstance(kind, Atomic)
        if index and index[-1].op and index[-1].op.code == "lane":
            place.accumulate_by_lane(self[values[0]], kind, combine, array.shape[-1] or 1)
            return ()
        if atomic or op.results or array.dtype.is_half or array.dtype is BOOL:
            return [place.update_in_turn(self[values[0]], kind, combine, atomic)]
        # Negating after the shuffles lets a row and its negative share them.
        negated = [v.op.args[0] for v in values if v.op and v.op.code == "neg"]
        is_negated_row = width == len(negated) > 1 and all(v in self.registers for v in negated)
        if kind == "add" and is_negated_row:
            place.accumulate([self[v] for v in negated], kind, combine, is_negated=True)
        else:
            place.accumulate([self[v] for v in values], kind, combine)
        return ()

    def load(self, op: Op, place: RowAccess) -> Sequence[Register]:
        """Loads a row, and tests whether the components that serve as indices are consecutive."""
        loaded = place.load()
        used = [k for k, v in enumerate(op.results) if v in self.unit.loaded_indices]
        if used and isinstance(loaded[0], Varying):
            columns = [self.simd.as_operand(loaded[k]) for k in used]
            firsts = [
                place.first(k) or self.out.extract(c, i32(0))
                for k, c in zip(used, columns, strict=True)
            ]
            for k, ramp in zip(used, detect_consecutive(self.simd, columns, firsts), strict=True):
                loaded[k] = ramp
        return loaded
