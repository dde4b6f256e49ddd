"""Gradient descent inside a kernel, for the evals that nest derivatives.

An objective is a func `f(x, parameter)` of a vector `x`, and is differentiated in `x`.
"""

from collections.abc import Callable
from typing import Any

import undertow as ut

Mode = Callable[[Any], Any]  # from an objective to its gradient
_TOLERANCE = 1e-5


def forward(f: Any) -> Any:
    @ut.func
    def gradient(x: Any, parameter: Any) -> Any:
        slopes = x.copy()
        for k in range(len(x)):
            direction = 0.0 * x
            direction[k] = 1.0
            _, slopes[k] = ut.jvp(f, (x, parameter), (direction, 0.0 * parameter))
        return slopes

    return gradient


def for_each_nesting(build: Callable[[Mode, Mode], Any]) -> dict[str, Any]:
    """`build(outer, inner)` under the names ff, fr, rf and rr, whose letters give the modes."""
    modes: dict[str, Mode] = {"f": forward, "r": ut.grad}
    return {outer + inner: build(modes[outer], modes[inner]) for outer in modes for inner in modes}


@ut.func
def argmin(f: Any, gradient: Any, start: Any, parameter: Any) -> Any:
    """Halves the rate after a step that fails, and doubles it after ten in a row that succeed."""
    x, rate, successes = start.copy(), 1e-5, 0
    value, slope = f(x, parameter), gradient(x, parameter)
    while ut.norm(slope) > _TOLERANCE:
        if successes == 10:
            rate, successes = 2 * rate, 0
        trial = x - rate * slope
        if ut.norm(x - trial) <= _TOLERANCE:
            break
        trial_value = f(trial, parameter)
        if trial_value < value:
            x, value, slope = trial, trial_value, gradient(trial, parameter)
            successes += 1
        else:
            rate, successes = rate / 2, 0
    return x
