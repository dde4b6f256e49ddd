"""Jacobians along many directions at once, and sparse ones, against formulas and PyTorch."""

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


def test_a_dense_row_and_a_dense_column_take_a_few_runs():
    x = np.linspace(1, 2, 20_000)
    with ut.profile() as profile:
        found = ut.hessian(lambda x: ut.sum((x[1:] * x[0]) ** 2), sparse=True)(x)
    assert max(row.launches for row in profile.rows) < 200 and found.nnz == 3 * len(x) - 2
    assert_allclose(found.diagonal(), np.r_[2 * x[1:] @ x[1:], np.full(len(x) - 1, 2)])
    assert_allclose([found[[0]].toarray()[0, 1:], found[:, [0]].toarray()[1:, 0]], [4 * x[1:]] * 2)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_change_of_indices_is_noticed_even_within_one_colour(mode):
    index = np.arange(40)
    jacobian = ut.jacobian(lambda x: x[index] * x[:40], mode=mode, sparse=True)
    for row, column in (3, 3), (3, 3), (3, 19), (19, 3), (3, 3):
        index[row] = column
        right = np.diag(X[index])
        np.add.at(right, (np.arange(40), index), X[:40])
        found = jacobian(X[:40])
        assert found.nnz == np.count_nonzero(right)
        assert_allclose(found.toarray(), right)
        found.indices[:] = 0  # A result shares nothing with the next.


def test_the_losers_of_a_maximum_are_not_in_the_pattern():
    found = ut.jacobian(lambda x: ut.amax(x.reshape(-1, 30), 1), sparse=True)(X)
    assert list(found.indices) == list(X.reshape(-1, 30).argmax(1) + np.arange(0, N, 30))


def test_the_pattern_is_found_at_each_call():
    jacobian = ut.jacobian(lambda x: ut.where(x[0] > 0, x, x[::-1]), sparse=True)
    for sign, right in (1, np.eye(9)), (-1, np.eye(9)[::-1]):
        assert_allclose(jacobian(np.full(9, float(sign))).toarray(), right)


@MODES
def test_an_infinite_slope_stays_in_its_entry(mode):
    with ut.config(debug=True):
        found = ut.jacobian(ut.log, mode=mode, sparse=True)(np.array([4.0, 0, 1, 0.25, 1]))
    assert_allclose(found.toarray(), np.diag([0.25, np.inf, 1, 4, 1]))


@pytest.mark.parametrize("size", [2, 100])
def test_zero_times_infinity_is_zero(size):
    factors, x = np.r_[np.inf, np.ones(size - 1)], np.r_[1.0, np.zeros(size - 1)]
    assert_allclose(ut.jacobian(lambda x: x * factors)(x + 1), np.diag(factors))
    found = ut.jacobian(lambda x: ut.asin(x[0]) * x[1:])(x)
    assert_allclose(found, np.eye(size)[1:] * np.pi / 2)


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
    assert ut.jacobian(f, sparse=np.ones((6, 6)))(X[:6]).nnz == 36
    assert not ut.jacobian(f, sparse=np.eye(6))(np.zeros(6)).data.any()
    with pytest.raises(ValueError, match=r"entry \(0, 5\)"):
        ut.jacobian(f, sparse=np.eye(6))(X[:6])
    with pytest.raises(ValueError, match="shape"):
        ut.jacobian(f, sparse=np.eye(5))(X[:6])


@ut.kernel
def iterate(x, runs):
    runs[0] += 1
    a, b, steps = x[0], x[1], 0
    while steps < 20 and a < 50:
        if steps % 3:
            a, b = b + ut.sin(a), a
        for i in range(len(x)):
            b += 0.01 * a * x[i]
        x[steps % len(x)] *= ut.cos(b)
        steps += 1
    return a * b


def differences(f, x):
    return np.stack([(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))], -1)


@pytest.mark.parametrize(("mode", "size"), [("auto", 3), ("forward", 11), ("reverse", 11)])
def test_loops_and_branches_run_once_for_all_directions(mode, size):
    runs = np.zeros(1, int)

    def f(x):
        x = x.copy()
        return iterate(x, runs) * x

    with ut.profile() as profile:
        found = ut.jacobian(f, mode=mode)(X[:size] / 2)
    assert runs[0] == 1 and all(
        row.launches == 1 for row in profile.rows if row.kernel == "iterate"
    )
    assert_allclose(found, differences(f, X[:size] / 2), rtol=1e-6, atol=1e-8)
    if size == 3:
        slope = ut.grad(lambda x: f(x)[0])
        assert_allclose(ut.jacobian(slope)(X[:3] / 2), differences(slope, X[:3] / 2), rtol=1e-5)


@ut.custom
def cube(x):
    return np.asarray(x) ** 3


@ut.vjp_of(cube)
def _(x, cotangent):
    return 3 * np.asarray(x) ** 2 * np.asarray(cotangent)


@ut.custom
def turn(z):
    return 1j * np.asarray(z)


@ut.jvp_of(turn)
def _(z, tangent):
    return turn(z), 1j * np.asarray(tangent)


@ut.func
def clipped(x):
    return x * x


@ut.vjp_of(clipped)
def _(x, cotangent):
    return min(2 * x * cotangent, 3.0)


@ut.kernel
def clip_each(x):
    y = np.empty_like(x)
    for i in ut.parallel(len(x)):
        y[i] = clipped(x[i])
    return y


@pytest.mark.parametrize("size", [4, 100])
def test_rules_that_work_only_in_reverse_are_met_half_way(size):
    x, calls = X[:size], []

    def f(x):
        calls.append(1)
        return cube(x * x[::-1]) + x

    right = np.diag(1 + 3 * x**2 * x[::-1] ** 3) + np.diag(3 * x**3 * x[::-1] ** 2)[:, ::-1]
    assert_allclose(ut.jacobian(f)(x), right)
    assert_allclose(ut.jacobian(f, sparse=True)(x).toarray(), right)
    assert len(calls) == 2
    slopes = np.diag(np.minimum(2 * x, 3))
    assert_allclose(ut.jacobian(clip_each)(x), slopes)
    assert_allclose(ut.jacobian(clip_each, sparse=True)(x).toarray(), slopes)


def test_a_forward_rule_gets_one_direction_at_a_time():
    found = ut.jacobian(lambda x: turn(x * (2 + 3j)).real, mode="forward")(X[:3])
    assert_allclose(found, -3 * np.eye(3))
    assert_allclose(ut.jacobian(turn)(X[:3]), 1j * np.eye(3))


@ut.kernel
def solved(x):
    matrix = np.outer(x, x) / 9 + np.eye(len(x))
    return np.linalg.solve(matrix @ matrix, x)


def test_blas_and_lapack_take_the_directions_in_turn():
    right = differences(solved.py_func, X[:14])
    assert_allclose(ut.jacobian(solved, mode="forward")(X[:14]), right, atol=1e-8)
    assert_allclose(
        ut.jacobian(solved, mode="reverse", sparse=True)(X[:14]).toarray(), right, atol=1e-8
    )


@pytest.mark.parametrize("size", [3, 80])
def test_mixed_dtypes_and_constant_results(size):
    x = X[:size].astype(np.float32)
    found = ut.jacobian(lambda x, k: (x * k, ut.ones(2), x), (0, 1))(x, np.float64(1.5))
    assert [block.dtype for block in found[0]] == [np.float32, np.float64]
    assert_allclose(np.column_stack(found[0]), np.column_stack([1.5 * np.eye(size), x]))
    assert_allclose(np.vstack([found[1][0], found[2][0]]), np.eye(size + 2, size, -2))


@pytest.mark.parametrize("backend", ["python", "cuda-sim"])
def test_other_backends(backend):
    with ut.config(backend=backend):
        for mode in "forward", "reverse":
            assert_allclose(ut.jacobian(ut.sin, mode=mode)(X[:9]), np.diag(np.cos(X[:9])))


def test_no_transform_follows_a_sparse_result():
    with pytest.raises(ut.DifferentiationError, match="SciPy"):
        ut.grad(lambda x: ut.jacobian(ut.sin, sparse=True)(x).sum())(X)


def test_the_options_are_checked_and_pickled():
    with pytest.raises(ValueError, match="mode"):
        ut.jacobian(ut.sin, mode="both")
    assert pickle.loads(pickle.dumps(ut.jacobian(ut.sin, sparse=True)))(X).nnz == N
