"""`ut.implicit`, against roots that are known in closed form."""

import math

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import undertow as ut


@pytest.fixture(autouse=True)
def interpreted():
    with ut.config(backend="python"):  # The arrays are tiny, and no kernel is under test.
        yield


def test_a_scalar_root_has_three_derivatives_in_either_mode():
    root = ut.implicit(
        lambda x, c, power: x**power - c,
        lambda _, c, power: scipy.optimize.brentq(lambda x: x**power - c, 0, 9, xtol=1e-15),
    )

    def f(c):
        return root(1.0, c, 3)

    slope = ut.grad(lambda c: ut.jvp(ut.grad(f), (c,), (1.0,))[1])
    assert_allclose([f(8.0), slope(8.0)], [2, 10 / 27 * 8 ** (-8 / 3)])
    assert_allclose([ut.jit(ut.grad(f))(c) for c in (8.0, 27.0)], [1 / 12, 1 / 27])


def test_a_system_that_is_not_symmetric_with_unknowns_and_parameters_in_containers():
    def residual(x, p):
        return p["a"] @ x[0] - x[1], x[1] - p["b"]

    def solver(x0, p):
        assert type(x0[0]) is type(p["a"]) is np.ndarray
        x0[0][:] = np.linalg.solve(p["a"], p["b"])
        return x0[0], p["b"]

    def loss(a, b):
        return ut.sum(ut.implicit(residual, solver)((np.zeros(3),) * 2, {"a": a, "b": b})[0] ** 2)

    rng = np.random.default_rng(0)
    ut.check_grads(loss, (rng.normal(size=(3, 3)) + 3 * np.eye(3), rng.normal(size=3)), order=2)


def test_conjugate_gradients_can_solve_for_the_derivative():
    root = ut.implicit(lambda x, c: x**3 - c, lambda _, c: np.cbrt(c), ut.sparse.cg)
    c = np.array([8.0, 27.0])
    assert_allclose(ut.grad(lambda c: ut.sum(root([1, 1], c)))(c), c ** (-2 / 3) / 3)


def test_closures_made_in_a_loop_keep_the_values_of_their_step():
    calls = 0

    def steps(x):
        def solver(_, before):
            nonlocal calls
            calls += 1
            return before / k

        for k in 2.0, 3.0, 5.0:
            residual = ut.grad(lambda y, before: k * y * y / 2 - before * y)  # noqa: B023
            x = ut.implicit(residual, solver)(0.0, x)
        return x

    assert_allclose([ut.grad(steps)(1.0), calls], [1 / 30, 3])
    assert_allclose(ut.jit(steps)(2.0), 2 / 30)
    assert calls > 3


def test_keys_in_any_order_and_parameters_that_are_complex_or_constant():
    root = ut.implicit(
        lambda x, z, k: (x["a"] - abs(z), x["b"] - math.exp(k)),
        lambda _, z, k: {"b": math.exp(k), "a": abs(z)},
    )
    found = ut.value_and_grad(lambda t: root({"a": 0.0, "b": 0.0}, t * (3 + 4j), 0.0)["a"])(2.0)
    assert_allclose(found, [10, 5])


def test_what_has_no_right_derivative_raises():
    def captures(c):
        return ut.implicit(lambda x: x - c, lambda _: 2.0)(0.0)

    with pytest.raises(ut.DifferentiationError, match="as a parameter"):
        ut.grad(captures)(2.0)
    root = ut.implicit(lambda x, c: x**3 - c, lambda _, c: np.cbrt(c))
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        ut.grad(lambda c: root(1.0, c))(0.0)
    with pytest.raises(np.linalg.LinAlgError, match="NaN"):
        root(1.0, np.nan)
    with pytest.raises(ValueError, match="2 numbers for 1 unknowns"):
        root(1.0, np.ones(2))
    with pytest.raises(TypeError, match="returned None"):
        ut.implicit(lambda x: x, lambda _: None)(0.0)
