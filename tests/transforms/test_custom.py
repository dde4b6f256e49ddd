"""Rules for functions on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import diags_array
from scipy.sparse.linalg import spsolve

import undertow as ut

X = np.array([0.3, 1.2, 2.0])


def sine(jvp=None, vjp=None, **options):
    f = ut.custom(lambda x: np.sin(x))
    if jvp:
        ut.jvp_of(f)(jvp)
    if vjp:
        ut.vjp_of(f, **options)(vjp)
    return f


RULES = {
    "forward": {"jvp": lambda x, dx: (ut.sin(x), ut.cos(x) * dx)},
    "reverse": {"vjp": lambda x, g: ut.cos(x) * g},
    "output": {"vjp": lambda x, out, g: out / ut.tan(x) * g, "output": True},
}


@pytest.mark.parametrize("name", RULES)
def test_either_rule_serves_both_modes_and_higher_orders(name):
    f = sine(**RULES[name])
    assert_allclose(ut.grad(lambda x: ut.sum(f(x)))(X), np.cos(X))
    assert_allclose(ut.jvp(f, (X,), (X,))[1], X * np.cos(X))
    assert_allclose(ut.hessian(lambda x: ut.sum(f(x)))(X), np.diag(-np.sin(X)), atol=1e-12)


def test_an_implicit_solve():
    def matrix(d):
        return diags_array([-1.0, d, -1.0], offsets=[-1, 0, 1], shape=(len(d),) * 2, format="csc")

    @ut.custom
    def solve(d, b):
        return spsolve(matrix(d), b)

    @ut.vjp_of(solve, output=True)
    def _(d, b, u, g):
        w = solve(d, g)
        return -w * u, w

    ut.check_grads(lambda d, b: ut.sum(solve(d + 3, b) ** 2), (X, X[::-1]), order=2)


def test_check_grads_names_the_entry_that_is_off():
    f = sine(vjp=lambda x, g: ut.cos(x) * g * np.array([1, 1, 2]))
    with pytest.raises(AssertionError, match=r"\[2\]"):
        ut.check_grads(f, (X,))


@pytest.mark.parametrize(
    "rule", [lambda x: x, lambda x, g: (g, g), lambda x, g: np.ones(2), lambda x, g: "g"]
)
def test_a_malformed_rule_is_located(rule):
    with pytest.raises((TypeError, ValueError), match=r"test_custom\.py"):
        ut.grad(lambda x: ut.sum(sine(vjp=rule)(x)))(X)


def test_no_rule():
    with pytest.raises(ut.DifferentiationError, match="rule"):
        ut.grad(lambda x: ut.sum(sine()(x)))(X)
