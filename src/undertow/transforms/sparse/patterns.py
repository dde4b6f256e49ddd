"""Finds exactly which entries a matrix has, by sending labels through it in place of numbers.

A probe gives each row the last and the first column of each colour that it depends on. If those are
the same for every colour, the row is known in full. Otherwise the two columns are hints, and the
next colouring keeps them apart. So a row that stays open shows new entries at each step, and the
number of colours grows only as the longest such row does.

A few long rows would need a colour for each entry. They are found as columns of the transpose.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from undertow.language import parallel
from undertow.runtime.array.host_array import as_span
from undertow.runtime.calling.kernel import kernel
from undertow.runtime.numpy.functions import empty
from undertow.transforms.directions.linear_maps import LinearMap
from undertow.transforms.sparse.colouring import colour_columns

_WIDTH = 8  # One probe of a search tries this many colours.
_HEAD_START = 64  # The transpose is worth compiling once a step would take more colours than this.


class Part(NamedTuple):
    """All the entries of a matrix that are in its `wanted` rows and its `seeded` columns."""

    rows: np.ndarray
    columns: np.ndarray
    wanted: np.ndarray
    seeded: np.ndarray


def find_entries(matrix: LinearMap, transposed: Callable[[], LinearMap | None]) -> list[Part]:
    """Returns a part of the matrix and, if that leaves rows out, a part of its transpose."""
    first, second = _Search(matrix), None
    everything = np.ones(matrix.shape[1], bool)
    while first.is_open.any() and everything.any():
        if first.count > _HEAD_START and second is None and (other := transposed()):
            second = _Search(other)
        if second is None or first.count <= second.count + _HEAD_START:
            first.step(everything)
            continue
        second.step(first.is_open)
        if not second.is_open.any():
            return [first.part(everything), second.part(first.is_open)]
    return [first.part(everything)]


def probe(matrix: LinearMap, colours: np.ndarray, first: int, width: int) -> np.ndarray:
    """Returns two labels for each row and each of `width` colours, from colour `first` on.

    They are the greatest `j + 1` and the greatest `len(colours) - j` among the columns `j` of that
    colour on which the row depends, or 0 if there is none.
    """
    found, labels = (empty((n, 2 * width), np.int32) for n in matrix.shape)
    _label(colours, first, labels)
    matrix.reach(as_span(labels), as_span(found))
    return np.asarray(found).reshape(-1, width, 2)


@kernel
def _label(colours: Any, first: int, labels: Any) -> None:
    for j, k in parallel(labels.shape[0], labels.shape[1]):
        label = len(colours) - j if k & 1 else j + 1
        labels[j, k] = label if colours[j] == first + (k >> 1) else 0


class _Search:
    """The rows of one matrix. `count` is the number of colours that the next step will try."""

    def __init__(self, matrix: LinearMap) -> None:
        self._matrix, self._random = matrix, np.random.default_rng(0)
        self.is_open, self.count = np.ones(matrix.shape[0], bool), _WIDTH
        # An entry is kept as its position in the flattened matrix.
        self._hints = np.zeros(0, np.int64)
        self._found = [self._hints]

    def step(self, seeded: np.ndarray) -> None:
        size, colours = len(seeded), np.where(seeded, self._colours(), -1).astype(np.int32)
        entries, others, is_mixed = [], [], np.zeros_like(self.is_open)
        for first in range(0, colours.max() + 1, _WIDTH):
            labels = probe(self._matrix, colours, first, _WIDTH)
            cells = np.flatnonzero((labels[..., 0] != 0) & self.is_open[:, None])
            rows, (high, low) = cells // _WIDTH, labels.reshape(-1, 2).take(cells, 0).T
            # `reach` may give too great a label where several meet, which is only a poor hint.
            lasts, firsts = np.minimum(high, size) - 1, np.maximum(size - low, 0)
            mixed = np.flatnonzero(high != size + 1 - low)
            is_mixed[rows[mixed]] = True
            entries.append(rows * size + lasts)
            others.append(rows[mixed] * size + firsts[mixed])
        found = np.concatenate(entries)
        is_hint = is_mixed[found // size]
        self._found.append(found[~is_hint])
        self.is_open, kept = is_mixed, self._hints[is_mixed[self._hints // size]]
        hints = np.sort(np.concatenate([kept, found[is_hint], *others]))
        self._hints = hints[np.diff(hints, prepend=-1) > 0]  # `np.unique` takes far longer.
        longest = np.bincount(self._hints // size).max(initial=0)
        self.count = max(self.count * (1 + (len(self._hints) == len(kept))), 2 * int(longest))
        self.count += -self.count % _WIDTH

    def _colours(self) -> np.ndarray:
        shape = self._matrix.shape
        if self.count >= shape[1] or not len(self._hints):
            return np.arange(shape[1]) % self.count
        # Chance spreads the entries that are still unknown. It can only change how long this takes.
        wishes = self._random.integers(self.count, size=shape[1])
        return colour_columns(*np.divmod(self._hints, shape[1]), shape, wishes)

    def part(self, seeded: np.ndarray) -> Part:
        rows, columns = np.divmod(np.sort(np.concatenate(self._found)), max(1, len(seeded)))
        kept = seeded[columns]
        return Part(rows[kept], columns[kept], ~self.is_open, seeded)
