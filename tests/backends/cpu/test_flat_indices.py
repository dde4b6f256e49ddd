"""SIMD code reads a reshaped array as vectors, except where a row ends among the lanes."""

import numpy as np
from numpy.testing import assert_array_equal

import undertow as ut


@ut.kernel
def rearranged(a, out, shift, divisor):
    out.reshape(-1)[...] = a.ravel() * 2
    quotients = np.empty(a.size, np.int64)
    for i in ut.parallel(a.size):
        quotients[i] = (i + shift) // divisor * 3 % divisor
    return quotients


def test_rows_of_any_length():
    for length, divisor in ((5, 40), (37, -40), (64, 1), (101, 17)):
        a = np.arange(7.0 * 6 * length).reshape(7, 6, length)
        out = np.zeros((length, 42))
        quotients = rearranged(a, out, -300, divisor)
        assert_array_equal(out.ravel(), a.ravel() * 2)
        assert_array_equal(quotients, (np.arange(a.size) - 300) // divisor * 3 % divisor)
