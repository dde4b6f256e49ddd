"""Loops that count for themselves, and loops that shift an array, against plain Python."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut


def counted(start, stop):
    start, stop = max(start, 0), max(stop, 0)
    trips, i, j, k, m = 0, start, start, start, start
    while i < stop:
        i, trips = i + 1, trips * 3 + i
    while stop >= j:
        j, trips = j + 3, trips * 3 + j
    while k >= stop:
        k, trips = k - 1, trips * 3 + k
    while m > stop:
        m, trips = m - 2, trips * 3 + m
    return trips, i, j, k, m


def not_counted(start, stop):
    i, j, k, go = start, start, start, True
    while i < stop:
        i, stop = i + 1, stop - 1
    while j < stop:
        j += 2
        if j == 3:
            break
    while go:
        k += 1
        go = k < stop
    return i, j, k, stop


@pytest.mark.parametrize(("f", "has_while"), [(counted, False), (not_counted, True)])
def test_the_trips_of_a_while(f, has_while):
    kernel = ut.kernel(f)
    for start, stop in itertools.product(range(-4, 7), repeat=2):
        assert kernel(start, stop) == f(start, stop)
    assert ("while" in kernel.inspect(0, 0)) == has_while


def test_a_while_that_spans_more_than_an_integer_holds():
    def f(i, n):
        trips = 0
        while i < n:
            i, trips = i + 4_000_000_000, trips + 1
        return trips

    assert "while" in ut.kernel(f).inspect(-6 * 10**18, 6 * 10**18)


def test_a_while_keeps_the_order_of_its_errors_and_factors():
    def search(x):
        i, total = 0, 0.0
        while i < 100:
            total += x[i]
            if x[i] < 0:
                raise ValueError("negative")
            i += 1
        return total

    def product(x):
        i, total = 0, 1.0
        while i < len(x):
            i, total = i + 1, total * x[i]
        return total

    with pytest.raises(ValueError, match="negative"):
        ut.kernel(search)(np.array([1.0, -1, 1]))
    assert_allclose(ut.kernel(product)(np.array([1e200, 1e-200] * 500)), 1)


def test_a_running_index_and_its_gradient():
    def f(x):
        n, k = len(x), 0
        out = np.zeros(2 * n * n)
        for i in range(n):
            for j in range(n):
                out[k] = x[i] * x[j - 1]
                k += 1
        for i in range(n):
            for j in range(i):
                out[k] = x[i] / x[j]
                k += 1
        while k > 0:
            k -= 7
            out[k] *= x[k % n]
        return (out * np.arange(len(out))).sum() + k

    x = np.random.default_rng(0).uniform(1, 2, 23)
    assert_allclose(ut.kernel(f)(x), f(x))
    ut.check_grads(ut.kernel(f), (x,))


def ahead(v, n):
    for i in range(n):
        v[i] = v[i] + 2 * v[i + 1] - v[i + 3]


def behind(v, n):
    for i in range(n):
        v[i + 2] = v[i] + 1


def ahead_after_the_store(v, n):
    total = 0
    for i in range(n):
        v[i] = 5
        total += v[i + 1]
    v[-1] = total


def ahead_and_behind(v, n):
    for i in range(1, n):
        v[i] = v[i + 1] - v[i - 1]


@pytest.mark.parametrize("f", [ahead, behind, ahead_after_the_store, ahead_and_behind])
def test_shifts_in_place(f):
    kernel = ut.kernel(f)
    for n in 5, 70, 300_001:
        ours, right = (np.random.default_rng(0).integers(99, size=n + 3) for _ in range(2))
        kernel(ours, n), f(right, n)
        assert_array_equal(ours, right)
