"""What the builder folds, shares and hoists, and what it must not."""

import math

import numpy as np
import pytest

from tests.ir.building import VECTOR, assert_same, copied, count, ir, numbers, outline, run
from undertow.ir.printer import show
from undertow.ir.types import BOOL, F64, I64


def test_equal_operations_are_shared_and_constants_are_folded():
    f = ir(F64, F64)(lambda b, x, y: (b("add", x, y), b("add", y, x), b("mul", 6, 7)))
    assert outline(f) == ["add"]
    assert run(f, 1.0, 2.0) == [3, 3, 42]


@pytest.mark.parametrize("x", [-0.0, math.inf, math.nan, 0.1])
@pytest.mark.parametrize("constant", [0.0, -0.0, 1.0, -1.0, 3.0, 4.0])
def test_folding_keeps_every_float(x, constant):
    references = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    f = ir(F64)(lambda b, x: [b(code, x, constant) for code in references])
    with np.errstate(all="ignore"):
        expected = [repr(reference(x, constant)) for reference in references.values()]
    assert list(map(repr, run(f, x))) == expected


def test_an_invariant_leaves_its_loop_but_not_its_branch():
    @ir(VECTOR, F64, BOOL)
    def f(b, x, s, flag):
        def body(i):
            b.store(x, b("sin", s), i)
            b.branch(flag, lambda: b.store(x, b("exp", s), i))

        b.parallel(b.dims(x), body)

    assert outline(f) == ["sin", "parallel"]


def test_a_copy_is_the_same_function_with_operations_of_its_own():
    @ir(VECTOR, I64)
    def f(b, x, n):
        return b.loop(n, [b.cast(n, F64)], lambda k, s: [b("mul", s, b.load(x, [k]))])

    copy = copied(f)
    assert show(copy, exact=True) == show(f, exact=True)
    assert count(copy, "for") == 1 and set(copy.body.walk()).isdisjoint(f.body.walk())
    assert_same(f, copy, numbers(4), 3)
