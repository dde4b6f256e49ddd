"""Finds a sparse matrix from its products with vectors, with no dense intermediate.

A NaN in a seed reaches exactly the results that depend on it, and nothing can cancel it. So one
product shows which rows a set of columns touches. The columns are split into ever smaller blocks.
Blocks that share no row get one colour and are probed together, so a banded matrix takes a number
of products that grows only with the logarithm of its size. The last level has single columns, and
one product for each colour then gives their values.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from undertow.runtime.calling.kernel import kernel
from undertow.runtime.options import config

Product = Callable[[np.ndarray], np.ndarray]

_PARTS = 4  # Each level splits a block into this many.
_HEAD_START = 256  # A search may make this many products before the next is worth compiling.


class Search:
    """The search for the matrix of this `shape` by which `product` multiplies a vector."""

    def __init__(self, product: Product, shape: tuple[int, int]) -> None:
        self._product, self._shape = product, shape
        self._width = 1  # A block has this many columns.
        while self._width < shape[1]:
            self._width *= _PARTS
        # Each of these pairs is a row, and a block of columns that may have an entry in it.
        self._rows = np.arange(shape[0] if shape[1] else 0)
        self._blocks = np.zeros_like(self._rows)
        self._products = 0

    @property
    def is_done(self) -> bool:
        return self._width == 1 or not len(self._rows)

    @property
    def least_cost(self) -> int:
        """The products that it has made, and the fewest that its next level can take."""
        return self._products + _PARTS * int(np.bincount(self._rows).max(initial=0))

    def refine(self) -> None:
        width, found = self._width // _PARTS, []
        for blocks, rows, owners in self._by_colour():
            for part in range(_PARTS):
                seed = np.zeros((-(-self._shape[1] // self._width), _PARTS, width))
                seed[blocks, part] = np.nan
                is_hit = np.isnan(self._product(seed.ravel()[: self._shape[1]])[rows])
                found.append((rows[is_hit], owners[is_hit] * _PARTS + part))
                self._products += 1
        self._rows, self._blocks = map(np.concatenate, zip(*found, strict=True))
        # A derivative that is NaN by itself may seem to depend on a part past the last column.
        exists = self._blocks * width < self._shape[1]
        self._rows, self._blocks, self._width = self._rows[exists], self._blocks[exists], width

    def matrix(self) -> Any:
        """Returns the result, once the search `is_done`."""
        found = []
        for columns, rows, owners in self._by_colour():
            seed = np.zeros(self._shape[1])
            seed[columns] = 1
            found.append((self._product(seed)[rows], rows, owners))
        if not found:
            return scipy.sparse.coo_array(self._shape)
        values, rows, columns = map(np.concatenate, zip(*found, strict=True))
        return scipy.sparse.coo_array((values, (rows, columns)), self._shape)

    def _by_colour(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields sets of blocks that share no row, each with the rows and blocks of its pairs."""
        if not len(self._rows):
            return
        shape = self._shape[0], -(-self._shape[1] // self._width)
        marks = np.ones(len(self._rows), bool)
        by_row = scipy.sparse.csr_array((marks, (self._rows, self._blocks)), shape)
        by_block = by_row.tocsc()
        colours, seen_by = np.full((2, shape[1]), -1)
        with config(backend="cpu"):
            _colour(
                by_row.indptr, by_row.indices, by_block.indptr, by_block.indices, colours, seen_by
            )
        count = colours.max() + 1
        groups = zip(
            _positions(colours, count), _positions(colours[self._blocks], count), strict=True
        )
        for blocks, pairs in groups:
            yield blocks, self._rows[pairs], self._blocks[pairs]


def _positions(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns where each label below `count` stands."""
    order = np.argsort(labels.astype(np.min_scalar_type(count)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(labels, minlength=count))[:-1])


@kernel
def _colour(
    row_starts: Any, blocks: Any, block_starts: Any, rows: Any, colours: Any, seen_by: Any
) -> None:
    """Gives each block the least colour that no earlier block in any of its rows has."""
    for block in range(len(colours)):
        for p in range(block_starts[block], block_starts[block + 1]):
            for q in range(row_starts[rows[p]], row_starts[rows[p] + 1]):
                if blocks[q] < block:
                    seen_by[colours[blocks[q]]] = block
        colour = 0
        while seen_by[colour] == block:
            colour += 1
        colours[block] = colour


def first_to_finish(searches: Sequence[Search]) -> Search:
    """Advances whichever search is cheapest so far. One dense row or column spoils only one."""
    while True:
        costs = [search.least_cost + k * _HEAD_START for k, search in enumerate(searches)]
        search = searches[costs.index(min(costs))]
        if search.is_done:
            return search
        search.refine()


def require_within(matrix: Any, pattern: Any) -> None:
    """Raises if `matrix` has a nonzero where `pattern` has none."""
    allowed = scipy.sparse.csr_array(pattern)
    if allowed.shape != matrix.shape:
        raise ValueError(f"the pattern has shape {allowed.shape}, but the result {matrix.shape}")
    rows, columns = ((matrix != 0) > (allowed != 0)).nonzero()
    if len(rows):
        raise ValueError(
            f"entry ({rows[0]}, {columns[0]}) is not zero, but is outside the pattern; "
            "widen the pattern, or pass sparse=True"
        )
