"""Emits the operations of a block in order, and keeps the register of each value."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from undertow.backends.cpu.emit.masks import frame_for
from undertow.backends.cpu.emit.memory import Array
from undertow.backends.cpu.emit.scratch import Tape
from undertow.backends.cpu.emit.simd import Combine, Register, Simd
from undertow.backends.cpu.emit.unit import KernelUnit
from undertow.backends.cpu.emit.windows import Window
from undertow.backends.llvm.text import V, literal
from undertow.ir.nodes import Block, Const, Op, Value
from undertow.ir.types import DType


class BlockEmitter(ABC):
    """The state of one native function, which the parts of `Emitter` share."""

    def __init__(self, unit: KernelUnit, header: str) -> None:
        self.unit, self.out = unit, frame_for(unit, header, unit.machine)
        self.simd = Simd(self.out)
        self.arrays: dict[Value, Array | Tape] = {}
        self.registers: dict[Value, Register] = {}
        self.varying: set[Value] = set()
        self.given: dict[Value, Register] = {}  # computed during the group before
        self.windows: dict[Op, Window] = {}  # of the vector loop that is being emitted

    @abstractmethod
    def emit(self, op: Op) -> Sequence[Register]: ...

    @abstractmethod
    def combiner(self, kind: str, dtype: DType) -> Combine: ...

    def __getitem__(self, value: Value) -> Register:
        return (
            literal(value.value, value.dtype) if isinstance(value, Const) else self.registers[value]
        )

    def array(self, value: Value) -> Array:
        found = self.arrays[value]
        return found.array() if isinstance(found, Tape) else found

    def run(self, block: Block, args: Sequence[Register] = ()) -> list[Register]:
        self.registers.update(zip(block.params, args, strict=False))
        for op in block.ops:
            self.registers.update(zip(op.results, self.emit(op), strict=False))
            if self.given and op.results and op.result in self.given:
                self.registers[op.result] = self.given[op.result]
        return [self[v] for v in block.yields]

    def shaped(self, registers: Sequence[Register], targets: Sequence[Value]) -> list[V]:
        """The registers as vectors or scalars, whichever the values that they flow to are."""
        simd, pairs = self.simd, zip(registers, targets, strict=True)
        return [simd.wide(r) if target in self.varying else simd.whole(r) for r, target in pairs]

    def masked_iteration(self, body: Block, args: Sequence[Register], on: V | None) -> list[V]:
        """The next state, which lanes that are off keep from `args`."""
        simd = self.simd
        with simd.under(on):
            following = self.run(body, args)
            pairs = zip(following[len(following) - len(args) + 1 :], args[1:], strict=True)
            return [simd.or_else(simd.wide(new), simd.wide(old)) for new, old in pairs]
