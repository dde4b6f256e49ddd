"""A thread's program for the simulator, as a coroutine that yields wherever threads meet.

`simulator.ll` has the other half: it runs the threads of a block in turn until all have ended.
"""

from collections.abc import Callable

from undertow.backends.cuda.emit.emitter import Unit
from undertow.backends.cuda.emit.thread import Thread
from undertow.backends.llvm.text import V, i32, i64
from undertow.ir.types import DType

# Added to the address of device memory, so that the host cannot read it by mistake.
DEVICE_OFFSET = 1 << 54

_BLOCK, _RANK, _HANDLE = V("ptr", "%block"), V("i32", "%rank"), V("ptr", "%handle")
_NULL, _FALSE = V("ptr", "null"), V("i1", "false")


class Simulated(Thread):
    GLOBAL = "ptr"
    SCOPE = ""

    def __init__(self, unit: Unit, name: str, block: int) -> None:
        super().__init__(unit, name, block)
        self.count, self.yields = 0, False
        self.out.do("br label %prologue")
        self.out.start("begun")

    def word(self, type: str) -> V:
        out, self.count = self.out, self.count + 1
        place = out.offset("ptr", V("ptr", "%params"), i64(self.count - 1))
        return out.load(type, out.load("ptr", place))

    def pointer(self, written: bool) -> V:
        address = self.out.binary("sub", self.word("i64"), i64(DEVICE_OFFSET))
        return self.out.convert("inttoptr", address, "ptr")

    def finish(self) -> None:
        out, params = self.out, f"ptr %params, {_BLOCK}, i32 %number, {_RANK}"
        out.header = f"void @{self.name}({params}) {'presplitcoroutine' * self.yields}"
        out.do("br label %epilogue")
        out.start("prologue")
        if self.yields:
            self._begin_and_end()
        else:
            out.do("br label %begun")
            out.start("epilogue")
        out.do("ret void")
        out.finish()

    def _begin_and_end(self) -> None:
        out = self.out
        token = out.call("token", "llvm.coro.id", i32(16), _NULL, _NULL, _NULL)
        frame = out.call("ptr", "malloc", out.call("i64", "llvm.coro.size.i64"))
        self.unit.declarations["llvm.coro.begin"] = "declare ptr @llvm.coro.begin(token, ptr)"
        out.do(f"{_HANDLE.text} = call ptr @llvm.coro.begin({token}, {frame})")
        out.call("void", "sim_suspended", _BLOCK, _RANK, _HANDLE)
        out.do("br label %begun")
        out.start("epilogue")
        out.call("void", "sim_suspended", _BLOCK, _RANK, _NULL)
        out.call("void", "free", out.call("ptr", "llvm.coro.free", token, _HANDLE))
        out.do("br label %yield")
        out.start("yield")
        out.call("void", "llvm.coro.end", _HANDLE, _FALSE, V("token", "none"))

    def place(self) -> tuple[V, V]:
        return V("i32", "%number"), _RANK

    def barrier(self, width: int) -> None:
        out, self.yields = self.out, True
        ticket = out.call("i64", "sim_arrive", _BLOCK, _RANK, i32(width))

        def must_wait() -> V:
            return out.call("i1", "sim_must_wait", _BLOCK, _RANK, i32(width), ticket)

        def wait() -> list[V]:
            resumed = out.name("resumed")
            state = out.call("i8", "llvm.coro.suspend", V("token", "none"), _FALSE)
            out.do(f"switch {state}, label %yield [i8 0, label %{resumed} i8 1, label %epilogue]")
            out.start(resumed)
            return [must_wait()]

        out.loop(must_wait(), [], wait)

    def shuffle(self, bits: V, distance: V, width: int) -> V:
        out = self.out
        words = out.call("ptr", "sim_exchange", _BLOCK, _RANK, i32(width))
        out.store(bits, out.offset("i64", words, _RANK))
        self.barrier(width)
        return out.load(bits.type, out.offset("i64", words, out.binary("xor", _RANK, distance)))

    def butterfly(self, width: int, value: V, step: Callable[[V, V], V]) -> V:
        """As a loop, since each place where a coroutine yields takes long to compile."""

        def each(power: V, total: V) -> list[V]:
            return [step(self.out.binary("shl", i32(1), power), total)]

        return self.out.count(i32(0), i32(width.bit_length() - 1), 1, [value], each)[0]

    def shared_words(self) -> V:
        return self.out.call("ptr", "sim_shared", _BLOCK)

    def has_atomic_add(self, dtype: DType) -> bool:
        return not dtype.is_half
