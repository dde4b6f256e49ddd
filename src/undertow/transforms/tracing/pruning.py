"""Removes from a trace the launches that nothing needs, and the copies that change nothing."""

import functools
from dataclasses import replace
from typing import Any

from undertow.analysis.effects import codes_run, may_stop_or_print
from undertow.backends.guards import Specialiser
from undertow.backends.locks import compiler_lock
from undertow.passes.bounds import remove_bounds_checks
from undertow.runtime.launch.program import Program
from undertow.runtime.options import settings
from undertow.transforms.tracing.fusing import fuse_launches
from undertow.transforms.tracing.trace import Buffer, Callback, Launch, Step, Trace, View


def optimised(trace: Trace, keeps_errors: bool = True) -> Trace:
    """Prunes and fuses a trace. Under `debug=True`, reports must name launches as written."""
    if settings.options.debug:
        return trace
    return fuse_launches(without_needless_copies(without_dead_launches(trace, keeps_errors)))


def without_dead_launches(trace: Trace, keeps_errors: bool = True) -> Trace:
    """Keeps each launch that a result or the caller's memory needs, or that may raise or print.

    A trace that repeats launches which have run already can do without `keeps_errors`.
    """
    needed, kept = {view.buffer for view in trace.outputs}, list[Step]()
    for step in reversed(trace.steps):
        if isinstance(step, Callback):
            needed.update([view.buffer for view in step.slots])
            kept.append(step)
            continue
        (program, slots), is_needed = step, False
        for k in program.writes:
            is_needed |= slots[k].buffer in needed or slots[k].buffer.kind != "local"
        if is_needed or (keeps_errors and _may_raise_or_print(program, step.sizes())):
            for k in program.writes:
                if k in program.fills and slots[k].is_whole:
                    needed.discard(slots[k].buffer)
            for k in program.reads:
                needed.add(slots[k].buffer)
            kept.append(step)
    return trace if len(kept) == len(trace.steps) else replace(trace, steps=kept[::-1])


@functools.lru_cache(256)
def _may_raise_or_print(program: Program, sizes: tuple[Any, ...]) -> bool:
    with compiler_lock:
        if "external" in codes_run(program.function):
            return True
        function = remove_bounds_checks(program.function, Specialiser(program.function, sizes))
        return any(op.code != "while" and may_stop_or_print(op) for op in function.body.walk())


def without_needless_copies(trace: Trace) -> Trace:
    """Lets a copy share its source's memory if neither changes again, or if the source is dead."""
    steps = trace.steps
    if not any(type(step) is Launch and step.program.is_copy for step in steps):
        return trace
    first_uses, last_uses = trace.first_uses, trace.last_uses.copy()
    last_writes = {view.buffer: n for n, step in enumerate(steps) for view in step.written()}
    has_callbacks = any(isinstance(step, Callback) for step in steps)
    moved: dict[Buffer, View] = {}

    def relocated(slot: Any) -> Any:
        if type(slot) is not View or (source := moved.get(slot.buffer)) is None:
            return slot
        return View(source.buffer, source.offset + slot.offset, slot.layout)

    def can_share(source: View, target: View, position: int) -> bool:
        old, new = source.buffer, target.buffer
        is_new = new.kind == "local" and first_uses[new] == position
        if not (is_new and target.is_whole and old.device == new.device):
            return False
        if old.kind == "local" and source.is_whole and last_uses[old] == position:
            return old in last_writes
        if last_uses[new] == len(steps) or (has_callbacks and old.kind != "local"):
            return False  # A result must be a copy, and a callback may write the caller's arrays.
        return last_writes[new] == position and last_writes.get(old, -1) < position

    kept: list[Step] = []
    for position, step in enumerate(steps):
        step = step._replace(slots=[*map(relocated, step.slots)]) if moved else step
        if isinstance(step, Launch) and step.is_copy and can_share(*step.slots[:2], position):  # type: ignore[call-arg]
            source, target = step.slots
            old, new = source.buffer, target.buffer
            moved[new] = source
            last_uses[old] = max(last_uses[old], last_uses[new])
            if last_writes[new] > position:
                last_writes[old] = last_writes[new]
        else:
            kept.append(step)
    return replace(trace, steps=kept, outputs=[*map(relocated, trace.outputs)])
