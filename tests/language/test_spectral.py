"""Functions of matrices, against differences in many digits."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import undertow as ut

LEFT, RIGHT = Rotation.random(2, 0).as_matrix()
DIRECTION = np.random.default_rng(0).normal(size=(3, 3))
GAPS = 0, 1e-13, 1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.3
VALUES = [(1, 1 + gap, 1 + times * gap) for gap in GAPS for times in (0, 3)]
VALUES += [(0.5, 1, 1 + gap) for gap in GAPS] + [(0, 0, 0), (0, 0, 1), (1e-17, 3e-17, 2e-17)]


def exact(m, direction, f, symmetric):
    """Returns the value and two derivatives along `direction`."""

    def at(t):
        moved = mpmath.matrix(m.tolist()) + t * mpmath.matrix(direction.tolist())
        if symmetric:
            s, u = mpmath.eigsy(moved)
            vt = u.T
        else:
            u, s, vt = mpmath.svd_r(moved)
        return u * mpmath.diag([f(x) for x in s]) * vt

    with mpmath.workdps(90):
        h = mpmath.mpf(10) ** -25
        below, here, above = at(-h), at(0), at(h)
        terms = here, (above - below) / (2 * h), (above - 2 * here + below) / h**2
        return np.array([term.tolist() for term in terms], float)


@pytest.mark.parametrize("symmetric", [True, False])
def test_two_derivatives_are_exact_however_close_the_values(symmetric):
    @ut.kernel
    def derivatives(m: ut.mat33, direction: ut.mat33, rate):
        def f(x):
            return ut.exp(rate * x) - (1 if symmetric else ut.exp(-rate * x))

        def value(t):
            return ut.spectral_map(m + t * direction, f, symmetric)

        def slope(t):
            return ut.jvp(value, (t,), (1.0,))[1]

        return (value(0.0), *ut.jvp(slope, (0.0,), (1.0,)))

    direction = DIRECTION + DIRECTION.T if symmetric else DIRECTION
    f = mpmath.expm1 if symmetric else lambda x: 2 * mpmath.sinh(x)
    for values in VALUES:
        m = LEFT * values @ (LEFT.T if symmetric else -RIGHT)
        m = (m + m.T) / 2 if symmetric else m
        with ut.config(backend="cpu" if symmetric else "python"):  # It saves a long compile.
            found, right = derivatives(m, direction, 1.0), exact(m, direction, f, symmetric)
        for order, tolerance in enumerate((1e-14, 1e-11, 1e-7)):
            assert_allclose(found[order], right[order], 0, tolerance, err_msg=f"{values}")


def test_a_third_derivative_is_right_or_nan_and_captured_numbers_have_derivatives():
    @ut.func
    def cubed(t, gap, power):
        m = ut.mat([[1 + t, t], [t, 1 + gap]])
        return ut.spectral_map(m, lambda w: w**power, symmetric=True)[0, 0]

    with ut.config(backend="python"):
        third = ut.grad(ut.grad(ut.grad(cubed)))
        assert_allclose(third(0.0, 0.5, 3), 18)
        assert np.isnan(third(0.0, 0.0, 3))
        assert_allclose(ut.grad(ut.grad(cubed), 2)(0.0, 0.0, 3.0), 1)


@pytest.mark.parametrize("values", [(-1e-3, 1e-3, 2), (-1, -1, 2, 2, 2, 3)], ids=len)
def test_projection_has_two_derivatives(values):
    @ut.kernel
    def derivatives(m: ut.Mat[len(values), len(values)], direction):
        def slope(t):
            return ut.jvp(lambda t: ut.project_psd(m + t * direction), (t,), (1.0,))[1]

        return (ut.project_psd(m), *ut.jvp(slope, (0.0,), (1.0,)))

    direction, other = np.random.default_rng(0).normal(size=(2, len(values), len(values)))
    basis = np.linalg.qr(other)[0]
    m = basis * values @ basis.T
    right = exact((m + m.T) / 2, (direction + direction.T) / 2, lambda w: max(w, 0), True)
    with ut.config(backend="python"):
        assert_allclose(derivatives(m + other - other.T, ut.mat(direction)), right, 1e-8, 1e-12)


def test_signed_singular_values():
    for m in DIRECTION, -DIRECTION, np.zeros((3, 3)):
        u, s, vt = ut.svd(m, signed=True)
        assert_allclose((u * s) @ vt, m, atol=1e-14)
        assert_allclose([np.linalg.det(u), np.linalg.det(vt), s.prod()], [1, 1, np.linalg.det(m)])
