"""The layout in which sparse matrices are multiplied, which is known as sliced ELLPACK.

Rows are sorted by length, and taken 16 at a time. A slice stores the first entry of each of its
rows, then the second of each, and so on. SIMD lanes then read consecutive memory, however short
the rows are. On a structured grid their columns are consecutive too, and need not be read.
"""

from typing import Any

import numpy as np

import undertow as ut
from undertow.library.sorting import sort_by_key, sum_preceding
from undertow.runtime.launch.dispatch import is_recording

_ROWS = 16
_WINDOW = 4096  # Rows are sorted this many at a time, so a product reads its vector just once.


@ut.struct
class Slices:
    """Where the entries are. Indices are unsigned, so that none is tested for being negative."""

    rows: ut.Array  # These are the sorted rows. Those that fill the last slice have no entries.
    lengths: ut.Array
    starts: ut.Array  # Slice `s` begins at the place `16 * starts[s]`.
    columns: ut.Array
    runs: ut.Array  # Where 16 columns in a row are consecutive, it has the first, and otherwise -1.

    @ut.func(checked=False)
    def multiply(self, values: Any, element: Any, s: Any, out: Any) -> None:
        """Writes the products of slice `s` with the vector that has `element(column)`."""
        totals = np.zeros(_ROWS, out.dtype)
        for k in range(self.lengths[s * _ROWS]):
            step = int(self.starts[s]) + k
            first, run = step * _ROWS, self.runs[step]
            if run >= 0:
                for lane in range(_ROWS):
                    totals[lane] += values[first + lane] * element(int(ut.u32(run)) + lane)
            else:
                for lane in range(_ROWS):
                    term = values[first + lane] * element(self.columns[first + lane])
                    totals[lane] += ut.where(ut.u32(k) < self.lengths[s * _ROWS + lane], term, 0)
        for lane in range(_ROWS):
            row = self.rows[s * _ROWS + lane]
            if row < len(out):
                out[row] = totals[lane]


@ut.kernel(checked=False)
def multiply(slices: Slices, values: Any, x: Any, out: Any) -> None:
    if x.ndim == 1:
        for s in ut.parallel(len(slices.starts) - 1):
            slices.multiply(values, lambda column: x[column], s, out)
    else:
        for s, k in ut.parallel(len(slices.starts) - 1, x.shape[1]):
            slices.multiply(values, lambda column: x[column, k], s, out[:, k])  # noqa: B023


def sliced(starts: ut.Array, indices: ut.Array, width: int) -> tuple[Slices, ut.Array]:
    """Takes compressed rows. Returns their slices, and the place of each entry among those."""
    count, device = -(-(len(starts) - 1) // _ROWS), starts.device
    rows, lengths = (ut.empty(count * _ROWS, ut.u32, device) for _ in range(2))
    firsts = ut.zeros(count + 1, ut.u32, device)
    if is_recording():
        # No size may depend on the data. If all rows are sorted together, the gaps add up to at
        # most 15 times the longest row.
        _sort_rows(starts, max(len(rows), 1), rows, lengths, firsts)
        size = len(indices) + (_ROWS - 1) * min(len(indices), width)
    else:
        _sort_rows(starts, _WINDOW, rows, lengths, firsts)
        size = int(firsts[-1]) * _ROWS
    columns, runs = ut.zeros(size + 1, ut.u32, device), ut.empty(size // _ROWS, ut.i32, device)
    slices = Slices(rows, lengths, firsts, columns, runs)
    places = ut.full(len(indices), size, ut.u32, device)  # Spare entries share the last place.
    _place_entries(starts, indices, slices, places)
    return slices, places


@ut.kernel(checked=False)
def _sort_rows(starts: Any, window: int, rows: Any, lengths: Any, firsts: Any) -> None:
    def length(row: Any) -> Any:
        return int(starts[row + 1] - starts[row]) if row < len(starts) - 1 else 0

    longest, keys = 0, np.empty(len(rows), np.int64)
    for row in ut.parallel(len(rows)):
        longest = max(longest, length(row))
    for row in ut.parallel(len(rows)):
        rows[row], keys[row] = row, row // window * (longest + 1) + longest - length(row)
    sort_by_key(rows, keys, (len(rows) // window + 1) * (longest + 1))
    for k in ut.parallel(len(rows)):
        lengths[k] = length(rows[k])
    firsts[:-1] = lengths[::_ROWS]
    sum_preceding(firsts)


@ut.kernel(checked=False)
def _place_entries(starts: Any, indices: Any, slices: Slices, places: Any) -> None:
    for k in ut.parallel(len(slices.rows)):
        for n in range(slices.lengths[k]):
            entry = int(starts[slices.rows[k]]) + n
            place = (int(slices.starts[k // _ROWS]) + n) * _ROWS + k % _ROWS
            places[entry], slices.columns[place] = place, indices[entry]
    for step in ut.parallel(len(slices.runs)):  # A gap has the column 0, so it is in no run.
        columns = slices.columns[step * _ROWS : (step + 1) * _ROWS]
        is_run = all(columns[lane] == columns[0] + lane for lane in range(1, _ROWS))
        slices.runs[step] = int(columns[0]) if is_run else -1
