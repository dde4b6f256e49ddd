"""Each kind of fault that random kernels have shown, as a small kernel and its right value."""

import numpy as np
import pytest

import undertow as ut

RNG = np.random.default_rng(0)
MODES = [{"debug": True}, {"_lanes": 1}, {"_lanes": 8, "threads": 3}]


@pytest.fixture(params=MODES, ids=str, autouse=True)
def mode(request):
    with ut.config(**request.param):
        yield


def test_extremum_that_an_outer_iteration_owns_and_inner_ones_share():
    @ut.kernel
    def row_maxima(x, y):
        for i in ut.parallel(x.shape[0]):
            for j in ut.parallel(x.shape[1]):
                ut.atomic_max(y, i, x[i, j])

    def total(x):
        y = ut.zeros(len(x))
        row_maxima(x, y)
        return ut.sum(y)

    x = RNG.integers(1, 4, (19, 5)).astype(float)
    wins = x == x.max(axis=1, keepdims=True)
    shares = wins / wins.sum(axis=1, keepdims=True)
    direction = RNG.uniform(size=x.shape)
    np.testing.assert_allclose(ut.grad(total)(x), shares)
    np.testing.assert_allclose(ut.jvp(total, (x,), (direction,))[1], np.vdot(shares, direction))


def test_many_runs_of_an_inner_loop_of_unknown_length():
    @ut.kernel
    def decay(x):
        for turn in range(100):
            k = 0
            while k < turn % 3:
                x = ut.sin(x)
                k += 1
        return x

    x, slope = 0.7, 1.0
    for _ in range(99):
        x, slope = np.sin(x), slope * np.cos(x)
    np.testing.assert_allclose(ut.grad(decay)(0.7), slope)


def test_a_masked_load_stays_ahead_of_a_store_to_its_element():
    @ut.kernel
    def shuffle(limit, c, d, n, m):
        for i, j in ut.parallel(n, m):
            turn = -1
            while d[j, i] <= limit[i] and turn + 1 < 3:
                turn += 1
                c[j, i - n], c[j - m, i - n] = c[j - m, i - n], c[j, i - n]
                c[j, i], d[j, i] = d[j, i], c[j, i]

    def weighted(c, d):
        shuffle(np.full(21, 0.6), c, d, 21, 2)
        return ut.sum(c + 2 * d)

    c, d = RNG.uniform(size=(2, 2, 21))
    is_swapped = d <= 0.6  # once, or three times
    np.testing.assert_array_equal(ut.grad(weighted, (0, 1))(c, d), [1 + is_swapped, 2 - is_swapped])


def test_an_inner_parallel_loop_that_overwrites_its_own_row_again_and_again():
    @ut.kernel
    def square(x):
        for i in ut.parallel(x.shape[0]):
            for _ in range(x.shape[1] - 2):
                for j in ut.parallel(x.shape[1]):
                    x[i, j] = x[i, j] * x[i, j]

    x = RNG.uniform(size=(19, 5))
    np.testing.assert_allclose(ut.grad(lambda x: square(x) or ut.sum(x))(x), 8 * x**7)
