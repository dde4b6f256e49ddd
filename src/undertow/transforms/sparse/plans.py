"""The pattern and colouring of a sparse Jacobian, which serve for as long as they stay true."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from undertow.language import parallel
from undertow.runtime.array.host_array import Array, as_span, asarray
from undertow.runtime.calling.kernel import kernel
from undertow.runtime.numpy.functions import empty, zeros
from undertow.transforms.directions.linear_maps import LinearMap
from undertow.transforms.sparse.colouring import colour_columns
from undertow.transforms.sparse.patterns import Part, find_entries, probe

_WIDEST = 32  # One product has at most this many colours.
_MOST_KEPT = 2  # This many products keep their seeds between calls.


class _Product(NamedTuple):
    """The product of the Jacobian, or of its transpose, with `width` colours from `first` on.

    Each entry that it gives has one of `columns`, one of `cells` in the flattened product, and one
    of `places` in the result. It is not used for the `skipped` rows.
    """

    is_forward: bool
    colours: np.ndarray
    first: int
    width: int
    skipped: np.ndarray
    columns: np.ndarray
    cells: np.ndarray
    places: np.ndarray

    def matrix(self, pullback: LinearMap) -> LinearMap | None:
        return pullback.transposed() if self.is_forward else pullback


class Plan:
    """How to compute the transpose of `pullback`, on its own pattern or on the given one."""

    def __init__(self, pullback: LinearMap, mode: str, pattern: Any) -> None:
        width, height = pullback.shape
        self._shape = height, width
        if pattern is not None and np.shape(pattern) != self._shape:
            raise ValueError(
                f"the pattern has shape {np.shape(pattern)}, but the result {self._shape}"
            )
        is_tall = mode == "forward" or (mode == "auto" and width <= 2 * height)
        forward = pullback.transposed() if is_tall and width and height else None
        other = (lambda: pullback) if forward else pullback.transposed
        parts = find_entries(forward or pullback, other if mode == "auto" else lambda: None)
        sides = list(zip(parts, (forward is not None, forward is None), strict=False))
        # An entry is known by its position in the flattened Jacobian.
        keys = [
            part.rows * width + part.columns if is_forward else part.columns * width + part.rows
            for part, is_forward in sides
        ]
        found = np.concatenate(keys)
        order, places = np.argsort(found, kind="stable"), np.empty(len(found), np.int64)
        stored, self._outside, places[order] = _arranged(found[order], pattern)
        self._products = [
            product
            for side, own in zip(sides, np.split(places, [len(keys[0])]), strict=False)
            for product in _products(*side, own)
        ]
        self._seeds: dict[int, Array] = {}
        self._is_full = len(found) == len(stored) + len(self._outside)
        rows, columns = np.divmod(stored, max(1, width))
        starts = np.r_[0, np.bincount(rows, minlength=height).cumsum()]
        index = _index_type(len(stored), *self._shape)
        self._indices, self._indptr = asarray(columns, index), asarray(starts, index)
        self._structure = self._structure_of(pullback)

    def _structure_of(self, pullback: LinearMap) -> Hashable | None:
        matrices = {each.is_forward: each.matrix(pullback) for each in self._products}
        found = [matrix and matrix.structure() for matrix in matrices.values()]
        return None if None in found else tuple(found)

    def suits(self, pullback: LinearMap) -> bool:
        """Whether another call's Jacobian has exactly the same entries."""
        if pullback.shape[::-1] != self._shape:
            return False
        structure = self._structure_of(pullback)
        if structure is not None and structure == self._structure:
            return True
        for product in self._products:
            if (matrix := product.matrix(pullback)) is None:
                return False
            labels = probe(matrix, product.colours, product.first, product.width)
            count = np.count_nonzero(labels) - np.count_nonzero(labels[product.skipped])
            pairs, size = labels.reshape(-1, 2), len(product.colours)
            if count != 2 * len(product.cells):
                return False
            if _count_changes(pairs, product.cells, product.columns, size):
                return False
        self._structure = structure
        return True

    def matrix(self, pullback: LinearMap, dtype: Any) -> Any:
        count = len(self._indices)
        values = (empty if self._is_full else zeros)(count + len(self._outside), dtype)
        for number, product in enumerate(self._products):
            matrix = product.matrix(pullback)
            assert matrix, "the plan suits this call"
            out = empty((matrix.shape[0], product.width), matrix.dtype.numpy)
            if (seeds := self._seeds.get(number)) is None or seeds.dtype != out.dtype:
                seeds = empty((matrix.shape[1], product.width), out.dtype)
                _seed(product.colours, product.first, seeds)
                if number < _MOST_KEPT:
                    self._seeds[number] = seeds
            matrix.multiply(as_span(seeds), as_span(out))
            _move(out.reshape(-1), product.cells, values, product.places)
        data = np.asarray(values)
        for key in self._outside[data[count:] != 0][:1]:
            raise ValueError(
                f"entry {divmod(int(key), self._shape[1])} is not zero, but is outside the "
                "pattern; widen the pattern, or pass sparse=True"
            )
        indices = [np.asarray(each.copy()) for each in (self._indices, self._indptr)]
        return scipy.sparse.csr_array((data[:count], *indices), self._shape)


def _index_type(*sizes: int) -> Any:
    return np.int32 if max(sizes) < 2**31 else np.int64


def _arranged(found: np.ndarray, pattern: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the result's entries, those outside `pattern`, and the place of each of `found`.

    The entries outside go after the result's own, where they are checked. All are in order.
    """
    if pattern is None:
        return found, found[:0], np.arange(len(found))
    entries = scipy.sparse.coo_array(pattern, copy=True)
    entries.sum_duplicates()
    stored = np.sort(entries.row.astype(np.int64) * entries.shape[1] + entries.col)
    places = np.searchsorted(stored, found)
    is_outside = np.append(stored, -1)[places] != found
    places[is_outside] = len(stored) + np.arange(np.count_nonzero(is_outside))
    return stored, found[is_outside], places


def _products(part: Part, is_forward: bool, places: np.ndarray) -> list[_Product]:
    """Colours a part. Each of its entries has one of `places`."""
    shape = len(part.wanted), len(part.seeded)
    if not min(shape):
        return []
    colours = np.where(part.seeded, colour_columns(part.rows, part.columns, shape), -1)
    colours = colours.astype(np.int32)
    index = _index_type(shape[0] * _WIDEST, shape[1], places.max(initial=0))
    own, count, skipped = colours[part.columns], colours.max() + 1, np.flatnonzero(~part.wanted)
    products = []
    for first in range(0, count, _WIDEST):
        width = int(min(_WIDEST, count - first))
        chosen = np.flatnonzero((first <= own) & (own < first + width))
        cells = part.rows[chosen] * width + own[chosen] - first
        entries = (x.astype(index) for x in (part.columns[chosen], cells, places[chosen]))
        products.append(_Product(is_forward, colours, first, width, skipped, *entries))
    return products


@kernel
def _seed(colours: Any, first: int, seeds: Any) -> None:
    for j in parallel(len(seeds)):
        for k in range(seeds.shape[1]):
            seeds[j, k] = 1.0 if colours[j] == first + k else 0.0


@kernel(checked=False)
def _move(product: Any, cells: Any, values: Any, places: Any) -> None:
    for n in parallel(len(cells)):
        values[places[n]] = product[cells[n]]


@kernel
def _count_changes(labels: Any, cells: Any, columns: Any, size: int) -> int:
    count = 0
    for n in parallel(len(cells)):
        if labels[cells[n], 0] != columns[n] + 1 or labels[cells[n], 1] != size - columns[n]:
            count += 1
    return count
