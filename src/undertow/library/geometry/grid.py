"""A hash grid, which finds the points near a position.

The points are sorted by the bucket of their cell, so a query reads one run of them for each row of
cells in reach. Runs of different rows may overlap, so each point has the key of its row, which the
query checks. SIMD lanes test 16 points at a time. The neighbours are collected and yielded in
batches, so that the caller's loop can use lanes too.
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
class HashGrid:
    """A grid over `points`, of shape (n, 3), (n, 2) or (n, 1). Space needs no bounds.

    Queries are fastest if `cell_size` is about their radius. `period` is a length, or one for each
    axis, with `inf` for an axis that does not repeat. `group` has an integer for each point.
    `order` lists the points so that neighbours are mostly together.
    """

    _padded_order: ut.Array  # It and the next three are in that order, with 16 spare elements.
    _coordinates: tuple[ut.Array, ...]
    _keys: ut.Array
    _sorted_groups: ut.Array | None
    _groups: ut.Array | None
    _starts: ut.Array  # Bucket `b` has the points from `_starts[b]` to `_starts[b + 1]`.
    _cells: Cells

    def __init__(self, points: Any, cell_size: Any, period: Any = None, group: Any = None) -> None:
        points = _as_points(points)
        sizes = _lengths(cell_size, "cell_size", points)
        periods = None if period is None else _lengths(period, "period", points)
        self._groups = None
        if group is not None:
            self._groups = as_integers(group, "group", points.device).astype(ut.i64)
        self._allocate(points, sizes, periods)
        _rebuild(self, points)

    @property
    def order(self) -> ut.Array:
        return self._padded_order[: len(self._padded_order) - _LANES]

    def rebuild(self, points: Any) -> None:
        """Sorts the points again. It works in place, unless their number or dtype has changed."""
        points = _as_points(points).to(self.order.device)
        require_rows(points, "points", (len(self._coordinates),))
        if len(points) != len(self.order) or points.dtype != self._coordinates[0].dtype:
            self._allocate(points, self._cells.sizes, self._cells.periods)
        _rebuild(self, points)

    def _allocate(self, points: ut.Array, sizes: ut.Array, periods: ut.Array | None) -> None:
        (n, axes), device = points.shape, points.device
        if self._groups is not None and self._groups.shape != (n,):
            raise ValueError(f"`group` must have shape {(n,)}, not {self._groups.shape}")
        padded = n + _LANES
        self._padded_order, self._keys = (ut.zeros(padded, ut.i32, device) for _ in range(2))
        self._coordinates = tuple(ut.zeros(padded, points.dtype, device) for _ in range(axes))
        self._sorted_groups = None if self._groups is None else ut.zeros(padded, ut.i64, device)
        layout = ut.zeros(3, ut.i64, device), ut.zeros(2, ut.u32, device)
        self._cells = Cells(sizes, periods, hash_bits(n), *layout)
        self._starts = ut.zeros(self._cells.buckets + 1, ut.i32, device)

    @ut.func(checked=False)
    def near(self, p: Any, radius: Any, group: Any = 0) -> Iterator[Any]:
        """Yields once each `j` of this group whose point, as built, is within `radius` of `p`."""
        p = as_point(p, "p", len(self._coordinates), self._coordinates[0].dtype)
        require(radius >= 0, ValueError, f"`radius` cannot be {radius}")
        p, radius = self._cells.wrapped(ut.detach(p)), ut.detach(radius * 1.0)
        counts, first, spans = self._cells.around(p, radius)
        takes_all = spans.y * spans.z > max(len(self.order), 64)
        found = uninitialised(_BATCH + _LANES, ut.i32)
        # The next row is `y` and `z` past the first. It starts at `x`, with `cells` left to go.
        x, y, z, cells = first.x, 0, 0, spans.x if self._groups is not None or group == 0 else 0
        start, stop, key = 0, 0, ut.i32(0)  # These points of the present row are yet to be tested.
        if takes_all and cells > 0:
            stop, cells = len(self.order), 0
        while (cells > 0) | (start < stop):
            count = 0
            while ((cells > 0) | (start < stop)) & (count <= _BATCH):
                if start >= stop:
                    length, row = min(cells, counts.x - x), first[1:] + ut.vec(y, z)
                    row = ut.where(row >= counts[1:], row - counts[1:], row)
                    bucket, key = self._cells.bucket(x, *row, group), row_key(*row)
                    start = _unsigned(self._starts[bucket])
                    stop = _unsigned(self._starts[bucket + ut.u32(length)])
                    y, z = (y + 1, z) if y + 1 < spans.y else (0, z + 1)
                    if z == spans.z:
                        x, z, cells = 0, 0, cells - length
                for lane in range(_LANES):
                    k = _unsigned(start) + lane
                    is_near = self._squared_distance(k, p) <= radius * radius
                    belongs = takes_all | (self._keys[k] == key)
                    if self._sorted_groups is not None:
                        belongs &= self._sorted_groups[k] == group
                    j = self._padded_order[k]
                    if (ut.i32(lane) < ut.i32(stop - start)) & belongs & is_near:
                        found[count] = j
                        count += 1
                start += _LANES
            for k in range(count):
                yield int(found[k])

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

    def limits(axis: Any) -> Any:
        low, high = np.float64(np.inf), np.float64(-np.inf)
        for i in ut.parallel(n):
            x = point(i)[axis]
            low = min(low, x)
            high = max(high, x)
        return low, high

    box = [limits(axis) for axis in unrolled(axes)]
    grid._cells.fit(ut.vec(*[low for low, _ in box]), ut.vec(*[high for _, high in box]))
    keys, buckets, ranks = [uninitialised(n, ut.u32) for _ in range(3)]
    for i in ut.parallel(n):
        x, y, z = grid._cells.containing(point(i))
        keys[i] = row_key(y, z)
        buckets[i] = grid._cells.bucket(x, y, z, 0 if grid._groups is None else grid._groups[i])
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
