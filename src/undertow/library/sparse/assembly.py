"""Kernels that turn lists of entries into compressed rows, and back."""

from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import require
from undertow.library.sorting import sort_by_key, sum_preceding


@ut.kernel(checked=False)
def compress(rows: Any, columns: Any, width: int, starts: Any, indices: Any, slots: Any) -> None:
    """Fills in the compressed rows of numbers, for blocks at `rows` and `columns`.

    Number `(r, c)` of block `k` belongs at `slots[k, r, c]`. `indices` may have room to spare.
    """
    n, size, _ = slots.shape
    height = (len(starts) - 1) // size
    keys, order = np.empty(n, np.int64), np.empty(n, np.uint32)
    for k in ut.parallel(n):
        row, column = int(rows[k]), int(columns[k])
        message = f"entry {k} is at ({row}, {column}), outside the shape ({height}, {width})"
        require((row >= 0) & (row < height) & (column >= 0) & (column < width), IndexError, message)
        keys[k], order[k] = row * width + column, k
    sort_by_key(order, keys, height * width)
    # Both count distinct blocks: those before each of the sorted ones, and those before each row.
    ranks, firsts = np.empty(n, np.int32), np.zeros(height + 1, np.int32)
    for k in ut.parallel(n):
        is_last = np.int32(k == n - 1 or keys[order[k]] != keys[order[k + 1]])
        ranks[k] = is_last
        firsts[rows[order[k]]] += is_last
    sum_preceding(ranks)
    sum_preceding(firsts)
    for row, r in ut.parallel(height, size):
        starts[row * size + r] = (firsts[row] * size + r * (firsts[row + 1] - firsts[row])) * size
    starts[height * size] = firsts[height] * size * size
    for k in ut.parallel(n):
        row, column = int(rows[order[k]]), int(columns[order[k]])
        for r in range(size):
            first = int(starts[row * size + r]) + (ranks[k] - firsts[row]) * size
            for c in range(size):
                slots[order[k], r, c] = first + c
                if k == 0 or ranks[k] != ranks[k - 1]:
                    indices[first + c] = column * size + c


@ut.kernel(checked=False)
def add_up(given: Any, slots: Any, values: Any) -> None:
    for k in ut.parallel(len(given)):
        values[slots[k]] += given[k]


@ut.kernel(checked=False)
def expand_rows(starts: Any, rows: Any) -> None:
    """Writes the row of each entry."""
    for row in ut.parallel(len(starts) - 1):
        for k in range(starts[row], starts[row + 1]):
            rows[k] = row
