"""What the backward sweep copies or computes again, against differences of plain Python."""

import numpy as np
import pytest

import undertow as ut


@ut.kernel
def negative_indices_of_a_view(x):
    head, total = x[: len(x) // 2], 0.0
    for t in range(len(x)):
        for j in range(len(x)):
            for k in range(len(head)):
                total += ut.sin(head[k - 1] * j)
        for j in range(len(x)):
            total += ut.sin(head[-1]) * x[j]
        x[t] = total / 1000
    return total


@ut.kernel
def a_branch_that_also_gives_a_tangent(x):
    state, total = x[0], 0.0
    for j in range(len(x)):
        y = state
        if j > 1:
            y = state * x[j - 2]
            if y > 0:
                y *= x[j - 1]
        total += y * y
        state = state / 2 + x[j]
    return total


@ut.kernel
def a_search_among_lists(x):
    least = np.inf
    for j in range(len(x)):
        items, k = [x[j], 2 * x[j]], 0
        while k < j % 3:
            items.append(x[k] * x[j])
            k += 1
        items.append(3 * x[j])
        total = 0.0
        for item in items:
            total += ut.sin(item)
        least = min(least, total)
    return least


@pytest.mark.parametrize(
    "f", [negative_indices_of_a_view, a_branch_that_also_gives_a_tangent, a_search_among_lists]
)
def test_the_gradient(f):
    x, v = np.random.default_rng(0).normal(0, 0.3, (2, 12))
    slope = (f.py_func(x + 1e-7 * v) - f.py_func(x - 1e-7 * v)) / 2e-7
    np.testing.assert_allclose(np.vdot(ut.grad(f)(x), v), slope, rtol=1e-6)
