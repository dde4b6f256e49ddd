"""Overwrites, aliases, atomics and scratch arrays."""

import numpy as np

import undertow as ut
from tests.programs.corpus import case, loss

N = ("n",)


@ut.kernel
def _store_twice(x, y):
    for i in ut.parallel(x.shape[0]):
        y[i] = x[i] * x[i]
        if x[i] > 0.9:
            y[i] = ut.sin(x[i])


@case(N, N)
def store_clears_the_adjoint(x, y):
    _store_twice(x, y)
    return loss(y)


@ut.kernel
def _accumulate(x, y):
    for i in ut.parallel(x.shape[0]):
        y[i] += x[i] * x[i]


@case(N, N)
def add_keeps_the_adjoint(x, y):
    _accumulate(x, y)
    _accumulate(x, y)
    return loss(y)


@ut.kernel
def _step(x, k):
    for i in ut.parallel(x.shape[0]):
        x[i] = ut.sin(x[i]) * k[0]


@case(N, (1,))
def in_place_steps(x, k):
    for _ in range(10):
        _step(x, k)
    return loss(x)


@ut.kernel
def _diffuse(u, v):
    for i in ut.parallel(range(1, u.shape[0] - 1)):
        v[i] = u[i] + 0.2 * u[i] * (u[i - 1] - 2.0 * u[i] + u[i + 1])


@case(N)
def ping_pong(u):
    v = ut.zeros_like(u)
    for _ in range(7):
        _diffuse(u, v)
        u, v = v, u
    return loss(u)


@ut.kernel
def _evolve(u, c, steps):
    n, m = u.shape
    v = ut.zeros((n, m), u.dtype)
    for _ in range(steps):
        for i, j in ut.parallel(range(1, n - 1), range(1, m - 1)):
            v[i, j] = c[i, j] * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] * u[i, j + 1])
        for i, j in ut.parallel(n, m):
            u[i, j] = 0.7 * u[i, j] + 0.1 * v[i, j]


@case((4, "n"), (4, "n"))
def time_loop_inside_a_kernel(u, c):
    _evolve(u, c, 3)
    return loss(u)


@ut.kernel
def _two_statements(a, b):
    for i in ut.parallel(a.shape[0]):
        b[i] = a[i] * 2.0
        b[i] *= a[i]


@case(N)
def same_array_twice(x):
    _two_statements(x, x)
    return loss(x)


@ut.kernel
def _recurrence(x):
    for i in range(1, x.shape[0]):
        x[i] = ut.tanh(x[i - 1] * x[i])


@case(N)
def serial_recurrence(x):
    _recurrence(x)
    return loss(x)


@ut.kernel
def _collide(x, index, total, product, top):
    for i in ut.parallel(x.shape[0]):
        total[index[i]] += x[i] * x[index[i]]
        product[index[i]] *= 1.0 + (x[i] - 1.0) / x.shape[0]
        ut.atomic_max(top, index[i], x[i] * x[i])


@case(N, (5,), (5,), (5,))
def colliding_updates(x, total, product, top):
    _collide(x, np.arange(x.shape[0]) ** 2 % 5, total, product, top)
    return loss(total) + loss(product * top)


@ut.kernel
def _median_of_five(x, y):
    n = x.shape[0]
    for i in ut.parallel(n):
        window = ut.zeros(5, x.dtype)
        for k in range(5):
            value = x[(i + k) % n]
            j = k
            while j > 0 and window[j - 1] > value:
                window[j] = window[j - 1]
                j -= 1
            window[j] = value
        y[i] = window[2] * window[i % 5]


@case(N)
def insertion_sort_in_scratch(x):
    y = ut.zeros_like(x)
    _median_of_five(x, y)
    return loss(y)


@ut.kernel
def _compact(x, kept, count):
    for i in ut.parallel(x.shape[0]):
        if x[i] > 1.0:
            kept[ut.atomic_add(count, 0, 1)] = x[i] * x[i]


@case(N)
def queue_with_a_counter(x):
    kept = ut.zeros_like(x)
    _compact(x, kept, np.zeros(1, np.int32))
    return ut.sum(ut.sin(kept))


@ut.kernel
def _gather(x, index, y):
    for i in ut.parallel(x.shape[0]):
        y[i] += x[index[i]] * x[i]
        index[i] = (index[i] * 3 + 1) % x.shape[0]


@case(N)
def overwritten_indices(x):
    index, y = np.arange(x.shape[0])[::-1].copy(), ut.zeros_like(x)
    for _ in range(3):
        _gather(x, index, y)
    return loss(y)


@ut.kernel
def _eliminate(a):
    n = a.shape[0]
    result = 1.0
    for k in range(n):
        pivot = k
        for r in range(k + 1, n):
            if abs(a[r, k]) > abs(a[pivot, k]):
                pivot = r
        for c in range(n):
            a[k, c], a[pivot, c] = a[pivot, c], a[k, c]
        for r in ut.parallel(range(k + 1, n)):
            factor = a[r, k] / a[k, k]
            for c in range(k, n):
                a[r, c] -= factor * a[k, c]
        result *= a[k, k]
    return result


@case((5, 5), scales=False)
def elimination_with_pivoting(a):
    return _eliminate(a)


@case((6, "n"))
def strided_views(a):
    _step(a[1, ::-2], a[0, 3:4].copy())
    _accumulate(a.T[2, :3], a[3:, 5])
    a[5, 1:] = a[4, :-1] * 2.0
    return loss(a)
