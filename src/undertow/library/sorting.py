"""Parallel prefix sums and a stable parallel sort, which build grids, trees and sparse matrices."""

from typing import Any

import numpy as np

import undertow as ut

# One iteration of a parallel loop takes this many elements. With a power of two, the SIMD lanes
# that walk neighbouring blocks would all compete for one set of the cache.
_BLOCK = 496
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


@ut.func(checked=False)
def sum_preceding(counts: Any) -> None:
    """Replaces each element of a 32-bit array by the sum of those before it."""
    n = len(counts)
    blocks = (n + _BLOCK - 1) // _BLOCK
    totals = np.empty(blocks, counts.dtype)
    for block in ut.parallel(blocks):
        total = counts.dtype.type(0)
        for k in range(block * _BLOCK, min(n, (block + 1) * _BLOCK)):
            total += counts[k]
        totals[block] = total
    before = counts.dtype.type(0)
    for block in range(blocks):
        totals[block], before = before, before + totals[block]
    for block in ut.parallel(blocks):
        running = totals[block]
        for k in range(block * _BLOCK, min(n, (block + 1) * _BLOCK)):
            counts[k], running = running, running + counts[k]


@ut.func(checked=False)
def sort_by_key(order: Any, keys: Any, bound: Any) -> None:
    """Sorts the positions in `order` by `keys`, which are below `bound` and not negative.

    Equal keys keep their order. It is a radix sort, with a histogram for each block.
    """
    n = len(order)
    blocks = (n + _BLOCK - 1) // _BLOCK
    places, digits = np.empty(_DIGITS * blocks, np.int32), np.empty(n, np.uint8)
    unsorted = np.empty(n, np.uint32)
    shift = 0
    while (bound - 1) >> shift > 0:
        for k in ut.parallel(n):
            unsorted[k] = order[k]
            digits[k] = np.uint8(keys[order[k]] >> shift)
        for block in ut.parallel(blocks):
            counts = np.zeros(_DIGITS, np.int32)
            for k in range(block * _BLOCK, min(n, (block + 1) * _BLOCK)):
                counts[digits[k]] += 1
            for digit in range(_DIGITS):
                places[digit * blocks + block] = counts[digit]
        sum_preceding(places)
        for block in ut.parallel(blocks):
            following = np.empty(_DIGITS, np.uint32)
            for digit in range(_DIGITS):
                following[digit] = places[digit * blocks + block]
            for k in range(block * _BLOCK, min(n, (block + 1) * _BLOCK)):
                order[following[digits[k]]] = unsorted[k]
                following[digits[k]] += 1
        shift += _DIGIT_BITS
