"""Derives one rule of a custom function from the other, by transposing it.

The transpose of a linear function is its pullback, at any point. A rule that is not linear has no
transpose, so each launch that it makes must be linear by inspection of its IR. Custom functions and
Python's own branches cannot be inspected. If a rule uses them on its tangents, each result `r` of
transposing it on a seed `s` is checked: at `r` and `-r` the rule must have the pullback `r` again,
and must satisfy `<rule(r), s> = <r, r>`. A result of zero passes that trivially, so the checks
are repeated far to either side of zero.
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
    values, found, tape = _pull_back(linear, _everywhere(0.0, layouts), seeds)
    for value in filter(None, values):
        if is_recording() or not value.storage.is_traced:
            check_values(_require_zero, [value])
    for sign in (1.0, -1.0) if tape.was_inspected or tape.runs_host_code else ():
        near = [span and operations.combine(np.multiply, [span, sign]) for span in found]
        _check_at(near, linear, seeds, found, tests_value=True)
        # A solver may fail on a constant, so its value there is not held against it.
        _check_at(_everywhere(sign * _FAR, layouts), linear, seeds, found, tape.was_inspected)
    return found


def _everywhere(number: float, layouts: Sequence[Layout | None]) -> Spans:
    spans = [zeros_like(layout) if layout else None for layout in layouts]
    for span in filter(None, spans) if number else ():
        copying.assign(span, number)
    return spans


def _check_at(
    point: Spans, linear: Callable[[Spans], Spans], seeds: Spans, found: Spans, tests_value: bool
) -> None:
    """Requires that the pullback at `point` is `found` too, and that the value there suits it."""
    values, again, _ = _pull_back(linear, point, seeds)
    for pair in _pairs(found, again):
        check_values(_require_agreement, pair)
    if tests_value:
        left, right = _pairs(point, found), _pairs(values, seeds)
        check_values(_dot_product_test(len(left)), [x for pair in left + right for x in pair])


def _pairs(first: Spans, second: Spans) -> list[tuple[Span, Span]]:
    return [(a, b) for a, b in zip(first, second, strict=True) if a and b]


def _pull_back(
    linear: Callable[[Spans], Spans], point: Spans, seeds: Spans
) -> tuple[Spans, Spans, _LinearTape]:
    """Returns the value and the pullback at `point`, and the launch tape that gave them."""
    values: list[Span | None] = []

    def f(*arrays: Any) -> Any:
        values.extend(linear([x if x is None else x._span for x in arrays]))
        return [wrap(value) for value in values if value]

    inputs = Inputs(f, [span and wrap(span) for span in point], tuple(range(len(point))))
    tape = _LinearTape()
    recording = Recording(tape, f, inputs, {})
    try:
        wanted = [seed for seed, value in zip(seeds, values, strict=True) if value]
        found = iter(recording.pull(wanted, last=True))
    finally:
        recording.release()
    return values, [next(found) if span else None for span in point], tape


def _require_zero(value: np.ndarray) -> None:
    """NaN passes, because zero times an infinite slope gives it."""
    if (np.abs(value) > 0).any():
        raise NotLinearError


def _rounding(array: np.ndarray) -> float:
    return float(float(np.spacing(array.dtype.type(1))) ** 0.5)


def _require_agreement(first: np.ndarray, second: np.ndarray) -> None:
    expected, tolerance = first.astype(float), _rounding(first)
    if not np.isfinite(expected).all():  # The result already shows that something is wrong.
        return
    floor = tolerance * np.abs(expected).max(initial=0)
    if not np.allclose(second.astype(float), expected, tolerance, floor):
        raise NotLinearError


def _dot_product_test(count: int) -> Callable[..., None]:
    """Returns a check that the first `count` pairs of arrays have the dot product of the others."""

    def check(*arrays: np.ndarray) -> None:
        wide = [x.astype(float) for x in arrays]
        pairs = list(zip(wide[::2], wide[1::2], strict=True))
        with np.errstate(all="ignore"):
            products = [np.vdot(a, b) for a, b in pairs]
            error = abs(sum(products[:count]) - sum(products[count:]))
            scale = sum(np.linalg.norm(a) * np.linalg.norm(b) for a, b in pairs)
        if error > max([_SOLVER_ERROR, *map(_rounding, arrays)]) * scale:
            raise NotLinearError

    return check
