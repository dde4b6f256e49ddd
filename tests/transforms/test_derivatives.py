"""The transforms on the host, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut

X = np.array([0.3, -1.2, 2.0])


@ut.kernel
def cube(x):
    for i in ut.parallel(x.shape[0]):
        square = x[i] * x[i]
        x[i] *= square


def cubed(x):
    cube(x)
    return x


def sixth_powers(x):
    return ut.sum(cubed(x) * x)


def forward(f):
    return lambda x: ut.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("modes", range(8), ids="{:03b}".format)
def test_every_nesting_of_third_order(modes):
    def f(x):
        return sixth_powers(ut.ones(2) * x)

    for k in range(3):
        f = (forward if modes >> k & 1 else ut.grad)(f)
    assert_allclose(f(1.5), 2 * 120 * 1.5**3)


def test_nested_derivatives_are_not_confused():
    assert ut.grad(lambda x: x * ut.grad(lambda y: x + y)(1.0))(1.0) == 1


def test_dense_derivatives():
    assert_allclose(ut.jacobian(cubed)(X), np.diag(3 * X**2))
    assert_allclose(ut.hessian(sixth_powers)(X), np.diag(30 * X**4))
    assert_allclose(ut.hvp(sixth_powers, (X,), (X,))[0], 30 * X**5)


def test_containers_and_aux():
    @ut.struct
    class Spring:
        stiffness: float
        rest: ut.Array[ut.f64]

    def energy(p):
        stretch = p["x"][0] - p["spring"].rest
        return p["spring"].stiffness * ut.sum(stretch**2), {"stretch": stretch}

    slopes, aux = ut.grad(energy, has_aux=True)({"x": [2 * X], "spring": Spring(3.0, X)})
    assert_allclose([slopes["x"][0], slopes["spring"].rest, aux["stretch"]], [6 * X, -6 * X, X])
    assert_allclose(slopes["spring"].stiffness, X @ X)


def test_a_pullback_outlives_changes_to_its_argument():
    x = X.copy()
    _, pullback = ut.vjp(cubed, x)
    assert_array_equal(x, X)
    x[:] = 7
    for weight in (1.0, 2.0):
        assert_allclose(pullback(np.full(3, weight))[0], 3 * weight * X**2)


@pytest.mark.parametrize(
    "lose", [lambda x: float(x[0]), lambda x: np.asarray(x).sum()], ids=["float", "asarray"]
)
def test_a_gradient_never_vanishes_unnoticed(lose):
    with pytest.raises(ut.DifferentiationError):
        ut.grad(lambda x: ut.sum(x) * lose(x))(X)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="count"):
        ut.grad(lambda x, count: ut.sum(x) * count, argnums=1)(X, 3)
    with pytest.raises(TypeError, match=r"`cubed`.*\(3,\)"):
        ut.grad(cubed)(X)


def test_a_loop_of_100000_nonlinear_steps():
    @ut.kernel
    def relax(x, tolerance):
        for i in ut.parallel(x.shape[0]):
            t = 0.0
            while t < 1.0 - tolerance:
                x[i] -= 1e-5 * x[i] * x[i]
                t += 1e-5

    start = np.linspace(0.5, 2, 33)
    slopes = ut.grad(lambda x: relax(x, 5e-6) or ut.sum(x))(start)
    assert_allclose(slopes, 1 / (1 + start) ** 2, rtol=1e-4)  # of x / (1 + x), the exact solution


def test_a_profile_counts_launches_and_saved_bytes():
    with ut.profile() as profile:
        ut.grad(lambda x: ut.sum(cubed(cubed(x))))(np.ones(1000))
    rows = {row.phase: row for row in profile.rows if row.kernel == "cube"}
    assert (rows["forward"].launches, rows["backward"].launches) == (2, 2)
    assert rows["forward"].saved_bytes == 2 * 8000
    assert "cube" in str(profile)


@pytest.mark.parametrize("order", [1, 2])
def test_a_large_launch_leaks_no_nan_from_an_arm_that_is_not_taken(order):
    """The first sweep of such a launch runs without zero tests, and has to run again."""

    @ut.kernel
    def roots(x, out):
        for i in ut.parallel(x.shape[0]):
            for _ in range(20):
                out[i] += ut.where(x[i] > 0, ut.sqrt(x[i]) ** 3 * ut.exp(ut.log(x[i])), 0.0)

    def total(x):
        roots(x, out := ut.zeros_like(x))
        return ut.sum(out)

    x = np.linspace(-1, 1, 5000)
    found = ut.grad(total)(x) if order == 1 else ut.hvp(total, (x,), (np.ones(5000),))[0]
    assert_allclose(found, np.maximum(x, 0) ** (2.5 - order) * (50 if order == 1 else 75))
