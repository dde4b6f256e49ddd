"""The passes that take a kernel from IR to LLVM text for the host and the device, in order."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from undertow.analysis.nest import Nest
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.backends.calls import separate_callees
from undertow.backends.cuda.emit.host import Emitted, NewThread, emit_kernel
from undertow.backends.cuda.schedule.capacity import fix_capacities
from undertow.backends.cuda.schedule.explicit_scratch import make_explicit
from undertow.backends.cuda.schedule.gathers import gather
from undertow.backends.cuda.schedule.launches import schedule
from undertow.backends.cuda.schedule.long_loops import spread_long_loops
from undertow.backends.cuda.schedule.reproducible import (
    accumulate_as_integers,
    serialise_ordered_atomics,
)
from undertow.backends.cuda.schedule.sections import split_sections
from undertow.backends.expand import inline_calls
from undertow.backends.external import make_operands_dense
from undertow.backends.guards import Guard, Specialiser
from undertow.backends.interface import Argument, Contiguity, Target
from undertow.ir.nodes import Block, Function, Value
from undertow.ir.types import I64
from undertow.ir.verify import verify
from undertow.passes.bounds import remove_bounds_checks
from undertow.passes.loops.fuse import fuse_loops
from undertow.passes.loops.hoist import hoist
from undertow.passes.loops.parallelise import parallelise_long_loops
from undertow.passes.memory.merge_writes import merge_writes
from undertow.passes.memory.sink_fills import sink_fills
from undertow.passes.periodic_indices import wrap_periodic_indices
from undertow.passes.serialise import serialise_nested
from undertow.passes.simplify import simplify


class Lowered(NamedTuple):
    scheduled: Function
    emitted: Emitted
    guards: list[Guard]


def lower(
    function: Function,
    target: Target,
    new_thread: NewThread,
    args: Sequence[Argument] | None,
    is_in_graph: bool,
) -> Lowered:
    """Lowers a kernel for `args`, which end with the multiprocessor count, or for all sizes."""
    contiguities = target.array_contiguities(function)
    params = (*function.params, Value(I64, "multiprocessors"))
    function = Function(function.name, Block(params, function.body.ops))
    shape_facts, callees = Specialiser(function, args), separate_callees(function)
    function = make_operands_dense(inline_calls(function, portable=True), contiguities)
    function = wrap_periodic_indices(remove_bounds_checks(function, shape_facts), shape_facts)
    if fuse_loops(function, shape_facts):
        function = simplify(function)
    function = make_explicit(parallelise_long_loops(function, shape_facts))
    function = gather(serialise_nested(function), shape_facts, always=target.deterministic)
    sink_fills(function, shape_facts)
    function = hoist(serialise_nested(function), shape_facts)
    merge_writes(function)
    if target.deterministic:
        function = accumulate_as_integers(function, shape_facts)
    function = spread_long_loops(function, shape_facts, contiguities, target.deterministic)
    if target.deterministic:
        function = serialise_ordered_atomics(function, shape_facts)
    function = verify(split_sections(function), "splitting")
    function = fix_capacities(function, shape_facts, target.deterministic, is_in_graph)
    verify(function, "sizing scratch")
    function = schedule(function, shape_facts, contiguities, target.deterministic, is_in_graph)
    verify(function, "scheduling")
    narrow = _narrow_arrays(function, shape_facts, contiguities)
    guards = shape_facts.guards()
    emitted = emit_kernel(function, contiguities, narrow, callees, guards, new_thread)
    return Lowered(function, emitted, guards)


def _narrow_arrays(
    function: Function, shape_facts: ShapeFacts, contiguities: dict[Value, Contiguity]
) -> set[Value]:
    """Returns the parameters whose offsets fit in 32 bits, which a GPU computes 3 times as fast."""
    ranges = Ranges(Nest(Block(function.params)), shape_facts)

    def size(array: Value) -> Polynomial:
        axes = range(len(array.shape))
        return prod((ranges.extent(array, axis) for axis in axes), start=Polynomial.of(1))

    dense = (array for array, kind in contiguities.items() if kind == "dense")
    return {array for array in dense if ranges.nonnegative(-size(array) + (1 << 31))}
