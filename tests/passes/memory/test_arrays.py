"""The passes that change whole arrays: shrinking scratch, sinking fills, and keeping versions."""

import numpy as np
import pytest

from tests.ir.building import (
    CELL,
    MATRIX,
    VECTOR,
    assert_same,
    copied,
    count,
    fill,
    find,
    ir,
    numbers,
    outline,
)
from undertow.ir.nodes import ZERO, const
from undertow.ir.types import F64
from undertow.passes.memory.scratch import shrink_scratch
from undertow.passes.memory.sink_fills import sink_fills
from undertow.passes.memory.versions import keep_versions
from undertow.passes.simplify import simplify

X, M = numbers(4), numbers(3, 4)


@pytest.mark.parametrize("written", [None, "source", "clone"])
def test_a_clone_is_its_source_if_neither_changes(written):
    @ir(VECTOR)
    def f(b, x):
        clone = b.clone(x)
        if written:
            b.accumulate(x if written == "source" else clone, const(1, F64), [ZERO])
        return b.load(clone, [ZERO]), b.load(x, [ZERO])

    after = shrink_scratch(f) or f
    assert count(after, "clone") == bool(written)
    assert_same(f, after, X)


@pytest.mark.parametrize("left_out", [0, 1])
def test_an_array_starts_undefined_only_if_it_is_filled_whole(left_out):
    @ir(VECTOR)
    def f(b, x):
        t = b.alloc(F64, b.dims(x))
        b.parallel([b("sub", b.dim(x, 0), left_out)], lambda i: b.store(t, b.load(x, i), i))
        fill(b, x, lambda i: b("sin", b.load(t, i)))

    after = shrink_scratch(f) or f
    assert find(after, "alloc")[0].attr == bool(left_out)
    assert_same(f, after, X)


@pytest.mark.parametrize(("is_read_later", "rank"), [(False, 1), (True, 2)])
def test_rows_become_private_unless_they_outlive_their_iteration(is_read_later, rank):
    @ir(MATRIX)
    def f(b, m):
        t, (rows, columns) = b.alloc(F64, b.dims(m)), b.dims(m)

        def row(i):
            b.loop(columns, (), lambda j: b.accumulate(t, b.load(m, [*i, j]), [*i, b("shr", j, 1)]))
            b.loop(columns, (), lambda j: b.store(m, b.load(t, [*i, j]), [*i, j]))

        b.parallel([rows], row)
        return b.load(t, [ZERO, ZERO]) if is_read_later else None

    after = shrink_scratch(f) or f
    assert len(find(after, "alloc")[0].args) == rank
    assert_same(f, after, M)


def fill_then_add(trips, index):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        fill(b, y, lambda i: const(2, F64))
        b.parallel([trips(b, y)], lambda i: b.accumulate(y, b.load(x, i), index(i)))

    sink_fills(after := copied(f), lambda _: False)
    assert_same(f, after, X, np.full(4, np.nan))
    return simplify(after)


def test_a_fill_sinks_into_a_loop_that_sweeps_the_array():
    after = fill_then_add(lambda b, y: b.dim(y, 0), lambda i: i)
    assert outline(after) == ["parallel"] and after.effects().reads == {0}


def test_a_fill_stays_ahead_of_a_shorter_loop_or_a_scatter():
    assert count(fill_then_add(lambda b, y: const(3), lambda i: i), "parallel") == 2
    assert count(fill_then_add(lambda b, y: b.dim(y, 0), lambda i: [ZERO]), "parallel") == 2


@pytest.mark.parametrize(("is_renewed", "rank"), [(True, 2), (False, 1)])
def test_each_iteration_gets_a_version_unless_it_builds_on_the_last(is_renewed, rank):
    @ir(MATRIX, CELL)
    def f(b, m, total):
        rows, n = b.dims(m)
        v, write = b.alloc(F64, [n]), b.store if is_renewed else b.accumulate

        def products(i):
            b.loop(n, (), lambda j: b.accumulate(total, b("mul", b.load(v, [i]), b.load(v, [j]))))

        def row(c):
            b.loop(n, (), lambda i: write(v, b.load(m, [c, i]), [i]))
            b.loop(n, (), products)

        b.loop(rows, (), row)

    assert keep_versions(f, set()) is f
    after = simplify(keep_versions(f, {op.result for op in find(f, "load")}))
    assert [len(op.args) for op in find(after, "alloc")] == [rank]
    assert_same(f, after, M, np.zeros(()))
