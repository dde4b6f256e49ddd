"""The passes that follow single elements: forwarding, merging writes, and registers."""

from itertools import product

import numpy as np
import pytest

from tests.ir.building import VECTOR, assert_same, copied, count, fill, ir, numbers, outline
from undertow.ir.nodes import ONE, ZERO, Callee, const
from undertow.ir.types import BOOL, F64, I64
from undertow.passes.memory.forwarding import forward_values
from undertow.passes.memory.merge_writes import merge_writes
from undertow.passes.memory.registers import use_registers

X = numbers(4)


def test_a_stored_value_is_forwarded_and_its_writes_become_one():
    @ir(VECTOR, I64, F64)
    def f(b, x, i, s):
        b.store(x, s, [i])
        b.store(x, s, [b("add", i, 1)])
        b.accumulate(x, b.load(x, [i]), [i])
        return b.load(x, [i])

    after = forward_values(f)
    assert [count(after, code) for code in ("load", "store", "accumulate")] == [0, 2, 0]
    assert_same(f, after, X, 1, 5.0)


def test_any_sequence_of_accesses_keeps_its_meaning_when_indices_coincide():
    rng = np.random.default_rng(0)

    def body(b, x, i, j):
        values = [const(3, F64)]
        for action in rng.choice(["load", "store", "store", "add", "add", "mul", "max"], 7):
            index = [[i, j, b("add", i, 1), ONE][rng.integers(4)]]
            value = values[rng.integers(len(values))]
            if action == "load":
                values.append(b.load(x, index))
            elif action == "store":
                b.store(x, value, index)
            else:
                b.accumulate(x, value, index, str(action))
        return values

    for _ in range(60):
        after = forward_values(f := ir(VECTOR, I64, I64)(body))
        for i, j in product(range(2), repeat=2):
            assert_same(f, after, X, i, j)


DOUBLE = Callee(ir(VECTOR)(lambda b, x: fill(b, x, lambda i: b("mul", b.load(x, i), 2))))


@pytest.mark.parametrize("is_same", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda b, a: b.call(DOUBLE, [a]),
        lambda b, a: b.loop(b.dim(a, 0), (), lambda k: b.accumulate(a, const(1, F64), [k])),
    ],
)
def test_a_call_or_a_loop_hides_only_the_arrays_that_it_writes(change, is_same):
    @ir(VECTOR, VECTOR, F64)
    def f(b, x, y, s):
        b.store(x, s, [ZERO])
        change(b, x if is_same else y)
        result = b.load(x, [ZERO])
        b.store(x, result, [ZERO])
        return result

    after = forward_values(f)
    assert count(after, "load") == is_same
    assert_same(f, after, X, 2 * X, 5.0)


@pytest.mark.parametrize(
    ("otherwise", "is_merged"),
    [
        (lambda b, x, s: b.store(x, s, [ZERO]), True),
        (lambda b, x, s: b.store(x, s, [ONE]), False),
        (lambda b, x, s: b.accumulate(x, s, [ZERO]), False),
        (lambda b, x, s: b.store(x, s, [ZERO]) or b.store(x, b.load(x, [ZERO]), [ONE]), False),
    ],
)
def test_only_like_writes_that_end_both_arms_are_merged(otherwise, is_merged):
    @ir(VECTOR, F64, BOOL)
    def f(b, x, s, flag):
        b.branch(flag, lambda: b.store(x, b("sin", s), [ZERO]), lambda: otherwise(b, x, s))

    merge_writes(after := copied(f))
    assert outline(after) == ["if", "store"][: 1 + is_merged]
    for flag in (True, False):
        assert_same(f, after, X, 5.0, flag)


def test_a_small_array_is_carried_through_loops_and_branches():
    @ir(VECTOR)
    def f(b, x):
        pair = b.alloc(F64, [const(2)])

        def body(k):
            value = b.load(x, [k])
            b.accumulate(pair, value, [ZERO], "max")
            b.branch(b("lt", value, 0.7), lambda: b.accumulate(pair, b.load(pair, [ZERO]), [ONE]))

        b.loop(b.dim(x, 0), (), body)
        return b.load(pair, [ZERO]), b.load(pair, [ONE])

    after = use_registers(f)
    assert count(after, "alloc", "store", "accumulate") == 0
    assert_same(f, after, X)


@pytest.mark.parametrize(
    ("size", "use"),
    [
        (4, lambda b, t, x: b.loop(const(4), (), lambda k: b.store(t, b.load(x, [k]), [k]))),
        (4, lambda b, t, x: b.parallel(b.dims(x), lambda i: b.accumulate(t, b.load(x, i), [ONE]))),
        (4, lambda b, t, x: b.call(DOUBLE, [t])),
        (1000, lambda b, t, x: None),
    ],
)
def test_an_array_that_is_indexed_shared_passed_or_large_stays_in_memory(size, use):
    @ir(VECTOR)
    def f(b, x):
        use(b, t := b.alloc(F64, [const(size)]), x)
        return b.load(t, [ONE])

    assert use_registers(f) is f
