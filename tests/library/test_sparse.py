"""Sparse matrices and conjugate gradients, against SciPy and dense algebra."""

import numpy as np
import pytest
import scipy.sparse
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose

import undertow as ut
from undertow.sparse import cg, matrix

N = 12
LINKS = np.arange(N - 1)
ROWS = np.r_[LINKS, LINKS + 1, LINKS, LINKS + 1, 0]
COLUMNS = np.r_[LINKS, LINKS + 1, LINKS + 1, LINKS, 0]


def chain(k):
    return matrix(np.concatenate([k, k, -k, -k, k[:1]]), ROWS, COLUMNS, (N, N))


@pytest.mark.parametrize(
    ("backend", "size", "n", "height", "width"),
    [("cpu", 3, 1500, 40, 53), ("python", 1, 9, 3, 2), ("python", 2, 0, 4, 1)],
)
def test_a_matrix_is_the_sum_of_its_entries(backend, size, n, height, width):
    rng = np.random.default_rng(0)
    with ut.config(backend=backend):
        values = rng.normal(size=(n, size, size))
        rows, columns = rng.integers(0, height, n), rng.integers(0, width, n)
        dense = np.zeros((height, size, width, size))
        np.add.at(dense, (rows, slice(None), columns), values)
        dense = dense.reshape(height * size, width * size)
        given = values if size > 1 else values.ravel()
        a = matrix(given, rows, columns, (height, width))
        x = rng.normal(size=(width * size, 2))
        assert a.shape == dense.shape and a.to_scipy().has_canonical_format
        for ours, right in [
            (a.to_scipy().toarray(), dense),
            (a.T.with_values(2 * given).to_scipy().toarray(), 2 * dense.T),
            ((a @ a.T.to_scipy()).to_scipy().toarray(), dense @ dense.T),
            (a.diagonal(), dense.diagonal()),
            (a @ x, dense @ x),
            (np.ones(len(dense)) @ a, dense.sum(axis=0)),
            (a @ x[:, 0].reshape(width, size), (dense @ x[:, 0]).reshape(height, size)),
        ]:
            assert type(ours) is np.ndarray
            assert_allclose(ours, right, atol=1e-11)


def test_a_stencil_is_multiplied_by_runs_and_an_infinity_stays_in_its_rows():
    a = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-7, 0, 1], shape=(5000, 4990))
    x = np.r_[np.inf, np.random.default_rng(0).normal(size=4989)]
    assert_allclose(matrix(a) @ x, a.tocsr() @ x)


def test_a_kernel_multiplies_and_jit_takes_new_places(interpreted):
    @ut.kernel
    def quadratic(a, x):
        return x @ (a @ x)

    f = ut.jit(ut.grad(lambda v, rows, x: quadratic(matrix(v, rows, COLUMNS, (N, N)).T, x)))
    x = np.arange(1.0, N + 1)
    for rows in ROWS, ROWS // 4:
        assert_allclose(f(np.ones(len(rows)), rows, x), x[rows] * x[COLUMNS])


@pytest.mark.parametrize("form", ["matrix", "function"])
def test_the_solution_has_derivatives(form, interpreted):
    def loss(k, b):
        a = chain(k)
        return ut.sum(cg(a if form == "matrix" else lambda x: a @ x, b, rtol=1e-12) ** 2)

    rng = np.random.default_rng(0)
    k, b = rng.uniform(1, 2, N - 1), rng.normal(size=N)
    assert_allclose(loss(k, b), np.sum(np.linalg.solve(chain(k).to_scipy().toarray(), b) ** 2))
    ut.check_grads(loss, (k, b), order=2 if form == "matrix" else 1)
    fast = ut.jit(ut.grad(loss))
    for scale in 1, 2:
        assert_allclose(fast(scale * k, b), ut.grad(loss)(scale * k, b))


def test_a_function_that_calls_scipy_keeps_the_matrix_of_its_step(interpreted):
    def steps(b, in_place):
        a = scipy.sparse.eye_array(2)
        for k in 2, 3:
            if in_place:
                a.data *= k
            else:
                a = k * a
            b = cg(lambda x: a @ x, b)  # noqa: B023
        return b[0]

    assert_allclose(ut.grad(steps)(np.ones(2), False), [1 / 12, 0])
    with pytest.raises(ut.DifferentiationError, match="changed before"):
        ut.grad(steps)(np.ones(2), True)


def test_solves_of_every_kind_and_their_errors(interpreted):
    a, b = chain(np.ones(N - 1)).to_scipy(), np.arange(N)
    x = np.linalg.solve(a.toarray(), b)
    for given in a, a.tocoo(), a.toarray(), lambda v: a @ v:
        assert_allclose(cg(given, b), x)
    assert_allclose(cg(a, b * 1e-200), x * 1e-200)
    assert_allclose(cg(a, b, x0=x, maxiter=0), x)
    assert not cg(a, 0 * b, x0=x).any()
    assert_allclose(ut.grad(lambda v: b @ cg(lambda y: a @ y, v))(x), x)
    free = chain(np.linspace(1, 2, N - 1)).to_scipy()
    free[0, 0] -= 1
    skewed = a + 99 * scipy.sparse.eye_array(N) + scipy.sparse.eye_array(N, k=1)
    for call, error, message in [
        (lambda: cg(a, b, maxiter=3), LinAlgError, "after 3 steps"),
        (lambda: cg(0 * a, b), LinAlgError, "singular"),
        (lambda: cg(lambda v: a @ v + 1, b, maxiter=99), LinAlgError, "did not converge"),
        (lambda: cg(free, b), LinAlgError, "singular"),
        (lambda: cg(a * np.nan, b), LinAlgError, "NaN"),
        (lambda: cg(a, b * np.nan), ValueError, "`b` holds NaN"),
        (lambda: cg(a, b[1:]), ValueError, r"\(11,\)"),
        (lambda: ut.grad(lambda v: cg(skewed, v)[0])(x), LinAlgError, "not symmetric"),
        (
            lambda: ut.grad(lambda k: cg(lambda y: a @ y + k * y, b)[0])(1.0),
            ut.DifferentiationError,
            "captures",
        ),
        (lambda: ut.grad(lambda m: (m @ x)[0])(matrix(a)) @ x, TypeError, "with_values"),
        (lambda: matrix([1.0], [0], [7], (2, 2)), IndexError, r"entry 0 is at \(0, 7\)"),
        (lambda: matrix([1.0, 2.0], [0], [0], (2, 2)), ValueError, "2 values"),
        (lambda: matrix(a) @ b[1:], ValueError, "cannot multiply"),
    ]:
        with pytest.raises(error, match=message):
            call()
