"""Linear systems and determinants by LAPACK, and their derivatives.

LAPACK reads matrices by columns, so it is given transposed copies, which it may overwrite.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language import small_linalg
from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    as_array,
    constant,
    copied,
    for_each,
    fortran,
    is_small,
    item,
    put,
)
from undertow.language.small_linalg.elimination import MOST_ROWS

LinAlgError = np.linalg.LinAlgError


def working_dtype(*arrays: Any) -> Any:
    return np.float32 if all([a.dtype == np.float32 for a in arrays]) else np.float64  # noqa: C419


def one_matrix(a: Any, name: str) -> Any:
    a = as_array(a)
    require(a.ndim <= 2, TypeError, f"`{name}` takes one matrix in a kernel; loop over the stack")
    require(a.ndim == 2, LinAlgError, f"`{name}` takes a matrix, not shape {a.shape}")
    return a


def square_matrix(a: Any, name: str) -> Any:
    a = one_matrix(a, name)
    require(a.shape[0] == a.shape[1], LinAlgError, f"`{name}` takes a square matrix, not {a.shape}")
    return a


def by_columns(a: Any) -> Any:
    """Returns a copy of a matrix as LAPACK takes it, and its leading dimension."""
    return copied(a.T, a.dtype), max(len(a), 1)


def add_to(target: Any, value: Any) -> None:
    value = as_array(value)
    for_each(target.shape, lambda index: put(target, index, item(value, index), "add"))


def _solved(routine: Any, a: Any, b: Any, name: str) -> Any:
    """Returns what `routine(a, b, x)` adds to `x`. `b` is a vector or a matrix."""
    a, b = square_matrix(a, name), as_array(b)
    message = f"`{name}` cannot take shapes {a.shape} and {b.shape}"
    require(b.ndim in (1, 2), ValueError, message)
    require(len(a) == len(b), ValueError, message)
    dtype = working_dtype(a, b)
    sides = copied(b if b.ndim == 2 else b[:, None], dtype)
    x = np.zeros(sides.shape, dtype)
    routine(copied(a, dtype), sides, x)
    return x if b.ndim == 2 else copied(x[:, 0], dtype)


@Routine
def _solve(a: Any, b: Any, x: Any) -> None:
    (factors, stride), (sides, _) = by_columns(a), by_columns(b)
    pivots, status = np.zeros(len(a), np.int32), np.zeros((), np.int32)
    arguments = len(a), b.shape[1], factors, stride, pivots, sides, stride, status
    fortran("lapack.gesv", *arguments, writes=(factors, pivots, sides, status))
    require(status == 0, LinAlgError, "the matrix is singular")
    add_to(x, sides.T)


@_solve.forward_rule
def _(a: Any, b: Any, x: Any, a_tan: Any, b_tan: Any, x_tan: Any) -> None:
    solution = _solve_any_size(a, b)
    add_to(x, solution)
    add_to(x_tan, _solve_any_size(a, b_tan - a_tan @ solution))


@_solve.reverse_rule
def _(a: Any, b: Any, x: Any, a_adj: Any, b_adj: Any, x_adj: Any) -> None:
    side_adj = _solve_any_size(a.T, x_adj)
    add_to(b_adj, side_adj)
    add_to(a_adj, -side_adj @ _solve_any_size(a, b).T)


def _solve_any_size(a: Any, b: Any) -> Any:
    return _solved(_solve, a, b, "np.linalg.solve")


def _invert_any_size(a: Any) -> Any:
    return _solved(_solve, a, np.eye(len(a), dtype=working_dtype(a)), "np.linalg.inv")


@implements("np.linalg.solve")
def solve(a: Any, b: Any) -> Any:
    if is_small(a, MOST_ROWS) and is_small(b, MOST_ROWS):
        return small_linalg.solve(a, b)
    return _solve_any_size(a, b)


@implements("np.linalg.inv")
def inv(a: Any) -> Any:
    if is_small(a, MOST_ROWS):
        return small_linalg.inverse(a)
    return _invert_any_size(square_matrix(a, "np.linalg.inv"))


@Routine
def _log_determinant(a: Any, result: Any) -> None:
    """Adds the sign to `result[0]`, and the logarithm of the magnitude to `result[1]`."""
    (factors, stride), n = by_columns(a), len(a)
    pivots, status = np.zeros(n, np.int32), np.zeros((), np.int32)
    fortran("lapack.getrf", n, n, factors, stride, pivots, status, writes=(factors, pivots, status))
    sign, total = 1.0, np.float64(0)
    for k in range(n):
        sign *= where((factors[k, k] < 0) == (pivots[k] == k + 1), -1, 1)
        total += np.log(abs(factors[k, k]))
    result[0] += where(status == 0, sign, 0)
    result[1] += where(status == 0, total, -math.inf)


@_log_determinant.forward_rule
def _(a: Any, result: Any, a_tan: Any, result_tan: Any) -> None:
    _log_determinant(a, result)
    result_tan[1] += np.sum(_invert_any_size(a).T * a_tan)


@_log_determinant.reverse_rule
def _(a: Any, result: Any, a_adj: Any, result_adj: Any) -> None:
    add_to(a_adj, result_adj[1] * _invert_any_size(a).T)


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@implements("np.linalg.slogdet")
def slogdet(a: Any) -> Any:
    a = square_matrix(a, "np.linalg.slogdet")
    result = np.zeros(2, working_dtype(a))
    _log_determinant(copied(a, result.dtype), result)
    return SlogdetResult(result[0], result[1])


@implements("np.linalg.det")
def det(a: Any) -> Any:
    if is_small(a, MOST_ROWS):
        return small_linalg.det(a)
    sign, logarithm = slogdet(square_matrix(a, "np.linalg.det"))
    return sign * np.exp(logarithm)


@Routine
def _solve_triangle(a: Any, b: Any, x: Any, *, lower: bool) -> None:
    (triangle, stride), (sides, _) = by_columns(a), by_columns(b)
    status = np.zeros((), np.int32)
    arguments = len(a), b.shape[1], triangle, stride, sides, stride, status
    fortran("lapack.trtrs", "L" if lower else "U", "N", "N", *arguments, writes=(sides, status))
    require(status == 0, LinAlgError, "the matrix is singular")
    add_to(x, sides.T)


@_solve_triangle.forward_rule
def _(a: Any, b: Any, x: Any, a_tan: Any, b_tan: Any, x_tan: Any, *, lower: bool) -> None:
    solution = substitute(a, b, lower)
    used = np.tril(a_tan) if lower else np.triu(a_tan)
    add_to(x, solution)
    add_to(x_tan, substitute(a, b_tan - used @ solution, lower))


@_solve_triangle.reverse_rule
def _(a: Any, b: Any, x: Any, a_adj: Any, b_adj: Any, x_adj: Any, *, lower: bool) -> None:
    side_adj = substitute(a.T, x_adj, not lower)
    full = -side_adj @ substitute(a, b, lower).T
    add_to(b_adj, side_adj)
    add_to(a_adj, np.tril(full) if lower else np.triu(full))


def substitute(a: Any, b: Any, lower: bool) -> Any:
    return _solved(lambda *arrays: _solve_triangle(*arrays, lower=lower), a, b, "solve_triangular")


def _require_finite(check_finite: Any, a: Any, b: Any) -> None:
    if check_finite:
        is_finite = np.all(np.isfinite(a)) & np.all(np.isfinite(b))
        require(is_finite, ValueError, "the arrays must not hold infinities or NaNs")


@implements("scipy.linalg.solve_triangular")
def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: Any = False, *, check_finite: Any = True
) -> Any:
    _require_finite(check_finite, a, b)
    trans, lower = constant(trans), bool(constant(lower))
    require(trans in (0, 1, 2, "N", "T", "C"), ValueError, f"`trans` cannot be {trans}")
    return substitute(a, b, lower) if trans in (0, "N") else substitute(a.T, b, not lower)


@implements("scipy.linalg.cho_solve")
def cho_solve(c_and_lower: Any, b: Any, *, check_finite: Any = True) -> Any:
    factor, lower = c_and_lower
    _require_finite(check_finite, factor, b)
    factor = factor if constant(lower) else factor.T
    return substitute(factor.T, substitute(factor, b, True), False)
