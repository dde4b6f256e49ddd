"""Derivatives of functions of numbers: partials, terms, linearizing, transposing and nesting."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.ir.building import count, differences, find, ir, outline, run
from undertow.autodiff.in_kernel import resolve
from undertow.autodiff.linearize import Mode, linearize
from undertow.autodiff.partials import PARTIALS, PRODUCTS
from undertow.autodiff.terms import summed, times
from undertow.autodiff.transpose import transpose_function
from undertow.autodiff.zero_tests import without_zero_tests
from undertow.errors import DifferentiationError
from undertow.ir.nodes import Callee, Differentiate, const
from undertow.ir.scalar import SCALAR
from undertow.ir.types import F64, I64
from undertow.passes.simplify import simplify

POINT = [0.7, 0.4, 0.9]


def pullback(function):
    """Returns a function from the arguments and a seed to the value and its cotangents."""
    positions = range(len(function.params))
    return transpose_function(
        linearize(function, positions, Mode.REVERSE), len(positions), values=1
    )


def assert_derivatives(function, *point):
    expected = differences(lambda moved: run(function, *moved)[0], point)
    forward = linearize(function, range(len(point)), Mode.FORWARD)
    pushed = [run(forward, *point, *direction)[1] for direction in np.eye(len(point))]
    assert_allclose(pushed, expected, rtol=1e-6, atol=1e-9)
    assert_allclose(run(pullback(function), *point, 1.0)[1:], expected, rtol=1e-6, atol=1e-9)


# These have a derivative that is not the slope of their value in every operand.
SPECIAL = {"graft", "singular", "polygamma"}


@pytest.mark.parametrize("code", sorted({*PARTIALS, *PRODUCTS} - SPECIAL))
def test_each_partial_matches_differences(code):
    def apply(b, x, y, z):
        return b(code, *[x, y, z][: SCALAR[code].arity])

    assert_derivatives(ir(F64, F64, F64)(apply), *POINT)


def test_polygamma_is_differentiated_in_its_argument():
    assert_derivatives(ir(F64)(lambda b, x: b("polygamma", 1, x)), 0.7)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x, y: b("graft", x, b("mul", y, 3)), [2, 0, 3]),
        (lambda b, x, y: b("mul", b("detach", x), y), [10, 0, 2]),
        (lambda b, x, y: b("mul", b("floor", x), y), [10, 0, 2]),
        (lambda b, x, y: b("mul", b.cast(b.cast(x, I64), F64), y), [10, 0, 2]),
        (lambda b, x, y: b("max", x, b("sub", y, 3)), [2, 0.5, 0.5]),
        (lambda b, x, y: b("sqrt", b("sub", x, 2)), [0, 0, 0]),
        (lambda b, x, y: b("abs", b("sub", x, 2)), [0, 0, 0]),
    ],
)
def test_conventions_where_there_is_no_slope(build, expected):
    assert run(pullback(ir(F64, F64)(build)), 2.0, 5.0, 1.0) == expected


def test_an_inactive_operand_gets_no_tangent_code():
    f = ir(F64, F64)(lambda b, x, y: b("add", b("sin", x), b("sin", y)))
    assert count(linearize(f, [0], Mode.FORWARD), "cos") == 1
    assert outline(linearize(f, [], Mode.FORWARD)) == outline(f)


def test_only_the_zero_test_keeps_a_dropped_nan_out_of_the_gradient():
    f = ir(F64)(lambda b, x: b("select", b("lt", 0, x), b("sqrt", x), x))
    assert run(pullback(f), -1.0, 1.0) == [-1, 1]
    assert math.isnan(run(without_zero_tests(pullback(f)), -1.0, 1.0)[1])


def test_a_repeated_factor_gets_one_term():
    f = ir(F64, F64)(lambda b, m, r: b("mul", b("mul", b("mul", m, r), r), r))
    assert count(simplify(linearize(f, [1], Mode.FORWARD)), "add") == 0
    assert_derivatives(f, 0.7, 0.4)


@pytest.mark.parametrize(("constant", "products"), [(2, 1), (3, 2), (1e200, 2)])
def test_a_sum_takes_out_a_common_constant(constant, products):
    f = ir(F64, F64)(lambda b, p, q: summed(b, [b("mul", p, 2), b("mul", q, constant)]))
    assert count(simplify(f), "mul") == products
    assert_allclose(run(f, 0.7, 0.4), 1.4 + 0.4 * constant)


@pytest.mark.parametrize(("constant", "left"), [(2, [6]), (1e200, [1e200, 3])])
def test_only_moderate_constants_are_gathered(constant, left):
    f = ir(F64, F64)(lambda b, t, x: times(b, "mul0", b("mul", t, constant), x, 3))
    assert [op.args[1].value for op in find(simplify(f), "mul")] == left
    assert_allclose(run(f, 0.7, 0.4), 0.7 * constant * 0.4 * 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x, t: b("mul", t, t),
        lambda b, x, t: b("div", x, t),
        lambda b, x, t: b("add", t, 1),
        lambda b, x, t: b("sin", t),
    ],
)
def test_what_is_not_linear_has_no_transpose(build):
    with pytest.raises(DifferentiationError, match="not linear"):
        transpose_function(ir(F64, F64)(build), 1)


def test_transposing_twice_gives_the_function_again():
    @ir(F64, F64, F64)
    def f(b, x, s, t):
        return b("sub", b("mul", s, b("sin", x)), b("div", t, x)), b("neg", s)

    again = transpose_function(transpose_function(f, 1), 1)
    assert_allclose(run(again, *POINT), run(f, *POINT))


FLOOR = ir(F64)(lambda b, x: b("floor", x))
FLOOR_JVP = ir(F64, F64)(lambda b, x, t: (b("floor", x), b("mul", t, b("mul", x, 2))))
FLOOR_VJP = ir(F64, F64, F64)(lambda b, x, y, seed: b("mul", seed, b("mul", y, 3)))


@pytest.mark.parametrize(
    ("rules", "forward", "reverse"),
    [
        ({}, 0, 0),
        ({"jvp": lambda: FLOOR_JVP}, 5, 5),
        ({"vjp": lambda: FLOOR_VJP}, 6, 6),
        ({"jvp": lambda: FLOOR_JVP, "vjp": lambda: FLOOR_VJP}, 5, 6),
    ],
)
def test_each_mode_takes_its_own_rule_or_else_the_other(rules, forward, reverse):
    f = ir(F64)(lambda b, x: b.call(Callee(FLOOR, **rules), [x]))
    assert run(linearize(f, [0], Mode.FORWARD), 2.5, 1.0) == [2, forward]
    assert run(pullback(f), 2.5, 1.0) == [2, reverse]


def derivative(code, function):
    @ir(F64)
    def slope(b, x):
        attr = Differentiate(function, (0,))
        return b.emit(code, [x, const(1, F64)], [F64, F64], attr=attr).results[1]

    return slope


@pytest.mark.parametrize("outer", ["jvp", "vjp"])
@pytest.mark.parametrize("inner", ["jvp", "vjp"])
def test_transforms_in_a_kernel_nest(outer, inner):
    sine = ir(F64)(lambda b, x: b("sin", b("mul", x, 2)))
    after = resolve(derivative(outer, derivative(inner, sine)))
    assert count(after, "jvp", "vjp") == 0 and outline(resolve(sine)) == outline(sine)
    assert_allclose(run(after, 0.7), -4 * math.sin(1.4))
