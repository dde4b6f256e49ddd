"""Launches a kernel that has a time loop one step at a time, as a Python loop would."""

import math
from collections.abc import Sequence
from typing import Any

from undertow.analysis.coverage import is_covered
from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges
from undertow.ir.nodes import (
    Block,
    Function,
    Op,
    Value,
    free_values,
    is_separate_call,
    per_function,
)
from undertow.ir.operations import ACCESSES
from undertow.passes.loops import stages
from undertow.passes.loops.stages import Stage
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Send, Slots, announce
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, allocate

_LARGE_TAPE, _LARGE_STATE = 256 << 20, 256 << 10  # bytes


def history_bytes(program: Program, slots: Slots, guess: float) -> float:
    """Estimates the bytes of one state for each step. An unknown count is taken as `guess`."""
    function, known = program.function, _known(program, slots)
    steps = stages.count_steps(function.body, known, guess)
    sizes = (_bytes_read(array, program, known) for array in _states(function))
    return steps * max(sizes, default=8) if steps > 1 else 0


def saves_far_less(program: Program, slots: Slots, saved: Sequence[Layout]) -> bool:
    """Whether these arrays are large, and several times the states that steps would start from.

    So it is with the stages of a Runge-Kutta method. The steps must be worth a launch each.
    """
    if (total := sum(layout.nbytes for layout in saved)) < _LARGE_TAPE:
        return False
    history, known = 0, _known(program, slots)
    for loop, arrays in _carried_states(program.function).items():
        trips = stages.evaluate(loop.args[0], known) if loop.code == "for" else None
        if trips is None or total < trips * _LARGE_STATE:
            return False
        history += trips * sum(_bytes(array, program, known) for array in arrays)
    return 3 * history <= total


def _known(program: Program, slots: Slots) -> dict[Value, Any]:
    pairs = zip(program.function.params, slots, strict=True)
    return {param: slot.shape if param.is_array else slot for param, slot in pairs}


def _bytes_read(array: Value, program: Program, known: dict[Value, Any]) -> int:
    """Returns the size of what one loop reads of an array, which may be a row or a column."""
    size, slices = _bytes(array, program, known), _fixed_axes(program.function, array)
    if array.op or not size:
        return size
    return max((size // math.prod(known[array][k] for k in axes) for axes in slices), default=size)


@per_function
def _fixed_axes(function: Function, array: Value) -> set[tuple[int, ...]]:
    """Returns, for each read of an array in a parallel loop, the axes that stay fixed there."""
    nest, found = Nest(function.body), set[tuple[int, ...]]()
    for op in nest.uses[array]:
        loop = next((each for each in nest.loops(op) if each.code == "parallel"), None)
        if op.code not in ACCESSES:
            found.add(())
        elif loop and op.code == "load":
            axes = enumerate(zip(op.indices, array.shape, strict=True))
            found.add(tuple(k for k, (i, n) in axes if not (n or nest.is_defined_in(i, loop))))
    return found


def _bytes(array: Value, program: Program, known: dict[Value, Any]) -> int:
    """Returns an array's size. One that the arguments do not give is guessed from theirs."""
    if array.op is None:
        return int(math.prod(known[array]) * array.dtype.size)
    arguments = [program.function.params[k] for k in program.arrays]
    largest = max((_bytes(each, program, known) for each in arguments), default=1)
    if array.op.code != "alloc":
        return largest
    longest = max((n for each in arguments for n in known[each]), default=1)
    extents = [stages.evaluate(n, known) for n in array.op.args]
    estimate: int = math.prod(longest if n is None else n for n in extents) * array.dtype.size
    return min(estimate, largest) if None in extents else estimate


@per_function
def _carried_states(function: Function) -> dict[Op, list[Value]]:
    """Returns, for each time loop, the arrays whose contents a step may take from the last one."""
    found = {}
    for loop in filter(stages.is_time_loop, function.body.ops):
        ranges, outer = (
            Ranges(Nest(Block(function.params, [loop]))),
            {*loop.args, *free_values(loop)},
        )
        found[loop] = [
            array
            for array in _states(function) & outer
            if not all(is_covered(ranges, op) for op in ranges.nest.uses[array] if op.reads)
        ]
    return found


@per_function
def _states(function: Function) -> set[Value]:
    """Returns the arrays that a time loop may have to save: those that it both reads and writes."""
    states: set[Value] = set()
    for loop in filter(stages.is_time_loop, function.body.ops):
        ops = list(loop.walk())
        states |= {a for op in ops for a in op.reads} & {a for op in ops for a in op.writes}
        # A callee's own scratch arrays are likely to be the size of its arguments.
        states.update(a for op in filter(is_separate_call, ops) for a in op.args if a.is_array)
    return states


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
