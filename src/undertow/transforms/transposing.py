"""Derives one rule of a custom function from the other, by transposing it.

The transpose of a linear function is its pullback, at any point. A rule that is not linear has no
transpose, so each launch that it makes must be linear by inspection of its IR. Custom functions and
Python's own branches cannot be inspected. If a rule uses them on its tangents, each result `r` of
transposing it on a seed `s` is checked: at `r` and `-r` the rule must have the pullback `r` again,
and must satisfy `<rule(r), s> = <r, r>`. A result of zero passes that trivially, so the pullback
must also be the same far to either side of zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.runtime.array import copying, operations
from undertow.runtime.array.host_array import wrap
from undertow.runtime.launch.dispatch import is_recording
from undertow.runtime.launch.program import Derivatives, Program, Slots
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import Inputs, zeros_like
from undertow.transforms.derivatives import Recording
from undertow.transforms.reverse import Reverse
from undertow.transforms.tracing.callbacks import check_values

Spans = Sequence[Span | None]  # None stands for zero, or for a leaf that has no derivative.

_FAR = 1000.0  # This is in the range of every float type.
_SOLVER_ERROR = 1e-3  # A rule may call an iterative solver, which is only this linear.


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
    values, found, is_proved = _pull_back(linear, layouts, seeds, [0.0] * len(layouts))
    for value in filter(None, values):
        if is_recording() or not value.storage.is_traced:
            check_values(_require_zero, [value])
    if not is_proved:
        _check_result(linear, layouts, seeds, found)
    return found


def _check_result(
    linear: Callable[[Spans], Spans], layouts: Sequence[Layout | None], seeds: Spans, found: Spans
) -> None:
    results = [span for span in found if span]
    for sign in (1.0, -1.0):
        point = [span and operations.combine(operations.multiply, [span, sign]) for span in found]
        values, near, _ = _pull_back(linear, layouts, seeds, point)
        _, far, _ = _pull_back(linear, layouts, seeds, [sign * _FAR] * len(layouts))
        for spans in zip(results, filter(None, near), filter(None, far), strict=True):
            check_values(_require_agreement, spans)
        pairs = [x for pair in zip(values, seeds, strict=True) if all(pair) for x in pair if x]
        check_values(_dot_product_test(sign, len(results)), [*results, *pairs])


def _pull_back(
    linear: Callable[[Spans], Spans],
    layouts: Sequence[Layout | None],
    seeds: Spans,
    point: Sequence[Span | float | None],
) -> tuple[Spans, Spans, bool]:
    """Returns the value and the pullback at `point`, and whether linearity was proved."""
    values: list[Span | None] = []

    def f(*arrays: Any) -> Any:
        values.extend(linear([x if x is None else x._span for x in arrays]))
        return [wrap(value) for value in values if value]

    spans = [zeros_like(layout) if layout else None for layout in layouts]
    for span, contents in zip(spans, point, strict=True):
        if span and contents:
            copying.assign(span, contents)
    inputs = Inputs(f, [span and wrap(span) for span in spans], tuple(range(len(spans))))
    tape = _LinearTape()
    recording = Recording(tape, f, inputs, {})
    try:
        wanted = [seed for seed, value in zip(seeds, values, strict=True) if value]
        found = iter(recording.pull(wanted, last=True))
    finally:
        recording.release()
    is_proved = not (tape.was_inspected or tape.runs_host_code)
    return values, [next(found) if layout else None for layout in layouts], is_proved


def _require_zero(value: np.ndarray) -> None:
    """NaN passes, because zero times an infinite slope gives it."""
    if (np.abs(value) > 0).any():
        raise NotLinearError


def _rounding(array: np.ndarray) -> float:
    return float(float(np.spacing(array.dtype.type(1))) ** 0.5)


def _require_agreement(first: np.ndarray, *others: np.ndarray) -> None:
    expected, tolerance = first.astype(float), _rounding(first)
    if not np.isfinite(expected).all():  # The result already shows that something is wrong.
        return
    floor = tolerance * np.abs(expected).max(initial=0)
    if not all(np.allclose(x.astype(float), expected, tolerance, floor) for x in others):
        raise NotLinearError


def _dot_product_test(sign: float, count: int) -> Callable[..., None]:
    """Returns a check that takes `count` results, and then pairs of the rule's value and a seed."""

    def check(*arrays: np.ndarray) -> None:
        wide = [x.astype(float) for x in arrays]
        pairs = list(zip(wide[count::2], wide[count + 1 :: 2], strict=True))
        with np.errstate(all="ignore"):
            squares = sum(np.vdot(x, x) for x in wide[:count])
            error = abs(sign * sum(np.vdot(*pair) for pair in pairs) - squares)
            scale = squares + sum(np.linalg.norm(a) * np.linalg.norm(b) for a, b in pairs)
        if error > max([_SOLVER_ERROR, *map(_rounding, arrays)]) * scale:
            raise NotLinearError

    return check
