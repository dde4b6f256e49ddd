"""The Runge-Kutta solution at time 2 of y'[0] = x[0], y'[i] = x[i] y[i - 1], from y = 0."""

from typing import Any

import undertow as ut
from benchmarks.gradbench.common import reals


@ut.func
def _slope(x: Any, y: Any, reach: float, direction: Any, out: Any) -> None:
    """The right-hand side at `y + reach * direction`."""
    out[0] = x[0]
    for i in ut.parallel(range(1, len(x))):
        out[i] = x[i] * (y[i - 1] + reach * direction[i - 1])


@ut.kernel
def _integrate(x: Any, y: Any, steps: int) -> None:
    h = 2 / steps
    k = ut.zeros((4, len(x)), x.dtype)
    for _ in range(steps):
        _slope(x, y, 0.0, y, k[0])
        _slope(x, y, h / 2, k[0], k[1])
        _slope(x, y, h / 2, k[1], k[2])
        _slope(x, y, h, k[2], k[3])
        for i in ut.parallel(len(x)):
            y[i] += h * (k[0, i] + 2 * k[1, i] + 2 * k[2, i] + k[3, i]) / 6


def primal(x: Any, steps: int) -> Any:
    y = ut.zeros_like(x)
    _integrate(x, y, steps)
    return y


def arguments(given: Any) -> tuple[Any, ...]:
    return reals(given["x"]), given["s"]


FUNCTIONS = {"primal": primal, "gradient": ut.jit(ut.grad(lambda x, steps: primal(x, steps)[-1]))}
