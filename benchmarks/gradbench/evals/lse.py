"""The log of a sum of exponentials."""

from typing import Any

import numpy as np

import undertow as ut
from benchmarks.gradbench.common import reals


@ut.kernel
def primal(x: Any) -> Any:
    peak = -np.inf
    for i in ut.parallel(len(x)):
        peak = max(peak, x[i])
    total = 0.0
    for i in ut.parallel(len(x)):
        total += ut.exp(x[i] - peak)
    return peak + ut.log(total)


def arguments(given: Any) -> tuple[Any, ...]:
    return (reals(given["x"]),)


FUNCTIONS = {"primal": primal, "gradient": ut.jit(ut.grad(primal))}
