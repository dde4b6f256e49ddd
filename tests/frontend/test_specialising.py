"""Kernels that are compiled again for what their first trace could not know."""

import numpy as np
import pytest
import scipy.sparse

import undertow as ut
from tests.frontend.cases import M, X, agrees, fails


@agrees((M, 0, False), (M, 1, False), (M, 0, True), (M, 0, False))
def test_axes_and_flags(m, axis, keepdims):
    return m.max(axis, keepdims=keepdims)


@agrees((X, True), (X, False))
def test_a_flag_that_decides_what_is_returned(x, full_output):
    if full_output:
        return x.sum(), x * 2
    return x * 2


def _total(*terms):
    return len(terms) * sum(terms)


@agrees((X[:2],), (X,), (X[:0],))
def test_the_length_of_a_starred_array(x):
    return _total(*x)


@agrees(({"W1": M, "W2": M.T}, 2), ({"W1": M, "W2": M.T}, 1))
def test_keys_that_are_formatted(weights, depth):
    total = 0.0
    for k in range(1, depth + 1):
        total += weights["W" + str(k)][0, 1] * weights[f"W{k}"][1, 0]
    return total


def _scaled(x, count):
    return np.sum(x[:count] * x * x[x == x.max()])


def test_a_computed_extent_of_one_broadcasts():
    kernel = ut.kernel(_scaled)
    for count in (7, 1):
        assert np.isclose(kernel(X, count), _scaled(X, count))
    slopes = [(_scaled(X + h, 1) - _scaled(X - h, 1)) / 2e-6 for h in 1e-6 * np.eye(7)]
    assert np.allclose(ut.grad(kernel)(X, 1), slopes)
    with pytest.raises(ValueError, match=r"shapes \(2,\) \(7,\)"):
        kernel(X, 2)


@agrees((X,))
def test_an_array_of_rank_zero_has_other_names(x):
    total = np.array(1.0)
    other = total
    other += x[0]
    return total * 2


@agrees((X,))
def test_lists_of_rows(x):
    rows, signed = [(t, 2 * t) for t in x], []
    for t in x:
        signed += [t, -t]
        signed.extend((t,))
    signed.reverse()
    first, second = zip(*rows)  # noqa: B905
    return np.array(first) - np.array(second), signed


def _euler(x, steps):
    y, scale = [1, 0], 1
    for _ in range(steps):
        y = y + 0.1 * np.array([y[1], -y[0]])
        scale = scale * x
    return y, scale  # here


test_first_iteration_changes_types = agrees((X, 1), (X, 3))(_euler)
test_types_after_no_iterations = fails("`y` .* ran no times", X, 0)(_euler)


@agrees((X,))
def test_an_empty_slice_of_a_small_matrix(x):
    table, stages = np.array([[0.0, 0.0], [0.5, 0.0]]), x[:2].copy()
    for s in range(2):
        stages[s] += table[s, :s] @ stages[:s]
    return stages


@agrees((X, 2), (X, 0))
def test_shapes_that_change_in_each_iteration(x, depth):
    levels, product, details = [x], x, []
    for _ in range(depth):
        levels.append(levels[-1][::2])
    for _ in range(depth):
        product = np.kron(product, x[:3] * x[0])
    while len(x) > 1:
        details.append(np.diff(x))
        x = x[::2]
    return levels, product, details


@agrees((M.T,))
def test_a_list_that_is_read_while_empty(rows):
    basis = []
    for v in rows:
        for q in basis:
            v = v - 0.5 * (q @ v) * q
        basis.append(v * 0.5)
    return np.array(basis)


@agrees((M, M**2, np.array([0, 1])), (M, M**2, np.array([1, 1])))
def test_a_product_of_arrays_that_may_be_one(a, b, k):
    return (a, b)[k[0]] @ (a, b)[k[1]].T


class _Layer:
    def __init__(self):
        self.__gain = 2.0

    def forward(self, x, y):
        x, y = map(np.tanh, np.atleast_2d(x, y))
        self.output = self.__gain * x
        return self.output.sum() + y.sum()


def test_a_method_adds_an_attribute():
    ours, theirs, kernel = _Layer(), _Layer(), ut.kernel(_Layer.forward)
    for x in (X, X[:3]):
        assert np.isclose(kernel(ours, x, M), theirs.forward(x, M))
        assert np.allclose(ours.output, theirs.output)


@pytest.mark.parametrize("make", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_sparse_products(make):
    dense = M * (M > 0)
    captured, x = make(dense.T), X[:3]
    kernel = ut.kernel(lambda x, a: np.sum(captured.dot(a @ x) ** 2) / a.shape[0])
    gram = dense.T @ dense
    assert np.allclose(ut.grad(kernel)(x, make(dense)), gram @ gram @ x / 2)
