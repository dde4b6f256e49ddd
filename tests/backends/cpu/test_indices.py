"""Rows that are read and updated by indices from memory, in each of the ways that SIMD code has."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import undertow as ut
from undertow.backends.cpu.emit import blocks
from undertow.backends.cpu.emit.frame import Frame
from undertow.backends.llvm import cache

ROWS, EDGES = 150, 131
RNG = np.random.default_rng(0)
IN_ORDER = np.arange(EDGES)
COLUMNS = {
    "in order": IN_ORDER,
    "to the last row": IN_ORDER + ROWS - EDGES,
    "with breaks": IN_ORDER + IN_ORDER // 21,
    "through zero": IN_ORDER - 37,
    "random": RNG.integers(-ROWS, ROWS, EDGES),
    "all the same": IN_ORDER * 0 + 5,
}


def exchange(x, edges, out):
    for e in ut.parallel(edges.shape[0]):
        i, j = edges[e, 0], edges[e, 1]
        if x[j, 0] != 3:
            for c in range(x.shape[1]):
                out[i, c] += x[j, c]
        d = ut.vec(*[x[i, c] - x[j, c] for c in range(x.shape[1])])
        for c in range(x.shape[1]):
            out[j, c] -= d[c]


def expected(x, edges):
    out, (i, j) = np.zeros_like(x), edges.T
    np.add.at(out, i, x[j] * (x[j, :1] != 3))
    np.add.at(out, j, x[j] - x[i])
    return out


@pytest.mark.parametrize(
    ("dtype", "width", "index_dtype", "lanes", "is_plain"),
    [
        (np.float32, 3, np.int32, 8, False),
        (np.float32, 3, np.int64, 16, False),
        (np.float32, 3, np.int32, 16, True),
        (np.float32, 2, np.int32, 4, False),
        (np.int32, 4, np.int32, 8, False),
        (np.float64, 3, np.int32, 4, False),
    ],
)
def test_against_numpy(dtype, width, index_dtype, lanes, is_plain, monkeypatch):
    if is_plain:  # as on a processor with mask registers
        monkeypatch.setattr(blocks, "frame_for", Frame)
        monkeypatch.setattr(cache, "variants", lambda key: [])
        monkeypatch.setattr(cache, "add", lambda *args: None)
    kernel, x = ut.kernel(exchange), RNG.integers(0, 9, (ROWS, width)).astype(dtype)
    with ut.config(_lanes=lanes):
        for first in COLUMNS.values():
            for second in COLUMNS.values():
                edges, out = np.stack([first, second], 1).astype(index_dtype), np.zeros_like(x)
                kernel(x, edges, out)
                assert_array_equal(out, expected(x, edges))
        for column in (IN_ORDER + ROWS - 60, IN_ORDER - ROWS - 1, IN_ORDER + 2**31 - 200):
            with pytest.raises(IndexError):
                kernel(x, np.stack([IN_ORDER, column], 1).astype(index_dtype), out)


def test_one_index_wraps_by_each_array_that_it_is_used_on():
    @ut.kernel
    def both(a, b, index, out):
        for e in ut.parallel(index.shape[0]):
            out[e] = a[index[e]] + b[index[e]]

    a, index, out = np.arange(60.0), np.arange(-40, 40, dtype=np.int32), np.zeros(80)
    for b in (100 * a, 100 * a[:45]):
        both(a, b, index, out)
        assert_array_equal(out, a[index] + b[index])
    with pytest.raises(IndexError):
        both(a, a[:39], index, out)


def test_an_assert_sees_an_integer_wrap():
    @ut.kernel
    def square(a, n):
        assert 0 <= n * n
        a[0] = n * n

    square(a := np.zeros(1, np.int64), np.int64(3))
    with pytest.raises(AssertionError):
        square(a, np.int64(3037000500))
