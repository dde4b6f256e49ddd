"""Complex arguments and results under each transform, and on each backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut

Z = np.exp(1j * np.arange(40.0)) * np.linspace(0.5, 2, 40)


@ut.kernel
def step(z, c):
    for k in ut.parallel(len(z)):
        z[k] = z[k] * z[k] + c


def loss(z, c):
    z = z.copy()
    step(z[::2], c)
    z.imag *= 2
    return ut.sum(abs(z * 1j - 1) ** 2)


def slopes(z, c):
    """Returns dL/dx + i dL/dy for both arguments, from central differences of NumPy's run."""

    def plain(w):
        z = np.where(np.arange(len(w) - 1) % 2, w[:-1], w[:-1] ** 2 + w[-1])
        return np.sum(abs((z.real + 2j * z.imag) * 1j - 1) ** 2)

    w, steps = np.r_[z, c], 1e-6 * np.eye(len(z) + 1)
    found = sum(u * np.array([plain(w + u * h) - plain(w - u * h) for h in steps]) for u in (1, 1j))
    return found[:-1] / 2e-6, found[-1] / 2e-6


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim", "python"])
def test_a_gradient_points_uphill(backend):
    with ut.config(backend=backend, debug=backend == "python"):
        dz, dc = ut.grad(loss, (0, 1))(Z, 0.3 - 0.2j)
    assert dz.dtype == dc.dtype == complex
    assert_allclose(np.r_[dz, dc], np.r_[slopes(Z, 0.3 - 0.2j)], 1e-6)


def test_jit_vmap_jvp_and_vjp():
    fast = ut.jit(ut.grad(loss, (0, 1)))
    for c in (0.5j, 1 + 0j, 0.25 - 1j, np.complex128(0.1)):
        assert_allclose(np.r_[fast(Z, c)], np.r_[slopes(Z, c)], 1e-6)
    rows, cs = np.stack([Z, Z.conj(), Z[::-1]], 1), np.array([1j, 2, 0.5])
    right = [slopes(z, c)[0] for z, c in zip(rows.T, cs, strict=True)]
    assert_allclose(ut.vmap(ut.grad(loss), (1, 0))(rows, cs), right, 1e-6)
    assert_allclose(ut.vmap(lambda z: z.imag + z * 1j)(rows), rows.imag + rows * 1j)
    assert_allclose(ut.jvp(loss, (Z, 1j), (Z, 0))[1], np.vdot(slopes(Z, 1j)[0], Z).real, 1e-6)
    value, pullback = ut.vjp(lambda z, x: z * z * x, Z.astype("F"), 2.0)
    dz, dx = pullback(Z)
    assert value.dtype == dz.dtype == np.complex64
    assert_allclose(np.r_[dz, dx], np.r_[4 * abs(Z) ** 2, np.vdot(Z * Z, Z).real], 1e-5, 1e-5)
    with pytest.raises(TypeError, match="complex128"):
        ut.grad(lambda z: z[0])(Z)


def test_repeated_calls_odd_strides_and_host_arrays():
    records = np.zeros(5, [("z", complex), ("x", float)])
    z = ut.zeros(5, ut.c128)
    for _ in range(6):
        step(records["z"], 0.1j)
        step(z, 0.1j)
    assert np.array_equal(records["z"], z) and not records["x"].any() and complex(z[0]).imag > 0
    assert np.shares_memory(np.real(z), np.from_dlpack(z)) and "load" in step.inspect(
        z, 1j, stage="llvm"
    )
    assert_allclose(np.angle(z.conj()), -np.angle(records["z"]))
    with pytest.raises(TypeError):
        z.real[0] = 1j
    with pytest.raises(TypeError):
        float(z[0])


def test_a_custom_rule_and_a_wrong_one():
    @ut.custom
    def spectrum(z):
        return np.fft.fft(z)

    @ut.vjp_of(spectrum)
    def _(z, g):
        return (np.fft.ifft(g) * len(z),)

    ut.check_grads(spectrum, (Z[:4],))
    ut.vjp_of(spectrum)(lambda z, g: (np.fft.fft(g),))
    with pytest.raises(AssertionError, match=r"`z\.(real|imag)\["):
        ut.check_grads(spectrum, (Z[:4],))


def test_jacobians_of_complex_results():
    def wave(x):
        return (np.exp(1j * x), 2 * x), x.shape

    x = np.array([0.3, -1.2])
    for mode in ("forward", "reverse"):
        (slopes, twice), _ = ut.jacobian(wave, has_aux=True, mode=mode)(x)
        assert np.allclose(slopes, np.diag(1j * np.exp(1j * x)))
        assert twice.dtype == float and np.allclose(twice, 2 * np.eye(2))
    assert np.allclose(ut.hessian(lambda t: np.exp(1j * t))(0.3), -np.exp(0.3j))
