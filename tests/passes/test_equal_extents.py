"""A check that two extents are equal becomes a fact, but only for what runs after it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.ir.building import (
    VECTOR,
    assert_same,
    copied,
    count,
    fill,
    find,
    ir,
    numbers,
    outline,
    require,
    run,
)
from undertow.ir.nodes import const
from undertow.ir.types import BOOL, F64
from undertow.passes.equal_extents import unify_extents

X = numbers(4)


def require_equal(b, x, y, message="the shapes differ"):
    require(b, b("eq", b.dim(x, 0), b.dim(y, 0)), message)


def test_the_check_moves_ahead_of_a_temporary_and_both_loops_share_an_extent():
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        b.copy(t := b.alloc(F64, b.dims(x)), x)
        require_equal(b, x, y)
        require_equal(b, y, x)
        fill(b, y, lambda i: b.load(t, i))

    after = unify_extents(copied(f))
    first, second = find(after, "parallel")
    assert outline(after) == ["eq", "check", "alloc", "parallel", "parallel"]
    assert first.args == second.args
    assert_same(f, after, X, 2 * X)
    with pytest.raises(ValueError, match="shapes differ"):
        run(after, X, np.zeros(3))


def test_the_check_stays_behind_a_write_to_a_parameter_and_behind_another_check():
    @ir(VECTOR, VECTOR, BOOL)
    def f(b, x, y, ok):
        fill(b, x, lambda i: const(7, F64))
        require(b, ok, "the first check")
        require_equal(b, x, y)

    for ok, message in [(False, "the first check"), (True, "shapes differ")]:
        with pytest.raises(ValueError, match=message):
            run(unify_extents(copied(f)), x := np.zeros(4), np.zeros(3), ok)
        assert_array_equal(x, 7)


@pytest.mark.parametrize("region", ["branch", "loop"])
def test_a_fact_ends_with_the_block_of_its_check(region):
    @ir(VECTOR, VECTOR, VECTOR)
    def f(b, x, y, empty):
        trips = b.dim(empty, 0)
        extents = b.dim(x, 0), b.dim(y, 0)
        if region == "branch":
            b.branch(b("lt", 0, trips), lambda: require_equal(b, x, y))
        else:
            b.loop(trips, (), lambda k: require_equal(b, x, y))
        return extents

    assert run(unify_extents(copied(f)), X, np.zeros(3), np.zeros(0)) == [4, 3]


def test_other_checks_teach_nothing():
    @ir(VECTOR, VECTOR, F64, F64)
    def f(b, x, y, p, q):
        require(b, b("le", b.dim(x, 0), b.dim(y, 0)))
        require(b, b("eq", p, q))  # Equal floats may still differ, as 0.0 and -0.0 do.

    assert unify_extents(f) is f and count(f, "check") == 2
