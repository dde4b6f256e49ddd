"""How badly a polynomial fits the sign function, by least squares at `n` points of [-1, 1]."""

from typing import Any

import undertow as ut
from benchmarks.gradbench.common import reals


@ut.kernel
def primal(x: Any, n: int) -> Any:
    total = 0.0
    for i in ut.parallel(n):
        t = -1 + 2 * i / (n - 1)
        fit = 0.0
        for j in range(len(x) - 1, -1, -1):
            fit = fit * t + x[j]
        total += (ut.sign(t) - fit) ** 2
    return total / 2


def arguments(given: Any) -> tuple[Any, ...]:
    return reals(given["x"]), given["n"]


FUNCTIONS = {"primal": primal, "gradient": ut.jit(ut.grad(primal))}
