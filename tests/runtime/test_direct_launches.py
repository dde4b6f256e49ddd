"""A call that repeats takes its arguments natively, and must still see all that has changed."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import undertow as ut


@ut.kernel
def scale(x, out, k):
    for i in range(len(x)):
        out[i] = x[i] * k


def repeat(f, *args):
    for _ in range(4):
        f(*args)


@pytest.mark.parametrize("make", [np.array, ut.asarray])
def test_types_layouts_and_overlaps_are_told_apart(make):
    x, out = make(np.arange(8.0)), make(np.zeros(8))
    for k in 2.0, 3, np.float32(0.1), True, np.int8(-2), np.uint64(2**63), np.float16(0.1):
        for part in slice(None), slice(None, None, -1), slice(1, 7, 2), slice(0):
            repeat(scale, x[part], out[part], type(k)(1))
            scale(x[part], out[part], k)
            assert_array_equal(out[part], np.arange(8.0)[part] * k)
    repeat(scale, x[:4], out[:4], 2.0)
    scale(x[:4], x[:4], 2.0)
    assert_array_equal(x[:4], [0, 2, 4, 6])
    with pytest.raises(ValueError, match="overlap"):
        scale(x[:4], x[1:5], 2.0)
    with pytest.raises(ValueError, match="64 bits"):
        scale(x, out, 2**70)


def test_flags_and_alignment_are_seen():
    x, out = np.arange(8.0), np.zeros(8)
    repeat(scale, x, out, 2.0)
    unaligned = np.zeros(65, np.uint8)[1:].view(np.float64)
    unaligned[:] = x
    for given in unaligned, x.astype(">f8"):
        scale(given, out, 3.0)
        assert_array_equal(out, 3 * x)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        scale(x, out, 2.0)


def test_tuples_and_captured_values():
    class Pair(NamedTuple):
        x: object
        k: float

    shift = 1.0

    @ut.kernel
    def fill(pair, unused):
        pair.x[0] = pair.k + shift

    x = np.zeros(1)
    for shift in 1.0, 2.0:
        for k in 1.0, 2.0, 3.0, 4.0:
            fill(Pair(x, k), None)
            assert x[0] == k + shift


@pytest.mark.parametrize("plain", [np.asarray, lambda x: x])
def test_a_pullback_keeps_what_a_later_launch_overwrites(plain):
    weight, x = ut.asarray(np.zeros(8)), np.arange(8.0)
    repeat(scale, x, target := plain(weight), 2.0)
    _, pullback = ut.vjp(lambda y: y * weight, x)
    repeat(scale, x, target, 5.0)
    assert_array_equal(pullback(np.ones(8))[0], 2 * x)
