"""Small linear algebra against NumPy, and its derivatives against differences and closed forms."""

import itertools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import undertow as ut

FLOATS = [np.float32, np.float64]


def batched(f, *matrices):
    """`f` of each square matrix, in SIMD lanes, with a tuple of results."""
    shape = ut.Mat[matrices[0].shape[1:]]

    @ut.kernel
    def each(m: ut.Array[shape], outputs):
        for i in ut.parallel(m.shape[0]):
            for out, value in zip(outputs, f(m[i]), strict=True):
                out[i] = value

    def run(m):
        outputs = tuple(ut.zeros((len(m), *np.shape(x)), m.dtype) for x in f(matrices[0][0]))
        each(m, outputs)
        return outputs

    return run


def awkward(n, dtype):
    """Random, repeated, nearly repeated, singular, graded, huge and tiny matrices."""
    rng, info = np.random.default_rng(n), np.finfo(dtype)
    left, right = np.linalg.qr(rng.normal(size=(2, 400, n, n)))[0]
    values = rng.choice([0, 1, 1 + 4 * info.eps, 1 + 1e-4, 2, 1e-5, 1e-12, 1e-25], (400, 1, n))
    whole = np.array(list(itertools.product([-1, 0, 1], repeat=n * n))).reshape(-1, n, n)
    plain = rng.normal(size=(200, n, n))
    scaled = [plain * scale for scale in (1, info.max / 100, info.tiny * 100)]
    graded = plain * 1e-6 ** np.arange(n), plain * 1e-6 ** np.arange(n)[:, None]
    return np.concatenate([*scaled, *graded, (left * values) @ right, whole]).astype(dtype)


def transposed(m):
    return np.swapaxes(m, -1, -2)


def assert_near(found, expected, m):
    """To within a few roundings of the largest entry of each matrix of `m`."""
    error = np.abs(found - expected).reshape(len(m), -1).max(axis=1)
    bound = 16 * np.finfo(m.dtype).eps * np.abs(m).max(axis=(1, 2))
    assert (error <= bound).all(), m[np.argmin(error <= bound)]


def assert_orthogonal(q, dtype):
    identity = np.broadcast_to(np.eye(q.shape[-1], dtype=dtype), q.shape)
    assert_near(q @ transposed(q), identity, identity)


def decomposed(f, m):
    return [np.asarray(x).astype(float) for x in batched(f, m)(m)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [2, 3])
def test_svd(n, dtype):
    m = awkward(n, dtype)
    u, s, vt = decomposed(ut.svd, m)
    assert_near((u * s[:, None]) @ vt, m, m)
    assert_near(s, np.linalg.svd(m.astype(float), compute_uv=False), m)
    assert (s >= 0).all() and (np.diff(s) <= 0).all()
    assert_orthogonal(u, dtype)
    assert_orthogonal(vt, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [2, 3])
def test_eigh_reads_the_lower_triangle(n, dtype):
    m = awkward(n, dtype)
    symmetric = np.tril(m) + transposed(np.tril(m, -1))
    w, v = decomposed(ut.eigh, m)
    assert_near((v * w[:, None]) @ transposed(v), symmetric, symmetric)
    assert_near(w, np.linalg.eigvalsh(m.astype(float)), symmetric)
    assert (np.diff(w) >= 0).all()
    assert_orthogonal(v, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [2, 3])
def test_polar(n, dtype):
    m = awkward(n, dtype)
    r, s = decomposed(ut.polar, m)
    assert_near(r @ s, m, m)
    assert_near(np.linalg.eigvalsh(s)[:, ::-1], np.linalg.svd(m.astype(float))[1], m)
    assert (s == transposed(s)).all()
    assert_orthogonal(r, dtype)


@pytest.mark.parametrize("f", [ut.svd, ut.polar, ut.eigh])
@pytest.mark.parametrize("n", [2, 3])
def test_a_nan_or_an_infinity_reaches_the_values(f, n):
    for bad, (i, j) in itertools.product([np.nan, np.inf], zip(*np.tril_indices(n), strict=True)):
        m = np.eye(n)
        m[i, j] = bad
        assert not np.isfinite(f(m)[f is not ut.eigh]).any()


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_det_inverse_and_solve(n):
    rng = np.random.default_rng(n)
    exchanges = [np.eye(n)[rng.permutation(n)] for _ in range(5)]
    for m in [*rng.normal(size=(20, n, n)), *exchanges]:
        b = rng.normal(size=n)
        np.testing.assert_allclose(ut.det(ut.mat(m)), np.linalg.det(m), rtol=1e-11)
        np.testing.assert_allclose(ut.inverse(ut.mat(m)), np.linalg.inv(m), rtol=1e-10)
        np.testing.assert_allclose(ut.solve(ut.mat(m), ut.vec(*b)), np.linalg.solve(m, b), 1e-10)


def test_an_inverse_needs_no_determinant_in_range():
    m = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    for scale in np.float32([1e-30, 1e30]):
        np.testing.assert_allclose(ut.inverse(m * scale) * scale, np.linalg.inv(m), rtol=1e-5)
    assert not np.isfinite(ut.inverse(np.ones((3, 3)))).all()


def test_results_take_the_type_of_the_operands():
    m = np.array([[2, 1], [1, 3]])
    assert ut.det(m) == 5.0 and ut.inverse(m).dtype == np.float64
    assert ut.svd(m.astype(np.float16))[1].dtype == np.float16
    x = ut.solve(ut.mat([[2, 1], [1, 3]]), np.float32([[1, 2, 3], [4, 5, 6]]))
    assert x.dtype == np.float32
    np.testing.assert_allclose(m @ x, [[1, 2, 3], [4, 5, 6]], rtol=1e-6)
    assert ut.solve(m.astype(np.float32), np.ones(2)).dtype == np.float64


def test_numpys_names_work_in_kernels():
    @ut.func
    def f(m):
        return np.linalg.det(m) * np.linalg.solve(np.linalg.inv(m), m[0])

    m = np.array([[2.0, 1.0], [0.5, 3.0]])
    np.testing.assert_allclose(f(m), f.py_func(m))


@pytest.mark.parametrize(
    ("f", "args", "message"),
    [
        (ut.det, [np.ones((2, 3))], "ut.det takes a square matrix"),
        (ut.inverse, [np.ones(3)], "ut.inverse takes a square matrix"),
        (ut.inverse, [2.0], "ut.inverse takes a square matrix"),
        (ut.det, [ut.eye(13)], "up to 12 rows, not 13"),
        (ut.svd, [np.eye(4)], "ut.svd takes up to 3 rows"),
        (ut.eigh, [np.eye(1)], "2 x 2 or 3 x 3"),
        (ut.solve, [np.eye(3), np.ones(2)], "of 3 rows"),
    ],
)
def test_wrong_shapes_are_named(f, args, message):
    with pytest.raises(TypeError, match=message):
        f(*args)


def weighted(f):
    """A number that depends on all that `f` returns, though not on the signs of its vectors."""

    def loss(m):
        parts = f(m)
        weights = [np.cos(np.arange(np.prod(x.shape))).reshape(x.shape) for x in parts]
        return sum(ut.sum(x * x * w) for x, w in zip(parts, weights, strict=True))

    return loss


@ut.func
def eliminations(m):
    return ut.det(m), ut.inverse(m), ut.solve(m, m[0] * m[1])


@pytest.mark.parametrize("f", [ut.svd, ut.eigh, eliminations])
@pytest.mark.parametrize("n", [2, 3])
def test_two_orders_of_derivatives_at_distinct_values(f, n):
    m = np.random.default_rng(0).normal(size=(2, n, n)) * 0.3 + np.diag([1.0, -2.0, 3.0][:n])
    ut.check_grads(weighted(batched(f, m)), (m,), order=2)


def repeated(n):
    turn = Rotation.from_rotvec([0, 0, 0.7] if n == 2 else [0.3, -0.5, 0.7]).as_matrix()[:n, :n]
    mirror, pair = np.diag([-1.0, 1, 1][:n]), np.diag([2.0, 2, 3][:n])
    return np.array([np.eye(n), 2 * turn, mirror @ turn, turn @ pair @ turn.T])


@pytest.mark.parametrize("n", [2, 3])
def test_polar_is_smooth_at_repeated_values(n):
    m = repeated(n)
    ut.check_grads(weighted(batched(ut.polar, m)), (m,), order=2)


@ut.func
def invariants(m):
    u, s, vt = ut.svd(m)
    w, _ = ut.eigh(m.T @ m)
    return u @ vt + 1, ut.sum(ut.log(s)), ut.sum(w**3)


@pytest.mark.parametrize("n", [2, 3])
def test_what_ignores_the_choice_of_vectors_has_its_gradient_at_repeated_values(n):
    m = repeated(n)
    loss = weighted(batched(invariants, m))
    ut.check_grads(loss, (m,))
    exact = ut.grad(loss)(m)
    np.testing.assert_allclose(ut.grad(loss)(np.float32(m)), exact, atol=1e-5 * abs(exact).max())


@pytest.mark.parametrize("f", [ut.svd, ut.polar, ut.eigh])
@pytest.mark.parametrize("n", [2, 3])
def test_gradients_are_finite_at_singular_matrices(f, n):
    m = np.array([np.zeros((n, n)), np.ones((n, n)), np.diag(np.arange(n) == 1)])
    assert np.isfinite(ut.grad(weighted(batched(f, m)))(m)).all()


@pytest.mark.parametrize("n", [3, 5])
def test_the_gradient_of_det_is_the_cofactors_even_where_it_is_zero(n):
    m = np.random.default_rng(0).normal(size=(n, n))
    m[:, 0] = 0
    cofactors = np.zeros((n, n))
    cofactors[:, 0] = [(-1) ** i * np.linalg.det(np.delete(m, i, 0)[:, 1:]) for i in range(n)]
    np.testing.assert_allclose(ut.grad(ut.det)(ut.mat(m)), cofactors, atol=1e-12)
