"""Every function of the table, against NumPy's own values and finite differences of them."""

import functools
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from tests.numpy.cases import CASES, arguments_of

# Compiling is slow, so by default the interpreter runs every case, and the compilers a sample.
IS_THOROUGH = bool(os.environ.get("UNDERTOW_TEST_ALL"))
SAMPLE = "reductions0 order0 products0 linalg2".split()
RUNS = [
    (name, backend)
    for backend in ("python", "cpu", "cuda-sim")
    for name in (CASES if IS_THOROUGH or backend == "python" else SAMPLE)
]
# These groups have derivative rules of their own, and so are always checked to second order.
WITH_RULES = ("elementwise", "order0", "products", "linalg", "fourier")
# These reach each rule that has a form for complex numbers.
COMPLEX_RULES = "products0 fourier2 fourier3".split()
COMPLEX_RULES += [f"linalg{k}" for k in (0, 1, 2, 3, 4, 8, 10, 16, 20, 24)]
COMPLEX = COMPLEX_RULES + [f"complex{k}" for k in range(4)]
COMPLEX += "products1 products4 products8 linalg5 linalg6 linalg11 reductions4 fourier0".split()
COMPLEX += "signals1 signals3 signals4 signals5 others7".split()
STEP = 1e-6


@functools.cache
def compiled(name):
    return ut.kernel(CASES[name])


def assert_same(name, args, tolerance):
    for ours, right in zip(compiled(name)(*args), CASES[name](*args), strict=True):
        assert_allclose(np.asarray(ours), np.asarray(right), tolerance, tolerance, strict=True)


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_values(name, backend):
    with ut.config(backend=backend):
        assert_same(name, arguments_of(CASES[name]), 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_values_in_float32(name):
    with ut.config(backend="python"):
        assert_same(name, arguments_of(CASES[name], np.float32), 2e-5)


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_derivatives(name, backend):
    assert_same_derivatives(name, arguments_of(CASES[name]), backend)


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_values(name):
    with ut.config(backend="python"):
        assert_same(name, arguments_of(CASES[name], np.complex128), 1e-12)
        if IS_THOROUGH or name in ("products0", "linalg3", "linalg8", "fourier2"):
            assert_same(name, arguments_of(CASES[name], np.complex64), 2e-5)


@pytest.mark.parametrize("name", COMPLEX if IS_THOROUGH else COMPLEX_RULES)
def test_complex_derivatives(name):
    assert_same_derivatives(name, arguments_of(CASES[name], np.complex128), "python")


def assert_same_derivatives(name, args, backend):
    rng = np.random.default_rng(1)

    def random_like(x):
        real, imag = (rng.normal(size=np.shape(x) or None) for _ in range(2))
        return real + 1j * imag if np.iscomplexobj(x) else real

    varied = [k for k, x in enumerate(args) if np.asarray(x).dtype.kind in "fc"]
    results = CASES[name](*args)
    weights = list(map(random_like, results))
    floats = [k for k, y in enumerate(results) if np.asarray(y).dtype.kind in "fc"]
    if not (varied and floats):
        return
    point = [args[k] for k in varied]
    direction = list(map(random_like, point))

    def loss(f, *point):
        changed = dict(zip(varied, point, strict=True))
        results = f(*[changed.get(k, x) for k, x in enumerate(args)])
        return sum(ut.sum(results[k] * weights[k]).real for k in floats)

    def difference(f):
        ahead, behind = (
            f(*[x + h * d for x, d in zip(point, direction, strict=True)]) for h in (STEP, -STEP)
        )
        return (ahead - behind) / (2 * STEP)

    def along(gradients):
        return sum(np.vdot(g, d).real for g, d in zip(gradients, direction, strict=True))

    ours = functools.partial(loss, compiled(name))
    gradient = ut.grad(ours, argnums=tuple(range(len(point))))
    with ut.config(backend=backend):
        slope = difference(functools.partial(loss, CASES[name]))
        assert_allclose(along(gradient(*point)), slope, 1e-6, 1e-6)
        assert_allclose(ut.jvp(ours, tuple(point), tuple(direction))[1], slope, 1e-6, 1e-6)
        if IS_THOROUGH or (backend == "python" and name.startswith(WITH_RULES)):
            curvature = difference(lambda *point: along(gradient(*point)))
            assert_allclose(
                along(ut.hvp(ours, tuple(point), tuple(direction))), curvature, 1e-5, 1e-5
            )
