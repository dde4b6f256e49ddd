"""Emits a kernel's entry point, and through it the whole module."""

from collections.abc import Sequence

from undertow.backends.calls import passed_to_callees
from undertow.backends.cpu.emit.emitter import Emitter
from undertow.backends.cpu.emit.memory.access import Array
from undertow.backends.cpu.emit.memory.indices import loaded_indices
from undertow.backends.cpu.emit.unit import KernelUnit
from undertow.backends.guards import Guard
from undertow.backends.interface import Contiguity
from undertow.backends.llvm.jit import Machine
from undertow.backends.llvm.prologue import ARGS, Prologue
from undertow.backends.llvm.text import i32
from undertow.ir.nodes import Function, Value

_DECLINED = i32(-1)


def emit_kernel(
    function: Function,
    contiguities: dict[Value, Contiguity],
    callees: list[Function],
    guards: Sequence[Guard],
    machine: Machine,
    is_optimised: bool = True,
) -> KernelUnit:
    indices, passed = loaded_indices(function.body), passed_to_callees(function)
    unit = KernelUnit(machine, contiguities, callees, indices, passed)
    attributes = "" if is_optimised else " noinline optnone"
    emitter = Emitter(unit, f"i32 @kernel(ptr %ctx, {ARGS}){attributes}")
    out = emitter.out
    prologue = Prologue(out, function.params, contiguities, address_type="ptr")
    emitter.registers.update(prologue.scalars)
    for param, (descriptor, pointer, shape, strides) in prologue.arrays.items():
        emitter.arrays[param] = Array(param.dtype, pointer, shape, strides, descriptor=descriptor)
    for guard in guards:
        out.branch(prologue.holds(guard), tuple, lambda: out.leave(_DECLINED), likely=True)
    emitter.run(function.body)
    out.finish()
    return unit
