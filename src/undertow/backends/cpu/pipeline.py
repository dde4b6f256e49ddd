"""The passes that take a kernel from IR to LLVM text, in order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from undertow.analysis.dependence import Dependence
from undertow.analysis.nest import outside_loops
from undertow.backends.calls import only_calls, separate_callees
from undertow.backends.cpu.contraction.extract import extract_contractions
from undertow.backends.cpu.emit.avx512 import has_avx512, use_estimates
from undertow.backends.cpu.emit.entry import emit_kernel
from undertow.backends.cpu.emit.memory.indices import mark_short_extents
from undertow.backends.cpu.emit.memory.windows import join_windows
from undertow.backends.cpu.emit.unit import KernelUnit
from undertow.backends.cpu.layout.alignment import align_loops
from undertow.backends.cpu.layout.aos_to_soa import split_planes
from undertow.backends.cpu.layout.caches import add_cache_hints
from undertow.backends.cpu.layout.flat_indices import flatten_indices
from undertow.backends.cpu.layout.packing import pack_slices
from undertow.backends.cpu.layout.rows import join_rows
from undertow.backends.cpu.remarks import find_remarks
from undertow.backends.cpu.schedule.axes import Axes, Width
from undertow.backends.cpu.schedule.parallel_loops import schedule
from undertow.backends.cpu.schedule.sharing import DETERMINISTIC_WORKERS
from undertow.backends.cpu.schedule.unroll_and_jam import unroll_and_jam
from undertow.backends.expand import expand, inline_calls, outline_transcendentals
from undertow.backends.external import make_operands_dense
from undertow.backends.guards import Guard, Specialiser
from undertow.backends.interface import Argument, Remark, Target
from undertow.backends.llvm.jit import Machine
from undertow.ir.nodes import Block, Function, Value, const
from undertow.ir.types import I64
from undertow.ir.verify import verify
from undertow.passes.bounds import remove_bounds_checks, settle_choices
from undertow.passes.loops.fuse import fuse_loops
from undertow.passes.loops.hoist import hoist
from undertow.passes.loops.parallelise import parallelise_long_loops, serialise_short_loops
from undertow.passes.loops.short_axes import unroll_short_axes
from undertow.passes.loops.short_sums import narrow_short_sums
from undertow.passes.loops.specialise_extents import short_extents, specialise_extents
from undertow.passes.loops.speculate import speculate_loads
from undertow.passes.loops.split_flat import split_flat_loops
from undertow.passes.memory.merge_writes import merge_writes
from undertow.passes.memory.sink_fills import sink_fills
from undertow.passes.periodic_indices import wrap_periodic_indices
from undertow.passes.serialise import serialise_nested


class Lowered(NamedTuple):
    scheduled: Function
    unit: KernelUnit
    guards: list[Guard]
    remarks: Callable[[], list[Remark]] = list


def lower(
    function: Function,
    target: Target,
    machine: Machine,
    args: Sequence[Argument] | None,
    exact_extents: bool = True,
) -> Lowered:
    """Lowers a kernel for `args`, which end with the number of threads, or for all sizes if None.

    Without `exact_extents`, the code suits a range of values of every extent.
    """
    contiguities = target.array_contiguities(function)
    function = Function(
        function.name, Block((*function.params, Value(I64, "threads")), function.body.ops)
    )
    shape_facts, callees = Specialiser(function, args, exact_extents), separate_callees(function)
    function = settle_choices(inline_calls(function), shape_facts)
    function = make_operands_dense(function, contiguities)
    if only_calls(function):
        unit = emit_kernel(expand(function), contiguities, callees, (), machine, is_optimised=False)
        return Lowered(function, unit, [])
    function = split_flat_loops(function, shape_facts)
    function = wrap_periodic_indices(remove_bounds_checks(function, shape_facts), shape_facts)
    function = narrow_short_sums(function, shape_facts)
    fuse_loops(function, shape_facts)
    sink_fills(function, shape_facts)
    workers = const(DETERMINISTIC_WORKERS) if target.deterministic else function.params[-1]
    function = serialise_short_loops(unroll_short_axes(function), shape_facts, workers)
    function = hoist(serialise_nested(function), shape_facts)
    width = Width(machine.vector_bits, machine.vector_registers, target.lanes)
    function = extract_contractions(function, shape_facts, contiguities, width, workers)
    function = speculate_loads(parallelise_long_loops(function, shape_facts), shape_facts)
    merge_writes(function)
    split_planes(function, contiguities, shape_facts)
    short = short_extents(function, shape_facts, shape_facts.exactly)
    function = schedule(function, shape_facts, contiguities, width, target.deterministic)
    function = unroll_and_jam(
        function, Axes(Dependence(function.body, shape_facts), contiguities, width)
    )
    function = hoist(specialise_extents(function, short), shape_facts)
    scheduled = verify(pack_slices(function, contiguities, shape_facts), "scheduling")
    function = outline_transcendentals(use_estimates(scheduled, machine))
    function = expand(function, keeps_ldexp=has_avx512(machine))
    join_windows(function, contiguities)
    if machine.has_masked_memory and not target.deterministic:
        align_loops(function, contiguities, shape_facts, machine.vector_bits)
    add_cache_hints(function, contiguities, shape_facts)
    mark_short_extents(function, shape_facts)
    join_rows(function, contiguities)
    flatten_indices(function, contiguities, shape_facts)
    guards = shape_facts.guards()
    is_optimised = not _only_prepares_products(function)
    unit = emit_kernel(function, contiguities, callees, guards, machine, is_optimised)

    def remarks() -> list[Remark]:
        return list(
            find_remarks(Axes(Dependence(scheduled.body, shape_facts), contiguities, width))
        )

    return Lowered(scheduled, unit, guards, remarks)


def _only_prepares_products(function: Function) -> bool:
    """Whether tasks compute products, and the long code around them has next to nothing to do."""
    serial = [op for op in outside_loops(function.body) if op.code in ("for", "while")]
    loops = [
        op for loop in serial for op in loop.walk() if op.blocks or op.code == "matrix_product"
    ]
    is_light = all(op.code == "for" and not op.attr.lanes for op in loops)
    moves_floats = any(op.writes and op.args[0].dtype.is_float for x in serial for op in x.walk())
    has_products = any(op.code == "matrix_product" for op in function.body.walk())
    return has_products and is_light and not moves_floats
