"""Launches a kernel that has a time loop one step at a time, as a Python loop would."""

import math
from collections.abc import Sequence
from typing import Any

from undertow.ir.nodes import Op, Value
from undertow.passes.loops import stages
from undertow.passes.loops.stages import Stage
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Send, Slots, announce
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, allocate


def history_bytes(program: Program, slots: Slots, guess: float) -> float:
    """Estimates the bytes of one state for each step. An unknown count is taken as `guess`."""
    function = program.function
    known = {p: x.shape if p.is_array else x for p, x in zip(function.params, slots, strict=True)}
    steps = stages.count_steps(function.body, known, guess)
    sizes = [slots[k].layout.nbytes for k in program.arrays]
    for op in function.body.ops:
        if op.code == "alloc":
            extents = [stages.evaluate(n, known) or 1 for n in op.args]
            sizes.append(math.prod(extents) * op.result.dtype.size)
    return steps * max(*sizes, 1) if steps > 1 else 0


def launch_in_steps(program: Program, slots: Slots, send: Send) -> None:
    """Launches each stage of a program that has `sections`."""
    assert program.sections
    for k in program.fills:  # No single stage fills the kernel's results.
        announce(slots[k], zeroed=False)
    host = _Host(program, slots, send)
    for before, op, blocks in program.sections:
        results = host.run(before)
        exported = len(results) - sum(not arg.is_array for arg in (op.args if op else ()))
        host.values.update(zip(before.outputs[:exported], results, strict=False))
        if op:
            found = host.control(op, results[exported:], blocks)
            host.values.update(zip(op.results, found, strict=True))


class _Host:
    """Runs a kernel's control flow in Python.

    `values` has a span for each array and computed float, and a Python number for the rest.
    """

    def __init__(self, program: Program, slots: Slots, send: Send) -> None:
        self.values: dict[Value, Any] = dict(zip(program.function.params, slots, strict=True))
        self._program, self._send = program, send
        devices = {slots[k].storage.device for k in program.arrays}
        self._device = min(devices - {"cpu"}, default="cpu")

    def run(
        self, stage: Stage, params: Sequence[Value] = (), args: Sequence[Any] = ()
    ) -> list[Any]:
        self.values.update(zip(params, args, strict=True))
        outputs = [allocate(dense(value.dtype, ()), self._device) for value in stage.outputs]
        if stage.function.body.ops:
            self._send(self._program.stage(stage), [*map(self.values.get, stage.inputs), *outputs])
        return [_unboxed(span) for span in outputs]

    def control(self, op: Op, args: list[Any], blocks: Sequence[Stage]) -> list[Any]:
        if op.code == "if":
            return self.run(blocks[not args[0]])
        if op.code == "for":
            count, *state = args
            for k in range(count)[:: -1 if op.attr.reverse else 1]:
                state = self.run(blocks[0], op.body.params, [k, *state])
            return state
        if op.code == "while":
            count, (go, *state) = 0, args
            while go:
                go, *state = self.run(blocks[0], op.body.params, [count, *state])
                count += 1
            return [count, *state]
        if op.code == "clone":
            return [copying.copy(self.values[op.args[0]], self._send)]
        layout = dense(op.result.dtype, tuple(args))
        return [(copying.zeros if op.attr else copying.empty)(layout, self._device)]


def _unboxed(span: Span) -> Any:
    return span if span.layout.dtype.is_float else host_memory.read_number(span).item()
