"""Complex derivatives follow the convention of the framework that asks for them."""

import numpy as np
import pytest

import undertow as ut

Z, X = np.array([1 + 2j, -0.5j, 0.3 - 1j]), np.array([0.5, -1.0, 2.0])


@ut.kernel
def mixed(z, x):
    return np.exp(z * x) + np.conj(z) ** 2 * 1j, abs(z) * x


def test_torch():
    torch = pytest.importorskip("torch")
    f, args = ut.torch.wrap(mixed), [torch.tensor(a, requires_grad=True) for a in (Z, X)]
    assert torch.autograd.gradcheck(lambda z, x: f(z.conj(), x), args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, args)
    assert np.allclose(mixed(torch.tensor(Z).conj(), X)[0], mixed(Z.conj(), X)[0])


def test_jax():
    jax = pytest.importorskip("jax")

    def plain(z, x):
        return jax.numpy.exp(z * x) + z.conj() ** 2 * 1j, abs(z) * x

    def slopes(f):
        def loss(z, x):
            w, y = f(z, x)
            return (w * (1 + 2j)).real @ y

        first = jax.grad(loss, (0, 1))
        second = jax.grad(lambda z, x: (first(z, x)[0] * 1j).real.sum())
        return np.concatenate(
            [*jax.jit(first)(Z, X), second(Z, X), jax.jvp(f, (Z, X), (Z, X))[1][0]]
        )

    np.testing.assert_allclose(slopes(ut.jax.wrap(mixed)), slopes(plain), rtol=1e-4)
