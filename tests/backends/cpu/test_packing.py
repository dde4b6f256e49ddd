"""Each lane works on a transposed copy of its slice, and the results are copied back."""

import numpy as np
import pytest

import undertow as ut


@ut.kernel
def smooth(x, chosen, table, sums):
    for b in ut.parallel(len(x)):
        if chosen[b]:
            for i in range(1, table.shape[1]):
                for j in range(1, table.shape[2]):
                    table[b, i, j] += (table[b, i - 1, j] + table[b, i, j - 1]) * x[b, j] / 4
                    sums[b, j] += table[b, i, j]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_slices_of_any_length_in_a_partial_group_of_lanes(dtype):
    random = np.random.default_rng(0)
    x, table, sums = (random.random(s).astype(dtype) for s in [(43, 21), (44, 9, 21), (43, 21)])
    chosen = random.random(43) < 0.8
    expected = table.copy(), sums.copy()
    smooth.py_func(x, chosen, *expected)
    smooth(x, chosen, table, sums)
    for ours, theirs in zip((table, sums), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    text = smooth.inspect(x, chosen, table, sums, stage="llvm")
    assert all(f"@{action}_slices" in text for action in ("load", "store", "accumulate"))


@pytest.mark.parametrize("shift, is_copied", [(0, True), (1, False)])
def test_a_slice_is_written_back_only_if_no_other_iteration_writes_into_it(shift, is_copied):
    @ut.kernel
    def scan(x, table):
        for b in ut.parallel(len(table) - 1):
            for i in range(1, table.shape[1]):
                for j in range(1, table.shape[2]):
                    table[b, i, j] += (table[b, i - 1, j] + table[b, i, j - 1]) * x[b, j]
            table[b + shift, 0, 0] = 2.0

    text = scan.inspect(np.ones((43, 21)), np.ones((44, 9, 21)), stage="llvm")
    assert ("@store_slices" in text) == is_copied
