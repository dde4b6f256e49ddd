"""The saddle point of |x|^2 - |y|^2: a descent in x, differentiated through an ascent in y."""

from typing import Any

import undertow as ut
from benchmarks.gradbench.descent import Mode, argmin, for_each_nesting


@ut.func
def _payoff(x: Any, y: Any) -> Any:
    return ut.dot(x, x) - ut.dot(y, y)


@ut.func
def _regret(y: Any, x: Any) -> Any:
    return -_payoff(x, y)


def _solver(outer: Mode, inner: Mode) -> Any:
    regret_slope = inner(_regret)

    @ut.func
    def worst_case(x: Any, start: Any) -> Any:
        return _payoff(x, argmin(_regret, regret_slope, start, x))

    worst_case_slope = outer(worst_case)

    @ut.kernel
    def solve(first: float, second: float) -> Any:
        start = ut.vec(first, second)
        x = argmin(worst_case, worst_case_slope, start, start)
        y = argmin(_regret, regret_slope, start, x)
        return ut.vec(x[0], x[1], y[0], y[1])

    return solve


def arguments(given: Any) -> tuple[Any, ...]:
    return tuple(map(float, given["start"]))


FUNCTIONS = for_each_nesting(_solver)
