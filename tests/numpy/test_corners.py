"""Errors, odd values, aliasing, and NumPy's functions inside other constructs."""

import cmath
import contextlib
import dataclasses
import math
import operator
import re
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from tests.numpy import cases
from undertow.frontend.arrays import reshaping
from undertow.frontend.definitions.builtin import meaning_of
from undertow.language.numpy import definitions, find_definition

A, B, S, X = (cases.ARGUMENTS[name] for name in "absx")

FAILURES = [
    (lambda a: a @ a, A),
    (lambda a: a.sum(2), A),
    (lambda a: a[:0].max(0), A),
    (lambda a: np.argmin(a[:0]), A),
    (lambda a: np.concatenate((a, a.T)), A),
    (lambda a: np.take(a, 35), A),
    (lambda a: np.einsum("ij,ij", a, a.T), A),
    (lambda a: np.sum(a, 0, out=a[:, 0]), A.copy()),
    (lambda a: np.linalg.inv(a), A),
    (lambda a: np.linalg.lstsq(a, a.T), A),
    (lambda a: np.fft.fft(a[:, :0]), A),
    (lambda a: np.fft.rfft(a * 1j), A),
    (lambda a: np.max(a, where=a > 0), A),
    (lambda a: np.linalg.inv(0 * a), S),
    (lambda a: np.linalg.cholesky(-a), S),
    (lambda a: np.bincount(a).sum(), np.array([1, -1])),
]


@pytest.mark.parametrize(("f", "a"), FAILURES)
def test_errors_have_numpys_class_and_the_users_line(f, a):
    with pytest.raises(Exception) as expected:
        f(a)
    with pytest.raises(expected.type, match=f'corners.py", line {f.__code__.co_firstlineno}'):
        ut.kernel(f)(a)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a, k: np.linalg.eig(a), "`np.linalg.eig` is not part"),
        (lambda a, k: np.take(a, k, mode="wrap"), "`np.take` does not take `mode`"),
        (lambda a, k: a.sum(a.argmax()), "`axis` must be known"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(ut.CompileError, match=message):
        ut.kernel(f)(S, 0)


@pytest.mark.parametrize("values", [[2, np.nan, -np.inf, 2, np.nan, 0], [1, 1, 0, 0, 1, 0], [4]])
def test_nans_and_ties(values):
    def f(x):
        order = np.sort(x), np.argsort(x, kind="stable"), np.searchsorted(np.sort(x), x)
        return *order, x.argmax(), x.argmin(), x.max(), np.median(x), np.fmin(x, 1)

    x = np.array(values, float)
    with ut.config(backend="python"):
        for ours, right in zip(ut.kernel(f)(x), f(x), strict=True):
            assert_array_equal(ours, right)


def test_long_lines_are_sorted():
    order = ut.kernel(lambda a: np.argsort(a, 0))
    for backend, n in [("cpu", 250), ("cpu", 251), ("cpu", 999), ("cpu", 5000), ("cuda-sim", 1025)]:
        a = np.random.default_rng(n).integers(0, n // 3, (n, 1)).astype(float)
        a[::17] = np.nan
        with ut.config(backend=backend), warnings.catch_warnings(action="error"):
            assert_array_equal(order(a), np.argsort(a, 0, kind="stable"))


def test_long_lines_are_partitioned():
    a = np.random.default_rng(0).normal(size=(40, 30))
    with ut.config(backend="python"):
        slopes = ut.grad(ut.kernel(lambda a: np.partition(a, 5, 0)[:5].sum()))(a)
    assert_array_equal(slopes, a.argsort(0).argsort(0) < 5)


def test_the_derivatives_of_a_large_sort():
    a, weights, direction = np.random.default_rng(0).normal(size=(3, 40, 30))
    loss = ut.kernel(lambda a, weights: np.sum(np.sort(a, 0) ** 2 * weights))
    ranked = np.take_along_axis(weights, a.argsort(0).argsort(0), 0)
    with ut.config(backend="python"):
        value, slope = ut.jvp(lambda a: loss(a, weights), (a,), (direction,))
        (curvature,) = ut.hvp(lambda a: loss(a, weights), (a,), (direction,))
    assert_allclose([value, slope], [np.sum(a**2 * ranked), np.sum(2 * a * ranked * direction)])
    assert_allclose(curvature, 2 * ranked * direction)


def test_least_squares_at_repeated_singular_values():
    solve = ut.kernel(lambda a, b: np.linalg.lstsq(a, b)[0])
    with ut.config(backend="python"):
        ut.check_grads(solve, (np.eye(7, 5), X))
        with pytest.raises(np.linalg.LinAlgError, match="rcond"):
            ut.grad(ut.kernel(lambda a: np.linalg.pinv(a, 0.9).sum()))(A)


def test_a_gpu_warns_once_of_going_through_the_host():
    spectrum = ut.kernel(lambda x: np.fft.irfft(np.fft.rfft(x)[:2], 7))
    with ut.config(backend="cuda-sim"), pytest.warns(RuntimeWarning, match="host") as caught:
        for _ in range(2):
            assert_allclose(spectrum(X), spectrum.py_func(X))
    assert len(caught) == 1


def test_empty_operands():
    def f(a, b):
        return a @ b, b @ a, a.sum(1), np.cumsum(a, 1), np.linalg.inv(b @ a), np.roll(a, 1)

    a, b = np.ones((3, 0)), np.ones((0, 3))
    for ours, right in zip(ut.kernel(f)(a, b), f(a, b), strict=True):
        assert_array_equal(ours, right, strict=True)


def test_views_see_later_writes():
    def f(a):
        diagonal, flipped, (left, _) = np.diag(a), np.flip(a, 0), np.split(a, [2], 1)
        flipped[0] = 0
        left *= 2
        np.einsum("ii->i", a[:, 2:])[1:] += 1
        np.einsum("ij->ji", a)[2, 3] = 5
        return diagonal + 0

    ours, right = A.copy(), A.copy()
    assert_array_equal(ut.kernel(f)(ours), f(right))
    assert_array_equal(ours, right)


def test_the_diagonal_of_a_small_matrix_is_never_stale():
    @ut.kernel
    def f(m: ut.mat22, writes: ut.Const[bool]):
        diagonal = np.diag(m)
        if writes:
            m[0, 0] = 7
        return diagonal * 2

    assert_array_equal(f(np.eye(2), False), [2, 2])
    with pytest.raises((ut.CompileError, ValueError), match="share memory"):
        f(np.eye(2), True)


def test_a_contiguous_copy_leaves_a_strided_argument_alone():
    @ut.kernel
    def f(x):
        np.ascontiguousarray(x)[0] = 1

    x = np.zeros(6)
    with contextlib.suppress(ut.CompileError):
        f(x[::2])
    assert x[0] == 0
    f(x)
    assert x[0] == 1


def test_functions_inside_a_parallel_loop():
    def f(t, b, s):
        out = np.zeros(len(t))
        for i in ut.parallel(len(t)):
            product = t[i] @ b
            out[i] = np.linalg.solve(s, product.std(axis=1)).max() + np.sort(product[0])[1]
        return out.sum()

    args, kernel = (cases.ARGUMENTS["t"], B, S), ut.kernel(f)
    assert_allclose(kernel(*args), f(*args))
    with ut.config(backend="python"):
        ut.check_grads(kernel, args)


def test_repeated_eigenvalues():
    @ut.kernel
    def logarithm(m):
        w, v = np.linalg.eigh(m)
        return ((v * np.log(w)) @ v.T)[1, 0]

    with ut.config(debug=True), pytest.warns(ut.SingularPointWarning):
        ut.grad(logarithm)(np.eye(5))
    with ut.config(debug=True), warnings.catch_warnings(action="error"):
        slope = ut.grad(ut.kernel(lambda m: np.sum(np.linalg.eigvalsh(m) ** 2)))(np.eye(5))
    assert_allclose(slope, 2 * np.eye(5))


def test_einsum_calls_blas_for_a_product_of_matrices():
    assert "gemm" in ut.kernel(lambda a, b, x: np.einsum("ij,jk,k->ki", a, b, x)).inspect(
        A, B, B[0]
    )
    assert "gemm" not in ut.kernel(lambda a, x: np.einsum("ij,j", a, x)).inspect(A, X)


def test_a_few_rows_times_a_large_matrix():
    rng = np.random.default_rng(0)
    a, b = rng.random((3, 9001), np.float32), rng.random((9001, 250), np.float32)
    assert_allclose(ut.kernel(lambda a, b: a @ b)(a, b), a.astype(float) @ b, 1e-6)


def test_a_gpu_multiplies_matrices_itself():
    product = ut.kernel(lambda a, b: a @ b)
    assert "gemm" in product.inspect(A, B)
    assert "fma.rn.f64" in product.inspect(A, B, stage="ptx")


def test_a_sum_fuses_with_its_producer():
    assert ut.kernel(lambda x: np.sum(x * x + 1)).inspect(X).count("parallel") == 1


def test_large_matrices_take_no_more_code():
    def lines(n):
        @ut.kernel
        def f(m: ut.Mat[n, n]):
            return np.sum(m @ m.T + np.eye(n))

        m = np.arange(n * n, dtype=float).reshape(n, n)
        with ut.config(backend="python"):
            assert_allclose(f(m), f.py_func(m))
        return f.inspect(m).count("\n")

    assert lines(14) == lines(30)


def test_a_plain_dataclass_is_made_in_a_kernel():
    @dataclasses.dataclass
    class Spring:
        stiffness: float
        rest: float = 1.0

        def energy(self, x):
            return self.stiffness * (x - self.rest) ** 2

    assert ut.value_and_grad(ut.kernel(lambda k: Spring(k).energy(3.0)))(2.0) == (8, 4)


def test_under_jit():
    def loss(s, a):
        return np.linalg.norm(np.linalg.solve(s, a), axis=0).std()

    gradient = ut.grad(loss)
    jitted = ut.jit(gradient)
    for s in (S, 2 * S):
        assert_allclose(jitted(s, A), gradient(s, A))
    running = ut.jit(lambda a: np.cumsum(a, 0) + np.argsort(a))
    for a in (A, -A):
        assert_allclose(running(a), np.cumsum(a, 0) + np.argsort(a))


def test_put_and_putmask():
    def edited(a, values):
        a = a.copy()
        np.put(a.T, [0, -1, 5, 0], values[:3])
        np.putmask(a, a < 0, values)
        np.putmask(a[1], a[1] > 1, 7)
        return a

    values = np.arange(1.0, 6.0)
    assert_array_equal(ut.kernel(edited)(A, values), edited(A, values))
    slopes = ut.grad(lambda values: ut.sum(ut.kernel(edited)(A, values / 9)))(values)
    counts = [np.sum(edited(A, values / 9) == value / 9) for value in values]
    assert_allclose(slopes, np.array(counts) / 9)


def test_the_normal_quantile_in_its_tails_and_at_its_centre():
    small = 10.0 ** -np.linspace(0.4, 300, 200)
    p = np.concatenate([small, 1 - small, 0.5 + small[:12], [0, -1, np.nan]])
    assert_allclose(ut.kernel(lambda p: scipy.special.ndtri(p))(p), scipy.special.ndtri(p), 2e-14)


def test_the_manuals_table_is_what_is_defined():
    page = (Path(__file__).parents[2] / "docs/numpy.md").read_text("utf-8")
    table = page.partition("## Functions")[2].partition("\n## ")[0]
    listed = {
        f"{prefix}.{name}"
        for prefix, names in re.findall(r"^\| [^|]+ \| `([\w.]+)` \| `([^`]+)` \|$", table, re.M)
        for name in names.split()
    }
    roots = {"np": np, "math": math, "cmath": cmath, "scipy": scipy}
    owners = types.SimpleNamespace(**roots, ndarray=np.ndarray, ufunc=np.add)
    frontend_methods = {
        f"ndarray.{name}" for name in (*reshaping.METHODS, "astype", "copy", "conj", "conjugate")
    }
    for full in listed - frontend_methods:
        function = operator.attrgetter(full)(owners)
        assert meaning_of(function) or find_definition(function), full
    internal = ("ut.", "ufunc.call")
    assert not {name for name in definitions() if not name.startswith(internal)} - listed
    for prefix in ("np", "math", "cmath"):
        builtins = [x for x in vars(roots[prefix]).values() if meaning_of(x)]
        named = [
            getattr(roots[prefix], name.rpartition(".")[2])
            for name in listed
            if name.rpartition(".")[0] == prefix
        ]
        assert not [x for x in builtins if not any(x is y for y in named)]
