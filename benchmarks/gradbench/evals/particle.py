"""Places an electrode so that a charged particle lands at the origin.

The force is the gradient of a potential, and the descent takes the gradient of the whole flight.
"""

from typing import Any

import undertow as ut
from benchmarks.gradbench.descent import Mode, argmin, for_each_nesting

_TIME_STEP = 0.1


@ut.func
def _potential(x: Any, w: Any) -> Any:
    return 1 / ut.norm(x - ut.vec(10.0, 10.0 - w)) + 1 / ut.norm(x - ut.vec(10.0, 0.0))


def _solver(outer: Mode, inner: Mode) -> Any:
    field = inner(_potential)

    @ut.func
    def miss(control: Any, height: Any) -> Any:
        x, v = ut.vec(0.0, height), ut.vec(0.75, 0.0)
        while x.y + _TIME_STEP * v.y > 0:
            x, v = x + _TIME_STEP * v, v - _TIME_STEP * field(x, control[0])
        return (x.x - v.x * x.y / v.y) ** 2

    slope = outer(miss)

    @ut.kernel
    def solve(w: float) -> Any:
        return argmin(miss, slope, ut.vec(w), 8.0)[0]

    return solve


def arguments(given: Any) -> tuple[Any, ...]:
    return (float(given["w"]),)


FUNCTIONS = for_each_nesting(_solver)
