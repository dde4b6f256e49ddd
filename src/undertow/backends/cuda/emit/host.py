"""Emits the host's part of a kernel as native code that calls the driver directly.

The function is `kernel(context, module, args)`. `module` holds the number of the module's first
site, the capacity of its tapes in a graph, and a handle for each launch. `args` is the same block
that the CPU backend takes.
"""

from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from undertow.backends.calls import contiguities_of
from undertow.backends.cuda.emit.emitter import DeviceArray, ScalarEmitter, Unit
from undertow.backends.cuda.emit.thread import Thread
from undertow.backends.cuda.guesses import FIRST_GUESS, OF_MODULE
from undertow.backends.guards import Guard
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.arithmetic import to_word
from undertow.backends.llvm.prologue import ARGS, Prologue, dense_strides
from undertow.backends.llvm.sites import Sites
from undertow.backends.llvm.text import Operand, i32, i64, stored_type, type_of
from undertow.ir.nodes import Function, Op, Value, free_values
from undertow.ir.operations import WRITES
from undertow.ir.types import BOOL, F64

_CONTEXT, _MODULE, _NULL = Operand("ptr", "%ctx"), Operand("ptr", "%module"), Operand("ptr", "null")
_USED, _CLAIM, _RECORD = 5, 7, 8  # These number fields of the context.
_LONGEST_TAPE = 1 << 40  # A callee is told this extent, so that it takes offsets of 64 bits.
_DECLINED = -1
_TOO_MANY_BYTES = 1 << 60

NewThread = Callable[[Unit, str, int], Thread]


class Emitted(NamedTuple):
    host: str
    device: str
    launches: list[str]
    sites: Sites
    can_fail: bool  # It can fail on the device, after the call has returned.
    # Each call has a site, and either an external symbol or a callee's number and contiguities.
    calls: list[tuple[int, Any]]


def emit_kernel(
    function: Function,
    contiguities: dict[Value, Contiguity],
    narrow: set[Value],
    callees: list[Function],
    guards: Sequence[Guard],
    new_thread: NewThread,
) -> Emitted:
    name = "".join(c if c.isascii() and c.isalnum() else "_" for c in function.name)
    host = _HostEmitter(name, new_thread, contiguities, callees)
    host.prologue(function.params, narrow, guards)
    host.run_in_context(function)
    text = files(__package__).joinpath("host.ll").read_text() + host.unit.text()
    return Emitted(
        text, host.device.text(), host.launches, host.unit.sites, host.can_fail, host.calls
    )


class _HostEmitter(ScalarEmitter):
    def __init__(
        self,
        name: str,
        new_thread: NewThread,
        contiguities: dict[Value, Contiguity],
        callees: list[Function],
    ) -> None:
        super().__init__(Unit(Sites()), f"i32 @kernel({_CONTEXT}, {_MODULE}, {ARGS})")
        self.name, self.new_thread, self.device = name, new_thread, Unit(self.unit.sites)
        self.launches: list[str] = []
        self.contiguities, self.callees = contiguities, callees
        self.calls: list[tuple[int, Any]] = []
        self.can_fail = False
        self.status = self.out.alloca("i32", i32(0))
        self.slots: dict[Value, Operand] = {}  # Each scratch array and tape has a slot.

    def prologue(
        self, params: Sequence[Value], narrow: set[Value], guards: Sequence[Guard]
    ) -> None:
        out = self.out
        prologue = Prologue(out, params, self.contiguities, address_type="i64")
        self.values.update(prologue.scalars)
        for param, (_, address, shape, strides) in prologue.arrays.items():
            self.arrays[param] = DeviceArray(address, shape, strides, param in narrow)
        for guard in guards:
            out.branch(prologue.holds(guard), tuple, lambda: self.jump("declined"), likely=True)

    def run_in_context(self, function: Function) -> None:
        out = self.out
        used = out.offset("i64", _CONTEXT, i64(_USED))
        used_by_callers = out.load("i64", used)
        out.call("i32", "cuCtxPushCurrent", out.load("ptr", _CONTEXT))
        self.run(function.body, [self.values.get(p, _NULL) for p in function.params])
        out.append("br label %leave")
        out.start_block("leave")
        for slot in self.slots.values():
            out.call("void", "release", _CONTEXT, out.load("i64", slot), declare=False)
        out.store(used_by_callers, used)
        out.call("i32", "cuCtxPopCurrent", out.alloca("ptr"))
        out.append(f"ret {out.load('i32', self.status)}")
        out.start_block("declined")
        out.append(f"ret {i32(_DECLINED)}")
        out.finish()

    def call_checked(self, function: str, *args: Operand, declare: bool = True) -> None:
        """Calls a function that returns a status, and leaves unless that is 0."""
        status = self.out.call("i32", function, *args, declare=declare)

        def leave() -> None:
            self.out.store(status, self.status)
            self.jump("leave")

        self.out.branch(self.out.compare("icmp eq", status, i32(0)), tuple, leave, likely=True)

    def spill(self, words: Sequence[Operand]) -> list[Operand]:
        """Stores words on the stack. Returns the address of each, and the address past them."""
        row = self.out.alloca(f"[{len(words)} x i64]")
        places = [self.out.offset("i64", row, i64(k)) for k in range(len(words) + 1)]
        for word, place in zip(words, places, strict=False):
            self.out.store(word, place, 8)
        return places

    def site(self, op: Op) -> Operand:
        return self.out.binary("add", self.out.load("i64", _MODULE), i64(self.unit.sites.add(op)))

    def fail(self, op: Op) -> None:
        self.call_checked("ut_report", self.site(op), self.spill(self.words(op))[0])

    on_print = fail

    def on_call(self, op: Op) -> Sequence[Operand]:
        if not op.attr.separate:
            return super().on_call(op)
        number = self.callees.index(op.attr.function)
        return self.call_python(op, (number, contiguities_of(op, self.contiguities)))

    def on_external(self, op: Op) -> Sequence[Operand]:
        return self.call_python(op, op.attr.symbol)

    def call_python(self, op: Op, callee: object) -> Sequence[Operand]:
        """Passes the operands to the device's `ut_call`, which writes any result after them."""
        out, words = self.out, list[Operand]()
        for value in op.args:
            if value.is_array:
                array = self.array(value)
                words += (array.pointer, *array.shape, *array.strides)
            else:
                words.append(to_word(out, self[value], value.dtype))
        block, site = self.spill([*words, i64(0)]), self.unit.sites.add_call(op)
        self.calls.append((site, callee))
        self.call_checked(
            "ut_call", out.binary("add", out.load("i64", _MODULE), i64(site)), block[0]
        )
        return [out.load(type_of(result.dtype), block[-2]) for result in op.results]

    def on_print_log(self, op: Op) -> None:
        first, *_ = [self.site(each) for each in op.attr]
        self.call_checked("ut_print_log", first, self.array(op.args[0]).pointer, self[op.args[1]])

    def on_fetch(self, op: Op) -> Sequence[Operand]:
        out, dtype = self.out, op.result.dtype
        place, cell = out.alloca("i64"), self.array(op.args[0]).pointer
        self.call_checked("ut_fetch", place, cell, i64(dtype.size), i64(int(op.attr)))
        value = out.load(stored_type(dtype), place)
        return [out.convert("trunc", value, "i1") if dtype is BOOL else value]

    def on_settle(self, op: Op) -> None:
        """Raises a failure that a `fetch` has left unreported."""
        self.call_checked("ut_fetch", _NULL, i64(0), i64(0), i64(1))

    def guess(self, op: Op) -> Operand:
        if op.attr == OF_MODULE:
            return self.out.offset("i64", _MODULE, i64(1))
        name = f"guess{op.attr}"
        self.unit.declarations[name] = f"@{name} = internal global i64 {FIRST_GUESS}"
        return Operand("ptr", f"@{name}")

    def on_recall(self, op: Op) -> Sequence[Operand]:
        return [self.out.load("i64", self.guess(op), 8)]

    def on_remember(self, op: Op) -> None:
        self.out.store(self[op.args[0]], self.guess(op), 8)

    def on_tape(self, op: Op) -> None:
        self.slots[op.result] = self.out.alloca(
            "[2 x i64]", Operand("[2 x i64]", "zeroinitializer")
        )
        shape = self.all(op.args) if op.code == "alloc" else [i64(_LONGEST_TAPE)]
        self.arrays[op.result] = DeviceArray(_NULL, shape, dense_strides(self.out, shape))

    def on_alloc(self, op: Op) -> None:
        assert not op.attr, "zeroing must have been made explicit"
        self.on_tape(op)
        self.grow(op.result, self.all(op.args), keep=False)

    def on_reserve(self, op: Op) -> None:
        self.grow(op.args[0], [self[op.args[1]]], keep=True)

    def grow(self, array: Value, shape: Sequence[Operand], keep: bool) -> None:
        out = self.out
        size, approximate_size = i64(array.dtype.size), Operand("double", f"{array.dtype.size}.0")
        for extent in shape:
            extent = out.intrinsic("smax", extent, i64(0))
            size = out.binary("mul", size, extent)
            approximate_size = out.binary(
                "fmul", approximate_size, out.convert("sitofp", extent, type_of(F64))
            )
        fits = out.compare("fcmp olt", approximate_size, Operand("double", f"{_TOO_MANY_BYTES}.0"))
        operands = self.slots[array], out.select(fits, size, i64(_TOO_MANY_BYTES))
        self.call_checked("grow", _CONTEXT, *operands, Operand("i1", str(int(keep))), declare=False)

    def array(self, value: Value) -> DeviceArray:
        array, slot = self.arrays[value], self.slots.get(value)
        return array._replace(pointer=self.out.load("i64", slot)) if slot else array

    def on_launch(self, op: Op) -> None:
        out, name = self.out, f"ut_{self.name}_{len(self.launches)}"
        self.launches.append(name)
        thread = self.new_thread(self.device, name, op.attr)
        words = self.pass_arguments(op, thread)
        sites = len(self.unit.sites.table)
        thread.emit(op)
        self.can_fail |= len(self.unit.sites.table) > sites
        params = self.spill(self.spill(words)[:-1])[0]
        handle = out.load("ptr", out.offset("i64", _MODULE, i64(1 + len(self.launches))))
        grid = [out.convert("trunc", self[op.args[0]], "i32"), i32(1), i32(1)]
        block = [i32(op.attr), i32(1), i32(1)]
        stream = out.call("ptr", "stream", _CONTEXT, declare=False)
        self.call_checked("cuLaunchKernel", handle, *grid, *block, i32(0), stream, params, _NULL)

    def pass_arguments(self, launch: Op, thread: Thread) -> list[Operand]:
        """Gives the thread the host's values that it uses, and returns the launch's parameters."""
        out, ops = self.out, list(launch.body.walk())
        written = {op.args[0] for op in ops if op.code in WRITES}
        words: list[Operand] = []
        passed: dict[Operand, Operand] = {}

        def scalar(value: Operand) -> Operand:
            if not value.is_constant and value not in passed:
                is_flag = value.type == "i1"
                words.append(out.convert("zext", value, "i32") if is_flag else value)
                passed[value] = thread.out.convert("trunc", thread.word(words[-1].type), value.type)
            return passed.get(value, value)

        for value in free_values(launch):
            if not value.is_array:
                thread.values[value] = scalar(self[value])
                continue
            array = self.array(value)
            words.append(array.pointer)
            pointer = thread.pointer(value in written)
            uses_shape = any(op.code == "dim" and op.args[0] is value for op in ops)
            shape = [*map(scalar, array.shape)] if uses_shape else ()
            thread.arrays[value] = DeviceArray(
                pointer, shape, [*map(scalar, array.strides)], array.narrow
            )
        if any(op.code in ("index", "check", "healthy") for op in ops):
            fields = (
                out.call("i64", "field", _CONTEXT, i32(k), declare=False) for k in (_CLAIM, _RECORD)
            )
            words += [*fields, out.load("i64", _MODULE)]
            thread.declare_failure_parameters()
        return words
