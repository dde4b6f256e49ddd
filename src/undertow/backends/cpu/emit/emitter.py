"""Scheduled, expanded IR to LLVM's text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from undertow.backends.calls import contiguities_of
from undertow.backends.cpu.emit.avx512 import estimate, ldexp
from undertow.backends.cpu.emit.calls import allocate_described, call_separate, clone, describe
from undertow.backends.cpu.emit.control import Control
from undertow.backends.cpu.emit.frame import CONTEXT
from undertow.backends.cpu.emit.indices import checked, perhaps_ramps
from undertow.backends.cpu.emit.masks import frame_for
from undertow.backends.cpu.emit.memory import Array, Place, prefetch
from undertow.backends.cpu.emit.scratch import Tape, allocate
from undertow.backends.cpu.emit.simd import Combine, Register, Wide, held
from undertow.backends.cpu.emit.windows import Window
from undertow.backends.cpu.lanes import varying_values
from undertow.backends.cpu.layout.caches import LINE
from undertow.backends.cpu.layout.rows import access_of
from undertow.backends.expand import combiner
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.arithmetic import arithmetic, to_word
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.sites import Sites, reported
from undertow.backends.llvm.text import Module, V, i32, i64, stored_type, type_of, vector
from undertow.errors import InternalError
from undertow.ir.attributes import Access
from undertow.ir.nodes import Atomic, Function, Op, Value, free_values
from undertow.ir.scalar import SCALAR
from undertow.ir.types import BOOL, DType

Item = TypeVar("Item")


class Unit(Module):
    """A module, with what its functions share."""

    def __init__(
        self,
        machine: Machine,
        indices: set[Value],
        contiguities: dict[Value, Contiguity],
        callees: list[Function],
    ) -> None:
        super().__init__()
        self.machine, self.indices = machine, indices
        self.contiguities, self.callees = contiguities, callees
        # The module imports `@callee0` and `@external0` for the first of each, and so on.
        self.calls: list[tuple[int, list[Contiguity | None]]] = []
        self.externals: list[str] = []
        self.passed: set[Value] = set()  # These are the operands of separate calls.
        self.sites = Sites()
        self.helpers: dict[tuple[Function, int], str] = {}
        self.tasks = 0


class Emitter(Control):
    """Emits one native function."""

    def __init__(self, unit: Unit, header: str) -> None:
        super().__init__(frame_for(unit, header, unit.machine))
        self.unit = unit
        self.arrays: dict[Value, Array | Tape] = {}

    def array(self, value: Value) -> Array:
        found = self.arrays[value]
        return found.array() if isinstance(found, Tape) else found

    def emit(self, op: Op) -> Sequence[Register]:
        code, simd = op.code, self.simd
        if code == "ldexp":
            x, n = self.shaped([self[a] for a in op.args], [op.result] * 2)
            return [held(ldexp(simd, x, n, op.result.dtype))]
        if code in SCALAR:
            return [
                simd.compute(code, op.args[-1].dtype, [self[a] for a in op.args], op.result.dtype)
            ]
        if access := access_of(op):
            return self.access(op, access)
        match code:
            case "if":
                return self.branch(op)
            case "for":
                return self.counted(op)
            case "while":
                return self.conditional(op)
            case "index":
                return [
                    checked(
                        simd,
                        self[op.args[0]],
                        self[op.args[1]],
                        op.attr,
                        partial(self.require, op=op),
                    )
                ]
            case "dim":
                return [self.array(op.args[0]).shape[op.attr]]
            case "lane":
                return [i64(0)]  # see `access`
            case "estimate":
                return [held(estimate(simd, simd.whole(self[op.args[0]])))]
            case "accumulate_window":
                self.window(op)
            case "skew":
                pass  # the loop has used it
            case "position":
                address = self.out.convert("ptrtoint", self.address(op), "i64")
                return [self.out.binary("udiv", address, i64(op.args[0].dtype.size))]
            case "prefetch":
                prefetch(self.out, self.address(op), 0, op.attr * LINE)
            case "read_ahead":
                self.arrays[op.args[0]] = replace(self.array(op.args[0]), is_far=True)
            case "stream":
                self.stream(op)
            case "share":
                self.share(op)
            case "call" if op.attr.separate:
                self.call_separate(op)
            case "external":
                return self.call_external(op)
            case "call":
                args = [self[a] for a in op.args]
                return [held(v) for v in self.call(op.attr.function, args, is_rare=True)]
            case "alloc" | "tape" | "reserve" | "length":
                return self.scratch(op)
            case "clone":
                self.arrays[op.result] = clone(self.out, self.array(op.args[0]))
            case "check":
                self.require(self[op.args[0]], op)
            case "print":
                simd.each_lane([], lambda lane: self.report("ut_print", op, lane))
            case "parallel":
                self.tasks(op)
            case _:
                raise InternalError(f"the CPU backend cannot emit {op}", op.loc)
        return ()

    def scratch(self, op: Op) -> Sequence[Register]:
        if op.results and op.result.is_array:
            dtype, lanes = op.result.dtype, self.simd.lanes * (op.result in self.varying)
            shape = [self.simd.greatest(self[n]) for n in op.args]
            if op.code == "tape":
                self.arrays[op.result] = Tape(self.out, dtype, lanes)
            elif op.result in self.unit.passed and None in op.result.shape:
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

    def address(self, op: Op) -> V:
        index = [self[i] for i in op.args[1:]]
        place = Place(self.simd, self.array(op.args[0]), index, 1)
        return place.pointer(self.simd.whole(place.offset))

    def share(self, op: Op) -> None:
        out, array, copies = self.out, self.array(op.args[0]), self.array(op.args[1])
        task = self.simd.whole(self[op.args[2]])
        offset = out.binary("mul", out.binary("sub", task, i64(1)), copies.strides[0])
        copy = out.offset(stored_type(array.dtype), copies.pointer, offset)
        pointer = out.select(out.compare("icmp eq", task, i64(0)), array.pointer, copy)
        self.arrays[op.result] = replace(array, pointer=pointer)

    def stream(self, op: Op) -> None:
        out, (address, start, stop) = self.out, (self.simd.whole(self[v]) for v in op.args[1:])
        ends = out.convert("inttoptr", address, "ptr"), self.array(op.args[0]).pointer
        size = out.binary("sub", stop, start)
        out.call("void", "ut_stream", *(out.offset("i8", end, start) for end in ends), size)
        out.needs_fence = True

    def window(self, op: Op) -> None:
        array, operands = self.array(op.args[0]), [self[v] for v in op.args[1:]]
        if op not in self.windows:
            self.windows[op] = Window(
                self.simd, array.dtype, op.attr, self.combiner("add", array.dtype)
            )
        self.windows[op].accumulate(array, operands[: len(op.attr)], operands[len(op.attr) :])

    def access(self, op: Op, access: Access) -> Sequence[Register]:
        code, kind, width = access.action, access.kind or "", access.width
        array, operands = op.args[0], op.args[1:]
        values, index = (operands[:width], operands[width:]) if code != "load" else ((), operands)
        place = Place(self.simd, self.array(array), [self[i] for i in index], width)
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
        negated = [v.op.args[0] for v in values if v.op and v.op.code == "neg"]
        if (
            kind == "add"
            and width == len(negated) > 1
            and all(v in self.registers for v in negated)
        ):  # rows of opposite sign share their shuffles
            place.accumulate([self[v] for v in negated], kind, combine, is_negated=True)
        else:
            place.accumulate([self[v] for v in values], kind, combine)
        return ()

    def load(self, op: Op, place: Place) -> Sequence[Register]:
        loaded = place.load()
        used = [k for k, v in enumerate(op.results) if v in self.unit.indices]
        if used and isinstance(loaded[0], Wide):
            columns = [self.simd.whole(loaded[k]) for k in used]
            firsts = [
                place.first(k) or self.out.extract(c, i32(0))
                for k, c in zip(used, columns, strict=True)
            ]
            for k, ramp in zip(used, perhaps_ramps(self.simd, columns, firsts), strict=True):
                loaded[k] = ramp
        return loaded

    def combiner(self, kind: str, dtype: DType) -> Combine:
        if dtype.is_half:
            return lambda a, b: self.call(combiner(kind, dtype), [a, b])[0]
        code = {"add": "max", "mul": "min"}.get(kind, kind) if dtype is BOOL else kind
        return lambda a, b: arithmetic(self.out, code, dtype, [a, b], dtype)

    def require(self, ok: Register, op: Op) -> None:
        failed, lanes = self.simd.failing(ok)

        def fail() -> None:
            self.report("ut_fail", op, self.simd.first(lanes))

        self.out.branch(self.simd.negated(failed), tuple, fail, likely=True)

    def report(self, function: str, op: Op, lane: V) -> Sequence[V]:
        out = self.out
        words = [to_word(out, self.simd.at(self[v], lane), v.dtype) for v in reported(op)]
        status = out.report(function, self.unit.sites.add(op), words)
        (out.leave if function == "ut_fail" else out.require)(status)
        return ()

    def call(self, function: Function, args: Sequence[Register], is_rare: bool = False) -> list[V]:
        """Calls a helper function, on vectors if any argument is one."""
        out, simd = self.out, self.simd
        lanes = simd.lanes if any(isinstance(a, Wide) for a in args) else 0
        types = [type_of(v.dtype, lanes) for v in function.body.yields]
        if (function, lanes) not in self.unit.helpers:
            self.unit.helpers[function, lanes] = name = f"helper{len(self.unit.helpers)}"
            _helper(self.unit, name, function, lanes)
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
        self.unit.tasks += 1
        name = f"task{self.unit.tasks}"
        task = Emitter(self.unit, f"internal i32 @{name}(ptr %ctx, ptr %env, i64 %task) noinline")
        passed: list[V] = []

        def capture(value: V) -> V:
            if value.text[0] != "%":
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


def _helper(unit: Unit, name: str, function: Function, lanes: int) -> None:
    body = function.body
    args = [V("ptr", f"%arg{k}") for k in range(len(body.params))]
    results = [V("ptr", f"%result{k}") for k in range(len(body.yields))]
    mask = [V("ptr", "%mask")] if lanes else []
    unit.declarations[name] = ""
    params = ", ".join(map(str, [CONTEXT, *mask, *args, *results]))
    helper = Emitter(unit, f"internal i32 @{name}({params}) noinline")
    if lanes:
        helper.simd.lanes, helper.simd.mask = lanes, helper.out.load(vector("i1", lanes), mask[0])
        helper.varying = varying_values(body, body.params)
    pairs = zip(body.params, args, strict=True)
    operands = [held(helper.out.load(type_of(p.dtype, lanes), at)) for p, at in pairs]
    for value, result in zip(helper.run(body, operands), results, strict=True):
        helper.out.store(helper.simd.wide(value) if lanes else helper.simd.whole(value), result)
    helper.out.finish()
