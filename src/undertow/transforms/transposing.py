"""Derives one rule of a custom function from the other, by transposing it.

The transpose of a linear function is its pullback, at any point. A rule that is not linear has no
transpose, so each launch that it makes must be linear by inspection of its IR. Custom functions and
Python's own branches cannot be inspected. A rule that uses them on its tangents must also have the
same pullback at zero and far to either side.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import wrap
from undertow.runtime.launch.program import Derivatives, Program, Slots
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import Inputs, zeros_like
from undertow.transforms.derivatives import Recording
from undertow.transforms.reverse import Reverse

Spans = Sequence[Span | None]  # None stands for zero, or for a leaf that has no derivative.

_FAR = 1000.0  # This is in the range of every float type.


class NotLinearError(DifferentiationError):
    def __init__(self) -> None:
        super().__init__("this rule is not linear in its tangents or cotangents", users_line())


class _LinearTape(Reverse):
    """A launch tape that refuses launches which are not linear in the active values."""

    was_inspected = False

    def derivatives(self, program: Program, slots: Slots) -> Derivatives | None:
        active = tuple(k for k in program.floats if self in slots[k].storage.shadows)
        if active and not program.is_linear(active):
            raise NotLinearError
        return super().derivatives(program, slots)

    def inspected(self) -> None:
        self.was_inspected = True


def transpose(
    linear: Callable[[Spans], Spans], layouts: Sequence[Layout | None], seeds: Spans
) -> Spans:
    """Applies to `seeds` the transpose of `linear`, which takes spans with these layouts."""
    found, is_proved = _pull_back(linear, layouts, seeds, 0.0)
    for point in () if is_proved else (_FAR, -_FAR):
        elsewhere, _ = _pull_back(linear, layouts, seeds, point)
        if not all(map(_agree, found, elsewhere)):
            raise NotLinearError
    rest = iter(found)
    return [next(rest) if layout else None for layout in layouts]


def _pull_back(
    linear: Callable[[Spans], Spans], layouts: Sequence[Layout | None], seeds: Spans, point: float
) -> tuple[list[Span], bool]:
    """Returns the pullback where every element is `point`, and whether linearity was proved."""
    results: list[Span | None] = []

    def f(*arrays: Any) -> Any:
        results.extend(linear([x if x is None else x._span for x in arrays]))
        return [wrap(result) for result in results if result]

    spans = [zeros_like(layout) if layout else None for layout in layouts]
    for span in spans:
        if span and point:
            copying.assign(span, point)
    inputs = Inputs(f, [span and wrap(span) for span in spans], tuple(range(len(spans))))
    tape = _LinearTape()
    recording = Recording(tape, f, inputs, {})
    try:
        if not point and not all(map(_is_zero, filter(None, results))):
            raise NotLinearError
        wanted = [seed for seed, result in zip(seeds, results, strict=True) if result]
        return recording.pull(wanted, last=True), not (tape.was_inspected or tape.runs_host_code)
    finally:
        recording.release()


def _is_zero(span: Span) -> bool:
    """Whether it is all zeros. NaN passes, because zero times an infinite slope gives it."""
    return span.storage.is_traced or not (np.abs(host_memory.peek(span)) > 0).any()


def _agree(first: Span, second: Span) -> bool:
    a, b = (host_memory.peek(span).astype(float) for span in (first, second))
    tolerance = float(np.spacing(first.layout.dtype.numpy.type(1))) ** 0.5
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
