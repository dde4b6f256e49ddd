"""A tree of bounding boxes, in which each node has 16 children that SIMD lanes test together.

The tree needs no pointers. Child `c` of node `k` is number `16 * k + 1 + c`, and the leaves are the
numbers from `first_leaf` on. So its shape depends only on the number of leaves, as `ut.jit`
requires, and its quality only on their order, which `spatial_order` chooses.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import uninitialised
from undertow.library.sorting import sort_by_key, sum_preceding

_BITS = 4
WIDTH = 1 << _BITS
_MOST_LEVELS = 8
_NO_CHILD = 2**31 - 1  # This is greater than the bits of any float32.


@ut.struct
class Tree:
    boxes: ut.Array  # Its axes are the node, the lower or upper corner, the axis and the child.
    first_leaf: int
    leaves: int

    @ut.func(checked=False)
    def fit(self, box_of: Any) -> None:
        """Sets every box, given a function from a leaf and an axis to its two bounds."""
        boxes = self.boxes
        nodes, axes = len(boxes), boxes.shape[2]
        start = (self.first_leaf - 1) >> _BITS
        for node, axis, c in ut.parallel(range(start, nodes), axes, WIDTH):
            leaf = node * WIDTH + 1 + c - self.first_leaf
            low, high = box_of(leaf, axis) if leaf < self.leaves else (math.inf, -math.inf)
            boxes[node, 0, axis, c], boxes[node, 1, axis, c] = ut.detach(low), ut.detach(high)
        while start > 0:
            start, stop = (start - 1) >> _BITS, start
            for node, axis, c in ut.parallel(range(start, stop), axes, WIDTH):
                child, least, most = node * WIDTH + 1 + c, math.inf, -math.inf
                for k in range(WIDTH if child < nodes else 0):
                    least = ut.min(least, boxes[child, 0, axis, k])
                    most = ut.max(most, boxes[child, 1, axis, k])
                boxes[node, 0, axis, c], boxes[node, 1, axis, c] = least, most

    @ut.func(checked=False)
    def nearest_first(self, measure: Any, limit: Any) -> Iterator[Any]:
        """Yields the leaves whose boxes may be within `limit()`, which the caller may lower.

        `measure(bound)` tells whether a box counts, and gives its distance, which is not negative.
        `bound(0, axis)` and `bound(1, axis)` are the box's ends. The children of a node are visited
        in order of their keys: the bits of the distance, with the child's number in the last four.
        """
        keys = uninitialised((_MOST_LEVELS, WIDTH), ut.i32)
        node, level, last_key = 0, 0, np.int32(-1)
        while level >= 0:
            if last_key < 0:
                for c in range(WIDTH):
                    counts, distance = measure(
                        lambda end, axis: ut.detach(self.boxes[node, end, axis, c])  # noqa: B023
                    )
                    key = _bits(distance) & -WIDTH | np.int32(c)
                    keys[level, c] = ut.where(counts, key, _NO_CHILD)
            next_key = np.int32(_NO_CHILD)
            for c in range(WIDTH):
                is_due = keys[level, c] > last_key
                next_key = min(next_key, ut.where(is_due, keys[level, c], _NO_CHILD))
            child = node * WIDTH + 1 + int(next_key & WIDTH - 1)
            if next_key & -WIDTH > _bits(limit()):
                level -= 1
                node, last_key = (node - 1) >> _BITS, keys[max(level, 0), (node - 1) & WIDTH - 1]
            elif child < self.first_leaf:
                node, level, last_key = child, level + 1, np.int32(-1)
            else:
                last_key = next_key
                yield child - self.first_leaf

    @ut.func
    def overlapping(self, lower: Any, upper: Any) -> Iterator[Any]:
        """Yields the leaves whose boxes overlap or touch this one."""

        def measure(bound: Any) -> Any:
            overlaps = bound(0, 0) <= bound(1, 0)  # A child that does not exist fails this.
            for axis in range(len(lower)):
                overlaps &= (bound(0, axis) <= upper[axis]) & (lower[axis] <= bound(1, axis))
            return overlaps, 0.0

        yield from self.nearest_first(measure, lambda: 0.0)


def empty_tree(leaves: int, like: ut.Array) -> Tree:
    """Returns a tree, not yet fitted, for boxes around points such as the rows of `like`."""
    first_leaf, capacity = 1, WIDTH
    while capacity < leaves:
        first_leaf, capacity = first_leaf * WIDTH + 1, capacity * WIDTH
    nodes = (first_leaf - 1) // WIDTH + max(1, -(-leaves // WIDTH))
    boxes = ut.empty((nodes, 2, like.shape[1], WIDTH), like.dtype, like.device)
    return Tree(boxes, first_leaf, leaves)


@ut.func
def _bits(x: Any) -> Any:
    """Returns an integer that never falls as the magnitude of `x` rises."""
    return ut.bitcast(abs(np.float32(x)), ut.i32)


@ut.kernel(checked=False)
def spatial_order(centres: Any, order: Any) -> None:
    """Orders points, the columns of `centres`, so that each aligned run of 2^k is compact.

    The points are sorted once along each axis. Each round then halves every run across its longest
    axis, and splits the other axes' lists in the same way, which keeps them sorted.
    """
    axes, n = centres.shape
    lists, keys = np.empty((axes, n), np.uint32), np.empty(n, np.int32)
    for axis in range(axes):
        for k in ut.parallel(n):
            offset = centres[axis, k] - centres[axis, 0]
            magnitude = _bits(offset) >> 8
            keys[k], lists[axis, k] = 2**23 + ut.where(offset < 0, -magnitude, magnitude), k
        sort_by_key(lists[axis], keys, 2**24)
    longest, goes_right = np.empty(n // WIDTH + 1, np.uint32), np.empty(n, np.int32)
    rights, unsplit = np.empty(n + 1, np.int32), np.empty(n, np.uint32)
    bits = 0
    while 1 << bits < n:
        bits += 1
    while bits > _BITS:
        half = 1 << bits - 1
        for run in ut.parallel((n - 1 >> bits) + 1):
            first, last, greatest = run << bits, min(run + 1 << bits, n) - 1, -math.inf
            for axis in range(axes):
                extent = centres[axis, lists[axis, last]] - centres[axis, lists[axis, first]]
                if axis == 0 or extent > greatest:
                    longest[run], greatest = axis, extent
        for k in ut.parallel(n):
            goes_right[lists[longest[k >> bits], k]] = k & half != 0
        for axis in range(axes):
            for k in ut.parallel(n):
                unsplit[k] = lists[axis, k]
                rights[k] = goes_right[lists[axis, k]]
            sum_preceding(rights)
            for k in ut.parallel(n):
                start = k >> bits << bits
                before = rights[k] - (start >> 1)  # Half of each earlier run went right.
                place = ut.where(rights[k + 1] != rights[k], start + half + before, k - before)
                lists[axis, ut.u32(place)] = unsplit[k]
        bits -= 1
    for k in ut.parallel(n):
        order[k] = lists[0, k]
