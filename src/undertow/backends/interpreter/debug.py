"""The interpreter of `debug=True`, which reports races, NaNs in derivatives and singular points.

A register that holds a float may hold it wrapped in `Marked`; see `singular_points`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from undertow.backends.interpreter.evaluate import Interpreter, Memory, Registers, Step, evaluator
from undertow.backends.interpreter.nans import NanTracker, with_origin
from undertow.backends.interpreter.races import Index, RaceDetector
from undertow.backends.interpreter.singular_points import (
    Marked,
    MarkedMemory,
    mark_result,
    mark_singular,
    unmarked,
    warn_of_marks,
)
from undertow.errors import VisibleRaceError
from undertow.ir.nodes import Const, Function, Op


class DebugInterpreter(Interpreter):
    """Keeps all that it sees of a run in that run's registers, so that runs are independent."""

    def __init__(self, function: Function) -> None:
        self._function = function
        super().__init__(function)

    def run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        args = [MarkedMemory(arg) if isinstance(arg, Memory) else arg for arg in args]
        nans = NanTracker()
        races_at, nans_at = self.position(RaceDetector), self.position(NanTracker)
        registers = self._initial.copy()
        registers[races_at], registers[nans_at] = RaceDetector(), nans
        results = self._body(registers, args)
        warn_of_marks(arg for arg in args if isinstance(arg, MarkedMemory))
        nans.report(self._function, args)
        return tuple(map(unmarked, results))

    def position(self, key: object) -> int:
        position = super().position(key)
        if isinstance(key, Const) and key.dtype.is_float and key.value == 0:
            self._initial[position] = Marked(unmarked(self._initial[position]))
        return position

    def translate(self, op: Op) -> Step:
        step = super().translate(op)
        return self._marking_new_array(op, step) if op.results and op.result.is_array else step

    def _marking_new_array(self, op: Op, allocate: Step) -> Step:
        result = self.position(op.result)
        is_zeroed = op.code == "alloc" and bool(op.attr) and op.result.dtype.is_float
        source = self.position(op.args[0]) if op.code == "clone" else None

        def step(registers: Registers) -> None:
            allocate(registers)
            array = registers[result] = MarkedMemory(registers[result], is_zeroed)
            if source is not None:
                original = registers[source]
                array.is_zeroed, array.marks = original.is_zeroed, original.marks.copy()

        return step

    def effect(self, op: Op, function: Callable[..., Sequence[Any] | None]) -> Step:
        if op.code not in ("check", "print", "external"):
            return super().effect(op, function)
        return super().effect(
            op, lambda registers, *args: function(registers, *map(unmarked, args))
        )

    def elementwise(self, op: Op) -> Step:
        if op.code == "singular":
            return self.pure(op, lambda value, probe: mark_singular(op, value, probe))
        # These pass an operand on as it is, with its mark.
        if op.code in ("select", "detach", "graft"):
            return super().elementwise(op)
        compute = evaluator(op.code, op.attr)
        if not op.result.dtype.is_float:
            return self.pure(op, lambda *operands: compute(*map(unmarked, operands)))
        return self.pure(op, lambda *operands: _compute_checked(op, op.code, compute, operands))

    def visit_call(self, op: Op) -> Step:
        """Runs plain loops in place of BLAS, so that each element can be followed."""
        return self.call(op, op.attr.portable() if op.attr.portable else op.attr.function)

    def visit_external(self, op: Op) -> Step:
        """Whatever a C function writes counts as depending on all that it reads."""
        call = super().visit_external(op)
        reads, writes = ([self.position(v) for v in arrays] for arrays in (op.reads, op.writes))

        def step(registers: Registers) -> None:
            call(registers)
            marks = [mark for k in reads for mark in registers[k].marks.values() if mark]
            for array in (registers[k] for k in writes):
                is_marked = marks and array.data.dtype.kind == "f"
                indices = np.ndindex(array.data.shape) if is_marked else ()
                array.is_zeroed = False
                array.marks = dict.fromkeys(indices, frozenset().union(*marks))

        return step

    def visit_check(self, op: Op) -> Step:
        if op.attr.error is VisibleRaceError:  # The race detector gives a fuller report.
            return lambda registers: None
        return super().visit_check(op)

    def visit_load(self, op: Op) -> Step:
        races, nans = self.position(RaceDetector), self.position(NanTracker)

        def load(registers: Registers, array: MarkedMemory, *index: Any) -> list[Any]:
            registers[races].record(op, array, index)
            return [array.mark_loaded(index, registers[nans].load(op, array, index))]

        return self.effect(op, load)

    def visit_store(self, op: Op) -> Step:
        races, nans = self.position(RaceDetector), self.position(NanTracker)

        def store(registers: Registers, array: MarkedMemory, value: Any, *index: Any) -> None:
            registers[races].record(op, array, index)
            registers[nans].store(op, array, index, unmarked(value))
            array.record_store(index, value)

        return self.effect(op, store)

    def visit_accumulate(self, op: Op) -> Step:
        races, nans = self.position(RaceDetector), self.position(NanTracker)
        combine, count = evaluator(op.attr), len(op.operands)

        def accumulate(registers: Registers, array: MarkedMemory, *args: Any) -> Any:
            index = args[count:]
            registers[races].record(op, array, index)
            old = array.mark_loaded(index, registers[nans].load(op, array, index))
            new = _compute_checked(op, op.attr, combine, (old, *args[:count]))
            registers[nans].store(op, array, index, unmarked(new))
            array.record_store(index, new)
            return [old]

        return self.effect(op, accumulate)

    def iterations(self, registers: Registers, extents: Sequence[Any]) -> Iterator[Index]:
        races = registers[self.position(RaceDetector)]
        indices = super().iterations(registers, extents)
        if races.iteration is not None:  # An inner parallel loop runs serially.
            yield from indices
            return
        for index in indices:
            races.iteration = index
            yield index
        races.end_loop()


def _compute_checked(
    op: Op, code: str, compute: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    """Returns `compute` of the operands, with its mark and, if it is NaN, with its origin."""
    numbers = [unmarked(x) for x in operands]
    result = compute(*numbers)
    if result != result:
        cause = f"{code}({', '.join(map(str, numbers))}) is computed"
        result = with_origin(result, numbers, cause, op.loc)
    return mark_result(code, result, operands)
