"""The passes from a kernel's IR to LLVM's text, in order."""

from collections.abc import Sequence
from typing import NamedTuple

from undertow.backends.cpu.alignment import align_loops
from undertow.backends.cpu.avx512 import has_avx512, use_estimates
from undertow.backends.cpu.axes import Axes, Width
from undertow.backends.cpu.caches import help_caches
from undertow.backends.cpu.emit import Unit
from undertow.backends.cpu.entry import emit_kernel
from undertow.backends.cpu.indices import mark_short_extents
from undertow.backends.cpu.jam import jam
from undertow.backends.cpu.packing import pack_rows
from undertow.backends.cpu.planes import split_planes
from undertow.backends.cpu.rows import join_rows
from undertow.backends.cpu.saving import save_inputs
from undertow.backends.cpu.schedule import schedule
from undertow.backends.cpu.windows import join_windows
from undertow.backends.expand import expand, inline_calls
from undertow.backends.guards import Guard, Specialiser
from undertow.backends.launch import Argument, Target
from undertow.backends.llvm.jit import Machine
from undertow.ir.nodes import Block, Function, Value
from undertow.ir.types import I64
from undertow.ir.verify import verify
from undertow.passes.bounds import remove_bounds_checks
from undertow.passes.dependence import Dependence
from undertow.passes.fills import sink_fills
from undertow.passes.hoist import hoist
from undertow.passes.merge_loops import merge_loops
from undertow.passes.merge_writes import merge_writes
from undertow.passes.pinning import pin, short_extents
from undertow.passes.serialise import serialise_nested
from undertow.passes.unit_axes import drop_unit_axes


class Lowered(NamedTuple):
    scheduled: Function
    unit: Unit
    guards: list[Guard]


def lower(
    function: Function,
    target: Target,
    machine: Machine,
    args: Sequence[Argument] | None,
    pins: bool = True,
) -> Lowered:
    """Specialised on `args`, whose last is the number of threads, or with None on nothing.

    Without `pins`, the code suits a range of values of every extent.
    """
    layouts = {
        p: layout for p, layout in zip(function.params, target.layouts, strict=True) if layout
    }
    function = Function(
        function.name, Block((*function.params, Value(I64, "threads")), function.body.ops)
    )
    oracle = Specialiser(function, args, pins)
    function = remove_bounds_checks(inline_calls(function), oracle)
    merge_loops(function, oracle)
    sink_fills(function, oracle)
    function = hoist(serialise_nested(drop_unit_axes(function)), oracle)
    merge_writes(function.body)
    split_planes(function, layouts, oracle)
    width = Width(machine.vector_bits, target.lanes)
    short = short_extents(function, oracle, oracle.exactly)
    function = schedule(function, oracle, layouts, width, target.deterministic)
    function = pack_rows(function)
    function = jam(function, Axes(Dependence(function.body, oracle), layouts, width))
    scheduled = verify(hoist(pin(function, short), oracle), "scheduling")
    function = expand(use_estimates(scheduled, machine), keeps_ldexp=has_avx512(machine))
    join_windows(function.body, layouts)
    if not target.deterministic:
        align_loops(function.body, layouts, oracle, machine.vector_bits)
    help_caches(function.body, layouts, oracle)
    mark_short_extents(function.body, oracle)
    join_rows(function.body, layouts)
    save_inputs(function, target.saves)
    guards = oracle.guards()
    return Lowered(scheduled, emit_kernel(function, layouts, guards, machine), guards)
