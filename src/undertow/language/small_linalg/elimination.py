"""Determinants, inverses and linear systems. Rows are exchanged by selects, not by branches."""

import itertools
from typing import Any

from undertow.frontend.definitions.func import func, jvp_of
from undertow.language.elementwise import where
from undertow.language.intrinsics import require, unrolled
from undertow.language.small_linalg.operands import (
    cast_like,
    greatest_magnitude,
    square_matrix,
    to_working_dtype,
)
from undertow.language.vectors import cross, dot, eye, mat, outer

MOST_ROWS = 12  # the code is unrolled, so it grows as the cube of the number of rows
_PAIRS = tuple(itertools.combinations(range(4), 2))


@func
def _determinant_by_minors(m: Any) -> Any:
    """Expands a polynomial in the entries, whose derivatives hold at singular matrices too."""
    if len(m) == 1:
        return m[0, 0]
    if len(m) == 2:
        return cross(m[0], m[1])
    if len(m) == 3:
        return dot(m[0], cross(m[1], m[2]))
    a, b = ([m[r, i] * m[r + 1, j] - m[r, j] * m[r + 1, i] for i, j in _PAIRS] for r in (0, 2))
    return a[0] * b[5] - a[1] * b[4] + a[2] * b[3] + a[3] * b[2] - a[4] * b[1] + a[5] * b[0]


@func
def _pivot_rows(m: Any, sizes: Any) -> Any:
    """Returns `m` with the row of greatest size first, and whether the permutation is odd."""
    first, best, odd = m[0].copy(), sizes[0], False
    rest: Any = ()
    for k in unrolled(1, len(m)):
        better = sizes[k] > best
        rest = (*rest, where(better, first, m[k]))
        first, best, odd = where(better, m[k], first), where(better, sizes[k], best), odd ^ better
    return mat((first, *rest)), odd


@func
def _determinant(m: Any) -> Any:
    if len(m) <= 4:
        return _determinant_by_minors(m)
    # With complete pivoting, a pivot is zero only if the whole remaining matrix is. That has at
    # least four rows, so derivatives up to the third are zero there, as they should be.
    product = 1.0
    for _ in unrolled(len(m) - 3):
        m, odd_rows = _pivot_rows(m, [greatest_magnitude(row) for row in m])
        m, odd_columns = _pivot_rows(m.T, abs(m[0]))
        pivot = m[0, 0]
        product = product * where(odd_rows ^ odd_columns, -pivot, pivot)
        m = m[1:, 1:] - outer(m[1:, 0] / where(pivot == 0, 1, pivot), m[0, 1:])
    return product * _determinant_by_minors(m)


@func
def det(m: Any) -> Any:
    """Returns the determinant of a square matrix."""
    return cast_like(_determinant(square_matrix(m, "ut.det", MOST_ROWS)), m)


@func
def _eliminate(a: Any, b: Any) -> Any:
    """Solves `a @ x = b` for a matrix `b`, by Gaussian elimination with partial pivoting.

    It is linear in `b`, so a derivative rule may apply it to tangents.
    """
    finished: Any = ()
    for _ in unrolled(len(a) - 1):
        sizes = abs(a[:, 0])
        a, b = _pivot_rows(a, sizes)[0], _pivot_rows(b, sizes)[0]
        reciprocal = 1 / a[0, 0]
        row, side, column = a[0, 1:] * reciprocal, b[0] * reciprocal, a[1:, 0]
        finished = ((row, side), *finished)
        a, b = a[1:, 1:] - outer(column, row), b[1:] - outer(column, side)
    solved: Any = (b[0] * (1 / a[0, 0]),)
    for row, side in finished:
        solved = (side - row @ mat(solved), *solved)
    return mat(solved)


@func
def _solve(a: Any, b: Any) -> Any:
    return _eliminate(a, b)


@jvp_of(_solve)
def _(a: Any, b: Any, da: Any, db: Any) -> Any:
    x = _solve(a, b)
    return x, _eliminate(a, db - da @ x)


@func
def _invert(m: Any) -> Any:
    return _eliminate(m, eye(len(m), m.dtype))


@jvp_of(_invert)
def _(m: Any, dm: Any) -> Any:
    result = _invert(m)
    return result, -(result @ dm @ result)


@func
def inverse(m: Any) -> Any:
    """Returns the inverse of a square matrix. That of a singular one holds infinities or NaNs."""
    return cast_like(_invert(square_matrix(m, "ut.inverse", MOST_ROWS)), m)


@func
def solve(a: Any, b: Any) -> Any:
    """Returns the `x` for which `a @ x` is `b`, which is a vector or a matrix."""
    matrix, side = square_matrix(a, "ut.solve", MOST_ROWS), to_working_dtype(b)
    fits = side.ndim in (1, 2) and len(side) == len(matrix)
    require(fits, TypeError, f"ut.solve needs a vector or matrix of {len(matrix)} rows as `b`")
    mixed = a[0][0] * b[0]
    dtype = to_working_dtype(mixed).dtype
    matrix, side = matrix.astype(dtype), side.astype(dtype)
    x = _solve(matrix, side) if side.ndim == 2 else _solve(matrix, mat((side,)).T)[:, 0]
    return cast_like(x, mixed)
