"""Which loops are fused. Every case is also run, before and after."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.ir.building import (
    CELL,
    INDICES,
    MATRIX,
    VECTOR,
    assert_same,
    checked,
    copied,
    count,
    fill,
    ir,
    numbers,
    outline,
    require,
    run,
)
from undertow.backends.guards import Specialiser
from undertow.ir.nodes import ZERO, const
from undertow.ir.types import BOOL, F64
from undertow.passes.loops.fuse import fuse_loops, has_temporary
from undertow.passes.simplify import simplify

X, M = numbers(5), numbers(3, 4)


def fused(function, *args):
    after = copied(function)
    assert fuse_loops(after) == (
        count(after, "for", "parallel") < count(function, "for", "parallel")
    )
    assert_same(function, after, *args)
    return after


def parallel(b, extents, body):
    b.parallel(extents, body)


def serial(b, extents, body, outer=()):
    if len(outer) == len(extents):
        return body(outer)
    b.loop(extents[len(outer)], (), lambda k: serial(b, extents, body, (*outer, k)))


@pytest.mark.parametrize("x", [X, M])
@pytest.mark.parametrize(
    ("first", "second"), [(parallel, parallel), (serial, serial), (parallel, serial)]
)
def test_a_temporary_between_two_loops_disappears(first, second, x):
    @ir([VECTOR, MATRIX][x.ndim - 1])
    def f(b, x):
        t = b.alloc(F64, b.dims(x))
        first(b, b.dims(x), lambda i: b.store(t, b("mul", b.load(x, i), 2), i))
        second(b, b.dims(x), lambda i: b.store(x, b("sin", b.load(t, i)), i))

    after = simplify(fused(f, x))
    assert has_temporary(f) and not has_temporary(after)
    assert count(after, "for", "parallel") == (1 if second is parallel else x.ndim)
    assert [count(after, code) for code in ("alloc", "load", "store")] == [0, 1, 1]


def test_loops_over_elements_join_a_loop_over_rows():
    @ir(MATRIX)
    def f(b, x):
        t, sums = b.alloc(F64, b.dims(x)), b.alloc(F64, b.dims(x)[:1])

        def sum_row(i):
            total = b.alloc(F64)
            b.parallel(b.dims(x)[1:], lambda j: b.accumulate(total, b.load(t, [*i, *j])))
            b.store(sums, b.load(total), i)

        b.parallel(b.dims(x), lambda i: b.store(t, b("sin", b.load(x, i)), i))
        b.parallel(b.dims(x)[:1], sum_row)
        b.parallel(b.dims(x), lambda i: b.store(x, b("add", b.load(t, i), b.load(sums, i[:1])), i))

    after = fused(f, M)
    assert [op.code for op in after.body.ops].count("parallel") == 1


def test_fused_reductions_keep_their_results():
    @ir(VECTOR, F64)
    def f(b, x, start):
        def reduce(code):
            return b.loop(b.dim(x, 0), [start], lambda k, s: [b(code, s, b.load(x, [k]))])[0]

        return reduce("add"), reduce("mul"), reduce("max")

    assert outline(fused(f, X, 0.5)) == ["for"]


@pytest.mark.parametrize("loop", [parallel, serial])
@pytest.mark.parametrize("writes_first", [True, False])
@pytest.mark.parametrize(
    "other", [lambda b, k: b("add", k, 1), lambda b, k: b("sub", 3, k), lambda b, k: ZERO]
)
def test_loops_that_meet_at_another_iteration_stay_apart(other, writes_first, loop):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        bodies = [
            lambda i: b.store(x, b("sin", b.load(x, i)), i),
            lambda i: b.store(y, b.load(x, [other(b, *i)]), i),
        ]
        for body in bodies[:: 1 if writes_first else -1]:
            loop(b, [const(4)], body)

    assert len(outline(fused(f, X, 2 * X))) == 2


def test_a_transposed_read_keeps_nests_apart():
    @ir(MATRIX)
    def f(b, m):
        square = [b.dim(m, 0)] * 2
        t = b.alloc(F64, square)
        b.parallel(square, lambda i: b.store(t, b.load(m, i), i))
        b.parallel(square, lambda i: b.store(m, b.load(t, i[::-1]), i))

    assert count(fused(f, M), "parallel") == 2


@pytest.mark.parametrize("is_carried", [True, False])
def test_a_loop_waits_for_a_sum_that_it_uses(is_carried):
    @ir(VECTOR, CELL)
    def f(b, x, cell):
        if is_carried:
            add = lambda k, s: [b("add", s, b.load(x, [k]))]  # noqa: E731
            (total,) = b.loop(b.dim(x, 0), [const(0, F64)], add)
        else:
            serial(b, b.dims(x), lambda i: b.accumulate(cell, b.load(x, i)))
            total = b.load(cell)
        serial(b, b.dims(x), lambda i: b.store(x, b("div", b.load(x, i), total), i))

    assert count(fused(f, X, np.zeros(())), "for") == 2


@pytest.mark.parametrize(("is_in_the_way", "loops"), [(False, 1), (True, 2)])
def test_loops_pass_only_what_does_not_stand_between_them(is_in_the_way, loops):
    @ir(VECTOR, VECTOR, VECTOR)
    def f(b, x, y, z):
        b.copy(y, x)
        b.store(y if is_in_the_way else z, const(9, F64), [ZERO])
        fill(b, x, lambda i: b("sin", b.load(y, i)))

    assert count(fused(f, X, 2 * X, 3 * X), "parallel") == loops


@pytest.mark.parametrize(("length", "loops"), [(5, 1), (3, 2)])
def test_extents_must_be_known_to_be_equal(length, loops):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        fill(b, x, lambda i: b("sin", b.load(x, i)))
        fill(b, y, lambda i: b.load(x, i))

    args = X, np.zeros(length)
    assert count(fused(f, *args), "parallel") == 2
    fuse_loops(after := copied(f), Specialiser(f, args))
    assert count(after, "parallel") == loops
    assert_same(f, after, *args)


@pytest.mark.parametrize("place", ["first", "between", "second"])
def test_a_failure_leaves_the_arrays_as_it_did_before(place):
    @ir(VECTOR, VECTOR, INDICES, BOOL)
    def f(b, x, y, where, ok):
        def copy(target, source, may_fail):
            def body(i):
                if may_fail:
                    checked(b, x, b.load(where, i))
                b.store(target, b("add", b.load(source, i), 1), i)

            serial(b, b.dims(x), body)

        copy(y, x, place == "first")
        if place == "between":
            require(b, ok)
        copy(x, y, place == "second")

    fuse_loops(after := copied(f))
    left = []
    for function in (f, after):
        with pytest.raises((IndexError, ValueError)):
            run(function, *(arrays := np.zeros((2, 5))), np.array([0, 0, 9, 0, 0]), False)
        left.append(arrays)
    assert_array_equal(*left)


def test_loops_that_print_stay_apart():
    @ir(VECTOR)
    def f(b, x):
        for name in "ab":
            b.parallel(b.dims(x), lambda i, name=name: b.emit("print", [b.load(x, i)], attr=name))

    assert not fuse_loops(copied(f))


def test_loops_that_share_no_array_stay_apart():
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        for array in (x, y):
            fill(b, array, lambda i: const(1, F64), over=x)

    assert count(fused(f, X, 2 * X), "parallel") == 2
