"""Emits the operations of a block in order, and keeps the register of each value."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from undertow.backends.cpu.emit.masks import frame_for
from undertow.backends.cpu.emit.memory.access import Array
from undertow.backends.cpu.emit.memory.windows import WindowEmitter
from undertow.backends.cpu.emit.scratch import Tape
from undertow.backends.cpu.emit.simd import Combine, Register, Simd, Varying
from undertow.backends.cpu.emit.unit import KernelUnit
from undertow.backends.llvm.text import Operand, literal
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
        self.precomputed: dict[Value, Register] = {}  # The previous group computed these.
        self.windows: dict[Op, WindowEmitter] = {}  # These belong to the current vector loop.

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
            if self.precomputed and op.results and op.result in self.precomputed:
                self.registers[op.result] = self.precomputed[op.result]
        return [self[v] for v in block.yields]

    def conformed(self, registers: Sequence[Register], targets: Sequence[Value]) -> list[Operand]:
        """Returns each register as a vector if its target is varying, and otherwise as it is."""
        simd, pairs = self.simd, zip(registers, targets, strict=True)
        return [
            simd.as_vector(r) if target in self.varying else simd.as_operand(r)
            for r, target in pairs
        ]

    def masked_iteration(
        self, body: Block, args: Sequence[Register], enabled: Operand | None
    ) -> list[Operand]:
        """Emits an iteration under a mask. Returns the next state; disabled lanes keep theirs."""
        simd = self.simd
        with simd.with_mask(enabled):
            following = self.run(body, args)
            pairs = zip(following[len(following) - len(args) + 1 :], args[1:], strict=True)
            return [
                simd.fill_disabled(simd.as_vector(new), old.build())
                if isinstance(old, Varying)
                else simd.as_operand(new)
                for new, old in pairs
            ]
