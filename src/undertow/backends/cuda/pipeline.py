"""The passes from a kernel's IR to LLVM's text for the host and for the device, in order."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from undertow.backends.cuda.capacity import fix_capacities
from undertow.backends.cuda.explicit import make_explicit
from undertow.backends.cuda.gathers import gather
from undertow.backends.cuda.host import Emitted, NewThread, emit_kernel
from undertow.backends.cuda.schedule import schedule
from undertow.backends.cuda.sections import split_sections
from undertow.backends.cuda.sharing import depends_on_order, sharing
from undertow.backends.expand import inline_calls
from undertow.backends.guards import Guard, Specialiser
from undertow.backends.launch import Argument, Layout, Target
from undertow.ir.nodes import Block, Function, Loop, Op, Value
from undertow.ir.types import I64
from undertow.ir.verify import verify
from undertow.passes.bounds import remove_bounds_checks
from undertow.passes.dependence import Dependence
from undertow.passes.fills import sink_fills
from undertow.passes.hoist import hoist
from undertow.passes.merge_writes import merge_writes
from undertow.passes.nest import Nest
from undertow.passes.polynomial import Polynomial
from undertow.passes.ranges import Oracle, Ranges
from undertow.passes.serialise import serialise, serialise_nested


class Lowered(NamedTuple):
    scheduled: Function
    emitted: Emitted
    guards: list[Guard]


def lower(
    function: Function, target: Target, new_thread: NewThread, args: Sequence[Argument] | None
) -> Lowered:
    """Specialised on `args`, whose last is the number of multiprocessors, or on nothing."""
    layouts = {
        p: layout for p, layout in zip(function.params, target.layouts, strict=True) if layout
    }
    params = (*function.params, Value(I64, "multiprocessors"))
    function = Function(function.name, Block(params, function.body.ops))
    oracle = Specialiser(function, args)
    function = make_explicit(remove_bounds_checks(inline_calls(function), oracle))
    function = gather(serialise_nested(function), oracle, always=target.deterministic)
    sink_fills(function, oracle)
    function = hoist(serialise_nested(function), oracle)
    merge_writes(function.body)
    if target.deterministic:
        function = _fix_order(function, oracle)
    function = verify(split_sections(function), "splitting")
    function = verify(fix_capacities(function, oracle, target.deterministic), "sizing scratch")
    function = verify(schedule(function, oracle, layouts, target.deterministic), "scheduling")
    narrow = _narrow_arrays(function, oracle, layouts)
    guards = oracle.guards()
    return Lowered(function, emit_kernel(function, layouts, narrow, guards, new_thread), guards)


def _fix_order(function: Function, oracle: Oracle) -> Function:
    """Makes serial each loop whose result would depend on the order of its atomics."""
    facts = Dependence(function.body, oracle)

    def is_unordered(loop: Op) -> bool:
        return any(map(depends_on_order, sharing(facts, loop).atomics))

    return serialise(function, is_unordered, Loop())


def _narrow_arrays(function: Function, oracle: Oracle, layouts: dict[Value, Layout]) -> set[Value]:
    """The parameters whose offsets fit in 32 bits, which a GPU computes in a third of the time."""
    ranges = Ranges(Nest(Block(function.params)), oracle)

    def size(array: Value) -> Polynomial:
        axes = range(len(array.shape))
        return prod((ranges.extent(array, axis) for axis in axes), start=Polynomial.of(1))

    dense = (array for array, layout in layouts.items() if layout == "dense")
    return {array for array in dense if ranges.nonnegative(-size(array) + (1 << 31))}
