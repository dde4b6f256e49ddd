"""Writes LLVM IR as text, with structured control flow. It is much faster than `llvmlite.ir`."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from undertow.ir.types import BOOL, DType


class Operand(NamedTuple):
    """An operand of an LLVM instruction. It is formatted as `type text`."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def lanes(self) -> int:
        """The number of lanes, which is 0 for a scalar."""
        return int(self.type[1 : self.type.index(" ")]) if self.type[0] == "<" else 0

    @property
    def is_constant(self) -> bool:
        return self.text[0] != "%"

    @property
    def element(self) -> str:
        return self.type[self.type.index("x ") + 2 : -1] if self.type[0] == "<" else self.type


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def type_of(dtype: DType, lanes: int = 0) -> str:
    """Returns the type of a value in a register. A 16-bit float is held as its bits."""
    if dtype.is_float and dtype.size > 2:
        return vector("float" if dtype.size == 4 else "double", lanes)
    return vector("i1" if dtype is BOOL else f"i{8 * dtype.size}", lanes)


def stored_type(dtype: DType, lanes: int = 0) -> str:
    return vector("i8", lanes) if dtype is BOOL else type_of(dtype, lanes)


def mangled(type: str) -> str:
    """Returns a type as it is spelled in an intrinsic's name."""
    v = Operand(type, "")
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(v.element, v.element)
    return f"v{v.lanes}{element}" if v.lanes else element


def literal(value: float, dtype: DType, lanes: int = 0) -> Operand:
    if not dtype.is_float:
        text = str(int(value))
    elif dtype.size == 2:
        text = str(np.array(value, dtype.numpy).view(np.uint16))
    else:
        text = "0x" + struct.pack(">d", value).hex()
    return Operand(type_of(dtype, lanes), f"splat ({type_of(dtype)} {text})" if lanes else text)


def i64(value: int) -> Operand:
    return Operand("i64", str(value))


def i32(value: int) -> Operand:
    return Operand("i32", str(value))


def integers(values: Sequence[int], element: str = "i32") -> Operand:
    return Operand(vector(element, len(values)), f"<{', '.join(f'{element} {v}' for v in values)}>")


def zero(type: str) -> Operand:
    return Operand(type, "zeroinitializer")


Arm = Callable[[], Sequence[Operand] | None]


class Module:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.declarations: dict[str, str] = {}

    def text(self) -> str:
        weights = '!0 = !{!"branch_weights", i32 100000, i32 1}'
        unroll = '!1 = distinct !{!1, !{!"llvm.loop.unroll.full"}}'
        return "\n".join([*self.declarations.values(), *self.parts, weights, unroll, ""])


class FunctionBuilder:
    """One function under construction. `finish` adds it to the module."""

    def __init__(self, module: Module, header: str) -> None:
        self.module = module
        self.label = "start"
        self.header = header
        self._entry: list[str] = []
        self._lines: list[str] = ["start:"]
        self._count = 0

    def finish(self) -> None:
        lines = [f"define {self.header} {{", *self._entry, "br label %start", *self._lines, "}"]
        self.module.parts.append("\n".join(lines))

    def new_name(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def append(self, instruction: str) -> None:
        self._lines.append(instruction)

    def __call__(self, type: str, instruction: str) -> Operand:
        """Appends an instruction that has a result, and returns that result."""
        name = self.new_name()
        self._lines.append(f"{name} = {instruction}")
        return Operand(type, name)

    def alloca(self, type: str, initial: Operand | None = None, align: int = 8) -> Operand:
        """Returns stack space that lasts for the whole function."""
        slot = Operand("ptr", self.new_name())
        self._entry.append(f"{slot.text} = alloca {type}, align {align}")
        if initial:
            self._entry.append(f"store {initial}, {slot}, align {align}")
        return slot

    def start_block(self, label: str) -> None:
        self.label = label
        self._lines.append(f"{label}:")

    def binary(self, opcode: str, a: Operand, b: Operand) -> Operand:
        return self(a.type, f"{opcode} {a}, {b.text}")

    def compare(self, predicate: str, a: Operand, b: Operand) -> Operand:
        """Compares by a predicate such as "icmp slt" or "fcmp oeq"."""
        return self(vector("i1", a.lanes), f"{predicate} {a}, {b.text}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self(a.type, f"select {condition}, {a}, {b}")

    def convert(self, opcode: str, value: Operand, type: str) -> Operand:
        return value if value.type == type else self(type, f"{opcode} {value} to {type}")

    def load(self, type: str, pointer: Operand, align: int = 1) -> Operand:
        return self(type, f"load {type}, {pointer}, align {align}")

    def store(self, value: Operand, pointer: Operand, align: int = 1) -> None:
        self.append(f"store {value}, {pointer}, align {align}")

    def offset(self, element: str, pointer: Operand, index: Operand) -> Operand:
        type = vector("ptr", index.lanes) if index.lanes else pointer.type
        return self(type, f"getelementptr {element}, {pointer}, {index}")

    def call(self, type: str, function: str, *args: Operand, declare: bool = True) -> Operand:
        if declare and function not in self.module.declarations:
            types = ", ".join(a.type for a in args)
            self.module.declarations[function] = f"declare {type} @{function}({types})"
        instruction = f"call {type} @{function}({', '.join(map(str, args))})"
        if type != "void":
            return self(type, instruction)
        self.append(instruction)
        return Operand(type, "")

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        """Calls an intrinsic that is overloaded on, and returns, the type of its first operand."""
        return self.call(args[0].type, f"llvm.{name}.{mangled(args[0].type)}", *args)

    def extract(self, value: Operand, lane: Operand) -> Operand:
        return self(value.element, f"extractelement {value}, {lane}") if value.lanes else value

    def shuffle(self, a: Operand, b: Operand | None, lanes: Sequence[int]) -> Operand:
        operands = f"{a}, {b or Operand(a.type, 'poison')}, {integers(lanes)}"
        return self(vector(a.element, len(lanes)), f"shufflevector {operands}")

    def concatenate(self, parts: Sequence[Operand]) -> Operand:
        """Joins vectors end to end. Unused lanes may follow them."""
        while len(parts) > 1:
            parts = [*parts, *[Operand(parts[0].type, "poison")] * (len(parts) % 2)]
            lanes = range(2 * parts[0].lanes)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(first, second, lanes) for first, second in pairs]
        return parts[0]

    def bits(self, mask: Operand) -> Operand:
        """Returns an integer with one bit for each lane of a mask."""
        return self.convert("bitcast", mask, f"i{mask.lanes}")

    def splat(self, value: Operand, lanes: int) -> Operand:
        type = vector(value.type, lanes)
        if value.is_constant:
            return Operand(type, f"splat ({value})")
        first = self(type, f"insertelement {type} poison, {value}, i32 0")
        return self(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def branch(
        self, condition: Operand, then: Arm, otherwise: Arm = tuple, likely: bool = False
    ) -> list[Operand]:
        """Runs one of two arms, and merges the values that they return."""
        yes, no, join = self.new_name("then"), self.new_name("else"), self.new_name("join")
        self.append(f"br {condition}, label %{yes}, label %{no}{', !prof !0' if likely else ''}")
        ends = []
        for label, arm in ((yes, then), (no, otherwise)):
            self.start_block(label)
            values = arm() or ()
            ends.append([(value, self.label) for value in values])
            self.append(f"br label %{join}")
        self.start_block(join)
        return [
            self(a.type, f"phi {a.type} [{a.text}, %{first}], [{b.text}, %{second}]")
            for (a, first), (b, second) in zip(*ends, strict=True)
        ]

    def loop(
        self,
        enter: Operand,
        inits: Sequence[Operand],
        body: Callable[..., Sequence[Operand]],
        unroll: bool = False,
    ) -> list[Operand]:
        """Emits a loop that starts if `enter` is true, and returns its final state.

        `body(*state)` returns whether to go on, followed by the next state.
        """

        def repeat() -> Sequence[Operand]:
            head, done, above = self.new_name("loop"), self.new_name("done"), self.label
            self.append(f"br label %{head}")
            self.start_block(head)
            phis = len(self._lines)
            self._lines.append("")
            state = [Operand(v.type, self.new_name()) for v in inits]
            again, *following = body(*state)
            self._lines[phis] = "\n".join(
                f"{v.text} = phi {v.type} [{first.text}, %{above}], [{then.text}, %{self.label}]"
                for v, first, then in zip(state, inits, following, strict=True)
            )
            self.append(
                f"br {again}, label %{head}, label %{done}{', !llvm.loop !1' if unroll else ''}"
            )
            self.start_block(done)
            return following

        return self.branch(enter, repeat, lambda: inits)

    def counted_loop(
        self,
        start: Operand,
        stop: Operand,
        step: int,
        inits: Sequence[Operand],
        body: Callable[..., Sequence[Operand]],
        unroll: bool = False,
    ) -> list[Operand]:
        """Emits a loop over `range(start, stop, step)`. `body(k, *state)` gives the next state."""
        predicate = "icmp slt" if step > 0 else "icmp sgt"

        def iteration(k: Operand, *state: Operand) -> Sequence[Operand]:
            following = body(k, *state)
            k = self.binary("add nsw", k, Operand(k.type, str(step)))
            return [self.compare(predicate, k, stop), k, *following]

        enter = self.compare(predicate, start, stop)
        return self.loop(enter, [start, *inits], iteration, unroll)[1:]
