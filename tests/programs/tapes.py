"""What reverse mode must save, recompute or copy, and how threads share what they accumulate."""

import numpy as np

import undertow as ut
from tests.programs.corpus import case, loss

N = ("n",)


@ut.kernel
def _ragged(x, y):
    for i in ut.parallel(x.shape[0]):
        s = x[i]
        for a in range(i % 3 + 1):
            t = 0.2
            while t < s * (a + 1):
                t += 0.3 + 0.1 * ut.sin(t * s)
                if t > 2.5:
                    break
            s = 0.5 * s + ut.cos(t)
        y[i] = s


@case(N)
def while_inside_a_ragged_loop(x):
    y = ut.zeros_like(x)
    _ragged(x, y)
    return loss(y)


@ut.kernel
def _prefix_products(x, y):
    for i in ut.parallel(x.shape[0]):
        count = i % 5 + 1
        terms = ut.zeros(count, x.dtype)
        for k in range(count):
            terms[k] = x[(i + k) % x.shape[0]]
        for _ in range(2):
            for k in range(1, count):
                terms[k] = ut.sin(terms[k] * terms[k - 1])
        y[i] = terms[-1]


@case(N)
def scratch_of_uneven_size(x):
    y = ut.zeros_like(x)
    _prefix_products(x, y)
    return loss(y)


@ut.kernel
def normalise_rows(x, y):
    for i in ut.parallel(x.shape[0]):
        total = 0.0
        for j in range(x.shape[1]):
            y[i, j] = ut.exp(x[i, j])
            total += y[i, j]
        for j in range(x.shape[1]):
            y[i, j] /= total


@case((3, "n"), ("n", 5))
def rows_read_back(wide, tall):
    first, second = ut.zeros_like(wide), ut.zeros_like(tall)
    normalise_rows(wide, first)
    normalise_rows(tall, second)
    return loss(first) + loss(second)


@ut.kernel
def _history(h):
    for t in range(1, h.shape[0]):
        for i in ut.parallel(h.shape[1]):
            h[t, i] = ut.sin(h[t - 1, i] * h[t - 1, i - 1]) + 0.1 * h[t, i]


@case((4, "n"))
def a_row_for_each_step(h):
    _history(h)
    return loss(h)


@ut.kernel
def _relax(x):
    change, steps = 1.0, 0
    while change > 0.05 and steps < 6:
        change = 0.0
        if steps % 2 == 0:
            for i in ut.parallel(x.shape[0]):
                x[i] = ut.sqrt(x[i])
        for i in ut.parallel(x.shape[0]):
            change = max(change, abs(x[i] - 1.0))
        for i in ut.parallel(x.shape[0]):
            x[i] -= 0.1 * change * x[i]
        steps += 1


@case(N)
def parallel_loops_under_serial_control(x):
    _relax(x)
    return loss(x)


@ut.kernel
def _attract(x: ut.Array[ut.vec3], others: ut.Array[ut.vec3]):
    energy = 0.0
    for i in ut.parallel(x.shape[0]):
        for j in range(others.shape[0]):
            d = x[i] - others[j]
            energy += ut.rsqrt(ut.dot(d, d) + 0.1)
    return energy


@case(("n", 3), (6, 3))
def every_iteration_reads_one_table(x, others):
    return _attract(x, others)


@ut.kernel
def _blur(x, y):
    n, m = x.shape
    for i, j in ut.parallel(n, m):
        y[i, j] = x[max(i - 1, 0), j] * x[i, (j + 1) % m]
        if j >= 2 and i + 1 < n:
            y[i, j] += x[i + 1, j - 2] * x[i, min(j + 3, m - 1)]


@case(("n", 11), (3, "n"))
def stencil_with_borders(tall, wide):
    first, second = ut.zeros_like(tall), ut.zeros_like(wide)
    _blur(tall, first)
    _blur(wide, second)
    return loss(first) + loss(second)


@ut.kernel
def _smooth(u, v):
    n, m = u.shape
    for i, j in ut.parallel(range(1, n - 1), range(2, m - 1)):
        v[i, j] = u[i, j - 2] * u[i, j + 1] + u[i - 1, j] * u[i + 1, j + 1] + ut.sin(u[i, j])


@case(("n", 14), (4, "n"))
def stencil_of_the_interior(tall, wide):
    first, second = ut.zeros_like(tall), ut.zeros_like(wide)
    _smooth(tall, first)
    _smooth(wide, second)
    return loss(first) + loss(second)


@ut.kernel
def _segment_extremes(x, starts, low):
    for s in ut.parallel(starts.shape[0] - 1):
        for k in range(starts[s], starts[s + 1]):
            ut.atomic_min(low, s % 3, x[k] * x[k])


@case(N, (3,))
def minimum_over_ragged_segments(x, low):
    _segment_extremes(x, np.linspace(0, x.shape[0], 8).astype(np.int32), low)
    return loss(low)


@ut.kernel
def _matvec(a, x, y):
    for i in ut.parallel(a.shape[0]):
        for j in range(a.shape[1]):
            y[i] += a[i, j] * x[j]


@case(("n", 9), (9,), N)
def matrix_times_vector(a, x, y):
    _matvec(a, x, y)
    _matvec(a.T, y, x)
    return loss(x)
