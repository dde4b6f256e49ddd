"""Which loads and writes leave a loop."""

import numpy as np
import pytest

from tests.ir.building import VECTOR, assert_same, checked, find, ir, numbers, require, run
from undertow.ir.nodes import ONE, ZERO, const
from undertow.ir.types import I64
from undertow.passes.loops.hoist import hoist

X = numbers(5)


def hoisted(function):
    return hoist(function, lambda _: False)


def traffic_in_loop(function):
    (loop,) = find(function, "for")
    return [op.code for op in loop.walk() if op.reads or op.writes]


@pytest.mark.parametrize("kind", ["add", "mul", "min", "max"])
def test_a_fixed_load_and_a_fixed_accumulate_leave_the_loop(kind):
    @ir(VECTOR, VECTOR, VECTOR)
    def f(b, x, w, y):
        def body(k):
            b.accumulate(y, b("mul", b.load(x, [ONE]), b.load(w, [k])), [ZERO], kind)

        b.loop(b.dim(w, 0), (), body)

    after = hoisted(f)
    assert traffic_in_loop(after) == ["load"]
    assert_same(f, after, X, 2 * X, X / 2)


def test_a_fixed_element_that_is_updated_is_carried():
    @ir(VECTOR, I64)
    def f(b, x, n):
        b.loop(n, (), lambda k: b.store(x, b("sin", b.load(x, [ONE])), [ONE]))

    after = hoisted(f)
    assert traffic_in_loop(after) == []
    assert_same(f, after, X, 3)


@pytest.mark.parametrize("is_read_fixed", [True, False])
def test_an_element_that_a_moving_index_may_reach_stays(is_read_fixed):
    @ir(VECTOR)
    def f(b, x):
        def body(k):
            source, target = (ONE, k) if is_read_fixed else (k, ONE)
            b.accumulate(x, b.load(x, [source]), [target])

        b.loop(b.dim(x, 0), (), body)

    after = hoisted(f)
    assert traffic_in_loop(after) == ["load", "accumulate"]
    assert_same(f, after, X)


def test_a_loop_that_never_runs_touches_nothing():
    @ir(VECTOR, VECTOR, I64)
    def f(b, x, y, n):
        b.loop(n, (), lambda k: b.accumulate(y, b.load(x, checked(b, x, const(9))), [ZERO]))

    after = hoisted(f)
    assert traffic_in_loop(after) == []
    run(after, np.zeros(0), np.zeros(0), 0)
    with pytest.raises(IndexError):
        run(after, X, X.copy(), 1)


@pytest.mark.parametrize("is_tested", [True, False])
def test_nothing_moves_ahead_of_the_equality_that_puts_it_in_bounds(is_tested):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        def body(k):
            require(b, b("eq", b.dim(x, 0), 10), "wrong size")
            index = checked(b, x, const(9)) if is_tested else [const(9)]
            b.store(y, b.load(x, index), [k])
            b.store(x, b.load(y, [k]), [const(8)])

        b.loop(b.dim(y, 0), (), body)

    with pytest.raises(ValueError, match="wrong size"):
        run(hoisted(f), X.copy(), X.copy())
