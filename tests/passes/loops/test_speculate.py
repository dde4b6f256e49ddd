"""Which conditional gathers leave a loop, and that they stay safe."""

import numpy as np
import pytest

from tests.ir.building import INDICES, VECTOR, assert_same, checked, fill, find, ir, numbers, run
from undertow.ir.nodes import const
from undertow.ir.types import F64
from undertow.passes.loops.speculate import speculate_loads


def neighbours(writes_v=False):
    @ir(VECTOR, INDICES, VECTOR, VECTOR)
    def f(b, v, order, weights, out):
        def total(at):
            i = b.load(order, at)

            def step(k, partial):
                def add():
                    if writes_v:
                        b.store(v, partial, checked(b, v, i))
                    return [b("add", partial, b.load(v, checked(b, v, i)))]

                return b.branch(b("lt", 0.7, b.load(weights, [k])), add, lambda: [partial])

            return b.loop(b.dim(weights, 0), [const(1, F64)], step)[0]

        fill(b, out, total)

    return f


def loads_in_loop(function):
    (loop,) = find(function, "for")
    return [op.args[0].name for op in loop.walk() if op.code == "load"]


def speculated(function):
    """Every question about sizes is answered for arrays of five elements."""
    return speculate_loads(function, lambda p: p.evaluate(lambda _: 5) >= 0)


def test_a_gather_under_a_branch_leaves_the_loop():
    after = speculated(f := neighbours())
    assert loads_in_loop(after) == ["weights"]
    assert_same(f, after, numbers(5), np.array([4, -1, 0, -5, 2]), numbers(5), np.zeros(5))


def test_an_index_out_of_bounds_raises_only_if_the_program_uses_it():
    after, order = speculated(neighbours()), np.array([0, 1, 99, -99, 2])
    run(after, numbers(5), order, np.zeros(5), out := np.zeros(5))
    assert out.tolist() == [1] * 5
    with pytest.raises(IndexError, match="99"):
        run(after, numbers(5), order, np.ones(5), out)


def test_a_load_stays_if_the_loop_writes_its_array_or_that_may_be_empty():
    assert loads_in_loop(speculated(neighbours(writes_v=True))) == ["weights", "v"]
    assert loads_in_loop(speculate_loads(neighbours(), lambda _: False)) == ["weights", "v"]
