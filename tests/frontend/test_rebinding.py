"""Variables that branches and loops bind to different arrays."""

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import M, X, agrees, fails

Y = np.cos(np.arange(7.0))
STEPS = [(X, Y, steps) for steps in range(-1, 6)]


@agrees(*STEPS)
def test_rebinding_in_a_loop(u, v, steps):
    before = u
    for _ in range(steps):
        before, u = u, v * u[::-1] + before
        u[0] = 1
    return u, before


@agrees(*STEPS)
def test_swapping_arguments(u, v, steps):
    for t in range(steps):
        v[1:] = u[:-1] + t
        u, v = v, u
    return u, v[2]


@agrees(*STEPS)
def test_rotating_three_arrays(old, now, steps):
    new = np.zeros_like(now)
    for _ in range(steps):
        new[1:-1] = now[2:] + now[:-2] - old[1:-1]
        spare = old
        old, now = now, new
        new = spare
    return now


@agrees(*STEPS)
def test_swaps_in_nested_and_conditional_loops(u, v, steps):
    u, v = u.copy(), v.copy()
    for t in range(steps):
        for _ in range(t):
            v[1:] = u[:-1] + 1
            u, v = v, u
        while u[3] < t:
            v[:] = u + 1
            if v[0] > 4:
                break
            u, v = v, u
        u[0] = -1
    return u, v


@agrees(*STEPS, dtypes=True)
def test_arrays_that_are_made_in_branches(x, y, k):
    if k > 3:
        return 2 * x[1:], y
    part = x[:, None] * y if k > 1 else np.ones((3, len(x) + k))
    if k == 2:
        x = x + y
    return part[1], x


@agrees(*STEPS)
def test_arrays_that_leave_a_loop(x, y, steps):
    last = np.zeros(len(x) + 1)
    for t in range(steps):
        last = x * t
        if t == 3:
            return last + y
    return last


@agrees(*STEPS)
def test_a_name_that_is_reused_for_other_shapes(x, y, steps):
    total, part = 0.0, 2 * x
    for t in range(steps):
        if t % 2:
            part = y[:t] * 2
            total += part.sum()
    for t in range(steps):
        part = x[t:] * 2
        total += part.sum()
    return total


@agrees((M[0], 0), (M[0], 3))
def test_an_array_that_becomes_a_vector(y, steps):
    for _ in range(steps):
        y = y + np.array([y[1], -y[0], 1.0])
    return y


@agrees((M, M[::-1].copy(), np.zeros(4)))
def test_rebinding_inside_a_parallel_loop(a, b, out):
    for i in ut.parallel(len(a)):
        row = a[:, 0] if i % 2 else b[:, 1]
        for _ in range(i):
            row = row * row[::-1]
        out[i] = row.sum()


@fails("cannot change `u` in place.*may not be the argument `u`.*copy", X, 2)
def test_changing_what_may_be_an_argument(u, steps):
    for _ in range(steps):
        u[0] = 0  # here
        if u[1] > 0:
            u = u + 1


@agrees(*STEPS)
def test_only_the_first_iteration_changes_an_argument(u, v, steps):
    for t in range(steps):
        u[0] = t
        u = u + 1
    while steps > 0:
        v *= 2
        v, steps = v + u, steps - 1
        if v[0] > 9:
            break
    return u + v


@agrees(*STEPS)
def test_swapping_arguments_in_a_while_loop(u, v, steps):
    while steps > 0:
        v[1:] = u[:-1] + steps
        if v[1] > 4:
            break
        u, v, steps = v, u, steps - 1
    return u


def _change_after_a_loop(u, steps):
    for _ in range(steps):
        u = u + 1
    u[0] = 0  # here
    return u


test_change_after_a_loop = agrees((X, 2))(_change_after_a_loop)
test_change_after_no_iterations = fails("a loop ran no times", X, 0)(_change_after_a_loop)


@agrees((M,), (M[:0],))
def test_arrays_that_grow(m):
    positives, rows = np.array([]), np.zeros((1, m.shape[1]))
    for row in m:
        rows = np.vstack([rows, row])
        if row[0] > 0:
            positives = np.append(positives, row)
    return positives, rows


@fails("`first` may be the same array as `u`", X, 2)
def test_reading_the_original_after_a_change(x, steps):
    u = first = x.copy()
    for _ in range(steps):
        u[0] += first[1]  # here
        u = u + 1


@fails("`chosen` may be the same array as `x`", X, Y, 1)
def test_reading_the_copy_after_a_change(x, y, k):
    chosen = x if k else y
    x[0] = 1
    return chosen[0]  # here


@fails("`other` may be the same array as `u`", X, 2)
def test_two_variables_that_may_hold_one_array(x, steps):
    u, other = x.copy(), x.copy()
    for _ in range(steps):
        u = other = u + 1
    u[0] = 0
    return other[0]  # here


@agrees((X, M, 0), (X, M, 3), (-abs(X), M, 2))
def test_arrays_that_shrink(u, m, steps):
    kept, last = u, u
    for k in range(steps):
        u, m = u[1:] + u[:-1], m[m[:, 0] > -0.5 * k, 1 - k % 2 :] * 2
        if k:
            kept = kept[kept > k]
        last = u[u > 0]
    while len(kept) > 1:
        kept = kept[::2] * 1.5
    return u, m, kept, last, len(u)


@agrees(*STEPS)
def test_vectors_that_change_their_length(u, v, steps):
    prices, counts, row = u[0] * np.arange(9.0), np.arange(8), np.ones(1)
    for k in range(steps):
        prices = np.maximum(prices[1:] - v[k] * prices[:-1], -1)
        counts = counts[1:] + counts[:-1]
        row = np.append(row, 0) + v[k] * np.append(0, row)
    return prices, counts, row


@agrees((X, 0), (X, 5))
def test_an_array_that_is_joined_to_itself(u, steps):
    for _ in range(steps):
        u = np.concatenate([u, -u])
    return u


@agrees(*[(M, -M, k) for k in range(4)])
def test_short_slices_that_some_paths_do_not_assign(a, b, k):
    def pick():
        for j in range(k):
            if j == 1:
                return a[-1, -2:]
            if j == 2:
                return b[0, :2]
        return a[:2, 1]

    if k == 1:
        part = a[-1, -2:]
    if k == 2:
        part = b[0, :2]
    total = part.sum() if 0 < k < 3 else 0.0
    for j in range(k):
        if j % 2:
            row = a[1, :2]
        elif j:
            row = b[:2, 1]
        else:
            continue
        total += row.sum()
    return total, pick().sum()


def test_a_gradient_through_an_array_that_shrinks():
    @ut.kernel
    def bezier(points, t):
        for _ in range(len(points) - 1):
            points = (1 - t) * points[:-1] + t * points[1:]
        return points[0]

    assert np.allclose(ut.grad(bezier)(X[:4], 0.5), np.array([1, 3, 3, 1]) / 8)


@fails(r"`u` has the shape \(7,\) before.*\(9,\) after", X, 9, error=ValueError)
def test_an_array_cannot_grow_even_if_only_its_length_is_read(u, n):
    for _ in range(n):  # here
        if n > 2:
            u = np.ones(n)
    return len(u)


@agrees((np.full(7, 200, np.uint8), 2))
def test_integers_that_become_floats(a, steps):
    for _ in range(steps):
        a = (a + a) * 0.5
    return a


@fails("`a` is an array of f64 on one path to here and of u8.*astype", np.ones(7, np.uint8))
def test_integers_that_may_become_floats(a):
    if a[0] > 0:
        a = a * 0.5
    return a  # here


@pytest.mark.parametrize("steps", range(4))
def test_rotated_arguments_are_returned_themselves(steps):
    def rotate(a, b, c, steps):
        for _ in range(steps):
            a[1:] = b[:-1]
            a, b, c = b, c, a
        return a, b, c, c[1:]

    arrays = X.copy(), Y.copy(), 2 * X
    *ours, part = ut.kernel(rotate)(*arrays, steps)
    assert list(map(id, ours)) == list(map(id, rotate(*arrays, steps)[:3]))
    assert np.shares_memory(part, ours[2])


def test_a_swap_copies_nothing_in_its_loop():
    @ut.kernel
    def relax(u, v, steps):
        for _ in range(steps):
            v[1:-1] = 0.5 * (u[2:] + u[:-2])
            u, v = v, u

    assert "alloc" not in relax.inspect(X, Y, 5)


@pytest.mark.parametrize("steps", [0, 3])
def test_derivatives_through_rebinding(steps):
    @ut.kernel
    def evolve(u, k, steps):
        for t in range(steps):
            u = u + 0.1 * ut.sin(k * u[::-1]) if t % 2 else u * k
        u, new = u.copy(), k.copy()
        for _ in range(steps):
            new[1:] = ut.cos(u[:-1]) * u[1:]
            u, new = new, u
        return u

    ut.check_grads(lambda u, k: evolve(u, k, steps), (X, Y), order=2)
