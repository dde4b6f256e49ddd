"""Transforms and custom rules inside kernels, against derivatives worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from tests.frontend.cases import X, fails

P, D = ut.vec(0.5, 2.0), ut.vec(1.0, -3.0)
GRADIENT = np.array([2 * 0.5 * 2 * 3, 0.25 * 3 + np.cos(2)])  # of `energy` at P, with k = 3
HESSIAN = np.array([[12.0, 3.0], [3.0, -np.sin(2)]])


@ut.func
def energy(p, k=3.0):
    return k * p.x**2 * p.y + ut.sin(p.y)


@ut.func
def swirl(p):
    return ut.vec(p.x * p.y, p.y, p.x**3)


@ut.struct
class Spring:
    stiffness: float
    end: ut.vec2


def test_gradients():
    force = ut.grad(energy)

    @ut.kernel
    def run(p):
        return force(p), ut.value_and_grad(energy, argnums=(0, 1))(p, 3.0), force(p, k=0.0)

    first, (value, (second, by_k)), without = run(P)
    assert_allclose([first, second, without], [GRADIENT, GRADIENT, [0, np.cos(2)]])
    assert_allclose([value, by_k], [1.5 + np.sin(2), 0.5])


def test_second_order():
    @ut.kernel
    def run(p, d):
        nested = ut.grad(lambda q: ut.grad(energy)(q) @ d)(p)
        return ut.hessian(energy)(p), ut.hvp(energy, (p,), (d,))[0], nested

    hessian, product, nested = run(P, D)
    assert_allclose(hessian, HESSIAN)
    assert_allclose([product, nested], [HESSIAN @ D] * 2)


def test_jacobian_and_its_products():
    @ut.kernel
    def run(p, d):
        _, pullback = ut.vjp(swirl, p)
        return ut.jacobian(swirl)(p), ut.jvp(swirl, (p,), (d,))[1], pullback(ut.vec(1, 2, 3))[0]

    expected = np.array([[2.0, 0.5], [0.0, 1.0], [0.75, 0.0]])
    jacobian, forward, backward = run(P, D)
    assert_allclose(jacobian, expected)
    assert_allclose(forward, expected @ D)
    assert_allclose(backward, [1, 2, 3] @ expected)


def test_structs_tuples_and_aux():
    @ut.kernel
    def run(spring):
        def stored(s, pair):
            return s.stiffness * (s.end @ s.end) * pair[0] + pair[1], (7, s.end.x)

        return ut.grad(stored, (0, 1), has_aux=True)(spring, (2.0, 1.0))

    (by_spring, by_pair), aux = run(Spring(3.0, P))
    assert_allclose([by_spring.stiffness, *by_spring.end], [8.5, 6.0, 24.0])
    assert_allclose([by_pair, aux], [[12.75, 1.0], [7, 0.5]])


def test_nested_derivatives_stay_apart():
    @ut.kernel
    def run(a):
        return ut.grad(lambda x: x * ut.grad(lambda y: x + y)(x))(a), ut.grad(lambda x: a * x)(a)

    assert run(5.0) == (1.0, 5.0)


def test_host_derivative_of_a_derivative_that_reads_an_array():
    @ut.func
    def polynomial(t, coefficients):
        total = 0.0
        for c in coefficients:
            total = total * t + c
        return total

    @ut.kernel
    def slopes(coefficients, ts):
        total = 0.0
        for i in ut.parallel(len(ts)):
            total += ut.grad(polynomial)(ts[i], coefficients)
        return total

    ts = np.array([0.5, -1.0])
    by_coefficient, by_t = ut.grad(slopes, (0, 1))(X, ts)
    assert_allclose(slopes(X, ts), np.polyval(np.polyder(X), ts).sum())
    assert_allclose(by_t, np.polyval(np.polyder(X, 2), ts))
    assert_allclose(by_coefficient, [np.polyval(np.polyder(e), ts).sum() for e in np.eye(7)])


def test_differentiated_argument_is_a_copy():
    @ut.func
    def doubling(p):
        p *= 2
        return p @ p

    @ut.kernel
    def run(p):
        return ut.grad(doubling)(p), p

    assert_allclose(run(P.copy()), [8 * P, P])


@pytest.mark.parametrize("mode", ["jvp", "vjp", "vjp with output"])
def test_either_rule_serves_both_modes_through_helpers(mode):
    """The rule doubles the true derivative, so that it shows."""

    @ut.func
    def scaled(v, s, n):
        return v * s * n

    @ut.func
    def helper(p):
        return scaled(p, p.x, 2) @ D

    if mode == "jvp":
        ut.jvp_of(scaled)(lambda v, s, n, dv, ds, dn: (scaled(v, s, n), 2 * n * (dv * s + v * ds)))
    elif mode == "vjp":
        ut.vjp_of(scaled)(lambda v, s, n, g: (2 * n * s * g, 2 * n * (g @ v), None))
    else:
        ut.vjp_of(scaled, True)(lambda v, s, n, out, g: (2 * n * s * g, 2 * (g @ out) / s, None))

    @ut.kernel
    def inside(p):
        return ut.grad(helper)(p), ut.jvp(helper, (p,), (D,))[1]

    expected = 4 * (P.x * D + [P @ D, 0])
    for gradient, slope in (inside(P), (ut.grad(helper)(P), ut.jvp(helper, (P,), (D,))[1])):
        assert_allclose(gradient, expected)
        assert_allclose(slope, expected @ D)


def test_rule_added_after_the_first_call():
    snap = ut.func(lambda x: ut.round(x))
    slope = ut.kernel(lambda x: ut.grad(snap)(x))
    assert slope(0.3) == 0
    ut.vjp_of(snap)(lambda x, g: (g,))
    assert slope(0.3) == 1


@pytest.mark.parametrize(
    ("attach", "rule", "message"),
    [
        (ut.jvp_of, lambda p, dp: (p, dp), "must take 4 arguments"),
        (ut.jvp_of, lambda p, s, dp, ds: dp, r"must return \(value, tangent\)"),
        (ut.jvp_of, lambda p, s, dp, ds: (s, dp), "value .* must be a vector of 2, not a"),
        (ut.jvp_of, lambda p, s, dp, ds: (p, ds), "tangent .* must be a vector of 2, not a"),
        (ut.vjp_of, lambda p, s, out, g: (g, s), "must take 3 arguments"),
        (ut.vjp_of, lambda p, s, g: g, "must return a tuple of 2"),
        (ut.vjp_of, lambda p, s, g: (g, g), "cotangent 1 .* not a vector of 2"),
        (ut.vjp_of, lambda p, s, g: (g, s > 0), "cotangent 1 .* not a bool"),
    ],
)
def test_malformed_rule_is_blamed(attach, rule, message):
    scaled = ut.func(lambda p, s: p * s)
    attach(scaled)(rule)
    with pytest.raises(ut.CompileError, match=message) as caught:
        ut.grad(lambda s: ut.sum(scaled(P, s)))(2.0)
    assert f"line {rule.__code__.co_firstlineno}\n" in str(caught.value)


@ut.func
def ruled_writer(x):
    x[0] = 1.0


ut.vjp_of(ruled_writer)(lambda x, g: (None,))


@fails("cannot write `x`.*custom rule", X)
def test_ruled_func_writes_an_array(x):
    ruled_writer(x)  # here


@fails("cannot change `x` in place.*custom rule")
def test_ruled_func_writes_a_vector():
    ruled_writer(P * 2)  # here


@fails("cannot be given a function made here")
def test_ruled_func_given_a_closure():
    ruled_writer(lambda: 1)  # here


@fails("argument `k`: it holds an int", 3, error=TypeError)
def test_integer_argument(n):
    return ut.grad(energy, 1)(P, n)  # here


@fails("argument `p` inside a kernel: it is an array", X, error=TypeError)
def test_array_argument(x):
    return ut.grad(energy)(x)  # here


@fails("needs a scalar float result.*`swirl`.*jacobian", error=TypeError)
def test_vector_result():
    return ut.grad(swirl)(P)  # here


@fails("pick from the 1 positional")
def test_argnums_out_of_range():
    return ut.grad(energy, 1)(P)  # here


@fails("names an argument twice")
def test_argnums_repeated():
    return ut.grad(energy, (0, 0))(P)  # here


@fails("must be a pair")
def test_missing_aux():
    return ut.grad(energy, has_aux=True)(P)  # here


@fails("must be tuples")
def test_bare_primal():
    return ut.jvp(energy, P, D)  # here


@fails("a tangent must be a vector of 2")
def test_tangent_shape():
    return ut.jvp(energy, (P,), (1.0,))  # here


@fails("cannot write `x`: it comes from outside", X)
def test_differentiated_function_writes(x):
    def f(t):
        x[0] = t  # here
        return t

    return ut.grad(f)(1.0)


@fails("may share memory with `x`", X)
def test_pullback_after_its_array_changed(x):
    _, pullback = ut.vjp(lambda t: t * x[0], 1.0)
    x[0] = 2.0
    return pullback(1.0)  # here


def test_a_rule_sees_elements_that_its_function_does_not_read():
    @ut.func
    def first(x, slopes):
        return x + slopes[0]

    @ut.func
    def same(x, slopes):
        return x

    def check(f):
        @ut.jvp_of(f)
        def _(x, slopes, dx, _):
            return x, dx * slopes[1]

        @ut.kernel
        def scaled(x, n):
            slopes = ut.zeros(n)
            slopes[1] = 3.0
            return f(x, slopes)

        assert ut.grad(scaled)(2.0, 100) == 3

    check(first)
    check(same)
