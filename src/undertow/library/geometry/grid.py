"""A hash grid, which finds the points near a position.

The points are sorted by the bucket of their cell, so a query reads one run of them for each row of
cells in reach. Runs of different rows may overlap, so each point has the key of its row, which the
query checks. SIMD lanes find the runs of 4 x 4 rows at a time, and test 16 points at a time. The
neighbours are collected and yielded in batches, so that the caller's loop can use lanes too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import undertow as ut
from undertow.frontend.definitions.builtin import define
from undertow.language.intrinsics import require, uninitialised, unrolled
from undertow.language.numpy import primitives
from undertow.library.geometry.cells import Cells, hash_bits, row_key
from undertow.library.geometry.points import as_point, require_finite_rows
from undertow.library.inputs import as_floats, as_integers, refuse_construction, require_rows
from undertow.library.sorting import sum_preceding

_LANES = 16
_BATCH = 48  # A query yields its neighbours once it has more than this many.


@ut.struct
class _Runs:
    """The points of 16 rows."""

    starts: ut.Array
    stops: ut.Array
    keys: ut.Array


@ut.struct
class HashGrid:
    """A grid over `points`, of shape (n, 3), (n, 2) or (n, 1). Space needs no bounds.

    Queries are fastest if `cell_size` is about their radius. `period` is a length, or one for each
    axis, with `inf` for an axis that does not repeat. `group` has an integer for each point.
    `order` lists the points so that neighbours are mostly together.
    """

    order: ut.Array
    _coordinates: tuple[ut.Array, ...]  # These, `_keys` and `_sorted_groups` are in that order.
    _keys: ut.Array
    _sorted_groups: ut.Array | None
    _groups: ut.Array | None
    _starts: ut.Array  # Bucket `b` has the points from `_starts[b]` to `_starts[b + 1]`.
    _cells: Cells

    def __init__(self, points: Any, cell_size: Any, period: Any = None, group: Any = None) -> None:
        points = _as_points(points)
        sizes = _lengths(cell_size, "cell_size", points)
        self._cells = Cells(
            sizes, None if period is None else _lengths(period, "period", points), 0
        )
        self._groups = None
        if group is not None:
            self._groups = as_integers(group, "group", points.device).astype(ut.i64)
        self._allocate(points)
        _rebuild(self, points)

    def rebuild(self, points: Any) -> None:
        """Sorts the points again. It works in place, unless their number or dtype has changed."""
        points = _as_points(points).to(self.order.device)
        require_rows(points, "points", (len(self._coordinates),))
        if len(points) != len(self.order) or points.dtype != self._coordinates[0].dtype:
            self._allocate(points)
        _rebuild(self, points)

    def _allocate(self, points: ut.Array) -> None:
        (n, axes), device = points.shape, points.device
        if self._groups is not None and self._groups.shape != (n,):
            raise ValueError(f"`group` must have shape {(n,)}, not {self._groups.shape}")
        padded = n + _LANES
        self.order, self._keys = ut.zeros(n, ut.i32, device), ut.zeros(padded, ut.i32, device)
        self._coordinates = tuple(ut.zeros(padded, points.dtype, device) for _ in range(axes))
        self._sorted_groups = None if self._groups is None else ut.zeros(padded, ut.i64, device)
        self._cells = Cells(self._cells.sizes, self._cells.periods, hash_bits(n))
        self._starts = ut.zeros(self._cells.buckets + 1, ut.i32, device)

    @ut.func(checked=False)
    def near(self, p: Any, radius: Any, group: Any = 0) -> Iterator[Any]:
        """Yields once each `j` of this group whose point, as built, is within `radius` of `p`."""
        p = as_point(p, "p", len(self._coordinates), self._coordinates[0].dtype)
        require(radius >= 0, ValueError, f"`radius` cannot be {radius}")
        p, radius = self._cells.wrapped(ut.detach(p)), ut.detach(radius * 1.0)
        counts, first, spans = self._cells.around(p, radius)
        takes_all = spans.y * spans.z > max(len(self.order), 64)
        runs = _Runs(*[uninitialised(_LANES, ut.i32) for _ in range(3)])
        found = uninitialised(_BATCH + _LANES**2, ut.i32)
        # The next rows are `y` and `z` past the first. They start at `x`, with `cells` left to go.
        x, y, z, cells = first.x, 0, 0, spans.x if self._groups is not None or group == 0 else 0
        tested = 0  # So many points of each of the runs have been tested, if that is not all.
        while cells > 0 or tested > 0:
            count = 0
            while (cells > 0 or tested > 0) and count <= _BATCH:
                if tested == 0:
                    length = min(cells, counts.x - x)
                    corner = ut.i32(ut.vec(x, first.y + y, first.z + z))
                    extents = ut.i32(ut.vec(length, spans.y - y, spans.z - z))
                    self._find_runs(runs, corner, extents, ut.i32(counts), group)
                    y, z = (y + 4, z) if y + 4 < spans.y else (0, z + 4)
                    if z >= spans.z:
                        x, z, cells = 0, 0, cells - length
                    if takes_all:
                        runs.stops[:], runs.starts[0], runs.stops[0] = 0, 0, len(self.order)
                        cells = 0

                def is_near(k: Any, key: Any) -> Any:
                    belongs = takes_all | (self._keys[k] == key)
                    if self._sorted_groups is not None:
                        belongs &= self._sorted_groups[k] == group
                    return belongs & (self._squared_distance(k, p) <= radius * radius)

                count, has_more = self._collect(runs, tested, is_near, found, count)
                tested = tested + _LANES if has_more else 0
            for k in range(count):
                yield int(found[k])

    @ut.func(checked=False)
    def _find_runs(self, runs: _Runs, corner: Any, extents: Any, counts: Any, group: Any) -> None:
        """Finds the runs in a box of cells, or in its first 4 x 4 rows."""
        for lane in range(_LANES):
            step = ut.vec(ut.i32(lane) & 3, ut.i32(lane) >> 2)
            row = corner[1:] + step
            key = row_key(*ut.where(row >= counts[1:], row - counts[1:], row))
            bucket, exists = self._cells.bucket(corner.x, key, group), np.all(step < extents[1:])
            runs.starts[lane] = self._starts[ut.where(exists, bucket, 0)]
            runs.stops[lane] = self._starts[ut.where(exists, bucket + ut.u32(extents.x), 0)]
            runs.keys[lane] = key

    @ut.func(checked=False)
    def _collect(self, runs: _Runs, skip: Any, is_near: Any, found: Any, count: Any) -> Any:
        """Tests the next 16 points of each run, and appends those that pass to `found`.

        Returns their new count, and whether any run has more points.
        """
        flags, words = ut.u32(0), np.zeros(4, np.int64)
        for run in range(_LANES):
            left, bit = runs.stops[run] - runs.starts[run] - ut.i32(skip), ut.u32(1) << ut.u32(run)
            flags += ut.where(left > 0, bit, 0) + ut.where(left > _LANES, bit << _LANES, 0)
        for run in _set_bits(int(flags & 0xFFFF)):
            start, bits = _unsigned(runs.starts[run] + skip), ut.i32(0)
            for lane in range(_LANES):
                passes = ut.i32(lane) < runs.stops[run] - ut.i32(start)
                passes &= is_near(start + lane, runs.keys[run])
                bits += ut.where(passes, ut.i32(1) << ut.i32(lane), 0)
            words[run >> 2] |= int(bits) << _LANES * (run & 3)
        for word in range(4):
            for bit in _set_bits(words[word]):
                k = runs.starts[4 * word + (bit >> 4)] + skip + (bit & 15)
                found[_unsigned(count)] = self.order[_unsigned(k)]
                count += 1
        return count, flags >> _LANES != 0

    @ut.func(checked=False)
    def _squared_distance(self, k: Any, p: Any) -> Any:
        gaps = [
            self._cells.separation(ut.detach(self._coordinates[axis][k]), p[axis], axis)
            for axis in unrolled(len(p))
        ]
        return ut.vec(*gaps) @ ut.vec(*gaps)


@ut.func
def _unsigned(k: Any) -> Any:
    """Tells the compiler that an index does not count from the end."""
    return int(ut.u32(k))


@ut.func
def _set_bits(bits: Any) -> Iterator[Any]:
    """Yields the position of each. That of the lowest is its exponent as a float."""
    while bits != 0:
        yield int(ut.bitcast(ut.f32(bits & -bits), ut.u32) >> 23) - 127 & 63
        bits &= bits - 1


def _as_points(given: Any) -> ut.Array:
    points: ut.Array = ut.detach(as_floats(given, "points"))
    require_rows(points, "points", (1, 2, 3))
    return points


def _lengths(given: Any, name: str, points: ut.Array) -> ut.Array:
    lengths, axes = ut.detach(as_floats(given, name).to(points.device)), points.shape[1]
    if lengths.shape not in ((), (axes,)):
        raise ValueError(f"`{name}` must be a number or {axes} of them, not shape {lengths.shape}")
    return ut.full(axes, lengths, ut.f64, points.device)


@ut.kernel(checked=False)
def _rebuild(grid: HashGrid, given: Any) -> None:
    """Sorts the points by bucket, with a counting sort."""
    points = primitives.as_array(given)
    n, axes, starts = len(grid.order), len(grid._coordinates), grid._starts
    message = f"`points` must have shape {(n, axes)}, not {points.shape}"
    require(points.shape == (n, axes), ValueError, message)
    require_finite_rows(points, "points")
    grid._cells.require_valid()

    def point(i: Any) -> Any:
        p = ut.vec(*[ut.detach(points[i, axis]) for axis in unrolled(axes)])
        return grid._cells.wrapped(p.astype(grid._coordinates[0].dtype))

    keys, buckets, ranks = [uninitialised(n, ut.u32) for _ in range(3)]
    for i in ut.parallel(n):
        x, y, z = grid._cells.containing(point(i))
        keys[i] = row_key(y, z)
        buckets[i] = grid._cells.bucket(x, keys[i], 0 if grid._groups is None else grid._groups[i])
    starts[:] = 0
    for i in ut.parallel(n):
        ranks[i] = ut.atomic_add(starts, buckets[i], 1)
    sum_preceding(starts)
    for i in ut.parallel(n):
        grid.order[ut.u32(starts[buckets[i]]) + ranks[i]] = i
    for k in ut.parallel(n):
        i = _unsigned(grid.order[k])
        for coordinates, x in zip(grid._coordinates, point(i), strict=True):
            coordinates[k] = x
        grid._keys[k] = keys[i]
        if grid._groups is not None and grid._sorted_groups is not None:
            grid._sorted_groups[k] = grid._groups[i]


define(HashGrid.__init__, refuse_construction)
define(HashGrid.rebuild, _rebuild)
