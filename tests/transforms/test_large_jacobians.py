"""Jacobians in batches of seeds, and sparse ones, against formulas and PyTorch."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

import undertow as ut

MODES = pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])
N = 300
X = np.random.default_rng(0).uniform(1, 2, N)
FIRST, SECOND = np.random.default_rng(1).integers(0, N, (2, 2 * N))

FUNCTIONS = {
    "banded": lambda m, x: x[:-2] - 2 * x[1:-1] + x[2:] * m.exp(x[1:-1]),
    "scattered": lambda m, x: m.sin(x[FIRST]) * x[SECOND],
    "dense column": lambda m, x: x * x * x[7],
    "cancelling": lambda m, x: x[1:] - x[:-1],
    "selected": lambda m, x: m.where(x[1:] > 1.5, x[1:] ** 2, x[:-1]),
    "dense row": lambda m, x: m.sum(x * x),
}


def by_pytorch(name):
    found = torch.func.jacrev(lambda x: FUNCTIONS[name](torch, x))(torch.tensor(X))
    return found.numpy().reshape(-1, N)


@MODES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_dense_and_sparse(name, mode):
    def f(x):
        return FUNCTIONS[name](ut, x)

    right = by_pytorch(name)
    assert_allclose(ut.jacobian(f, mode=mode)(X).reshape(-1, N), right, rtol=1e-12, atol=1e-14)
    found = ut.jacobian(f, mode=mode, sparse=True)(X)
    assert isinstance(found, scipy.sparse.csr_array) and found.nnz <= 2 * np.count_nonzero(right)
    assert_allclose(found.toarray(), right, rtol=1e-12, atol=1e-14)


@ut.kernel
def step(x):
    for i in range(1, len(x)):
        if i % 3:
            x[i] = ut.sin(x[i]) * x[i - 1]


def stepped(x):
    for _ in range(20):
        step(x)
    return x


@MODES
def test_a_time_loop_in_place(mode):
    v = np.cos(np.arange(N))
    right = ut.jvp(stepped, (X / 2,), (v,))[1]
    for sparse in False, True:
        assert_allclose(
            ut.jacobian(stepped, mode=mode, sparse=sparse)(X / 2) @ v, right, atol=1e-14
        )


def test_a_jacobian_in_batches_can_be_differentiated():
    found = ut.grad(lambda x: ut.sum(ut.jacobian(lambda x: x[1:] ** 3 * x[:-1])(x)))(X)
    right = np.r_[0, 6 * X[1:] * X[:-1] + 3 * X[1:] ** 2] + np.r_[3 * X[1:] ** 2, 0]
    assert_allclose(found, right)


def test_a_sparse_hessian_of_several_arguments():
    def energy(x, scale):
        return scale * ut.sum((x[1:] - x[:-1]) ** 4)

    found = ut.hessian(energy, (0, 1), sparse=True)(X[:30], 2.0).toarray()
    blocks = torch.autograd.functional.hessian(
        lambda x, s: s * ((x[1:] - x[:-1]) ** 4).sum(),
        (torch.tensor(X[:30]), torch.tensor([2.0], dtype=torch.float64)),
    )
    assert_allclose(found, np.block([[x.numpy() for x in row] for row in blocks]), atol=1e-13)


def test_a_dense_column_does_not_take_a_run_for_each_row():
    with ut.profile() as profile:
        found = ut.jacobian(lambda x: x * x[0], sparse=True)(np.ones(20_000))
    assert found.nnz == 39_999 and max(row.launches for row in profile.rows) < 2000


def test_the_pattern_is_found_at_each_call():
    jacobian = ut.jacobian(lambda x: ut.where(x[0] > 0, x, x[::-1]), sparse=True)
    for sign, right in (1, np.eye(9)), (-1, np.eye(9)[::-1]):
        assert_allclose(jacobian(np.full(9, float(sign))).toarray(), right)


@MODES
def test_an_infinite_slope_stays_in_its_entry(mode):
    with ut.config(debug=True):
        found = ut.jacobian(ut.log, mode=mode, sparse=True)(np.array([4.0, 0, 1, 0.25, 1]))
    assert_allclose(found.toarray(), np.diag([0.25, np.inf, 1, 4, 1]))


@pytest.mark.parametrize("size", [0, 1, 5])
def test_small_and_constant_functions(size):
    assert_allclose(ut.jacobian(ut.sin, sparse=True)(np.zeros(size)).toarray(), np.eye(size))
    found = ut.jacobian(lambda x: ut.ones(3), sparse=True)(np.zeros(size))
    assert found.shape == (3, size) and not found.toarray().any()


def test_a_given_pattern_is_checked():
    def f(x):
        return x * x[::-1]

    pattern = np.eye(6) + np.eye(6)[::-1]
    assert ut.jacobian(f, sparse=scipy.sparse.csr_array(pattern))(X[:6]).nnz == 12
    with pytest.raises(ValueError, match=r"entry \(0, 5\)"):
        ut.jacobian(f, sparse=np.eye(6))(X[:6])
    with pytest.raises(ValueError, match="shape"):
        ut.jacobian(f, sparse=np.eye(5))(X[:6])


def test_no_transform_follows_a_sparse_result():
    with pytest.raises(ut.DifferentiationError, match="SciPy"):
        ut.grad(lambda x: ut.jacobian(ut.sin, sparse=True)(x).sum())(X)


def test_the_options_are_checked_and_pickled():
    with pytest.raises(ValueError, match="mode"):
        ut.jacobian(ut.sin, mode="both")
    assert pickle.loads(pickle.dumps(ut.jacobian(ut.sin, sparse=True)))(X).nnz == N
