"""What the analyses know of loops: their nesting, ranges, reductions, effects and cost."""

import pytest

from tests.ir.building import MATRIX, VECTOR, checked, fill, find, ir, require
from undertow.analysis.cost import count_runs
from undertow.analysis.effects import codes_run, is_observable
from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges
from undertow.analysis.reductions import reduction_kind
from undertow.ir.nodes import ZERO, Callee, const
from undertow.ir.types import BOOL, F64


@ir(MATRIX)
def triangle(b, m):
    def row(i):
        def column(j):
            b.store(m, b("sin", b.load(m, [*i, j])), [*i, j])

        b.loop(b("sub", b.dim(m, 0), i[0]), (), column)

    b.parallel([b.dim(m, 0)], row)


def test_the_nest_knows_what_stands_in_which_loop():
    nest, (outer, inner, load) = Nest(triangle.body), find(triangle, "parallel", "for", "load")
    assert nest.loops(load) == [outer, inner]
    assert nest.is_invariant(inner.args[0], inner) and not nest.is_invariant(inner.args[0], outer)
    assert nest.is_inside(load, outer) and not nest.is_inside(outer, inner)


def test_ranges_prove_a_tight_bound_and_nothing_tighter():
    ranges, (outer, inner) = Ranges(Nest(triangle.body)), find(triangle, "parallel", "for")
    n, i, j = (ranges[v] for v in (outer.args[0], *outer.body.params, *inner.body.params))
    assert ranges.nonnegative(n - 1 - (i + j)) and ranges.nonnegative(j)
    assert not ranges.nonnegative(n - 2 - (i + j)) and not ranges.nonnegative(j - 1)


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (lambda b, s, v: b("add", v, s), "add"),
        (lambda b, s, v: b("sub", s, v), "add"),
        (lambda b, s, v: b("fma", v, v, s), "add"),
        (lambda b, s, v: b("mul", s, v), "mul"),
        (lambda b, s, v: b("min", s, v), "min"),
        (lambda b, s, v: b.branch(b("lt", v, 1), lambda: [b("add", s, v)], lambda: [s])[0], "add"),
        (lambda b, s, v: b("sub", v, s), None),
        (lambda b, s, v: b("add", s, s), None),
        (lambda b, s, v: b("fma", s, v, v), None),
        (lambda b, s, v: b("add", b("mul", s, v), v), None),
        (lambda b, s, v: b("select", b("lt", v, 1), b("add", s, v), v), None),
        (lambda b, s, v: v, None),
    ],
)
def test_a_reduction_combines_its_variable_once_on_every_path(step, kind):
    @ir(VECTOR, F64)
    def f(b, x, start):
        return b.loop(b.dim(x, 0), [start], lambda k, s: [step(b, s, b.load(x, [k]))])

    (loop,) = find(f, "for")
    assert reduction_kind(loop, loop.body.params[1]) == kind


CHECKS = ir(BOOL)(lambda b, ok: require(b, ok))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x, ok: b.store(x, const(1, F64), [ZERO]), True),
        (lambda b, x, ok: b.store(b.clone(x), const(1, F64), [ZERO]), False),
        (lambda b, x, ok: b.load(x, [ZERO]), False),
        (lambda b, x, ok: checked(b, x, ZERO), True),
        (lambda b, x, ok: b.emit("print", [ok], attr="{}"), True),
        (lambda b, x, ok: b.call(Callee(CHECKS), [ok]), True),
        (lambda b, x, ok: b.call(Callee(CHECKS, is_replay=True), [ok]), False),
    ],
)
def test_failures_prints_and_writes_to_parameters_are_observable(build, expected):
    @ir(VECTOR, BOOL)
    def f(b, x, ok):
        build(b, x, ok)

    assert is_observable(f.body.ops[-1]) == expected


def test_counts_reach_into_callees():
    sines = ir(MATRIX)(lambda b, m: fill(b, m, lambda i: b("sin", b.load(m, i))))

    @ir(VECTOR, MATRIX)
    def f(b, x, m):
        b.loop(b.dim(x, 0), (), lambda k: b.call(Callee(sines, separate=True), [m]))

    assert "sin" in codes_run(f) and "cos" not in codes_run(f)
    assert count_runs(f, "sin")([(7,), (3, 5)].__getitem__) == 7 * 3 * 5
