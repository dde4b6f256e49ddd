"""Fits a map to recordings, by SciPy's L-BFGS on undertow's gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize
from tqdm import tqdm

import undertow as ut
from undertow.demo.maps import Map
from undertow.demo.waves import Survey


class Inversion(NamedTuple):
    truth: Map
    start: Map
    result: Map
    misfits: list[float]  # The first is from the start, and each other from an iteration.

    @property
    def reduction(self) -> float:
        return self.misfits[0] / self.misfits[-1] if self.misfits[-1] else float("inf")


def invert(truth: Map, iterations: int) -> Inversion:
    """Records waves through `truth`, then recovers it from the recordings alone."""
    survey = Survey(len(truth))
    recorded = survey.record(truth.astype(np.float32))

    def misfit(guess: Any) -> Any:
        error = survey.record(guess) - recorded
        return ut.sum(error * error)

    return fit(ut.jit(ut.value_and_grad(misfit)), truth, iterations)


def fit(
    value_and_grad: Callable[[Any], Any], truth: Map, iterations: int, progress: bool = True
) -> Inversion:
    """Minimises a misfit from a uniform map. `truth` gives the shape, and is not used to fit."""

    def objective(values: Map) -> tuple[float, Map]:
        value, gradient = value_and_grad(values.reshape(truth.shape).astype(np.float32))
        return float(value), gradient.astype(np.float64).ravel()

    start = np.full(truth.shape, 0.5)
    misfits = [objective(start)[0]]
    with tqdm(total=iterations, desc="L-BFGS", disable=not progress) as bar:

        def report(intermediate_result: Any) -> None:  # SciPy requires this parameter name.
            misfits.append(float(intermediate_result.fun))
            bar.set_postfix_str(f"misfit {misfits[-1]:.3g}", refresh=False)
            bar.update()

        found = minimize(
            objective,
            start.ravel(),
            method="L-BFGS-B",
            jac=True,
            bounds=Bounds(-0.5, 1.5),  # These are wider than any map, and keep the scheme stable.
            callback=report,
            options={"maxiter": iterations, "ftol": 0, "gtol": 0},
        )
    return Inversion(truth, start, found.x.reshape(truth.shape), misfits)
