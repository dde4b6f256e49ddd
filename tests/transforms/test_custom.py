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


@ut.custom
def positive_part(x):
    return np.maximum(x, 0)


@ut.vjp_of(positive_part)
def _(x, g):
    return ut.where(x > 0, g, 0.0)


NOT_LINEAR = {
    "mask": lambda g: ut.where(g > 0, g, 0.0),
    "window": lambda g: ut.where((g > 1) & (g < 2), 0.0, g),
    "clip": lambda g: ut.clamp(g, -1e9, 1e9),
    "square": lambda g: g * g,
    "offset": lambda g: g + 1,
    "constant": lambda g: X,
    "detached": lambda g: g * ut.detach(g),
    "branch": lambda g: g if g[0] > 0 else 0 * g,
    "custom": positive_part,
    "all detached": lambda g: 2 * np.asarray(ut.detach(g)),
    "narrow branch": lambda g: 0 * g if 0.5 < g[0] and g[0] < 2 else g,
    "narrow detached": lambda g: g + ut.where(abs(ut.detach(g) - 1) < 0.5, 1.0, 0.0),
}


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_rule_that_is_not_linear_serves_only_its_own_mode(name):
    bend, ones = NOT_LINEAR[name], np.ones(3)
    reverse = sine(vjp=lambda x, g: bend(g))
    forward = sine(jvp=lambda x, dx: (np.sin(x), bend(dx)))
    assert_allclose(ut.vjp(reverse, X)[1](ones)[0], bend(ones))
    assert_allclose(ut.jvp(forward, (X,), (ones,))[1], bend(ones))
    with pytest.raises(ut.DifferentiationError, match=r"(?s)not linear.*jvp_of"):
        ut.jvp(reverse, (X,), (ones,))
    with pytest.raises(ut.DifferentiationError, match=r"(?s)not linear.*vjp_of"):
        ut.vjp(forward, X)[1](ones)


@ut.kernel
def sines(x, out):
    for i in ut.parallel(x.shape[0]):
        y = x[i]
        while y > 10:
            y = ut.sqrt(y) * max(y, 3.0)
        out[i] = ut.sin(y)


def through_a_kernel(x):
    sines(x, out := ut.zeros_like(x))
    return out


LINEAR = {
    "pullback": {"vjp": lambda x, g: ut.vjp(through_a_kernel, x)[1](g)},
    "jvp": {"jvp": lambda x, dx: ut.jvp(through_a_kernel, (x,), (dx,))},
    "matrix": {"vjp": lambda x, g: (np.diag(np.cos(x)) @ g[[0, 1, 2]] - ut.mean(g) * 0) / 1},
    "checked": {"vjp": lambda x, g: np.cos(x) * g if np.isfinite(g).all() else None},
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_rule_serves_both_modes(name):
    f = sine(**LINEAR[name])
    assert_allclose(ut.jvp(f, (X,), (X,))[1], X * np.cos(X))
    assert_allclose(ut.vjp(f, X)[1](X)[0], X * np.cos(X))


def test_a_nan_in_host_arithmetic_names_no_variable_of_ours():
    def f(x):
        return ut.sum(x * np.array([1.0, np.nan, 2.0]))

    with ut.config(debug=True), pytest.raises(ut.DifferentiationError, match="NaN") as caught:
        ut.grad(f)(X)
    assert "test_custom.py" in str(caught.value)
    assert not any(word in str(caught.value) for word in ("operand", "_adj", "_vjp"))
