"""Distances between the rows of matrices."""

from typing import Any

import numpy as np

from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    fold,
    for_each,
    generate,
    item,
    put,
    require_equal,
    require_rank,
)


def _distance(metric: str, a: Any, i: Any, b: Any, j: Any) -> Any:
    is_known = metric in ("euclidean", "sqeuclidean", "cityblock")
    require(is_known, TypeError, f"a kernel has no metric {metric}; write it with broadcasting")

    def term(axis: Shape) -> Any:
        gap = np.float64(item(a, (i, *axis))) - item(b, (j, *axis))
        return abs(gap) if metric == "cityblock" else gap * gap

    total = fold("add", a.shape[1:], term, np.float64)
    # As with `norm`, the derivative is 0 where two points coincide.
    return np.sqrt(total) if metric == "euclidean" and total != 0 else total


@implements("scipy.spatial.distance.cdist")
def cdist(XA: Any, XB: Any, metric: Any = "euclidean") -> Any:
    a, b = as_array(XA), as_array(XB)
    require_rank(a, 2, "cdist")
    require_equal(a.shape[1:], b.shape[1:], f"the rows of shapes {a.shape} and {b.shape} differ")
    return generate((len(a), len(b)), lambda index: _distance(metric, a, index[0], b, index[1]))


def _row_start(i: Any, n: Any) -> Any:
    """Returns where the distances from point `i` to the later ones begin, among those of `n`."""
    return i * (2 * n - i - 1) // 2


@implements("scipy.spatial.distance.pdist")
def pdist(X: Any, metric: Any = "euclidean") -> Any:
    a = as_array(X)
    require_rank(a, 2, "pdist")
    n = len(a)
    result = np.empty(n * (n - 1) // 2)

    def fill_row(index: Shape) -> None:
        i = index[0]
        start = _row_start(i, n)
        for k in range(n - 1 - i):
            put(result, (start + k,), _distance(metric, a, i, a, i + 1 + k))

    for_each((n,), fill_row)
    return result


@implements("scipy.spatial.distance.squareform")
def squareform(X: Any) -> Any:
    a = as_array(X)
    if a.ndim == 2:
        is_valid = np.array_equal(a, a.T) and not np.any(np.diag(a))
        require(is_valid, ValueError, "the matrix must be symmetric, with zeros on its diagonal")
        return a[np.triu_indices(len(a), 1)]
    require_rank(a, 1, "squareform")
    n = int(np.sqrt(2 * len(a))) + 1
    require(n * (n - 1) == 2 * len(a), ValueError, f"no set of points has {len(a)} distances")

    def element(index: Shape) -> Any:
        i, j = min(index), max(index)
        return item(a, (_row_start(i, n) + j - i - 1,)) if i != j else a.dtype(0)

    return generate((n, n), element)
