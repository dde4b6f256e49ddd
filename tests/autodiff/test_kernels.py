"""Derivatives of kernels that write arrays, against differences, and what they save to get them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.ir.building import (
    INDICES,
    MATRIX,
    VECTOR,
    checked,
    count,
    differences,
    fill,
    find,
    ir,
    numbers,
    outcome,
    require,
    run,
)
from undertow.autodiff import kernels
from undertow.autodiff.linearize import Mode, linearize
from undertow.autodiff.nonlinear_accumulates import expand_nonlinear_accumulates
from undertow.autodiff.replay import replay
from undertow.backends import cpu
from undertow.backends.interface import Target, View
from undertow.ir.nodes import ONE, TRUE, ZERO, Callee, Value, const
from undertow.ir.types import BOOL, F64, I64

X, Y = numbers(5), numbers(5, seed=1)


def assert_derivatives(function, *args):
    """Checks both modes with respect to every float array, and returns the reverse kernel."""
    floats = [k for k, param in enumerate(function.params) if param.dtype.is_float]
    weights, tangents = (
        [numbers(*args[k].shape, seed=seed + k) for k in floats] for seed in (10, 20)
    )

    def loss(k, moved):
        after = outcome(function, *args[:k], moved, *args[k + 1 :])
        return sum(np.vdot(after[n], weight) for n, weight in zip(floats, weights, strict=True))

    expected = [differences(lambda moved, k=k: loss(k, moved), args[k]) for k in floats]
    backward = kernels.reverse(function, frozenset(floats)).function
    assert all(k >= len(args) for k in backward.effects().writes)
    for found, slopes in zip(
        outcome(backward, *args, *weights)[len(args) :], expected, strict=True
    ):
        assert_allclose(found, slopes, rtol=1e-6, atol=1e-8)
    pushed = outcome(kernels.forward(function, frozenset(floats)).function, *args, *tangents)
    assert_allclose(
        sum(map(np.vdot, pushed[len(args) :], weights)), sum(map(np.vdot, expected, tangents)), 1e-6
    )
    return backward


@ir(VECTOR, VECTOR)
def stencil(b, x, y):
    def body(i):
        left, middle, right = (b.load(x, [b("add", i[0], k)]) for k in range(3))
        b.store(y, b("sin", b("add", b("mul", left, right), middle)), [b("add", i[0], 1)])

    b.parallel([b("sub", b.dim(x, 0), 2)], body)


@ir(VECTOR, VECTOR)
def in_place(b, x, y):
    fill(b, x, lambda i: b("mul", b.load(x, i), b.load(y, i)))
    fill(b, y, lambda i: b("mul", b.load(x, i), b.load(y, i)))


@ir(VECTOR, VECTOR)
def running_sum(b, x, y):
    def step(k, total):
        b.store(y, total := b("add", total, b.load(x, [k])), [k])
        return [total]

    b.loop(b.dim(x, 0), [const(0, F64)], step)


@ir(VECTOR, VECTOR)
def recurrence(b, x, y):
    def step(k, s):
        return [b("sin", b("mul", s, b.load(x, [k])))]

    b.store(y, *b.loop(b.dim(x, 0), [b.load(y, [ONE])], step), [ZERO])


@ir(VECTOR, VECTOR)
def triangle(b, x, y):
    def step(i, j):
        b.store(y, b("sin", b("mul", b.load(y, [j]), b.load(x, [i]))), [j])

    b.loop(b.dim(x, 0), (), lambda i: b.loop(i, (), lambda j: step(i, j)))


@ir(VECTOR, VECTOR)
def until_large(b, x, y):
    def grown(i):
        with b.block([Value(I64), Value(F64)], is_loop=True) as body:
            s = b("fma", body.params[1], body.params[1], b.load(x, i))
            body.yields = b("lt", s, 3), s
        return b.emit("while", [TRUE, b.load(y, i)], [I64, F64], [body]).results[1]

    fill(b, y, grown)


@ir(VECTOR, VECTOR)
def branches(b, x, y):
    def step(k):
        value = b.load(x, [k])
        scale = lambda: b.store(y, b("mul", b.load(y, [ZERO]), value), [ZERO])  # noqa: E731
        b.branch(b("lt", value, 0.6), scale, lambda: b.store(x, b.load(y, [ZERO]), [k]))

    b.loop(b.dim(x, 0), (), step)


@ir(VECTOR, VECTOR)
def time_steps(b, x, y):
    def step(k):
        old = b.clone(y)
        fill(b, y, lambda i: b("mul", b.load(old, [ONE]), b("sin", b.load(old, i))))
        b.copy(x, old)

    b.loop(const(3), (), step)


@pytest.mark.parametrize(
    "kernel",
    [stencil, in_place, running_sum, recurrence, triangle, until_large, branches, time_steps],
    ids=lambda f: f.name,
)
def test_first_and_second_derivatives(kernel):
    backward = assert_derivatives(kernel, X, Y)
    assert_derivatives(backward, X, Y, numbers(5, seed=2), numbers(5, seed=3))


def reverse_of(function, *active):
    return kernels.reverse(function, frozenset(active)).function


@pytest.mark.parametrize(("kernel", "tapes"), [(stencil, 0), (running_sum, 0), (recurrence, 1)])
def test_only_a_value_that_cannot_be_recomputed_is_taped(kernel, tapes):
    assert count(reverse_of(kernel, 0), "tape", "clone", "alloc") == tapes


def test_the_adjoint_of_a_linear_kernel_reads_none_of_its_arrays():
    assert reverse_of(running_sum, 0).effects().reads == {2, 3}


@ir(VECTOR, INDICES, VECTOR)
def gather(b, x, where, y):
    fill(b, y, lambda i: b("sin", b.load(x, checked(b, x, b.load(where, i)))))


def test_the_adjoint_of_a_gather_adds_up_repeated_indices():
    assert_derivatives(gather, X, np.array([1, 1, -1, 4, 0]), Y)


@pytest.mark.parametrize("is_stencil", [True, False])
def test_the_adjoint_of_a_stencil_has_no_atomics_where_that_of_a_gather_has(is_stencil):
    @ir(VECTOR, INDICES, VECTOR)
    def f(b, x, where, y):
        def body(i):
            other = b("add", i[0], 1) if is_stencil else b.load(where, i)
            value = b("mul", b.load(x, i), b.load(x, [other]))
            for _ in range(8):  # With this much work, threads pay even if they need atomics.
                value = b("sin", value)
            b.store(y, value, i)

        b.parallel(b.dims(y), body)

    # The adjoint of `x` is too long for each thread to have a copy of it.
    args = [View(0, (2**power,), (1,)) for power in (30, 22, 22, 30, 22)]
    text = cpu.load(reverse_of(f, 0), Target(("dense",) * 5)).text("llvm", args, 8)
    assert ("atomicrmw" in text or "cmpxchg" in text) != is_stencil


def scatter(kind):
    @ir(VECTOR, INDICES, VECTOR)
    def f(b, x, where, y):
        b.parallel(b.dims(x), lambda i: b.accumulate(y, b.load(x, i), [b.load(where, i)], kind))

    return f


def scatter_in_order(kind):
    @ir(VECTOR, INDICES, VECTOR)
    def f(b, x, where, y):
        b.loop(
            b.dim(x, 0), (), lambda k: b.accumulate(y, b.load(x, [k]), [b.load(where, [k])], kind)
        )

    return f


BINS = np.array([0, 1, 0, 0, 1])


@pytest.mark.parametrize("kind", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("make", [scatter, scatter_in_order])
def test_each_kind_of_accumulate(make, kind):
    assert_derivatives(make(kind), X, BINS, Y[:2])


@pytest.mark.parametrize("make", [scatter, scatter_in_order])
def test_ties_share_equally_and_a_product_may_hold_a_zero(make):
    def adjoints(kind, x, y):
        backward = reverse_of(make(kind), 0, 2)
        found = outcome(backward, np.array(x), BINS, np.array(y), np.zeros(5), np.ones(2))
        return np.concatenate(found[3:])

    tied = adjoints("max", [2.0, 1.0, 2.0, 0.0, 1.0], [2.0, 0.0])
    assert_allclose(tied, [1 / 3, 1 / 2, 1 / 3, 0, 1 / 2, 1 / 3, 0])
    assert_allclose(adjoints("mul", [0.0, 0.0, 2.0, 3.0, 0.0], [5.0, 7.0]), [30, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(("kind", "stays_parallel"), [("max", True), ("mul", False)])
def test_only_active_nonlinear_accumulates_are_expanded(kind, stays_parallel):
    f, plain = scatter(kind), scatter("add")
    assert expand_nonlinear_accumulates(f, set()) is f
    assert expand_nonlinear_accumulates(plain, set(plain.params)) is plain
    after = expand_nonlinear_accumulates(f, set(f.params))
    assert (count(after, "for") == 0) == stays_parallel
    assert_allclose(outcome(after, X, BINS, Y[:2])[2], outcome(f, X, BINS, Y[:2])[2])


def test_a_loop_is_made_serial_only_if_it_uses_the_result_of_an_atomic():
    @ir(VECTOR, INDICES)
    def tickets(b, x, counter):
        def body(i):
            b.store(
                x,
                const(1, F64),
                b.emit("accumulate", [counter, ONE, ZERO], [I64], attr="add").results,
            )

        b.parallel(b.dims(x), body)

    assert count(kernels.with_serial_atomics(tickets), "parallel") == 0
    assert kernels.with_serial_atomics(stencil) is stencil


@ir(VECTOR, BOOL)
def noisy(b, x, ok):
    b.emit("print", [ok], attr="{}")
    require(b, ok)
    fill(b, x, lambda i: b("mul", b.load(x, i), 2))
    return b.load(x, [ZERO])


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("callee", [None, Callee(noisy), Callee(noisy, separate=True)])
def test_a_replay_computes_the_same_without_being_noticed(callee, is_copied, capsys):
    f = ir(VECTOR, BOOL)(lambda b, x, ok: b.call(callee, [x, ok])) if callee else noisy
    x, _, result = outcome(replay(f, f.params[:is_copied]), X, False)
    assert result == 2 * X[0] and not capsys.readouterr().out
    assert_array_equal(x, X if is_copied else 2 * X)


def calls_of(callee):
    @ir(VECTOR, VECTOR)
    def f(b, x, y):
        b.call(callee, [x, y])
        b.loop(const(2), (), lambda k: b.call(callee, [y, x]) or b.call(callee, [x, y]))

    return f


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize("kernel", [stencil, in_place, recurrence], ids=lambda f: f.name)
def test_a_call_that_writes_arrays(kernel, separate):
    backward = assert_derivatives(calls_of(Callee(kernel, separate=separate)), X, Y)
    assert count(backward, "linear_call") == 0
    assert (count(backward, "call") > 0) == separate
    assert_derivatives(backward, X, Y, numbers(5, seed=2), numbers(5, seed=3))


def test_the_rule_of_a_call_sees_the_arrays_as_they_were_before_it():
    square = ir(VECTOR)(lambda b, x: fill(b, x, lambda i: b("mul", b.load(x, i), b.load(x, i))))

    @ir(VECTOR, VECTOR)
    def square_vjp(b, x, x_adj):
        fill(b, x_adj, lambda i: b("mul", b.load(x_adj, i), b("mul", b.load(x, i), 2)))

    callee = Callee(square, vjp=lambda: square_vjp)
    f = ir(VECTOR)(lambda b, x: b.call(callee, [x]) or b.call(callee, [x]))
    assert_derivatives(f, X)
    linear = linearize(f, [0], Mode.REVERSE)
    first, call, *_ = find(linear, "linear_call", "call")
    assert (first.code, call.code) == ("linear_call", "call")
    assert (set(first.reads), first.writes) == (set(linear.params), [linear.params[1]])


@ir(MATRIX, I64)
def advance(b, u, t):
    def body(i):
        b.store(u, b("sin", b.load(u, [t, *i])), [b("add", t, 1), *i])

    b.parallel([b.dim(u, 1)], body)


@pytest.mark.parametrize(("rows", "is_saved"), [((0, 1, 2), False), ((0, 1, 0, 1), True)])
def test_an_array_is_saved_only_for_a_call_whose_rows_change_later(rows, is_saved):
    @ir(MATRIX)
    def f(b, u):
        for row in rows:
            b.call(Callee(advance, separate=True), [u, const(row)])

    backward = assert_derivatives(f, numbers(4, 2))
    assert (count(backward, "clone") > 1) == is_saved


def test_a_shadow_is_given_only_to_arrays_that_active_data_reaches():
    assert kernels.activity(stencil, frozenset({0})) == (0, 1)
    assert kernels.reverse(stencil, frozenset({1})).shadows == (1,)
    run(reverse_of(stencil, 1), X, Y, y_adj := np.ones(5))
    assert_array_equal(y_adj, [1, 0, 0, 0, 1])
