"""Which calls are inlined, and that either choice gives the same result."""

import pytest

from tests.ir.building import VECTOR, assert_same, copied, count, fill, find, ir, numbers
from undertow.errors import Location
from undertow.ir.nodes import MOST_INLINED, ZERO, Callee
from undertow.ir.types import F64, I64
from undertow.passes.inline import choose_calls, inline, map_separate_callees

X, OFTEN = numbers(4), MOST_INLINED + 1


@ir(VECTOR, VECTOR)
def sines(b, x, y):
    b.loc = Location("callee.py", 2)
    fill(b, y, lambda i: b("sin", b.load(x, i)))


@ir(VECTOR, VECTOR)
def without_loops(b, x, y):
    b.store(y, b.load(x, [ZERO]), [ZERO])


@ir(VECTOR, VECTOR)
def draws_tickets(b, x, y):
    counter = b.alloc(I64)

    def body(i):
        ticket = b.emit("accumulate", [counter, b("add", 0, 1)], [I64], attr="add").result
        b.store(y, b.load(x, i), [ticket])

    b.parallel(b.dims(x), body)


def caller(callee, places):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        for place in range(places):
            b.loc = Location("caller.py", place + 1)
            b.call(callee, [x, y][:: (-1) ** place])

    return f


@pytest.mark.parametrize(
    ("callee", "places", "calls"),
    [
        (Callee(sines, separate=True), OFTEN, OFTEN),
        (Callee(sines, separate=True), MOST_INLINED, 0),
        (Callee(sines), OFTEN, 0),
        (Callee(sines, vjp=lambda: None), 1, 1),  # Inlining would lose its rule.
        (Callee(without_loops, separate=True), OFTEN, 0),
        (Callee(draws_tickets, separate=True), OFTEN, 0),
    ],
)
def test_a_call_stays_only_where_that_pays(callee, places, calls):
    f = caller(callee, places)
    after = choose_calls(f)
    assert count(after, "call") == calls
    assert_same(f, after, X, 2 * X)


def test_a_call_inside_a_parallel_loop_is_inlined():
    callee = Callee(sines, separate=True)

    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        def body(i):
            b.call(callee, [x, row := b.alloc(F64, b.dims(x))])
            b.store(y, b.load(row, i), i)

        for _ in range(OFTEN):
            b.call(callee, [y, x])
        b.parallel(b.dims(x), body)

    after = choose_calls(f)
    assert find(after, "call") == [op for op in after.body.ops if op.code == "call"] != []
    assert_same(f, after, X, 2 * X)


def test_inlining_reaches_nested_calls_and_keeps_the_chain_of_lines():
    f = caller(Callee(caller(Callee(sines, separate=True), 1), separate=True), 2)
    assert inline(f, lambda op: False) is f
    after = inline(f, lambda op: True)
    loc = find(after, "sin")[1].loc
    assert (loc.file, loc.caller.line, loc.caller.caller.line) == ("callee.py", 1, 2)
    assert_same(f, after, X, 2 * X)


def test_a_shared_callee_is_changed_once():
    f, changed = caller(Callee(sines, separate=True), OFTEN), []
    after = map_separate_callees(copied(f), lambda g: changed.append(g) or without_loops)
    assert changed == [sines]
    assert {op.attr.function for op in find(after, "call")} == {without_loops}
    assert {op.attr.function for op in find(f, "call")} == {sines}
