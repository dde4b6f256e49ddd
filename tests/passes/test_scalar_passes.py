"""The passes that work on single operations: what each changes, and what it leaves alone."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.ir.building import (
    MATRIX,
    VECTOR,
    assert_same,
    checked,
    copied,
    count,
    fill,
    find,
    ir,
    numbers,
    outcome,
    outline,
    require,
    run,
)
from undertow.errors import Location
from undertow.ir.attributes import Loop
from undertow.ir.nodes import TRUE, ZERO, Block, Value, const
from undertow.ir.types import BOOL, F16, F64, I64
from undertow.passes import relocate as relocating
from undertow.passes.assume_zero_or_dead import assume
from undertow.passes.bounds import remove_bounds_checks
from undertow.passes.contract_fma import contract_fma
from undertow.passes.dead_code import remove_dead_code
from undertow.passes.serialise import serialise, serialise_nested
from undertow.passes.simplify import simplify

X = numbers(5)


def test_dead_values_variables_and_scratch_are_removed():
    @ir(VECTOR, F64)
    def f(b, x, s):
        fill(b, b.clone(x), lambda i: b("exp", s))

        def step(k, wanted, unwanted):
            return b("add", wanted, b.load(x, [k])), b("sin", unwanted)

        return b.loop(b.dim(x, 0), [s, s], step)[0]

    remove_dead_code((after := copied(f)).body)
    assert outline(after) == ["for"] and count(after, "sin", "exp") == 0
    assert_same(f, after, X, 2.0)


def test_what_may_fail_print_or_never_end_is_not_dead():
    @ir(VECTOR, I64, BOOL)
    def f(b, x, k, go):
        checked(b, x, k)
        require(b, go)
        b.emit("print", [k], attr="{}")
        b.emit("while", [go], [I64], [Block((Value(I64),), [], (TRUE,))])

    assert outline(simplify(f)) == ["index", "check", "print", "while"]


def test_simplifying_repeats_until_a_chain_of_copies_is_gone():
    f = ir(VECTOR)(lambda b, x: b.load(b.clone(b.clone(b.clone(x))), [ZERO]))
    assert outline(simplify(f)) == ["load"]
    assert count(f, "clone") == 3


def shifted_copy(shift):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        def body(i):
            b.store(y, b.load(x, checked(b, x, b("add", i[0], shift))), checked(b, y, i[0]))

        b.parallel(b.dims(x), body)

    return f


@pytest.mark.parametrize(("shift", "left"), [(0, 1), (1, 2), (-1, 2)])
def test_only_an_index_that_is_proved_in_bounds_loses_its_test(shift, left):
    after = remove_bounds_checks(shifted_copy(shift), lambda _: False)
    assert count(after, "index") == left
    with pytest.raises(IndexError):
        run(after, X, np.zeros(4))
    if shift <= 0:
        assert_allclose(outcome(after, X, np.zeros(5))[1], np.roll(X, -shift))


@pytest.mark.parametrize(("comparison", "left"), [("lt", 0), ("le", 1)])
def test_a_branch_may_prove_an_index_in_bounds(comparison, left):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        def body(i):
            inside = b(comparison, i[0], b.dim(y, 0))
            b.branch(inside, lambda: b.store(y, b.load(x, i), checked(b, y, i[0])))

        b.parallel(b.dims(x), body)

    assert count(remove_bounds_checks(f, lambda _: False), "index") == left


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, p, z: b("add", p, z), 0.5 * 3 + 7),
        (lambda b, p, z: b("sub", p, z), 0.5 * 3 - 7),
        (lambda b, p, z: b("sub", z, p), 7 - 0.5 * 3),
    ],
)
def test_a_product_with_one_use_is_contracted(build, expected):
    after = contract_fma(ir(F64, F64, F64)(lambda b, x, y, z: build(b, b("mul", x, y), z)))
    assert (count(after, "fma"), count(after, "mul")) == (1, 0)
    assert run(after, 0.5, 3.0, 7.0) == [expected]


def test_a_shared_product_keeps_its_rounding_even_after_its_other_use_is_gone():
    f = ir(F64, F64)(lambda b, x, y: (b("add", b("mul", x, y), y), b("mul", x, y)))
    once = contract_fma(f)
    once.body.yields = once.body.yields[:1]
    assert count(contract_fma(once), "fma") == 0


@pytest.mark.parametrize("dtype", [F16, I64])
def test_halves_and_integers_are_not_contracted(dtype):
    assert count(contract_fma(ir(dtype)(lambda b, x: b("add", b("mul", x, x), x))), "fma") == 0


@ir(MATRIX, VECTOR)
def nested(b, m, x):
    b.parallel(
        b.dims(x), lambda i: b.parallel(b.dims(m), lambda j: b.accumulate(x, b.load(m, j), i))
    )


def test_only_the_chosen_parallel_loops_become_serial():
    after = serialise_nested(nested)
    assert [op.code for op in find(after, "parallel", "for")] == ["parallel", "for", "for"]
    assert_same(nested, after, numbers(2, 3), X)
    assert serialise_nested(after) is after
    assert serialise(nested, lambda loop: False, Loop()) is nested


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_a_kernel_of_the_library_is_relocated(is_ours):
    own, site = Location(relocating.__file__ if is_ours else "model.py", 3), Location("main.py", 9)

    @ir(F64)
    def f(b, s):
        b.loc = own
        return b("sin", s)

    assert relocating.relocate(f, site).body.ops[0].loc == (site if is_ours else own)
    assert f.body.ops[0].loc == own


@ir(VECTOR, VECTOR, VECTOR)
def move(b, x, total, spent):
    def body(i):
        b.accumulate(total, b("add", b.load(x, i), b.load(spent, i)), i)
        b.store(spent, const(0, F64), i)

    b.parallel(b.dims(x), body)


def test_a_zeroed_array_is_cleared_and_a_discarded_one_is_not_written():
    after = assume(move, frozenset({1}), frozenset({2}))
    assert after.effects().writes == {1} and count(after, "clone", "alloc") == 0
    assert_allclose(outcome(after, X, np.full(5, math.nan), 2 * X)[1], 3 * X)


def test_assuming_nothing_changes_nothing():
    assert_same(move, assume(move, frozenset(), frozenset()), X, 2 * X, 3 * X)
