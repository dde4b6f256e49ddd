"""Emits the body of a launch. `ptx` and `simulator.thread` supply what depends on the target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from undertow.backends.cuda.emit.atomics import Atomics
from undertow.backends.cuda.emit.emitter import DeviceArray, ScalarEmitter, Unit
from undertow.backends.cuda.schedule.mapping import WARP
from undertow.backends.llvm.atomics import swapped
from undertow.backends.llvm.prologue import dense_strides
from undertow.backends.llvm.text import Operand, i32, i64, stored_type, type_of
from undertow.ir.attributes import Atomic
from undertow.ir.nodes import Op
from undertow.ir.operations import SWAPS
from undertow.ir.types import BOOL, I32, U32, DType


class Thread(ScalarEmitter, ABC):
    """Emits a thread's function. Its parameters are 8-byte words, which are declared in order."""

    GLOBAL: str  # This is the type of a pointer to device memory.
    SCOPE: str  # This is the synchronisation scope of atomics.

    def __init__(self, unit: Unit, name: str, block: int) -> None:
        super().__init__(unit, "")
        self.name, self.block = name, block
        self.attempt_ends: list[str] = []  # Each enclosing `attempt` has a label here.
        self.atomics = Atomics(self.out, self.SCOPE, self.has_atomic_add)

    @abstractmethod
    def word(self, type: str) -> Operand:
        """Declares the next parameter."""

    @abstractmethod
    def pointer(self, written: bool) -> Operand:
        """Declares the next parameter as an address on the device."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def coordinates(self) -> tuple[Operand, Operand]:
        """Returns the number of the block and the thread's number in it, both as i32."""

    @abstractmethod
    def shuffle(self, bits: Operand, distance: Operand, width: int) -> Operand:
        """Returns the i32 or i64 of the thread in this warp whose number is ours xor `distance`."""

    @abstractmethod
    def barrier(self, width: int) -> None: ...

    @abstractmethod
    def shared_words(self) -> Operand:
        """Returns the address of shared memory that has a word for each warp of the block."""

    @abstractmethod
    def has_atomic_add(self, dtype: DType) -> bool:
        """Returns whether the target has an atomic addition for this float type."""

    def butterfly(
        self, width: int, value: Operand, step: Callable[[Operand, Operand], Operand]
    ) -> Operand:
        """Applies `step(distance, value)` for each power of two below `width`."""
        for power in range(width.bit_length() - 1):
            value = step(i32(1 << power), value)
        return value

    def vote(self, flag: Operand, width: int) -> Operand:
        """Returns whether `flag` is set in any thread of the team."""
        return self.all_reduce("max", BOOL, flag, width)

    def declare_failure_parameters(self) -> None:
        """Declares the parameters for failures: the claim flag, the record and the first site."""
        self.claim = self.pointer(written=True)
        self.record = self.pointer(written=True)
        self.first_site = self.word("i64")

    def emit(self, launch: Op) -> None:
        out = self.out
        block, self.rank = self.coordinates()
        first = out.binary("mul nuw", block, i32(self.block))
        self.run(launch.body, [out.convert("zext", out.binary("add nuw", first, self.rank), "i64")])
        self.finish()

    def on_stride(self, op: Op) -> Sequence[Operand]:
        out, (first, stop, step, *inits) = self.out, self.all(op.args)
        less, add = ("icmp ult", "add nuw") if op.args[0].dtype is U32 else ("icmp slt", "add nsw")

        def iteration(k: Operand, *state: Operand) -> Sequence[Operand]:
            following = self.run(op.body, [k, *state])
            k = out.binary(add, k, step)
            return [out.compare(less, k, stop), k, *following]

        return out.loop(out.compare(less, first, stop), [first, *inits], iteration)[1:]

    def on_attempt(self, op: Op) -> Sequence[Operand]:
        out, label = self.out, self.out.new_name("caught")
        failed = out.alloca("i1")
        slots = [out.alloca(type_of(result.dtype)) for result in op.results]
        out.store(Operand("i1", "true"), failed)
        self.attempt_ends.append(label)
        for value, slot in zip(self.run(op.body), slots, strict=True):
            out.store(value, slot)
        self.attempt_ends.pop()
        out.store(Operand("i1", "false"), failed)
        out.append(f"br label %{label}")
        out.start_block(label)
        if op.attr:
            own = out.load("i1", failed)
            out.branch(self.vote(own, op.attr) if op.attr > 1 else own, self.abandon_attempt)
        return [out.load(type_of(r.dtype), slot) for r, slot in zip(op.results, slots, strict=True)]

    def abandon_attempt(self) -> None:
        self.jump(self.attempt_ends[-1])

    def on_healthy(self, op: Op) -> None:
        # A plain load sees every earlier launch, and is served by the multiprocessor's own cache.
        claimed = self.out.load("i32", self.claim, 4)
        self.out.branch(
            self.out.compare("icmp eq", claimed, i32(0)), tuple, self.abandon_attempt, True
        )

    def fail(self, op: Op) -> None:
        """Ends the attempt. The first thread to fail records its site plus 1, and its values."""
        out = self.out

        def report() -> None:
            site = out.binary("add", self.first_site, i64(self.unit.sites.add(op) + 1))
            for k, word in enumerate([site, *self.words(op)]):
                out.store(word, out.offset("i64", self.record, i64(k)), 8)

        if op.attr:
            claimed = self.atomics.swap(I32, self.claim, i32(1), i32(0))
            out.branch(out.compare("icmp eq", claimed, i32(0)), report)
        self.abandon_attempt()

    def on_scale(self, op: Op) -> Sequence[Operand]:
        out = self.out
        n, multiplier, shift = (out.convert("zext", v, "i64") for v in self.all(op.args))
        scaled = out.binary("lshr", out.binary("mul nuw", n, multiplier), shift)
        return [out.convert("trunc", scaled, "i32")]

    def on_barrier(self, op: Op) -> None:
        self.barrier(op.attr)

    def on_combine(self, op: Op) -> Sequence[Operand]:
        kind, width = op.attr.kind, op.attr.team_size
        return [self.all_reduce(kind, op.result.dtype, self[op.args[0]], width)]

    def all_reduce(self, kind: str, dtype: DType, value: Operand, width: int) -> Operand:
        """Reduces over a team. Every thread gets the same bits, so that they all branch alike."""
        out = self.out
        whole, bits = f"i{8 * dtype.size}", "i64" if dtype.size == 8 else "i32"
        plain = whole if dtype.is_float else value.type

        def step(lanes: int, distance: Operand, own: Operand) -> Operand:
            word = out.convert("zext", out.convert("bitcast", own, plain), bits)
            word = out.convert("trunc", self.shuffle(word, distance, lanes), plain)
            other = out.convert("bitcast", word, own.type)
            # With +0 and -0, the order of operands matters.
            if dtype.is_float and kind in ("min", "max"):
                is_low = out.compare("icmp eq", out.binary("and", self.rank, distance), i32(0))
                own, other = out.select(is_low, own, other), out.select(is_low, other, own)
            return self.combine(kind, dtype, own, other)

        lanes = min(width, WARP)
        value = self.butterfly(lanes, value, partial(step, lanes))
        if width <= WARP:
            return value
        words, warps = self.shared_words(), width // WARP
        lane = out.binary("and", self.rank, i32(WARP - 1))
        mine = out.offset("i64", words, out.binary("lshr", self.rank, i32(WARP.bit_length() - 1)))
        self.barrier(width)
        out.branch(out.compare("icmp eq", lane, i32(0)), lambda: out.store(value, mine, 8))
        self.barrier(width)
        theirs = out.offset("i64", words, out.binary("and", lane, i32(warps - 1)))
        return self.butterfly(warps, out.load(value.type, theirs, 8), partial(step, WARP))

    def on_alloc(self, op: Op) -> None:
        shape, size = self.all(op.args), prod(max(0, n or 0) for n in op.result.shape)
        pointer = self.out.alloca(f"[{size} x {stored_type(op.result.dtype)}]")
        self.arrays[op.result] = DeviceArray(
            pointer, shape, dense_strides(self.out, shape), narrow=True
        )

    def address(self, op: Op) -> Operand:
        out, array = self.out, self.arrays[op.args[0]]
        type, flags = ("i32", " nuw") if array.narrow else ("i64", "")
        offset = Operand(type, "0")
        for index, stride in zip(self.all(op.indices), array.strides, strict=True):
            factors = (out.convert("trunc", factor, type) for factor in (index, stride))
            offset = out.binary(f"add{flags}", offset, out.binary(f"mul{flags}", *factors))
        element = stored_type(op.args[0].dtype)
        return out.offset(element, array.pointer, out.convert("zext", offset, "i64"))

    def loaded(self, stored: Operand, dtype: DType) -> Operand:
        return self.out.compare("icmp ne", stored, Operand("i8", "0")) if dtype is BOOL else stored

    def stored(self, value: Operand, dtype: DType) -> Operand:
        return self.out.convert("zext", value, stored_type(dtype))

    def on_load(self, op: Op) -> Sequence[Operand]:
        dtype = op.result.dtype
        return [self.loaded(self.out.load(stored_type(dtype), self.address(op), dtype.size), dtype)]

    def on_store(self, op: Op) -> None:
        dtype = op.args[0].dtype
        self.out.store(self.stored(self[op.args[1]], dtype), self.address(op), dtype.size)

    def on_accumulate(self, op: Op) -> Sequence[Operand]:
        out, dtype, kind = self.out, op.args[0].dtype, str(op.attr)
        pointer, value = self.address(op), self[op.args[1]]

        def updated(old: Operand) -> Operand:
            if kind in SWAPS:
                return swapped(out, old, *self.all(op.operands))
            return self.stored(self.combine(kind, dtype, self.loaded(old, dtype), value), dtype)

        if isinstance(op.attr, Atomic) and kind in SWAPS:
            old = self.atomics.swap(dtype, pointer, *self.all(op.operands))
        elif isinstance(op.attr, Atomic):
            old = self.atomics.update(kind, dtype, pointer, self.stored(value, dtype), updated)
        else:
            old = out.load(stored_type(dtype), pointer, dtype.size)
            out.store(updated(old), pointer, dtype.size)
        return [self.loaded(old, dtype)] if op.results else []
