"""Which parameters carry a derivative, and which functions are linear in them."""

import pytest

from tests.ir.building import VECTOR, fill, ir
from undertow.autodiff.activity import active_parameters, active_values, dependents
from undertow.autodiff.linearity import is_linear
from undertow.ir.nodes import ZERO, Callee, const
from undertow.ir.types import F64, I64


def elementwise(compute):
    @ir(VECTOR, VECTOR, VECTOR)
    def f(b, x, w, y):
        fill(b, y, lambda i: compute(b, b.load(x, i), b.load(w, i)))

    return f


@pytest.mark.parametrize(
    ("compute", "is_active"),
    [
        (lambda b, x, w: b("mul", x, w), True),
        (lambda b, x, w: b.branch(b("lt", w, 1), lambda: [w], lambda: [x])[0], True),
        (lambda b, x, w: b.loop(const(2), [w, x], lambda k, p, q: [q, p])[0], True),
        (lambda b, x, w: w, False),
        (lambda b, x, w: b("detach", x), False),
        (lambda b, x, w: b("floor", x), False),
        (lambda b, x, w: b.cast(b.cast(x, I64), F64), False),
        (lambda b, x, w: b("select", b("lt", x, 1), w, 0), False),
    ],
)
def test_an_output_is_active_if_it_varies_smoothly_with_the_input(compute, is_active):
    assert active_parameters(elementwise(compute), [0]) == ((0, 2) if is_active else (0,))


def test_a_value_that_reaches_no_output_depends_on_the_input_but_is_not_active():
    f = ir(F64)(lambda b, x: [b("sin", x), b("cos", x)][1:])
    unused, used = (op.result for op in f.body.ops)
    assert dependents(f.body, f.params) == {*f.params, unused, used}
    assert active_values(f.body, f.params) == {*f.params, used}


def test_activity_passes_through_a_separate_call_only_where_data_does():
    @ir(VECTOR, VECTOR, VECTOR, VECTOR)
    def two_copies(b, p, q, r, s):
        b.copy(q, p)
        b.copy(s, r)

    f = ir(*[VECTOR] * 4)(
        lambda b, p, q, r, s: b.call(Callee(two_copies, separate=True), [r, s, p, q])
    )
    assert active_parameters(f, [0]) == (0, 1)


SQUARE = Callee(ir(F64, F64)(lambda b, p, q: b("mul", p, b("mul", q, q))))


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda b, x, w: b("fma", x, b("sin", w), b("neg", x)), True),
        (lambda b, x, w: b("div", x, w), True),
        (lambda b, x, w: b.call(SQUARE, [x, w])[0], True),
        (lambda b, x, w: b.call(SQUARE, [w, x])[0], False),
        (lambda b, x, w: b("mul", x, b("add", x, w)), False),
        (lambda b, x, w: b("div", w, x), False),
        (lambda b, x, w: b("select", b("lt", x, 0), x, w), False),
    ],
)
def test_linearity(compute, expected):
    assert is_linear(elementwise(compute), [0]) == expected


@pytest.mark.parametrize("kind", ["add", "mul", "max"])
def test_only_an_accumulate_that_adds_is_linear(kind):
    f = ir(VECTOR, F64)(lambda b, x, s: b.accumulate(x, s, [ZERO], kind))
    assert is_linear(f, [1]) == (kind == "add")
