"""Banded systems by LAPACK, and their derivatives.

As in SciPy, element `(i, j)` of the matrix is at `bands[upper + i - j, j]`.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.matrices import LinAlgError, by_columns, working_dtype
from undertow.language.numpy.primitives import (
    Shape,
    add_to,
    as_array,
    conjugated,
    constant,
    copied,
    fold,
    fortran,
    generate,
    item,
)
from undertow.language.numpy.solvers import require_finite


def _row_or_zero(a: Any, row: Any, column: Any) -> Any:
    is_inside = (row >= 0) & (row < len(a))
    return where(is_inside, item(a, (min(max(row, 0), len(a) - 1), column)), 0)


@Routine
def _solve(bands: Any, b: Any, x: Any, *, upper: int, lower: int) -> None:
    (rows, n), (sides, stride) = bands.shape, by_columns(b)
    status = np.zeros((), np.int32)
    if lower == upper == 1:
        three = [copied(as_array(x), x.dtype) for x in (bands[2], bands[1], bands[0, 1:])]
        arguments = n, b.shape[1], *three, sides, stride, status
        fortran("lapack.gtsv", *arguments, writes=(*three, sides, status))
    else:
        factors = np.zeros((n, lower + rows), bands.dtype)  # Pivoting fills `lower` more bands.
        add_to(factors[:, lower:], bands.T)
        pivots = np.zeros(n, np.int32)
        arguments = (
            n,
            lower,
            upper,
            b.shape[1],
            factors,
            lower + rows,
            pivots,
            sides,
            stride,
            status,
        )
        fortran("lapack.gbsv", *arguments, writes=(factors, pivots, sides, status))
    require(status == 0, LinAlgError, "the matrix is singular")
    add_to(x, sides.T)


def _solution(bands: Any, b: Any, upper: int, lower: int) -> Any:
    x = np.zeros(b.shape, working_dtype(bands, b))
    _solve(copied(bands, x.dtype), copied(b, x.dtype), x, upper=upper, lower=lower)
    return x


@_solve.forward_rule
def _(
    bands: Any, b: Any, x: Any, bands_tan: Any, b_tan: Any, x_tan: Any, *, upper: int, lower: int
) -> None:
    solution = _solution(bands, b, upper, lower)

    def residual(index: Shape) -> Any:
        def term(band: Shape) -> Any:
            j = index[0] + upper - band[0]
            return _row_or_zero(bands_tan.T, j, band[0]) * _row_or_zero(solution, j, index[1])

        return item(b_tan, index) - fold("add", bands.shape[:1], term, b.dtype)

    add_to(x, solution)
    add_to(x_tan, _solution(bands, as_array(generate(b.shape, residual)), upper, lower))


@_solve.reverse_rule
def _(
    bands: Any, b: Any, x: Any, bands_adj: Any, b_adj: Any, x_adj: Any, *, upper: int, lower: int
) -> None:
    def of_adjoint(index: Shape) -> Any:
        band, j = index
        return conjugated(_row_or_zero(bands.T, j + band - lower, lower + upper - band))

    solution = _solution(bands, b, upper, lower)
    side_adj = _solution(as_array(generate(bands.shape, of_adjoint)), x_adj, lower, upper)

    def band_adj(index: Shape) -> Any:
        def term(side: Shape) -> Any:
            weight = _row_or_zero(side_adj, index[1] + index[0] - upper, side[0])
            return -weight * conjugated(item(solution, (index[1], side[0])))

        return fold("add", b.shape[1:], term, b.dtype)

    add_to(b_adj, side_adj)
    add_to(bands_adj, generate(bands.shape, band_adj))


@implements("scipy.linalg.solve_banded")
def solve_banded(l_and_u: Any, ab: Any, b: Any, *, check_finite: Any = True) -> Any:
    (lower, upper), bands, b = constant(l_and_u), as_array(ab), as_array(b)
    require(
        bands.ndim == 2 and b.ndim in (1, 2),
        TypeError,
        "`solve_banded` in a kernel takes one system",
    )
    fits = (min(lower, upper) >= 0) & (len(bands) == lower + upper + 1) & (bands.shape[1] == len(b))
    require(fits, ValueError, f"shapes {bands.shape} and {b.shape} do not suit the bands {l_and_u}")
    require_finite(check_finite, bands, b)
    x = _solution(bands, b if b.ndim == 2 else b[:, None], upper, lower)
    return x if b.ndim == 2 else copied(x[:, 0], x.dtype)
