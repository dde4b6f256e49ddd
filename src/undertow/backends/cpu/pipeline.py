"""The passes from a kernel's IR to LLVM's text, in order."""

from collections.abc import Sequence
from typing import NamedTuple

from undertow.backends.cpu.emit import Unit
from undertow.backends.cpu.entry import emit_kernel
from undertow.backends.cpu.rows import join_rows
from undertow.backends.cpu.schedule import schedule
from undertow.backends.expand import expand, inline_calls
from undertow.backends.guards import Guard, Specialiser
from undertow.backends.launch import Argument, Target
from undertow.backends.llvm.jit import Machine
from undertow.ir.nodes import Block, Function, Value
from undertow.ir.types import F64, I64
from undertow.ir.verify import verify
from undertow.passes.bounds import remove_bounds_checks
from undertow.passes.fills import sink_fills
from undertow.passes.hoist import hoist
from undertow.passes.merge_writes import merge_writes
from undertow.passes.serialise import serialise_nested


class Lowered(NamedTuple):
    scheduled: Function
    unit: Unit
    guards: list[Guard]


def lower(
    function: Function, target: Target, machine: Machine, args: Sequence[Argument] | None
) -> Lowered:
    """Specialised on `args`, whose last is the number of threads, or with None on nothing."""
    layouts = {
        p: layout for p, layout in zip(function.params, target.layouts, strict=True) if layout
    }
    function = Function(
        function.name, Block((*function.params, Value(I64, "threads")), function.body.ops)
    )
    oracle = Specialiser(function, args)
    function = remove_bounds_checks(inline_calls(function), oracle)
    sink_fills(function, oracle)
    function = hoist(serialise_nested(function), oracle)
    merge_writes(function.body)
    lanes = target.lanes or _full_width(function, machine)
    function = schedule(function, oracle, layouts, lanes, target.deterministic)
    scheduled = verify(hoist(function, oracle), "scheduling")
    function = expand(scheduled)
    join_rows(function.body, layouts)
    guards = oracle.guards()
    return Lowered(scheduled, emit_kernel(function, layouts, guards), guards)


def _full_width(function: Function, machine: Machine) -> int:
    """As many lanes as a register has of the floats that the kernel mostly computes in."""
    floats = [r.dtype for op in function.body.walk() for r in op.results if r.dtype.is_float]
    return machine.vector_bits // (64 if 2 * floats.count(F64) > len(floats) else 32)
