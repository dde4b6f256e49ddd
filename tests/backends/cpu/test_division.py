"""Integer division across SIMD lanes, and loops that divide their own counter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut


@ut.kernel
def divide(a, b, out):
    for i in ut.parallel(len(a)):
        out[0, i], out[1, i] = a[i] // b[i], a[i] % b[i]
        out[2, i], out[3, i] = a[i] // 7, a[i] % 7


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
@np.errstate(over="ignore")
def test_quotients_of_every_size(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = [
        sign * (2**n + k)
        for n in (0, 6, 29, 30, 31, 53, 63)
        for k in (-1, 0, 1)
        for sign in (1, -1)
    ]
    edges = np.array([n for n in (*edges, limits.max) if limits.min <= n <= limits.max], dtype)
    # Each pair fills whole vectors, so that no large neighbour chooses its way of dividing.
    pairs = [x.ravel().repeat(64) for x in np.meshgrid(edges, edges[edges != 0])]
    divisors = rng.integers(1, min(limits.max, 2**15), 5000).astype(dtype)
    for a, b in pairs, (divisors * divisors[::-1] - dtype(1), divisors):
        out = np.zeros((4, len(a)), dtype)
        divide(a, b, out)
        assert_array_equal(out, [a // b, a % b, a // 7, a % 7])


def by_quotients(x, out, n, m, p):
    for t in ut.parallel(n * m * p):
        i, j, k = t // (m * p), t // p % m, t % p
        out[i, j, k] = x[i, k] * x[j, k - 1] + t


def by_remainders(x, out, n, m, p):
    for t in ut.parallel(out.size):
        i, rest = divmod(t, m * p)
        j = rest // p
        out[i, j, rest - j * p] = x[i, j] ** 2 + t % 8


def in_order(x, out, n, m, p):
    total = 0.0
    for t in range(12 * n * p):
        total = 0.9 * total + x[t // 4 % n, t % 4] * (t // 12 + t % (4 * p))
        out[0, 0, t % p] += total


@pytest.mark.parametrize("f", [by_quotients, by_remainders, in_order])
def test_a_flat_counter(f):
    kernel, x = ut.kernel(f), np.random.default_rng(0).normal(size=(20, 20))
    for sizes in (5, 6, 19), (6, 6, 6), (3, 1, 2), (0, 2, 2):
        ours, right = np.zeros((2, *sizes))
        kernel(x, ours, *sizes), f(x, right, *sizes)
        assert_allclose(ours, right, 1e-12)

    def loss(x):
        kernel(x, out := ut.zeros((5, 6, 19)), 5, 6, 19)
        return ut.mean(out * out)

    ut.check_grads(loss, (x,))


def test_negative_factors_and_a_ragged_last_row():
    def f(out, n, m, extra):
        for t in ut.parallel(n * m):
            out[0, t] = 100 * (t // m) + t % m
        for t in ut.parallel(n * m + extra):
            out[1, t] = 100 * (t // m) + t % m

    kernel = ut.kernel(f)
    for args in (9, 11, 0), (-9, -11, 0), (9, 11, 5), (9, -11, 0):
        ours, right = np.zeros((2, 2, 110), int)
        kernel(ours, *args), f(right, *args)
        assert_array_equal(ours, right)
