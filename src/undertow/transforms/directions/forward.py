"""Forward mode along every input at once, with one launch for each launch of the function.

Some things have only a reverse derivative, such as a custom function with just a `vjp_of` rule. By
the time that one is met, part of the function has run, and it cannot run again. So the transform
hands over to an idle launch tape around it: it tells the tape that each active array is its
tangents times the tape's input, and takes no further part.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Value, const
from undertow.ir.types import F64, ArrayType, DType
from undertow.passes.widen import Direction, StrongDirection
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import as_span, stack
from undertow.runtime.launch.dispatch import Slots
from undertow.runtime.launch.program import Derivatives, Program, prepare
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, Storage, Untouched, split_complex
from undertow.transforms.directions.programs import wide_layout, wide_positions, wide_program
from undertow.transforms.forward import Forward, Rule
from undertow.transforms.shadow import covers

_LARGE = 128 << 10  # A kernel is compiled again to clear tangents of this many bytes as it goes.


class WideForward(Forward):
    """Each element of `inputs` has a direction, and an element in `shift`, the tape's input.

    The shadow of an active storage is a matrix with a row for each of its elements. With
    `strong_zeros`, zero times infinity is zero in a derivative, as it is in reverse mode.
    """

    def __init__(self, shift: Span, inputs: Sequence[Span], strong_zeros: bool) -> None:
        super().__init__()
        self._kind = StrongDirection if strong_zeros else Direction
        self._shift, self._inputs, self.directions = shift, inputs, shift.layout.size
        self._final: dict[Storage, Span] = {}
        self.has_handed_over = False

    def _start(self) -> None:
        super()._start()
        first = 0
        for span in self._inputs:
            units = np.eye(span.layout.size, self.directions, first, span.layout.dtype.numpy)
            self.seed(span, copying.copy(as_span(units), self.send))
            first += span.layout.size

    def _stop(self) -> None:
        self._final.update(self._shadows())
        super()._stop()

    def _shadows(self) -> dict[Storage, Span]:
        storages = filter(None, [reference() for reference in list(self._active)])
        return {storage: rows for storage in storages if (rows := storage.shadows.get(self))}

    def seed(self, span: Span, tangent: Span) -> None:
        if span.layout.dtype.is_complex:  # Launches see two floats, each with its own directions.
            span, pairs = split_complex([span, tangent])
            tangent = _swap_last_axes(pairs)
        shape = span.layout.size, self.directions
        self.activate(span.storage, tangent.seen_as(dense(span.layout.dtype, shape)))

    def tangent(self, span: Span) -> Span | None:
        rows = span.storage.shadows.get(self) if span.is_active else None
        if not (rows and span.layout.dtype.is_complex):
            return self._view(rows, span) if rows else None
        pairs = _swap_last_axes(self._view(rows, *split_complex([span])))
        return pairs.seen_as(dense(span.layout.dtype, pairs.shape[:-1]))

    def final_tangent(self, span: Span) -> Span:
        """Returns the tangent that a float array had at the end of the run."""
        if rows := self._final.get(span.storage):
            return self._view(rows, span)
        return copying.zeros(dense(span.layout.dtype, (*span.shape, self.directions)))

    def _view(self, rows: Span, span: Span) -> Span:
        layout, count = span.layout, self.directions
        wide = wide_layout(layout, count, (count, 1), layout.dtype)
        return rows.seen_as(wide, span.offset // layout.dtype.size * count)

    def launch(self, program: Program, slots: Slots) -> None:
        derivatives = self.derivatives(program, slots)
        if derivatives and (wide := self._widened(derivatives, slots)):
            self._launch_wide(wide, derivatives, slots)
            return
        if derivatives:
            self.prefer_reverse()
        self.send(program, slots)

    def _launch_wide(self, wide: Program, derivatives: Derivatives, slots: Slots) -> None:
        program = derivatives.program
        zeroed = []
        for position, k in enumerate(derivatives.shadows, len(slots)):
            storage, layout = slots[k].storage, slots[k].layout
            if self in storage.shadows:
                continue
            # A watcher may copy the storage, tangent and all, before the launch fills it.
            is_watched = any(type(each) is not Untouched for each in storage.watchers.values())
            is_whole = covers(layout, storage.nbytes) and not is_watched
            if is_whole and k not in program.fills and layout.nbytes * self.directions >= _LARGE:
                zeroed.append(position)
            is_filled = is_whole and (k in program.fills or position in zeroed)
            rows = dense(layout.dtype, (storage.nbytes // layout.dtype.size, self.directions))
            self.activate(storage, (copying.empty if is_filled else copying.zeros)(rows))
        wide = wide.assuming(tuple(zeroed), ()) if zeroed else wide
        self.send(wide, [*slots, *(self.tangent(slots[k]) for k in derivatives.shadows)])

    def _widened(self, derivatives: Derivatives, slots: Slots) -> Program | None:
        """Returns the wide forward derivative of a launch, or None if it cannot have one."""
        dtypes: dict[Storage, DType] = {}
        for span in (slots[k] for k in derivatives.shadows):
            storage, dtype = span.storage, span.layout.dtype
            known = storage.shadows.get(self, span).layout.dtype
            is_uniform = dtypes.setdefault(storage, known) is dtype and not span.offset % dtype.size
            if storage.device != "cpu" or not is_uniform:
                return None
        try:
            forward = derivatives.forward
        except DifferentiationError:
            return None
        tangents = tuple(range(len(slots), len(forward.function.params)))
        if wide_positions(forward, tangents) != tangents:  # A rule mixes values and tangents.
            return None
        return wide_program(forward, tangents, self.directions, self._kind)

    def apply_rule(self, rule: Rule, tangents: Sequence[Span | None]) -> tuple[Any, list[Any]]:
        def along(k: int) -> list[Span | None]:
            return [x and copying.copy(indexing.view(x, (..., k))) for x in tangents]

        def joined(parts: Sequence[Span | None]) -> Span | None:
            if not any(parts):
                return None
            zero = copying.zeros(next(filter(None, parts)).layout.packed())
            together = stack([x or zero for x in parts])
            return indexing.transpose(together, [*range(1, len(together.shape)), 0])

        values, found = [], []
        for k in range(self.directions):
            value, parts = rule(along(k))
            values.append(value)
            found.append([x and copying.copy(x) for x in parts])  # A rule may reuse its buffer.
        return values[0], [joined(parts) for parts in zip(*found, strict=True)]

    def prefer_reverse(self) -> None:
        self.has_handed_over = True
        for storage, rows in sorted(self._shadows().items(), key=lambda pair: pair[0].serial):
            del storage.shadows[self]
            values = Span(storage, storage.start, dense(rows.layout.dtype, rows.shape[:1]))
            self.send(_grafting(rows.layout.dtype), [values, rows, self._shift])


def _swap_last_axes(span: Span) -> Span:
    *others, first, second = range(len(span.shape))
    return copying.copy(indexing.transpose(span, [*others, second, first]))


@functools.cache
def _grafting(dtype: DType) -> Program:
    """Returns a kernel that changes no value, and has the derivatives of `x += rows @ shift`."""
    x, rows = Value(ArrayType(dtype, (None,)), "x"), Value(ArrayType(dtype, (None, None)), "rows")
    shift = Value(ArrayType(F64, (None,)), "shift")
    b = Builder([x, rows, shift])

    def add_term(index: Values) -> None:
        term = b("mul0", b.load(rows, index), b.cast(b.load(shift, index[1:]), dtype))
        b.accumulate(x, b("graft", const(-0.0, dtype), term), index[:1])

    b.parallel(b.dims(rows), add_term)
    return prepare(Function("graft", b.root), "graft", is_builtin=True)
