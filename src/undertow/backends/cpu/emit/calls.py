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
from undertow.backends.cpu.emit.simd import Register, Wide, held
from undertow.backends.cpu.lanes import varying_values
from undertow.backends.llvm.arithmetic import to_word
from undertow.backends.llvm.text import V, i64, type_of, vector
from undertow.ir.nodes import Function, Op, free_values

Item = TypeVar("Item")


class CallEmitter(BlockEmitter):
    def call(self, function: Function, args: Sequence[Register], is_rare: bool = False) -> list[V]:
        """Calls a helper function, on vectors if any argument is one."""
        out, simd = self.out, self.simd
        lanes = simd.lanes if any(isinstance(a, Wide) for a in args) else 0
        types = [type_of(v.dtype, lanes) for v in function.body.yields]
        if (function, lanes) not in self.unit.helpers:
            self.unit.helpers[function, lanes] = name = f"helper{len(self.unit.helpers)}"
            self._define_helper(name, function, lanes)
        operands = [simd.wide(a) if lanes else simd.whole(a) for a in args]
        mask = [simd.mask or simd.wide(V("i1", "true"))] if lanes else []
        results = [out.alloca(type, align=64) for type in types]
        name = self.unit.helpers[function, lanes]
        places = [out.alloca(v.type, align=64) for v in (*mask, *operands)]
        for value, place in zip((*mask, *operands), places, strict=True):
            out.store(value, place)
        passed = CONTEXT, *places, *results
        out.require(out.call_rarely(name, *passed) if is_rare else out.call("i32", name, *passed))
        return [out.load(type, result) for type, result in zip(types, results, strict=True)]

    def _define_helper(self, name: str, function: Function, lanes: int) -> None:
        body = function.body
        args = [V("ptr", f"%arg{k}") for k in range(len(body.params))]
        results = [V("ptr", f"%result{k}") for k in range(len(body.yields))]
        mask = [V("ptr", "%mask")] if lanes else []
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
        operands = [held(helper.out.load(type_of(p.dtype, lanes), at)) for p, at in pairs]
        for value, result in zip(helper.run(body, operands), results, strict=True):
            helper.out.store(helper.simd.wide(value) if lanes else helper.simd.whole(value), result)
        helper.out.finish()

    def call_separate(self, op: Op) -> None:
        out, unit = self.out, self.unit
        called = unit.callees.index(op.attr.function), contiguities_of(op, unit.contiguities)
        operands = [
            describe(out, self.array(v))
            if v.is_array
            else to_word(out, self.simd.whole(self[v]), v.dtype)
            for v in op.args
        ]
        call_separate(out, _number(unit.calls, called), op.args, operands, unit.sites.add_call(op))

    def call_external(self, op: Op) -> Sequence[Register]:
        args = [self.array(v).pointer if v.is_array else self.simd.whole(self[v]) for v in op.args]
        name = f"external{_number(self.unit.externals, op.attr.symbol)}"
        return [self.out.call(type_of(op.result.dtype) if op.results else "void", name, *args)]

    def tasks(self, op: Op) -> None:
        """Moves the body to a function of its own, and passes it what it uses from this one."""
        out = self.out
        self.unit.task_count += 1
        name = f"task{self.unit.task_count}"
        task = type(self)(
            self.unit, f"internal i32 @{name}(ptr %ctx, ptr %env, i64 %task) noinline"
        )
        passed: list[V] = []

        def capture(value: V) -> V:
            if value.is_constant:
                return value
            place = task.out.offset("i64", V("ptr", "%env"), i64(len(passed)))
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
                task.registers[value] = capture(self.simd.whole(self[value]))
        task.run(op.body, [V("i64", "%task")])
        task.out.finish()
        env = out.alloca(f"[{len(passed)} x i64]")
        for k, captured in enumerate(passed):
            out.store(captured, out.offset("i64", env, i64(k)))
        count = self.simd.whole(self[op.args[0]])
        out.require(out.call("i32", "ut_run_tasks", CONTEXT, V("ptr", f"@{name}"), env, count))


def _number(items: list[Item], item: Item) -> int:
    """Returns the position of `item` in the list, where it is added if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item)
