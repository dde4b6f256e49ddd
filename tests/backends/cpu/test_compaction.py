"""Loops that filter values into an array, against the same loops as plain Python."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.backends.llvm import jit

SIZES = 0, 1, 15, 16, 17, 100, 9001


def plain(x, out, other):
    count = 0
    for k in range(len(x)):
        if x[k] > 0:
            out[count] = x[k]
            count += 1
    return count


def both_sides(x, out, other):
    above, below, total = 0, 1, 0
    for k in range(len(x)):
        total += k
        if x[k] > 0:
            out[above] = x[k]
            above += 1
        else:
            other[0, below] = k
            below += 1
    return above, below, total


def nested(x, out, other):
    for row in range(2):
        count = row
        for k in range(len(x)):
            if k % 3 == row:
                continue
            if x[k] > 0:
                other[row, count] = k
                out[count] = x[k // 2]
                count += 1
    return count


def across_rows(x, out, other):
    count = 0
    for _ in range(2):
        for k in range(len(x) // 2):
            if x[k] <= 0:
                out[count] = x[k]
                count += 1
    return count


def from_the_end(x, out, other):
    count = -1
    for k in range(len(x)):
        if x[k] > 0:
            out[count] = x[k]
            count += 1
    return count


def uses_its_count(x, out, other):
    count = 0
    for k in range(len(x)):
        if x[k] > 0:
            out[count] = x[k]
            count += 1
        other[0, k] = count
    return count


def reads_its_output(x, out, other):
    count = 0
    for k in range(len(x)):
        if x[k] > out[0]:
            out[count] = x[k]
            count += 1
    return count


def stores_ahead(x, out, other):
    count = 0
    for k in range(len(x)):
        out[count] = x[k]
        if x[k] > 0:
            count += 1
    return count


def arguments(n, dtype):
    x = np.random.default_rng(n).integers(-9, 9, n).clip(0 if dtype is bool else -9).astype(dtype)
    return x, np.zeros(n + 2, dtype), np.full((2, n + 2), -7)


def assert_agrees(f, dtype, sizes=SIZES):
    kernel = ut.kernel(f)
    for n in sizes:
        ours, right = arguments(n, dtype), arguments(n, dtype)
        assert kernel(*ours) == f(*right)
        for found, expected in zip(ours, right, strict=True):
            assert_array_equal(found, expected)
    return kernel.inspect(*ours, stage="llvm")


def has_no_branch(text):
    """Vectors count their lanes. Where they are short, a scalar loop selects an address."""
    return "ctpop" in text or (jit.host().is_arm and "=r,0" in text)


@pytest.mark.parametrize("f", [plain, both_sides, nested, across_rows])
def test_filters(f):
    assert has_no_branch(assert_agrees(f, np.float32))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, bool])
def test_dtypes(dtype):
    assert has_no_branch(assert_agrees(plain, dtype, (9000, 9001)))


@pytest.mark.parametrize("f", [from_the_end, uses_its_count, reads_its_output, stores_ahead])
def test_loops_that_only_look_like_filters(f):
    assert_agrees(f, np.float32, (100,))


@pytest.mark.skipif(jit.host().is_arm, reason="it names an x86 processor")
def test_without_an_instruction_that_compresses(monkeypatch):
    sse = jit.host()._replace(cpu="x86-64-v2", features="+sse4.2")
    monkeypatch.setattr(jit, "host", lambda: sse)
    assert_agrees(both_sides, np.float64, (9001,))


def test_a_strided_output():
    x, out, other = arguments(100, np.float32)
    wide = np.zeros((102, 2), np.float32)
    assert ut.kernel(plain)(x, wide[:, 0], other) == plain(x, out, other)
    assert_array_equal(wide, np.c_[out, 0 * out])


@pytest.mark.parametrize("room", [0, 5, 43])
def test_an_output_that_is_too_short(room):
    x, out, other = arguments(1000, np.float32)
    with pytest.raises(IndexError, match=rf"index {room} is out of bounds"):
        ut.kernel(plain)(x, out[:room], other)
    assert not out[room:].any()
    assert ut.kernel(plain)(-abs(x), out[:room], other) == 0


def test_the_derivative_of_a_filter():
    @ut.kernel
    def f(x):
        kept = np.zeros(len(x))
        return plain(x, kept, None) + np.sum(kept * kept * np.arange(len(x)))

    x = arguments(100, np.float64)[0] + 0.5
    expected = np.where(x > 0, 2 * x * (np.cumsum(x > 0) - 1), 0)
    assert_allclose(ut.grad(f)(x), expected)
    assert_allclose(ut.jvp(f, (x,), (x,))[1], expected @ x)
