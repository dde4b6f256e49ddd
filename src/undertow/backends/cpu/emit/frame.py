"""One native function under construction: its way out on failure, its heap blocks, its polling."""

from collections.abc import Sequence

from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.text import Body, Module, V, i32, i64

CONTEXT = V("ptr", "%ctx")
_POLL_EVERY = 1 << 20  # iterations


class Frame(Body):
    """The function takes `%ctx` first and returns a status; `native` defines both."""

    has_blocks = False  # shuffles are cheap only within 128 bits

    def __init__(self, module: Module, header: str, machine: Machine) -> None:
        super().__init__(module, f"{header} alignstack(64)")  # or spills straddle cache lines
        self._machine = machine
        self._exits: list[tuple[V, str]] = []  # Each is a status and the block that it ends.
        self._budget = self.alloca("i64", i64(_POLL_EVERY))
        self._slots: list[V] = []
        self.needs_fence = False  # it has stores that bypass the caches, and so their ordering

    def finish(self) -> None:
        self._exits.append((i32(0), self.label))
        self.do("br label %leave")
        self.start("leave")
        sources = ", ".join(f"[{status.text}, %{label}]" for status, label in self._exits)
        status = self("i32", f"phi i32 {sources}")
        if self.needs_fence:
            self.do("fence seq_cst")
        for slot in self._slots:
            self.call("void", "ut_release", slot)
        self.do(f"ret {status}")
        super().finish()

    def define(self, name: str, params: Sequence[V]) -> "Frame | None":
        """Starts another function of the module, unless it has one of that name already."""
        if name in self.module.declarations:
            return None
        self.module.declarations[name] = ""
        header = f"internal i32 @{name}({', '.join(map(str, params))}) noinline"
        return Frame(self.module, header, self._machine)

    def leave(self, status: V) -> None:
        self._exits.append((status, self.label))
        self.do("br label %leave")
        self.start(self.name("unreached"))

    def require(self, status: V) -> None:
        """Leaves the function with `status` unless that is 0."""
        succeeded, following = self.compare("icmp eq", status, i32(0)), self.name("succeeded")
        self._exits.append((status, self.label))
        self.do(f"br {succeeded}, label %{following}, label %leave, !prof !0")
        self.start(following)

    def opaque(self, value: V) -> V:
        """The same vector, whose origin LLVM cannot see, where that matters."""
        return value

    def across(self, opcode: str, mask: V) -> V:
        """The "or" or the "and" of all lanes."""
        bits = self.convert("bitcast", mask, f"i{mask.lanes}")
        if opcode == "or":
            return self.compare("icmp ne", bits, i32(0))
        return self.compare("icmp eq", bits, i32(-1))

    def report(self, function: str, site: int, words: Sequence[V]) -> V:
        buffer = self.alloca(f"[{len(words)} x i64]")
        for k, word in enumerate(words):
            self.store(word, self.offset("i64", buffer, i64(k)))
        return self.call("i32", function, CONTEXT, i32(site), buffer, i32(len(words)))

    def call_rarely(self, function: str, *args: V) -> V:
        """Calls through a stub that saves every register, so that the loops around need not."""
        machine, stub = self._machine, f"{function}_rarely"
        if not machine.triple.startswith("x86_64"):
            return self.call("i32", function, *args)
        saves = 'noinline nounwind "no_caller_saved_registers"'
        if stub not in self.module.declarations:
            self.module.declarations[stub] = ""
            params = [V(arg.type, f"%arg{k}") for k, arg in enumerate(args)]
            # LLVM would end it with `vzeroupper`, which clears most of what it has just restored.
            features = f'"target-features"="{machine.features},-vzeroupper"'
            header = f"internal i32 @{stub}({', '.join(map(str, params))}) {saves} {features}"
            body = Body(self.module, f'{header} "disable-tail-calls"="true"')
            body.do(f"ret {body.call('i32', function, *params)}")
            body.finish()
        return self("i32", f"call i32 @{stub}({', '.join(map(str, args))}) {saves}")

    def spend(self, iterations: V) -> None:
        """Counts work, and now and then asks whether to stop."""

        def poll() -> None:
            self.store(i64(_POLL_EVERY), self._budget)
            self.require(self.call_rarely("ut_poll", CONTEXT))

        left = self.binary("sub", self.load("i64", self._budget), iterations)
        self.store(left, self._budget)
        self.branch(self.compare("icmp sgt", left, i64(0)), tuple, poll, likely=True)

    def slot(self) -> V:
        """A heap block, at first empty, that lasts until the function returns."""
        self._slots.append(self.alloca("{ptr, i64}", V("{ptr, i64}", "zeroinitializer")))
        return self._slots[-1]

    def grow(self, slot: V, size: V, keep: bool) -> V:
        """Makes the block at least `size` bytes, and returns its address."""
        capacity = self.capacity(slot)

        def enlarge() -> None:
            kept = capacity if keep else i64(0)
            self.require(self.call_rarely("ut_grow", CONTEXT, slot, size, kept))

        self.branch(self.compare("icmp ule", size, capacity), tuple, enlarge, likely=True)
        return self.load("ptr", slot)

    def capacity(self, slot: V) -> V:
        return self.load("i64", self.offset("i64", slot, i64(1)))

    def size(self, factors: Sequence[V]) -> V:
        """A product of sizes, or -1, which `grow` refuses, if it overflows."""
        total = factors[0]
        for factor in factors[1:]:
            pair = self.call("{i64, i1}", "llvm.umul.with.overflow.i64", total, factor)
            product = self("i64", f"extractvalue {pair}, 0")
            total = self.select(self("i1", f"extractvalue {pair}, 1"), i64(-1), product)
        return total
