"""The passes that use the value of an extent."""

import numpy as np
import pytest

from tests.ir.building import MATRIX, assert_same, fill, find, ir, numbers
from undertow.backends.guards import Specialiser
from undertow.ir.nodes import ONE, ZERO, const
from undertow.passes.loops.short_axes import unroll_short_axes
from undertow.passes.loops.specialise_extents import short_extents, specialise_extents


@ir(MATRIX)
def sines(b, m):
    fill(b, m, lambda i: b("sin", b.load(m, i)))


@pytest.mark.parametrize(
    ("shape", "pinned"),
    [((100_000, 3), [3]), ((100, 3), []), ((1000, 1000), []), ((3, 100_000), [])],
)
def test_only_a_short_inner_extent_of_a_long_launch_is_pinned(shape, pinned):
    facts = Specialiser(sines, [np.broadcast_to(0.0, shape)], exact_extents=True)
    assert list(short_extents(sines, facts, facts.exactly).values()) == pinned


def test_a_pinned_extent_is_a_constant():
    after = specialise_extents(sines, {(sines.params[0], 1): 3})
    assert find(after, "parallel")[0].args[1] is const(3)
    assert_same(sines, after, numbers(2, 3))
    assert specialise_extents(sines, {}) is sines


def test_short_axes_are_unrolled_unless_that_would_hide_a_race():
    def over(extents, place=lambda i, k: [i, k]):
        return ir(MATRIX)(
            lambda b, m: b.parallel(extents, lambda i: b.store(m, b.cast(i[1], m.dtype), place(*i)))
        )

    after = unroll_short_axes(f := over([const(5), const(3)]))
    assert find(after, "parallel")[0].args == (const(5),)
    assert [op.indices[1].value for op in find(after, "store")] == [0, 1, 2]
    assert_same(f, after, numbers(5, 3))
    assert find(unroll_short_axes(over([ONE, const(9)])), "store")[0].indices[0] is ZERO
    for f in (over([ONE, ONE]), over([const(5), const(3)], lambda i, k: [i, ZERO]), sines):
        assert unroll_short_axes(f) is f
