"""Hash grids and trees of boxes, against brute force."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.geometry import Bvh, HashGrid


@ut.kernel
def visits(grid, queries, radius, groups, counts):
    for i in ut.parallel(len(queries)):
        for j in grid.near(queries[i], radius, groups[i]):
            counts[i, j] += 1


def check(grid, x, queries, radius, period=np.inf, groups=None):
    asked = np.arange(len(queries)) % 3
    counts = np.zeros((len(queries), len(x)), int)
    visits(grid, queries, radius, asked, counts)
    gaps = np.abs(queries[:, None] - x) % period
    squares = (np.minimum(gaps, period - gaps) ** 2).sum(axis=2)
    own = np.zeros(len(x)) if groups is None else groups
    assert_array_equal(counts, (squares <= radius**2) & (asked[:, None] == own))


def test_each_neighbour_is_found_once_whatever_the_points_and_the_radius():
    rng = np.random.default_rng(0)
    lattice = np.indices((7, 7, 7)).reshape(3, -1).T - 3.0  # Many are exactly a radius apart.
    clouds = [lattice, np.zeros((700, 3)), rng.uniform(-5, 9, (700, 3))]  # Its rows overlap.
    clouds += [
        rng.normal(size=(900, 3)) * 10.0 ** rng.integers(-2, 30, (900, 1)),
        lattice + 2.0**40,
    ]
    grid = HashGrid(lattice.tolist(), 1)
    for x in clouds:
        grid.rebuild(x)
        assert sorted(np.asarray(grid.order)) == list(range(len(x)))
        for radius in 0.0, 0.3, 1.0, 3.0, 1e6, np.inf:
            check(grid, x, np.r_[x[:30], rng.normal(size=(9, 3))], radius)
    check(pickle.loads(pickle.dumps(grid)), x, x[:39], 2.0)


def test_periods_and_groups_in_two_dimensions():
    rng = np.random.default_rng(0)
    x, groups = rng.uniform(-3, 3, (800, 2)), rng.integers(-1, 3, 800)
    for period in 1.0, 0.07, (2.5, np.inf), (1e9, 0.9):
        grid = HashGrid(x, 0.11, period, groups)
        for radius in 0.1, 0.45, 7.0:
            check(grid, x, rng.uniform(-4, 4, (40, 2)), radius, np.array(period), groups)


def test_a_kernel_rebuilds_a_grid_in_its_own_time_loop_and_is_differentiated(interpreted):
    @ut.kernel
    def spread(x: ut.Array[ut.vec2], grid):
        for _ in range(3):
            grid.rebuild(x)
            before = x.copy()
            for i in ut.parallel(len(x)):
                for j in grid.near(before[i], 0.4):
                    gap = before[i] - before[j]
                    x[i] += 9 * gap * (0.16 - gap @ gap) ** 2
        return sum(p.x**3 + p.y for p in x)

    def by_numpy(x):
        for _ in range(3):
            gaps = x[:, None] - x
            x = x + 9 * (gaps * np.maximum(0.16 - (gaps**2).sum(2, keepdims=True), 0) ** 2).sum(1)
        return np.sum(x[:, 0] ** 3 + x[:, 1])

    x, direction = np.random.default_rng(0).random((2, 8, 2)) * 0.6
    gradient = ut.jit(ut.grad(lambda x: spread(x, HashGrid(x, 0.4))))
    for x in x, x[::-1] * 1.5:  # noqa: B020
        slope = (by_numpy(x + 1e-6 * direction) - by_numpy(x - 1e-6 * direction)) / 2e-6
        assert_allclose(np.vdot(gradient(x.copy()), direction), slope, rtol=1e-7)


def test_few_points_and_bad_input(interpreted):
    x = np.eye(3)
    for points in x[:0], x[:1], x[::-1, ::-1]:
        check(HashGrid(points, 1), points, x, 1.5)
    for args, message in [
        ((np.r_[x, [[0, np.nan, 0]]], 1), r"points\[3\]` holds NaN"),
        ((x.ravel(), 1), "must have shape"),
        ((x, 0), "`cell_size` must be positive"),
        ((x, 1, (1, 2)), "`period` must be a number or 3"),
        ((x, 1, None, [0, 1]), "`group` must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            HashGrid(*args)
    for queries, radius, message in (
        (x * np.nan, 1.0, "NaN"),
        (x, -1.0, "radius"),
        (x[:, :2].copy(), 1.0, "3 coord"),
    ):
        with pytest.raises(ValueError, match=message):
            visits(HashGrid(x, 1), queries, radius, np.zeros(3, int), np.zeros((3, 3), int))


@ut.kernel
def overlaps(bvh, lower, upper, counts):
    for i in ut.parallel(len(lower)):
        for k in bvh.overlapping(lower[i], upper[i]):
            counts[i, k] += 1


def check_tree(n, queries):
    rng = np.random.default_rng(0)
    low = np.r_[rng.integers(0, 20, (queries, 2)), [[-np.inf] * 2]]
    high = np.r_[low[:-1] + rng.integers(0, 4, (queries, 2)), [[np.inf] * 2]]
    lower = rng.integers(0, 20, (n, 2))
    bvh = Bvh(lower, upper := lower + rng.integers(0, 3, (n, 2)))
    for _ in range(2):
        overlaps(bvh, low, high, counts := np.zeros((len(low), n), int))
        assert_array_equal(counts, ((low[:, None] <= upper) & (lower <= high[:, None])).all(2))
        bvh.refit(lower := lower[::-1], upper := upper[::-1])


def test_a_tree_finds_the_boxes_that_overlap_or_touch():
    for n in 4096, 4097:
        check_tree(n, 30)


def test_small_trees(interpreted):
    for n in 0, 1, 16, 17:
        check_tree(n, 1)
    with pytest.raises(ValueError, match=r"`lower\[0\]` exceeds"):
        Bvh([[1, 1]], [[2, 0]])
