"""One native function under construction, with its exit path, its heap blocks and its polling."""

from collections.abc import Sequence

from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import FunctionBuilder, Module, Operand, i32, i64

CONTEXT = Operand("ptr", "%ctx")
_POLL_EVERY = 1 << 20  # A kernel polls for signals after this many iterations.


class Frame(FunctionBuilder):
    """A function that takes `%ctx` first and returns a status, as `native` describes."""

    shuffles_by_blocks = False  # If true, a shuffle is cheap only within a block of 128 bits.

    def __init__(self, module: Module, header: str, machine: Machine) -> None:
        # This keeps spills within cache lines.
        super().__init__(module, f"{header} alignstack(64)")
        self._machine, self.has_masked_memory = machine, machine.has_masked_memory
        self._exits: list[tuple[Operand, str]] = []  # Each is a status and the block that it ends.
        self._until_poll = self.alloca("i64", i64(_POLL_EVERY))
        self._slots: list[Operand] = []
        self.needs_fence = False  # Non-temporal stores are not ordered without a fence.

    def finish(self) -> None:
        self._exits.append((i32(0), self.label))
        self.append("br label %leave")
        self.start_block("leave")
        sources = ", ".join(f"[{status.text}, %{label}]" for status, label in self._exits)
        status = self("i32", f"phi i32 {sources}")
        if self.needs_fence:
            self.append("fence seq_cst")
        for slot in self._slots:
            self.call("void", "ut_release", slot)
        self.append(f"ret {status}")
        super().finish()

    def define(self, name: str, params: Sequence[Operand]) -> "Frame | None":
        """Starts another function of the module, unless it has one of that name already."""
        if name in self.module.declarations:
            return None
        self.module.declarations[name] = ""
        header = f"internal i32 @{name}({', '.join(map(str, params))}) noinline"
        return Frame(self.module, header, self._machine)

    def leave(self, status: Operand) -> None:
        self._exits.append((status, self.label))
        self.append("br label %leave")
        self.start_block(self.new_name("unreached"))

    def require_success(self, status: Operand) -> None:
        """Leaves the function with `status` unless that is 0."""
        succeeded, following = self.compare("icmp eq", status, i32(0)), self.new_name("succeeded")
        self._exits.append((status, self.label))
        self.append(f"br {succeeded}, label %{following}, label %leave, !prof !0")
        self.start_block(following)

    def opaque(self, value: Operand) -> Operand:
        """Returns the same vector, with its origin hidden from LLVM on targets where that helps."""
        return value

    def reduce_mask(self, opcode: str, mask: Operand) -> Operand:
        """Returns the "or" or the "and" of all lanes of a mask."""
        bits = self.bits(mask)
        if opcode == "or":
            return self.compare("icmp ne", bits, i32(0))
        return self.compare("icmp eq", bits, i32(-1))

    def report(self, function: str, site: int, words: Sequence[Operand]) -> Operand:
        buffer = self.alloca(f"[{len(words)} x i64]")
        for k, word in enumerate(words):
            self.store(word, self.offset("i64", buffer, i64(k)))
        return self.call("i32", function, CONTEXT, i32(site), buffer, i32(len(words)))

    def call_rarely(self, function: str, *args: Operand) -> Operand:
        """Calls through a stub that saves every register, so that the loops around it need not."""
        machine, stub = self._machine, f"{function}_rarely"
        if not machine.triple.startswith("x86_64"):
            return self.call("i32", function, *args)
        saves = 'noinline nounwind "no_caller_saved_registers"'
        if stub not in self.module.declarations:
            self.module.declarations[stub] = ""
            params = [Operand(arg.type, f"%arg{k}") for k, arg in enumerate(args)]
            # LLVM would end the stub with `vzeroupper`, which clears most of the restored
            # registers.
            features = f'"target-features"="{machine.features},-vzeroupper"'
            header = f"internal i32 @{stub}({', '.join(map(str, params))}) {saves} {features}"
            body = FunctionBuilder(self.module, f'{header} "disable-tail-calls"="true"')
            body.append(f"ret {body.call('i32', function, *params)}")
            body.finish()
        return self("i32", f"call i32 @{stub}({', '.join(map(str, args))}) {saves}")

    def count_iterations(self, iterations: Operand) -> None:
        """Counts iterations, and polls for signals and failures whenever enough have run."""

        def poll() -> None:
            self.store(i64(_POLL_EVERY), self._until_poll)
            self.require_success(self.call_rarely("ut_poll", CONTEXT))

        left = self.binary("sub", self.load("i64", self._until_poll), iterations)
        self.store(left, self._until_poll)
        self.branch(self.compare("icmp sgt", left, i64(0)), tuple, poll, likely=True)

    def slot(self) -> Operand:
        """Returns an empty slot for a heap block that lasts until the function returns."""
        self._slots.append(self.alloca("{ptr, i64}", Operand("{ptr, i64}", "zeroinitializer")))
        return self._slots[-1]

    def grow(self, slot: Operand, size: Operand, keep: bool) -> Operand:
        """Makes the block at least `size` bytes, and returns its address."""
        capacity = self.capacity(slot)

        def enlarge() -> None:
            kept = capacity if keep else i64(0)
            self.require_success(self.call_rarely("ut_grow", CONTEXT, slot, size, kept))

        self.branch(self.compare("icmp ule", size, capacity), tuple, enlarge, likely=True)
        return self.load("ptr", slot)

    def capacity(self, slot: Operand) -> Operand:
        return self.load("i64", self.offset("i64", slot, i64(1)))

    def checked_product(self, factors: Sequence[Operand]) -> Operand:
        """Returns a product of sizes. On overflow it returns -1, which `grow` refuses."""
        total = factors[0]
        for factor in factors[1:]:
            pair = self.call("{i64, i1}", "llvm.umul.with.overflow.i64", total, factor)
            product = self("i64", f"extractvalue {pair}, 0")
            total = self.select(self("i1", f"extractvalue {pair}, 1"), i64(-1), product)
        return total
