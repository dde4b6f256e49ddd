"""Colours the columns of a pattern, so that no row has two entries of one colour."""

from typing import Any

import numpy as np
import scipy.sparse

from undertow.runtime.calling.kernel import kernel


def colour_columns(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], wishes: np.ndarray | None = None
) -> np.ndarray:
    """Gives each column in turn the first free colour, counting round from the one in `wishes`.

    New colours are added only when there is no other way.
    """
    wishes = np.zeros(shape[1], np.int32) if wishes is None else wishes
    by_row = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
    by_column = by_row.tocsc()
    colours, count = wishes.astype(np.int32), int(wishes.max(initial=0)) + 1
    seen_by = np.full(shape[1] + count, -1, np.int32)
    _colour(
        by_row.indptr, by_row.indices, by_column.indptr, by_column.indices, colours, count, seen_by
    )
    return colours


@kernel
def _colour(
    row_starts: Any, columns: Any, starts: Any, rows: Any, colours: Any, count: int, seen_by: Any
) -> None:
    for column in range(len(colours)):
        for p in range(starts[column], starts[column + 1]):
            for q in range(row_starts[rows[p]], row_starts[rows[p] + 1]):
                if columns[q] >= column:  # They are in order, and the rest have no colour yet.
                    break
                seen_by[colours[columns[q]]] = column
        colour, tries = int(colours[column]), 0
        while seen_by[colour] == column:
            tries += 1
            colour = (colour + 1) % count if tries < count else tries
        colours[column] = colour
