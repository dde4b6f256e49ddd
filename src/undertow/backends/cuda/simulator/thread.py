"""Emits a thread's program for the simulator, as a coroutine that yields at each barrier.

`simulator.ll` runs the threads of a block in turn until all have ended.
"""

from collections.abc import Callable

from undertow.backends.cuda.emit.emitter import Unit
from undertow.backends.cuda.emit.thread import Thread
from undertow.backends.llvm.text import Operand, i32, i64
from undertow.ir.types import DType

# This is added to device addresses, so that the host cannot read device memory by mistake.
DEVICE_OFFSET = 1 << 54

_BLOCK, _RANK, _HANDLE = (
    Operand("ptr", "%block"),
    Operand("i32", "%rank"),
    Operand("ptr", "%handle"),
)
_NULL, _FALSE = Operand("ptr", "null"), Operand("i1", "false")


class Simulated(Thread):
    GLOBAL = "ptr"
    SCOPE = ""

    def __init__(self, unit: Unit, name: str, block: int) -> None:
        super().__init__(unit, name, block)
        self.count, self.yields = 0, False
        self.out.append("br label %prologue")
        self.out.start_block("begun")

    def word(self, type: str) -> Operand:
        out, self.count = self.out, self.count + 1
        place = out.offset("ptr", Operand("ptr", "%params"), i64(self.count - 1))
        return out.load(type, out.load("ptr", place))

    def pointer(self, written: bool) -> Operand:
        address = self.out.binary("sub", self.word("i64"), i64(DEVICE_OFFSET))
        return self.out.convert("inttoptr", address, "ptr")

    def finish(self) -> None:
        out, params = self.out, f"ptr %params, {_BLOCK}, i32 %number, {_RANK}"
        out.header = f"void @{self.name}({params}) {'presplitcoroutine' * self.yields}"
        count = f"{self.name}_params"  # A graph copies a launch's parameters.
        self.unit.declarations[count] = f"@{count} = constant i64 {self.count}"
        out.append("br label %epilogue")
        out.start_block("prologue")
        if self.yields:
            self._begin_and_end()
        else:
            out.append("br label %begun")
            out.start_block("epilogue")
        out.append("ret void")
        out.finish()

    def _begin_and_end(self) -> None:
        out = self.out
        token = out.call("token", "llvm.coro.id", i32(16), _NULL, _NULL, _NULL)
        frame = out.call("ptr", "malloc", out.call("i64", "llvm.coro.size.i64"))
        self.unit.declarations["llvm.coro.begin"] = "declare ptr @llvm.coro.begin(token, ptr)"
        out.append(f"{_HANDLE.text} = call ptr @llvm.coro.begin({token}, {frame})")
        out.call("void", "sim_suspended", _BLOCK, _RANK, _HANDLE)
        out.append("br label %begun")
        out.start_block("epilogue")
        out.call("void", "sim_suspended", _BLOCK, _RANK, _NULL)
        out.call("void", "free", out.call("ptr", "llvm.coro.free", token, _HANDLE))
        out.append("br label %yield")
        out.start_block("yield")
        out.call("void", "llvm.coro.end", _HANDLE, _FALSE, Operand("token", "none"))

    def coordinates(self) -> tuple[Operand, Operand]:
        return Operand("i32", "%number"), _RANK

    def barrier(self, width: int) -> None:
        out, self.yields = self.out, True
        ticket = out.call("i64", "sim_arrive", _BLOCK, _RANK, i32(width))

        def must_wait() -> Operand:
            return out.call("i1", "sim_must_wait", _BLOCK, _RANK, i32(width), ticket)

        def wait() -> list[Operand]:
            resumed = out.new_name("resumed")
            state = out.call("i8", "llvm.coro.suspend", Operand("token", "none"), _FALSE)
            out.append(
                f"switch {state}, label %yield [i8 0, label %{resumed} i8 1, label %epilogue]"
            )
            out.start_block(resumed)
            return [must_wait()]

        out.loop(must_wait(), [], wait)

    def shuffle(self, bits: Operand, distance: Operand, width: int) -> Operand:
        out = self.out
        words = out.call("ptr", "sim_exchange", _BLOCK, _RANK, i32(width))
        out.store(bits, out.offset("i64", words, _RANK))
        self.barrier(width)
        return out.load(bits.type, out.offset("i64", words, out.binary("xor", _RANK, distance)))

    def butterfly(
        self, width: int, value: Operand, step: Callable[[Operand, Operand], Operand]
    ) -> Operand:
        """Emits the steps as a loop, since each yield of a coroutine is slow to compile."""

        def each(power: Operand, total: Operand) -> list[Operand]:
            return [step(self.out.binary("shl", i32(1), power), total)]

        return self.out.counted_loop(i32(0), i32(width.bit_length() - 1), 1, [value], each)[0]

    def shared_words(self) -> Operand:
        return self.out.call("ptr", "sim_shared", _BLOCK)

    def has_atomic_add(self, dtype: DType) -> bool:
        return not dtype.is_half
