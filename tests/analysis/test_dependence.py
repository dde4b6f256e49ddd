"""Which uses of an array meet, compared with a listing of the elements that they touch."""

from itertools import product

import pytest

from tests.ir.building import MATRIX, VECTOR, checked, fill, find, ir
from undertow.analysis.coverage import is_covered
from undertow.analysis.dependence import Dependence
from undertow.analysis.independence import is_independent
from undertow.analysis.liveness import liveness
from undertow.analysis.touches import touches
from undertow.ir.attributes import Loop
from undertow.ir.nodes import ONE, ZERO, Callee, const
from undertow.ir.types import F64, I64

TRIPS = 6
LINES = list(product([0, 1, 2], [0, 1, 2]))  # Each is the slope and the offset of an index.


def load_then_store(read, written, reverse=False):
    @ir(VECTOR)
    def f(b, x):
        def body(k):
            source, target = (b("add", b("mul", k, m), c) for m, c in (read, written))
            b.store(x, b.load(x, [source]), [target])

        b.loop(const(TRIPS), (), body, Loop(reverse=reverse))

    return f, Dependence(f.body), *find(f, "for", "load", "store")


@pytest.mark.parametrize("reverse", [False, True])
def test_no_meeting_is_missed_and_equal_slopes_are_exact(reverse):
    for read, written in product(LINES, LINES):
        f, dependence, loop, load, store = load_then_store(read, written, reverse)
        order = range(TRIPS)[:: -1 if reverse else 1]
        meetings = [
            (early, late)
            for (early, i), (late, j) in product(enumerate(order), repeat=2)
            if read[0] * i + read[1] == written[0] * j + written[1]
        ]
        x = f.params[0]
        for answer, truth in [
            (dependence.collide(load, store, loop), any(i != j for i, j in meetings)),
            (dependence.is_overwritten(load, x), any(i <= j for i, j in meetings)),
            (dependence.may_precede(store, load, x), any(j < i for i, j in meetings)),
        ]:
            assert answer == truth if read[0] == written[0] else answer >= truth, (read, written)


@pytest.mark.parametrize(
    ("read", "written", "expected"),
    [
        ((1, 0), (1, 0), True),
        ((2, 1), (2, 0), True),
        ((1, 0), (1, 1), False),
        ((0, 0), (0, 1), False),
    ],
)
def test_a_loop_is_independent_if_its_iterations_never_meet(read, written, expected):
    _, dependence, loop, _, _ = load_then_store(read, written)
    assert is_independent(dependence, loop) == expected


@pytest.mark.parametrize(("shift", "expected"), [(0, True), (1, False)])
def test_a_fill_covers_only_the_elements_that_it_sweeps(shift, expected):
    @ir(VECTOR, VECTOR)
    def f(b, x, t):
        fill(b, t, lambda i: const(1, F64), over=x)
        fill(b, x, lambda i: b.load(t, [b("add", i[0], shift)]))

    assert is_covered(Dependence(f.body).ranges, *find(f, "load")) == expected


@pytest.mark.parametrize("missing", [None, "interior", "top", "bottom", "left", "right"])
def test_an_interior_and_all_of_its_borders_cover_a_grid(missing):
    @ir(MATRIX, MATRIX)
    def f(b, x, t):
        (n, m), one = b.dims(x), const(1, F64)
        rows, columns = b("sub", n, 2), b("sub", m, 2)
        parts = {
            "interior": ([rows, columns], lambda i, j: [b("add", i, 1), b("add", j, 1)]),
            "top": ([m], lambda j: [const(0), j]),
            "bottom": ([m], lambda j: [b("sub", n, 1), j]),
            "left": ([rows], lambda i: [b("add", i, 1), const(0)]),
            "right": ([rows], lambda i: [b("add", i, 1), b("sub", m, 1)]),
        }
        for counts, place in (part for name, part in parts.items() if name != missing):
            b.parallel(counts, lambda i, place=place: b.store(t, one, place(*i)))
        fill(b, x, lambda i: b.load(t, i))

    assert is_covered(Dependence(f.body).ranges, *find(f, "load")) == (missing is None)


@ir(MATRIX, I64)
def advance(b, u, t):
    def body(i):
        b.store(u, b.load(u, [t, *i]), [b("add", t, 1), *i])

    b.parallel([b.dim(u, 1)], body)


def two_calls(first, second):
    @ir(MATRIX)
    def f(b, u):
        for row in (first, second):
            b.call(Callee(advance, separate=True), [u, const(row)])

    return Dependence(f.body), find(f, "call")[0], f.params[0]


def test_a_call_touches_the_rows_that_its_operands_name():
    dependence, call, u = two_calls(3, 4)
    found = touches(dependence.ranges, call, u)
    assert [(t.axes[0].constant, t.axes[1], t.reads, t.writes) for t in found] == [
        (3, None, True, False),
        (4, None, False, True),
    ]


@pytest.mark.parametrize(("second", "expected"), [(4, False), (3, False), (2, True), (-3, True)])
def test_a_later_call_overwrites_a_row_that_it_may_reach(second, expected):
    dependence, call, u = two_calls(3, second)
    assert dependence.is_overwritten(call, u) == expected


def test_liveness_follows_only_the_stores_that_reach_a_load():
    @ir(VECTOR, F64)
    def f(b, x, s):
        b.store(x, b("sin", s), [ZERO])
        b.store(x, b("cos", s), [ONE])
        b.store(x, b("exp", s), checked(b, x, b.cast(s, I64)))
        result = b.load(x, [ZERO])
        b.store(x, b("tan", s), [ZERO])
        return result

    live = liveness(Dependence(f.body), f.body.yields)
    assert [op.code for op in find(f, "sin", "cos", "exp", "tan") if op in live] == ["sin", "exp"]
