"""The derivative of a search follows its winners, and shares ties as the whole loop would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut


@ut.kernel
def in_order(x, start):
    least = start
    for j in range(len(x)):
        least = min(least, ut.exp(x[j]))
    return least


@ut.kernel
def in_parallel(x, start):
    least = start
    for j in ut.parallel(len(x)):
        least = min(least, ut.exp(x[j]))
    return least


@ut.kernel
def by_a_branch(x, start):
    least = start
    for j in range(len(x)):
        if ut.exp(x[j]) < least:
            least = ut.exp(x[j])
    return least


@pytest.mark.parametrize(
    "search, shares, with_start",
    [
        (in_order, [1 / 4, 1 / 4, 1 / 2], [1 / 8, 1 / 8, 1 / 4, 1 / 2]),
        (in_parallel, [1 / 3] * 3, [1 / 4] * 4),
        (by_a_branch, [1, 0, 0], [1, 0, 0, 0]),
    ],
)
def test_ties_and_the_initial_value(search, shares, with_start):
    x, tied = np.linspace(1, 2, 30), [3, 11, 29]
    x[tied] = 0.0
    gradient = ut.grad(search, (0, 1))
    for start, expected in (5.0, [0, *shares]), (1.0, with_start), (0.5, [1, 0, 0, 0]):
        dx, dstart = gradient(x, start)
        assert_allclose([dstart, *dx[tied]], expected)
        assert not np.delete(dx, tied).any()
    assert gradient(x[:0], 2.0)[1] == 1
    x[11] = -1.0
    assert_allclose(
        ut.hvp(lambda x: search(x, 5.0), (x,), (np.ones(30),))[0], np.eye(30)[11] / np.e
    )


def test_the_nearest_centroid_of_each_point():
    @ut.kernel
    def cost(centroids, points):
        total = 0.0
        for i in ut.parallel(len(points)):
            least = np.inf
            for j in range(len(centroids)):
                gap = points[i] - centroids[j]
                least = min(least, gap @ gap)
            total += least
        return total

    random = np.random.default_rng(0)
    centroids, points = random.normal(size=(20, 17)), random.normal(size=(1500, 17))
    nearest = ((points[:, None] - centroids) ** 2).sum(2).argmin(1)
    expected = np.zeros_like(centroids)
    np.add.at(expected, nearest, 2 * (centroids[nearest] - points))
    assert_allclose(ut.grad(cost)(centroids, points), expected)
