"""SIMD code reads a reshaped array as vectors."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut


@ut.kernel
def rearranged(a, out, shift, divisor):
    out.reshape(-1)[...] = a.ravel() * 2
    quotients = np.empty(a.size, np.int64)
    for i in ut.parallel(a.size):
        quotients[i] = (i + shift) // divisor * 3 % divisor
    return quotients


def test_rows_of_any_length():
    for length, divisor in ((5, 40), (37, -40), (64, 1), (101, 17)):
        a = np.arange(7.0 * 6 * length).reshape(7, 6, length)
        out = np.zeros((length, 42))
        quotients = rearranged(a, out, -300, divisor)
        assert_array_equal(out.ravel(), a.ravel() * 2)
        assert_array_equal(quotients, (np.arange(a.size) - 300) // divisor * 3 % divisor)


@ut.kernel
def add_by_rows(a, x, width):
    for k in ut.parallel(len(x)):
        a[k // width, k % width] += x[k]


def test_a_divisor_that_is_not_the_length_of_a_dense_row():
    x = np.arange(200.0)
    for a, width in (np.ones((5, 40)), 40), (np.ones((5, 41)), 40), (np.ones((5, 50))[:, :40], 40):
        add_by_rows(a, x, width)
        assert_array_equal(a[:, :width], 1 + x.reshape(5, width))
        assert_array_equal(a[:, width:], 1)


def test_a_divisor_that_changes_lets_iterations_collide():
    def f(a):
        for k in range(600):
            width = 8 + k % 5
            a[k // width, k % width] = 2 * a[k // width, k % width] + k

    ours, right = np.ones((2, 80, 12))
    ut.kernel(f)(ours), f(right)
    assert_array_equal(ours, right)


def test_a_recurrence_along_a_flat_view_and_its_gradient():
    def f(a):
        flat = a.reshape(-1)
        for k in range(1, len(flat)):
            flat[k] += 0.5 * flat[k - 1] * flat[k]
        return (a.reshape(-1, 6) ** 2).sum()

    a = np.random.default_rng(0).uniform(0, 0.4, (3, 4, 3, 8))
    assert_allclose(ut.kernel(f)(a.copy()), f(a.copy()))
    ut.check_grads(ut.kernel(f), (a,))


def test_scratch_whose_rows_differ_in_length_between_lanes():
    def f(x, sizes, out):
        for i in ut.parallel(len(x)):
            u = np.zeros((3, sizes[i]))
            u[1, 1] = np.sin(x[i])
            out[i] = u.ravel()[sizes[i] + 1]

    x, out = np.linspace(0, 1, 1000), np.zeros(1000)
    ut.kernel(f)(x, 2 + np.arange(1000) % 3, out)
    assert_allclose(out, np.sin(x))
