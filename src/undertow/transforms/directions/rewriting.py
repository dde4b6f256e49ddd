"""Rewrites of the trace of a linear function. Its first two inputs are its argument and result."""

from dataclasses import replace
from typing import Any

import numpy as np

from undertow.ir.types import DType
from undertow.runtime.memory.layout import Layout
from undertow.transforms.directions.programs import Kind, wide_layout, wide_positions, wide_program
from undertow.transforms.tracing.pruning import without_dead_launches
from undertow.transforms.tracing.trace import Buffer, Launch, Trace, View, trimmed_launch


def launches(trace: Trace) -> list[Launch]:
    return [step for step in trace.steps if isinstance(step, Launch)]


def without_dead_writes(trace: Trace) -> Trace:
    """Drops the writes that nothing reads, such as the clearing of an adjoint that is used up."""
    trace = without_dead_launches(trace, keeps_errors=False)
    last_uses, steps = trace.last_uses, list[Any]()
    for position, (program, slots) in enumerate(launches(trace)):
        buffers = [(k, slots[k].buffer) for k in program.writes]
        dead = tuple(k for k, x in buffers if x.kind == "local" and last_uses[x] == position)
        steps.append(trimmed_launch(program.assuming((), dead) if dead else program, slots))
    return replace(trace, steps=steps)


def in_place(trace: Trace) -> Trace:
    """Computes the result where it is wanted, if the last launch only copies it there.

    If the result's buffer then `is_zeroed`, the caller must clear it.
    """
    *steps, last = launches(trace)
    if not (last.is_copy and all(x.is_whole for x in last.slots)):
        return trace
    source, target = (view.buffer for view in last.slots)
    if source.kind != "local" or target is not trace.inputs[1]:
        return trace
    result = replace(target, is_zeroed=source.is_zeroed)

    def moved(x: Any) -> Any:
        return x._replace(buffer=result) if type(x) is View and x.buffer is source else x

    inputs = [trace.inputs[0], result, *trace.inputs[2:]]
    return Trace(inputs, [], [Launch(p, [*map(moved, slots)]) for p, slots in steps], [])


def wide_slots(trace: Trace, kind: Kind) -> list[tuple[int, ...]]:
    """Returns for each step the positions of the slots that differ between directions."""
    wide = set(trace.inputs[:2])
    while True:
        found, count = [], len(wide)
        for program, slots in launches(trace):
            given = tuple(k for k, x in enumerate(slots) if type(x) is View and x.buffer in wide)
            found.append(given and wide_positions(program, given, kind))
            wide.update(slots[k].buffer for k in found[-1])
        if len(wide) == count:
            return found


def widened(trace: Trace, kind: Kind, x: Layout, out: Layout) -> Trace:
    """Returns the trace for matrices of these layouts, whose columns are the directions."""
    count, positions, first_uses = x.shape[1], wide_slots(trace, kind), trace.first_uses
    # The unit of a buffer is its smallest element, which is all that it usually has.
    units: dict[Buffer, DType] = {}
    for step, chosen in zip(launches(trace), positions, strict=True):
        for buffer, _, layout in (step.slots[k] for k in chosen):
            units[buffer] = min(units.get(buffer, layout.dtype), layout.dtype, key=lambda t: t.size)
    buffers = {
        old: replace(old, nbytes=old.nbytes // unit.size * kind.dtype(unit).size * count)
        for old, unit in units.items()
    }
    strides: dict[Buffer, Any] = {trace.inputs[0]: x.strides, trace.inputs[1]: out.strides}

    def wide_view(view: View) -> View:
        old, offset, layout = view
        (step, lane), dtype = strides.get(old, (count, 1)), kind.dtype(layout.dtype)
        unit, new_unit = units[old].size, kind.dtype(units[old]).size
        spacing = layout.dtype.size * new_unit // (unit * dtype.size)
        wide = wide_layout(layout, count, (step * spacing, lane), dtype)
        return View(buffers[old], offset // unit * new_unit * step, wide)

    steps: list[Any] = []
    for position, (program, slots) in enumerate(launches(trace)):
        if chosen := positions[position]:
            program = wide_program(program, chosen, count, kind)
            # A kernel that clears an array itself can often do so in the loop that first uses it.
            fresh = [k for k in chosen if first_uses[slots[k].buffer] == position]
            whole = [k for k in fresh if k in program.writes and slots[k].is_whole]
            if zeroed := tuple(k for k in whole if slots[k].buffer.is_zeroed):
                program = program.assuming(zeroed, ())
            for k in zeroed:
                buffers[slots[k].buffer].is_zeroed = False
        slots = [wide_view(x) if k in chosen else x for k, x in enumerate(slots)]
        steps.append(trimmed_launch(program, slots))
    inputs = [buffers.get(old, old) for old in trace.inputs]
    return without_dead_launches(Trace(inputs, [], steps, []), keeps_errors=False)


def peak_bytes(trace: Trace, buffers: set[Buffer]) -> int:
    """Returns the most bytes of these buffers that are live at once."""
    changes, firsts = np.zeros(len(trace.steps) + 2, np.int64), trace.first_uses
    for buffer, last in trace.last_uses.items():
        if buffer in buffers:
            changes[firsts[buffer]] += buffer.nbytes
            changes[last + 1] -= buffer.nbytes
    return int(changes.cumsum().max())
