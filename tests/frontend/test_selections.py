"""Masks and integer arrays as indices, with NumPy as the oracle."""

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import K, M, X, agrees, fails

CUBE = np.sin(np.arange(210.0)).reshape(5, 6, 7)
PICKS = np.array([3, -1, 0, 3, 2], np.int32)


@agrees((CUBE, PICKS), (CUBE, PICKS[:1]), (CUBE, PICKS[:0]), dtypes=True)
def test_reading_through_integers(a, k):
    adjacent = a[k], a[:, k], a[:, k, k], a[1:, 2, k], a[..., k], a[k[:, None], k], a[None, k, ::2]
    apart = a[k, :, k], a[2, :, k], a[k, ..., 1], a[:, k, None, k], a[k, None, 0]
    return adjacent, apart, a[[0, 2]], a[:, (1, 1), [0, -1]], a[np.ix_(k, k)], a[k][:, 1]


@agrees((CUBE, 0.2), (CUBE, 2.0), dtypes=True)
def test_reading_through_masks(a, least):
    rows, plane = a[:, 0, 0] > least, a[0] > least
    return a[a > least], a[rows], a[:, plane], a[rows, 1:, 2], a[np.ix_(rows, [1, 2])]


@agrees((CUBE, PICKS))
def test_writing_through_integers(a, k):
    a[k, 0] = a[:, 1]
    a[k, k, 2] += a[0, 0, :5]
    a[1, :, k] *= 2
    a[np.ix_(k, k)] -= a[0, 0]
    k[k] = k + 1


@agrees((CUBE, X))
def test_writing_through_masks(a, x):
    a[a < -0.9] = 0
    a[:, a[0] > 0.5] *= 2
    large = a > 0.8
    a[large] = a[large] ** 2 - 1
    a[a[:, 0, 0] > 0] += x
    large[large & (a > 0.9)] = False
    x[1:][x[:-1] > 0] = x[:-1][x[:-1] > 0]
    return large


@agrees((CUBE,))
def test_a_slice_of_a_list_is_a_list(a):
    keys = [0, 1, 2]
    return a[keys[1:]]


@agrees((X,))
def test_vectors(x):
    v = 2 * x[:4]
    v[v < 0] = 0
    v[[0, 2]] += 1
    return v, v[[3, 0]], x[np.array([1, 1, 4])]


@agrees((M, K % 3, np.zeros(4)))
def test_inside_a_parallel_loop(m, k, out):
    for i in ut.parallel(len(m)):
        row = m[i, k]
        row[row < 0] = 0
        out[i] = row[row < 0.9].sum()


@fails("index 7 is out of bounds", X, K, error=IndexError)
def test_an_index_out_of_bounds(x, k):
    return x[k]  # here


@fails(r"mask of shape \(6,\) cannot index axes of shape \(7,\)", X, error=IndexError)
def test_a_mask_of_another_shape(x):
    x[x[1:] > 0] = 0  # here


@fails("must hold integers or bools.*astype", X)
def test_float_indices(x):
    return x[x]  # here


@fails("inside a parallel loop.*one element at a time", X, PICKS)
def test_an_update_in_a_parallel_loop(x, k):
    for _ in ut.parallel(2):
        x[k] += 1  # here


def test_a_size_that_depends_on_data_is_refused_under_jit():
    positives = ut.kernel(lambda x: x[x > 0])
    with pytest.raises(Exception, match=r"ut\.kernel"):
        ut.jit(lambda x: positives(x))(X)


def test_derivatives():
    @ut.kernel
    def mix(x, k):
        y = ut.sin(x)
        y[k] = x[k] * x[:5]
        y[k] *= y[2:]
        y[y > 0.3] = x[y > 0.3] ** 3
        y[x < -1] = x[0] ** 2
        return y[y != 0] ** 2

    ut.check_grads(lambda x: mix(x, PICKS), (X + 0.1,), order=2)


def masked_updates(x, k, scale):
    m = x > 0
    x[m] = np.sqrt(x[m]) * scale + 6 // k[m]
    x[(x < 0) & m[::-1]] -= 1
    x[k != 0] += abs(x[k != 0]) / k[k != 0]
    back = x[::-1]
    x[m] = back[m] * 2  # These overlap, so they are copied.
    k[m] = k[m] * len(k[m])


test_both_sides_share_a_mask = agrees((X[[0, 1, 3, 4]], K[:4], 2.0))(masked_updates)


def test_a_shared_mask_needs_no_list_of_positions():
    @ut.kernel
    def rectify(x):
        x[x < 0] = -(x[x < 0] ** 2)

    assert "range" not in rectify.inspect(X)


@agrees((X, K, 3))
def test_a_mask_that_is_used_again_after_it_has_changed(x, k, steps):
    m = x > 0
    total = x[m] @ k[m]
    np.logical_not(m, m)
    total += x[m].sum()
    for step in range(steps):
        total += x[m] @ k[m]
        m[step] = True
    return total, x[m], k[m[::-1]]
