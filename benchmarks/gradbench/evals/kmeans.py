"""The cost of a clustering, and Newton's step for its centroids."""

from typing import Any

import numpy as np

import undertow as ut
from benchmarks.gradbench.common import reals


@ut.func
def _squared_distance(a: Any, b: Any) -> Any:
    total = 0.0
    for axis in range(len(a)):
        total += (a[axis] - b[axis]) ** 2
    return total


@ut.kernel
def cost(centroids: Any, points: Any) -> Any:
    total = 0.0
    for i in ut.parallel(len(points)):
        least = np.inf
        for j in range(len(centroids)):
            least = min(least, _squared_distance(points[i], centroids[j]))
        total += least
    return total


@ut.jit
def direction(centroids: Any, points: Any) -> Any:
    """The Hessian is diagonal, so its product with ones is that diagonal."""
    slope = ut.grad(lambda moved: cost(moved, points))
    gradient, diagonal = ut.jvp(slope, (centroids,), (ut.ones_like(centroids),))
    return gradient / diagonal


def arguments(given: Any) -> tuple[Any, ...]:
    return reals(given["centroids"]), reals(given["points"])


FUNCTIONS = {"cost": cost, "dir": direction}
