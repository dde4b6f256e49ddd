"""Emits the operations that run another function: calls of every kind, and parallel loops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from undertow.backends.calls import contiguities_of
from undertow.backends.cpu.emit.blocks import BlockEmitter
from undertow.backends.cpu.emit.descriptors import (
    call_separate,
    describe,
)
from undertow.backends.cpu.emit.frame import CONTEXT
from undertow.backends.cpu.emit.simd import Register, Varying, as_register
from undertow.backends.cpu.lanes import varying_values
from undertow.backends.llvm.arithmetic import to_word
from undertow.backends.llvm.text import Operand, i64, type_of, vector
from undertow.ir.nodes import Function, Op, Value, free_values

Item = TypeVar("Item")


class CallEmitter(BlockEmitter):
    def call(
        self, function: Function, args: Sequence[Register], is_rare: bool = False
    ) -> list[Operand]:
        """Calls a helper function, on vectors if any argument is one."""
        out, simd = self.out, self.simd
        lanes = simd.lanes if any(isinstance(a, Varying) for a in args) else 0
        types = [type_of(v.dtype, lanes) for v in function.body.yields]
        if (function, lanes) not in self.unit.helpers:
            self.unit.helpers[function, lanes] = name = f"helper{len(self.unit.helpers)}"
            self._define_helper(name, function, lanes)
        operands = [simd.as_vector(a) if lanes else simd.as_operand(a) for a in args]
        mask = [simd.mask or simd.as_vector(Operand("i1", "true"))] if lanes else []
        results = [out.alloca(type, align=64) for type in types]
        name = self.unit.helpers[function, lanes]
        places = [out.alloca(v.type, align=64) for v in (*mask, *operands)]
        for value, place in zip((*mask, *operands), places, strict=True):
            out.store(value, place)
        passed = CONTEXT, *places, *results
        status = out.call_rarely(name, *passed) if is_rare else out.call("i32", name, *passed)
        out.require_success(status)
        return [out.load(type, result) for type, result in zip(types, results, strict=True)]

    def _define_helper(self, name: str, function: Function, lanes: int) -> None:
        body = function.body
        args = [Operand("ptr", f"%arg{k}") for k in range(len(body.params))]
        results = [Operand("ptr", f"%result{k}") for k in range(len(body.yields))]
        mask = [Operand("ptr", "%mask")] if lanes else []
        self.unit.declarations[name] = ""
        params = ", ".join(map(str, [CONTEXT, *mask, *args, *results]))
        helper = type(self)(self.unit, f"internal i32 @{name}({params}) noinline")
        if lanes:
            helper.simd.lanes, helper.simd.mask = (
                lanes,
                helper.out.load(vector("i1", lanes), mask[0]),
            )
            helper.varying = varying_values(body, body.params)
        pairs = zip(body.params, args, strict=True)
        operands = [as_register(helper.out.load(type_of(p.dtype, lanes), at)) for p, at in pairs]
        for value, result in zip(helper.run(body, operands), results, strict=True):
            operand = helper.simd.as_vector(value) if lanes else helper.simd.as_operand(value)
            helper.out.store(operand, result)
        helper.out.finish()

    def call_separate(self, op: Op) -> None:
        out, unit = self.out, self.unit
        called = unit.callees.index(op.attr.function), contiguities_of(op, unit.contiguities)
        operands = [
            describe(out, self.array(v))
            if v.is_array
            else to_word(out, self.simd.as_operand(self[v]), v.dtype)
            for v in op.args
        ]
        number = _position_in(unit.calls, called)
        call_separate(out, number, op.args, operands, unit.sites.add_call(op))

    def call_external(self, op: Op) -> Sequence[Register]:
        args = [self.array(v).pointer if v.is_array else self._promoted(v) for v in op.args]
        name = f"external{_position_in(self.unit.externals, op.attr.symbol)}"
        return [self.out.call(type_of(op.result.dtype) if op.results else "void", name, *args)]

    def _promoted(self, value: Value) -> Operand:
        """Returns a number as C passes it, with bools and small integers widened to 32 bits."""
        number = self.simd.as_operand(self[value])
        if value.dtype.is_float or value.dtype.size >= 4:
            return number
        return self.out.convert("sext" if value.dtype.kind == "i" else "zext", number, "i32")

    def run_tasks(self, op: Op) -> None:
        """Moves a parallel loop's body to a function of its own, and runs that on the pool."""
        out = self.out
        self.unit.task_count += 1
        name = f"task{self.unit.task_count}"
        task = type(self)(
            self.unit, f"internal i32 @{name}(ptr %ctx, ptr %env, i64 %task) noinline"
        )
        passed: list[Operand] = []

        def capture(value: Operand) -> Operand:
            if value.is_constant:
                return value
            place = task.out.offset("i64", Operand("ptr", "%env"), i64(len(passed)))
            passed.append(value)
            return task.out.load(value.type, place)

        for value in free_values(op):
            if value.is_array:
                array = self.array(value)
                shape, strides = [*map(capture, array.shape)], [*map(capture, array.strides)]
                task.arrays[value] = replace(
                    array, pointer=capture(array.pointer), shape=shape, strides=strides
                )
            else:
                task.registers[value] = capture(self.simd.as_operand(self[value]))
        task.run(op.body, [Operand("i64", "%task")])
        task.out.finish()
        environment = out.alloca(f"[{len(passed)} x i64]")
        for k, captured in enumerate(passed):
            out.store(captured, out.offset("i64", environment, i64(k)))
        count = self.simd.as_operand(self[op.args[0]])
        function = Operand("ptr", f"@{name}")
        out.require_success(out.call("i32", "ut_run_tasks", CONTEXT, function, environment, count))


def _position_in(items: list[Item], item: Item) -> int:
    """Returns the position of `item` in the list, where it is added if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)
