"""What several evals need."""

from typing import Any

import numpy as np

import undertow as ut


def reals(values: Any) -> Any:
    """An input as float64. Nothing else writes it, so a derivative need not take a snapshot."""
    return ut.asarray(np.array(values, np.float64))


@ut.func
def log_sum_exp(values: Any) -> Any:
    peak = -np.inf
    for i in range(len(values)):
        peak = max(peak, values[i])
    total = 0.0
    for i in range(len(values)):
        total += ut.exp(values[i] - peak)
    return peak + ut.log(total)


@ut.func
def rotate(r: Any, u: Any) -> Any:
    """Turns `u` about the axis `r` by the angle |r|, which is not 0 (Rodrigues' formula)."""
    angle = ut.norm(r)
    axis = r / angle
    along = axis * ut.dot(axis, u)
    return along + (u - along) * ut.cos(angle) + ut.cross(axis, u) * ut.sin(angle)
