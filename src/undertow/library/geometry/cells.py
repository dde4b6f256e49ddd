"""How a hash grid cuts space into cells, and where it keeps each.

Cells form rows along x. A row starts at some bucket of a table, and its cells follow on from there.
If the points' bounding box has few enough cells, the rows follow each other too, so that what is
near in space is near in memory. Otherwise they are hashed. Cell numbers wrap around on every axis:
at the period if it has one, and otherwise far away.
"""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import require, unrolled

_SLICES = 4  # Cells are this many times shorter along x, so that a query reads few extra points.
_MOST_ROWS = 2**16  # The key of a row has 16 bits for y and 16 for z.
_MOST_LAPS = 8  # Rows that follow each other may go this many times around the table.
_GOLDEN = 0x9E3779B1  # This is 2^32 over the golden ratio, which spreads neighbouring keys evenly.
_FARTHEST_CELL = 2.0**60
_ROUNDING = 8 * float(np.finfo(np.float32).eps)


@ut.struct
class Cells:
    sizes: ut.Array
    periods: ut.Array | None
    bits: int  # A hash has this many, and the number of a cell along x has two fewer.
    origin: ut.Array  # Cells are numbered from this one.
    strides: ut.Array  # A step along y, and one along z, go this many 2^-32ths around the table.

    @property
    def buckets(self) -> int:
        return 5 << self.bits - 2

    @ut.func
    def require_valid(self) -> None:
        for axis in range(len(self.sizes)):
            size, period = self.sizes[axis], self._period(axis)
            is_valid = 1e-300 <= size < math.inf
            require(is_valid, ValueError, f"`cell_size` must be positive and finite, not {size}")
            require(period >= 1e-300, ValueError, f"`period` must be positive, not {period}")

    @ut.func(checked=False)
    def fit(self, low: Any, high: Any) -> None:
        """Lays the rows out for wrapped points within these corners."""
        lengths = ut.vec(1.0, 1.0, 1.0)
        for axis in unrolled(len(low)):
            first, last = self._place(low[axis], axis), self._place(high[axis], axis)
            # The margin saves queries at the edge from wrapping around.
            self.origin[axis] = first - 2 * _SLICES if self._period(axis) == math.inf else 0
            lengths[axis] = max(last - first + 1, 1)
        if lengths.x * lengths.y * lengths.z <= _MOST_LAPS << self.bits:
            self.strides[0] = ut.u32(int(lengths.x) << 32 - self.bits)
            self.strides[1] = ut.u32(int(lengths.x * lengths.y) << 32 - self.bits)
        else:
            self.strides[0], self.strides[1] = _GOLDEN, _GOLDEN * _MOST_ROWS % 2**32

    @ut.func
    def wrapped(self, p: Any) -> Any:
        """Returns the image of `p` in the first period."""
        if self.periods is None:
            return p
        periods = ut.vec(*[self._period(axis) for axis in unrolled(len(p))])
        return ut.where(periods < math.inf, p - periods * ut.floor(p / periods), p).astype(p.dtype)

    @ut.func
    def separation(self, a: Any, b: Any, axis: int) -> Any:
        """Returns the distance between the nearest images of two wrapped coordinates."""
        gap = abs(a - b)
        if self.periods is None:
            return gap
        around = gap.dtype.type(self._period(axis)) - gap
        return ut.where(around < gap, around, gap)

    @ut.func
    def containing(self, p: Any) -> Any:
        """Returns the three numbers of a wrapped point's cell."""
        cell = ut.vec(0, 0, 0)
        for axis in unrolled(len(p)):
            cell[axis] = self._remainder(self._number(p[axis], axis), axis)
        return cell

    @ut.func
    def around(self, p: Any, radius: Any) -> Any:
        """Returns for each axis the cells that it has, the first in reach, and how many are."""
        counts, first, spans = ut.vec(1, 1, 1), ut.vec(0, 0, 0), ut.vec(1, 1, 1)
        for axis in unrolled(len(p)):
            period = self._period(axis)
            reach = np.float64(radius) + _ROUNDING * (radius + (period if period < math.inf else 0))
            low, high = self._number(p[axis] - reach, axis), self._number(p[axis] + reach, axis)
            counts[axis], first[axis] = self._axis(axis)[1], self._remainder(low, axis)
            spans[axis] = min(high - low + 1, counts[axis])
        return counts, first, spans

    @ut.func(checked=False)
    def bucket(self, x: Any, y: Any, z: Any, group: Any) -> Any:
        mixed = ut.u32(y) * self.strides[0] + ut.u32(z) * self.strides[1]
        mixed += ut.u32(group) * (0x2545F491 * _GOLDEN % 2**32)
        return (mixed >> (ut.u32(32 - self.bits) & 31)) + ut.u32(x)

    @ut.func(checked=False)
    def _period(self, axis: Any) -> Any:
        return math.inf if self.periods is None else ut.detach(self.periods[axis])

    @ut.func(checked=False)
    def _axis(self, axis: int) -> Any:
        """Returns the cells in a unit of length, and the number after which they wrap around."""
        scale = (_SLICES if axis == 0 else 1) / ut.detach(self.sizes[axis])
        most, period = 1 << self.bits - 2 if axis == 0 else _MOST_ROWS, self._period(axis)
        if period == math.inf:
            return scale, most
        count = int(ut.clamp(period * scale, 1, most))
        return count / period, count

    @ut.func(checked=False)
    def _number(self, x: Any, axis: int) -> Any:
        """Returns a cell's number before it wraps around, which never falls as `x` rises."""
        return self._place(x, axis) - self.origin[axis]

    @ut.func(checked=False)
    def _place(self, x: Any, axis: int) -> Any:
        place = np.float64(x) * self._axis(axis)[0]
        return int(ut.floor(ut.clamp(place, -_FARTHEST_CELL, _FARTHEST_CELL)))

    @ut.func
    def _remainder(self, number: Any, axis: int) -> Any:
        count = self._axis(axis)[1]
        return number & count - 1 if self.periods is None else number % count


@ut.func
def row_key(y: Any, z: Any) -> Any:
    return ut.i32(y + z * _MOST_ROWS)


def hash_bits(points: int) -> int:
    """Returns the bits of a hash that has two to four values for each point."""
    return max(points.bit_length() + 1, 2)
