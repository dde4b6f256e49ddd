"""Linear systems and determinants by LAPACK, and their derivatives."""

import math
from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language import small_linalg
from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.matrices import (
    LinAlgError,
    by_columns,
    over_stack,
    square_matrices,
    working_dtype,
)
from undertow.language.numpy.primitives import (
    add_to,
    adjoint,
    as_array,
    conjugated,
    constant,
    copied,
    fortran,
    is_complex,
    is_small,
    is_tuple,
    real_dtype,
)
from undertow.language.small_linalg.elimination import MOST_ROWS


def _fits_registers(x: Any) -> Any:
    return is_small(x, MOST_ROWS) and np.ndim(x) <= 2 and (is_tuple(x) or not is_complex(x))


def _solved(f: Any, a: Any, b: Any, name: str) -> Any:
    """Returns `f(a, b)`, which takes two matrices. Here `b` may be a vector, and either a stack."""
    a, b = square_matrices(a, name), as_array(b)
    message = f"`{name}` cannot take shapes {a.shape} and {b.shape}"
    require(b.ndim > 0, ValueError, message)
    sides, dtype = b if b.ndim > 1 else b[:, None], working_dtype(a, b)
    require(a.shape[-1] == sides.shape[-2], ValueError, message)
    (x,) = over_stack(lambda *pair: (f(*pair),), ((sides.shape[-2:], dtype),), a, sides)
    return x if b.ndim > 1 else copied(as_array(x)[..., 0], dtype)


def _by_routine(routine: Any, a: Any, b: Any) -> Any:
    """Returns what `routine(a, b, x)` adds to `x`."""
    a, b = as_array(a), as_array(b)
    dtype = working_dtype(a, b)
    x = np.zeros(b.shape, dtype)
    routine(copied(a, dtype), copied(b, dtype), x)
    return x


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
    solution = _by_routine(_solve, a, b)
    add_to(x, solution)
    add_to(x_tan, _by_routine(_solve, a, b_tan - a_tan @ solution))


@_solve.reverse_rule
def _(a: Any, b: Any, x: Any, a_adj: Any, b_adj: Any, x_adj: Any) -> None:
    side_adj = _by_routine(_solve, adjoint(a), x_adj)
    add_to(b_adj, side_adj)
    add_to(a_adj, -side_adj @ adjoint(_by_routine(_solve, a, b)))


def _solve_matrices(a: Any, b: Any) -> Any:
    if _fits_registers(a) and _fits_registers(b):
        return small_linalg.solve(a, b)
    return _by_routine(_solve, a, b)


def _invert_by_lapack(a: Any) -> Any:
    return _by_routine(_solve, a, np.eye(len(a), dtype=working_dtype(a)))


@implements("np.linalg.solve")
def solve(a: Any, b: Any) -> Any:
    if _fits_registers(a) and _fits_registers(b):
        return small_linalg.solve(a, b)
    return _solved(_solve_matrices, a, b, "np.linalg.solve")


@implements("np.linalg.inv")
def inv(a: Any) -> Any:
    if _fits_registers(a):
        return small_linalg.inverse(a)
    a = square_matrices(a, "np.linalg.inv")
    if a.ndim == 2:
        return _invert_by_lapack(a)
    return over_stack(lambda m: (inv(m),), ((a.shape[-2:], working_dtype(a)),), a)[0]


@Routine
def _log_determinant(a: Any, sign: Any, logarithm: Any) -> None:
    """Adds the sign, and the logarithm of the magnitude, to arrays of one element."""
    (factors, stride), n = by_columns(a), len(a)
    pivots, status = np.zeros(n, np.int32), np.zeros((), np.int32)
    fortran("lapack.getrf", n, n, factors, stride, pivots, status, writes=(factors, pivots, status))
    product, total = a.dtype(1), np.float64(0)
    for k in range(n):
        pivot = factors[k, k]
        unit = pivot / abs(pivot) if is_complex(a) else where(pivot < 0, -1, 1)
        product *= where(pivots[k] == k + 1, unit, -unit)
        total += np.log(abs(pivot))
    sign[0] += where(status == 0, product, 0)
    logarithm[0] += where(status == 0, total, -math.inf)


@_log_determinant.forward_rule
def _(a: Any, sign: Any, logarithm: Any, a_tan: Any, sign_tan: Any, logarithm_tan: Any) -> None:
    (unit, size), change = _slogdet(a), np.sum(_invert_by_lapack(a).T * a_tan)
    sign[0] += unit
    logarithm[0] += size
    logarithm_tan[0] += change.real
    if is_complex(a):
        sign_tan[0] += 1j * unit * change.imag


@_log_determinant.reverse_rule
def _(a: Any, sign: Any, logarithm: Any, a_adj: Any, sign_adj: Any, logarithm_adj: Any) -> None:
    weight = logarithm_adj[0]
    if is_complex(a):
        weight = weight + 1j * (sign_adj[0] * conjugated(_slogdet(a)[0])).imag
    add_to(a_adj, weight * adjoint(_invert_by_lapack(a)))


def _slogdet(a: Any) -> Any:
    dtype = working_dtype(a)
    sign, logarithm = np.zeros(1, dtype), np.zeros(1, real_dtype(dtype))
    _log_determinant(copied(a, dtype), sign, logarithm)
    return sign[0], logarithm[0]


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@implements("np.linalg.slogdet")
def slogdet(a: Any) -> Any:
    a = square_matrices(a, "np.linalg.slogdet")
    dtype = working_dtype(a)
    return SlogdetResult(*over_stack(_slogdet, (((), dtype), ((), real_dtype(dtype))), a))


@implements("np.linalg.det")
def det(a: Any) -> Any:
    if _fits_registers(a):
        return small_linalg.det(a)
    a = square_matrices(a, "np.linalg.det")
    if a.ndim > 2:
        return over_stack(lambda m: (det(m),), (((), working_dtype(a)),), a)[0]
    sign, logarithm = _slogdet(a)
    return sign * np.exp(logarithm)


@Routine
def _solve_triangle(a: Any, b: Any, x: Any, *, lower: bool) -> None:
    # LAPACK only reads the triangle, so it is told to transpose it.
    (sides, stride), status = by_columns(b), np.zeros((), np.int32)
    arguments = len(a), b.shape[1], a, stride, sides, stride, status
    fortran("lapack.trtrs", "U" if lower else "L", "T", "N", *arguments, writes=(sides, status))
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
    side_adj = substitute(adjoint(a), x_adj, not lower)
    full = -side_adj @ adjoint(substitute(a, b, lower))
    add_to(b_adj, side_adj)
    add_to(a_adj, np.tril(full) if lower else np.triu(full))


def substitute(a: Any, b: Any, lower: bool) -> Any:
    """Solves for a matrix `b`, with one triangle of `a`."""
    return _by_routine(lambda *arrays: _solve_triangle(*arrays, lower=lower), a, b)


def require_finite(check_finite: Any, *arrays: Any) -> None:
    if check_finite:
        is_finite = all([np.all(np.isfinite(a)) for a in arrays])  # noqa: C419
        require(is_finite, ValueError, "the arrays must not hold infinities or NaNs")


@implements("scipy.linalg.solve_triangular")
def solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: Any = False, *, check_finite: Any = True
) -> Any:
    require_finite(check_finite, a, b)
    trans, lower = constant(trans), bool(constant(lower))
    require(trans in (0, 1, 2, "N", "T", "C"), ValueError, f"`trans` cannot be {trans}")

    def solve_one(triangle: Any, sides: Any) -> Any:
        if trans in (0, "N"):
            return substitute(triangle, sides, lower)
        return substitute(triangle.T if trans in (1, "T") else adjoint(triangle), sides, not lower)

    return _solved(solve_one, a, b, "solve_triangular")


@implements("scipy.linalg.cho_solve")
def cho_solve(c_and_lower: Any, b: Any, *, check_finite: Any = True) -> Any:
    factors, lower = c_and_lower
    require_finite(check_finite, factors, b)

    def solve_one(factor: Any, sides: Any) -> Any:
        left, right = (factor, adjoint(factor)) if constant(lower) else (adjoint(factor), factor)
        return substitute(right, substitute(left, sides, True), False)

    return _solved(solve_one, factors, b, "cho_solve")
