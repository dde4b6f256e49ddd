"""Lays out the temporaries of a trace in one block of memory."""

import bisect

from undertow.runtime.memory.pool import ALIGNMENT

_LARGE = 64 << 10
_STAGGER = 5 * ALIGNMENT  # Without it, large arrays of one size would share cache sets.


class Arena:
    """Gives out offsets, and reuses those that are given back. All lie below `size`."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # Each has its start and end. They are in order.

    def take(self, nbytes: int) -> int:
        nbytes, gaps = _padded(nbytes), self._gaps
        for k, (start, end) in enumerate(gaps):
            if end - start >= nbytes or end == self.size:
                gaps[k : k + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                break
        else:
            start = self.size
        self.size = max(self.size, start + nbytes)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end, gaps = start + _padded(nbytes), self._gaps
        first = stop = bisect.bisect(gaps, (start, end))
        if first and gaps[first - 1][1] == start:
            first -= 1
            start = gaps[first][0]
        if stop < len(gaps) and gaps[stop][0] == end:
            end = gaps[stop][1]
            stop += 1
        gaps[first:stop] = [(start, end)]


def _padded(nbytes: int) -> int:
    return (nbytes + -nbytes % ALIGNMENT or ALIGNMENT) + _STAGGER * (nbytes >= _LARGE)
