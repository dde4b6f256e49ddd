"""NumPy's functions on active `ut.Array`s, which launch the definitions that kernels inline."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from tests.numpy.cases import ARGUMENTS

WEIGHTS = [1, 2, 3, 4, 5]
FUNCTIONS = {
    "method": lambda s: s.std(axis=0, ddof=1) + s.flatten().cumsum()[:5],
    "option": lambda s: np.sum(s, 0, np.float64) + np.linalg.norm(s, 1, axis=1),
    "list": lambda s: np.average(s, 0, WEIGHTS) + np.pad(s, [(1, 0), (0, 0)], "edge")[0],
    "sequence": lambda s: np.hstack([s, np.roll(s, (1, 2), (0, 1))]),
    "ufunc": lambda s: np.logaddexp(s, 1) + np.add.outer(s[0], s[1]),
    "einsum": lambda s: np.einsum("ij,kj->ik", s, np.sort(s)),
    "repeat": lambda s: np.repeat(s, WEIGHTS, 1) * np.max(s, where=s < 1, initial=-9),
    "fourier": lambda s: np.fft.irfft(np.fft.fftshift(np.fft.fft2(s)) @ (s + 1j), 6) / 99,
    "complex": lambda s: np.angle(np.mean(s + 1j, 0)) + np.imag(np.sum((s * 1j)[[1, 1]])),
    "lstsq": lambda s: np.linalg.lstsq(s[:, :3], WEIGHTS)[1],
    "linalg": lambda s: np.linalg.solve(s, WEIGHTS) * np.linalg.slogdet(s).logabsdet,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_gradient(name):
    def loss(s):
        return np.sum(np.sin(FUNCTIONS[name](s)))

    s, direction = ARGUMENTS["s"], ARGUMENTS["a"][:, :5]
    with ut.config(backend="python"):
        value, gradient = ut.value_and_grad(loss)(s)
    slope = (loss(s + 1e-6 * direction) - loss(s - 1e-6 * direction)) / 2e-6
    assert_allclose(value, loss(s))
    assert_allclose(np.sum(gradient * direction), slope, 1e-6)


def test_an_option_with_no_definition_is_refused():
    with pytest.raises(ut.DifferentiationError, match=r"np\.pad"):
        ut.grad(lambda s: np.pad(s, 1, "median").sum())(ARGUMENTS["s"])


@pytest.mark.parametrize("backend", ["cpu", "python"])
def test_large_products(backend):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 40, 50)), rng.normal(size=(60, 50)).astype(np.float32)
    with ut.config(backend=backend):
        value, (a_adj, b_adj) = ut.value_and_grad(lambda a, b: ut.sum((a @ b.T) ** 2), (0, 1))(a, b)
        square = ut.asarray(b) @ ut.asarray(b).T
    product = a @ b.T
    assert_allclose(value, np.sum(product**2))
    assert_allclose(a_adj, 2 * product @ b)
    assert_allclose(b_adj, 2 * np.einsum("nij,nik->jk", product, a), 1e-5)
    assert_allclose(np.asarray(square), b @ b.T, atol=1e-4, strict=True)
