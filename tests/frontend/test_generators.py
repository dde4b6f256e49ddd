"""Loops over funcs that yield."""

import itertools

import numpy as np

import undertow as ut
from tests.frontend.cases import K, M, X, agrees, fails


@ut.func
def odd(n):
    for j in range(n):
        if j % 2:
            yield j


def upper(m):
    i = 0
    while i < m.shape[0]:
        for j in range(i, m.shape[1]):
            if m[i, j] > 0.98 and i:
                return
            yield i, j
        i += 1


def chained(n):
    yield -1
    yield from odd(n)
    for j in odd(n):
        if j > 3:
            break
        yield 2 * j


@ut.struct
class Bins:
    starts: ut.Array
    items: ut.Array

    @ut.func
    def members(self, k, scale=1):
        found = ut.zeros(len(self.items), ut.i64)
        for j in range(self.starts[k], self.starts[k + 1]):
            found[j] = self.items[j] * scale
            yield found[j]

    def __iter__(self):
        for k in range(len(self.starts) - 1):
            yield from self.members(k)


@agrees((X, 9.0), (X, 0.0), (X[:1], 0.0), (-X, -1.0))
def test_break_continue_and_else(x, limit):
    total, last = 0, -5
    for j in odd(len(x)):
        if x[j] == 0:
            continue
        if x[j] < -limit:
            break
        total += x[j]
        last = j
    else:
        total += 100
    return total, last


@agrees((M, 0.5), (M, -0.9), (M, -2.0))
def test_return_from_nested_loops_over_one_generator(m, limit):
    count = 0
    for i, j in upper(m):
        for k, n in upper(m):
            count += 1
            if m[i, j] * m[k, n] < limit:
                return ut.vec(i, j), count
    return ut.vec(-1, -1), count


@agrees((0, 3), (8, 5), (8, 50))
def test_one_generator_runs_over_others(n, stop):
    code, v = 0, ut.vec(0.0, 0.0)
    for j in chained(n):
        code = 3 * code + j
        v[j % 2] += 1.0
        if j == stop:
            break
    return code, v, j


@agrees((Bins(np.array([0, 2, 2, 7]), K), np.zeros(3)))
def test_methods_yield_inside_a_parallel_loop(bins, out):
    total = 0.0
    for k in ut.parallel(len(out)):
        for item in bins.members(k, scale=2):
            if item > 0:
                weight = item * 0.5
                out[k] += weight
                total += weight
    for position, item in enumerate(bins.members(2), 1):
        total += position * item
    return total, sum(item for item in bins), max(odd(9)), any(j > 6 for j in odd(len(out)))


@agrees((X, 3), (X, 0))
def test_an_inner_function_yields_and_the_body_swaps_arrays(x, n):
    def steps():
        for k in range(n):
            yield k * x[0]

    u, v = x.copy(), np.zeros_like(x)
    for t in steps():
        v[:] = u * u + t
        u, v = v, u
    return u


def test_a_loop_without_jumps_stays_counted_and_has_a_gradient():
    @ut.kernel
    def total(x):
        s = 0.0
        for j in odd(len(x)):
            s += x[j] ** 2
        return s

    assert "while" not in total.inspect(X)
    assert np.array_equal(ut.grad(total)(X), 2 * X * (np.arange(7) % 2))
    assert list(odd(4)) == [1, 3]


@fails("may have been used up", 5)
def test_a_generator_runs_once(n):
    items, total = odd(n), 0
    for _ in range(n):
        for j in items:  # here
            total += j
    return total


@fails("a parallel loop cannot `yield`", 5)
def test_a_parallel_loop_does_not_yield(n):
    def unordered():
        for j in ut.parallel(n):  # here
            yield 2 * j

    return sum(unordered())


@agrees((X,))
def test_a_loop_over_a_generator_expression_is_lazy(x):
    for k, before in ((k, x[k - 1]) for k in range(1, len(x)) if x[k - 1] != 0):
        x[k] += before
    for square in (k * k for k in itertools.count()):
        if square > x[-1]:
            break
    scales = []
    for scale in (ut.vec(k, 1.0) for k in (1, 2)):
        scales.append((scale, x))
    return square, scales
