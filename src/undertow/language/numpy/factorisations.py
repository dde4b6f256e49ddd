"""The LU, Cholesky and QR factorisations by LAPACK, and their derivatives."""

from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.matrices import (
    LinAlgError,
    by_columns,
    hermitian,
    lower_half,
    matrices,
    over_stack,
    square_matrices,
    working_dtype,
)
from undertow.language.numpy.primitives import (
    add_to,
    adjoint,
    as_array,
    constant,
    copied,
    fortran,
    generate,
    is_complex,
    item,
    require_rank,
)
from undertow.language.numpy.solvers import require_finite, solve, solve_triangular, substitute


@Routine
def _lu(a: Any, packed: Any, swaps: Any) -> None:
    """Row `k` is swapped with row `swaps[k]`. Those are floats, as a routine's results all are."""
    (work, stride), n = by_columns(a), len(a)
    pivots, status = np.zeros(n, np.int32), np.zeros((), np.int32)
    fortran("lapack.getrf", n, n, work, stride, pivots, status, writes=(work, pivots, status))
    add_to(packed, work.T)
    add_to(swaps, pivots - 1)


@_lu.forward_rule
def _(a: Any, packed: Any, swaps: Any, a_tan: Any, packed_tan: Any, swaps_tan: Any) -> None:
    factors, pivots = _packed_factors(a)
    lower, upper = _unit_lower(factors), np.triu(factors)
    inner = substitute(upper.T, substitute(lower, a_tan[_row_order(pivots)], True).T, True).T
    add_to(packed, factors)
    add_to(swaps, pivots)
    add_to(packed_tan, lower @ np.tril(inner, -1) + np.triu(inner) @ upper)


@_lu.reverse_rule
def _(a: Any, packed: Any, swaps: Any, a_adj: Any, packed_adj: Any, swaps_adj: Any) -> None:
    factors, pivots = _packed_factors(a)
    left, upper = adjoint(_unit_lower(factors)), np.triu(factors)
    inner = np.tril(left @ np.tril(packed_adj, -1), -1)
    inner += np.triu(np.triu(packed_adj) @ adjoint(upper))
    permuted = substitute(left, adjoint(substitute(upper, adjoint(inner), False)), False)
    add_to(a_adj, permuted[_inverse_order(_row_order(pivots))])


def _packed_factors(a: Any) -> Any:
    packed, swaps = np.zeros(a.shape, working_dtype(a)), np.zeros(len(a))
    _lu(copied(a, packed.dtype), packed, swaps)
    return packed, copied(swaps, np.int32)


def _unit_lower(packed: Any) -> Any:
    return np.tril(packed, -1) + np.eye(len(packed), dtype=packed.dtype)


def _row_order(pivots: Any) -> Any:
    order = np.arange(len(pivots))
    for k in range(len(pivots)):
        require(0 <= pivots[k] < len(pivots), ValueError, f"a pivot cannot be {pivots[k]}")
        order[k], order[pivots[k]] = order[pivots[k]], order[k]
    return order


def _inverse_order(order: Any) -> Any:
    inverse = np.zeros(len(order), np.int64)
    inverse[order] = np.arange(len(order))
    return inverse


@implements("scipy.linalg.lu_factor")
def lu_factor(a: Any, *, check_finite: Any = True) -> Any:
    a = square_matrices(a, "lu_factor")
    require_rank(a, 2, "lu_factor")
    require_finite(check_finite, a)
    return _packed_factors(a)


@implements("scipy.linalg.lu_solve")
def lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0, *, check_finite: Any = True) -> Any:
    packed, b, trans = square_matrices(lu_and_piv[0], "lu_solve"), as_array(b), constant(trans)
    require_rank(packed, 2, "lu_solve")
    require_finite(check_finite, b)
    order, lower = _row_order(as_array(lu_and_piv[1])), _unit_lower(packed)
    fits = 0 < b.ndim < 3 and len(b) == len(packed) == len(order)
    require(fits, ValueError, f"`lu_solve` cannot take shapes {packed.shape} and {b.shape}")
    if trans == 0:
        half = solve_triangular(lower, b[order], 0, True, check_finite=False)
        return solve_triangular(packed, half, check_finite=False)
    half = solve_triangular(packed, b, trans, check_finite=False)
    return solve_triangular(lower, half, trans, True, check_finite=False)[_inverse_order(order)]


@Routine
def _cholesky(a: Any, factor: Any) -> None:
    # To LAPACK, which sees the matrix transposed, its lower triangle is the upper.
    work, status = copied(a, a.dtype), np.zeros((), np.int32)
    fortran("lapack.potrf", "U", len(a), work, max(len(a), 1), status, writes=(work, status))
    require(status == 0, LinAlgError, "the matrix is not positive definite")
    add_to(factor, np.tril(work))


@_cholesky.forward_rule
def _(a: Any, factor: Any, a_tan: Any, factor_tan: Any) -> None:
    lower = _lower_factor(a)
    inner = substitute(lower, adjoint(substitute(lower, hermitian(a_tan), True)), True)
    add_to(factor, lower)
    add_to(factor_tan, lower @ lower_half(inner))


@_cholesky.reverse_rule
def _(a: Any, factor: Any, a_adj: Any, factor_adj: Any) -> None:
    upper = adjoint(_lower_factor(a))
    inner = lower_half(upper @ np.tril(factor_adj))
    full = substitute(upper, adjoint(substitute(upper, inner, False)), False)
    add_to(a_adj, lower_half(full + adjoint(full)))


def _lower_factor(a: Any) -> Any:
    factor = np.zeros(a.shape, working_dtype(a))
    _cholesky(copied(a, factor.dtype), factor)
    return factor


@implements("np.linalg.cholesky")
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    a = square_matrices(a, "np.linalg.cholesky")
    dtype = working_dtype(a)

    def factorise(m: Any) -> Any:
        return (copied(_lower_factor(m.T).T, dtype) if constant(upper) else _lower_factor(m),)

    return over_stack(factorise, ((a.shape[-2:], dtype),), a)[0]


@implements("scipy.linalg.cholesky")
def scipy_cholesky(a: Any, lower: Any = False, *, check_finite: Any = True) -> Any:
    require_finite(check_finite, a)
    return cholesky(a, upper=not constant(lower))


@implements("scipy.linalg.cho_factor")
def cho_factor(a: Any, lower: Any = False, *, check_finite: Any = True) -> Any:
    return scipy_cholesky(a, lower, check_finite=check_finite), lower


@Routine
def _qr(a: Any, q: Any, r: Any) -> None:
    """The matrix has no more columns than rows."""
    (work, stride), (m, n) = by_columns(a), a.shape
    scales, floats = np.zeros(n, a.dtype), np.zeros(1 + 64 * n, a.dtype)
    status = np.zeros((), np.int32)
    arguments = work, stride, scales, floats, len(floats), status
    fortran("lapack.geqrf", m, n, *arguments, writes=(work, scales, floats, status))
    add_to(r, generate(r.shape, lambda i: where(i[0] <= i[1], item(work, i[::-1]), 0)))
    name = "lapack.ungqr" if is_complex(a) else "lapack.orgqr"
    fortran(name, m, n, n, *arguments, writes=(work, floats, status))
    add_to(q, work.T)


@_qr.forward_rule
def _(a: Any, q: Any, r: Any, a_tan: Any, q_tan: Any, r_tan: Any) -> None:
    basis, upper = _tall_qr(a)
    scaled = substitute(upper.T, a_tan.T, True).T
    inner = adjoint(basis) @ scaled
    triangle = adjoint(lower_half(inner + adjoint(inner)))
    add_to(q, basis)
    add_to(r, upper)
    add_to(q_tan, scaled - basis @ triangle)
    add_to(r_tan, triangle @ upper)


@_qr.reverse_rule
def _(a: Any, q: Any, r: Any, a_adj: Any, q_adj: Any, r_adj: Any) -> None:
    basis, upper = _tall_qr(a)
    triangle_adj = np.triu(r_adj) @ adjoint(upper) - adjoint(basis) @ q_adj
    scaled_adj = q_adj + basis @ hermitian(adjoint(triangle_adj))
    add_to(a_adj, adjoint(substitute(upper, adjoint(scaled_adj), False)))


def _tall_qr(a: Any) -> Any:
    (m, n), dtype = a.shape, working_dtype(a)
    q, r = np.zeros((m, n), dtype), np.zeros((n, n), dtype)
    _qr(copied(a, dtype), q, r)
    return q, r


def completed(q: Any) -> Any:
    """Returns a square unitary matrix whose first columns are the orthonormal columns of `q`.

    It is the product of the Householder reflections that LAPACK's QR would apply to `q`. Once their
    signs are known, that is a smooth formula, which the compiler differentiates.
    """
    m, k = q.shape
    result = np.zeros((m, m), q.dtype)
    result[:, :k] = q
    if m > k:
        top, signs = copied(as_array(detach(q[:k])), q.dtype), np.empty(k, q.dtype)
        for j in range(k):
            signs[j] = where(top[j, j].real < 0, 1, -1)
            for i in range(j + 1, k):
                top[i, j + 1 :] -= top[i, j] / (top[j, j] - signs[j]) * top[j, j + 1 :]
        moves = as_array(np.eye(m, k, dtype=q.dtype) * signs - q)
        weights = solve(adjoint(moves[:k]), adjoint(q[k:]))
        result[:, k:] = np.eye(m, m - k, -k, q.dtype) + (moves * signs) @ weights
    return result


class QRResult(NamedTuple):
    Q: Any
    R: Any


@implements("np.linalg.qr")
def qr(a: Any, mode: Any = "reduced") -> Any:
    a = matrices(a, "np.linalg.qr")
    require(mode in ("reduced", "complete", "r"), TypeError, f"`qr` has no mode {mode} in a kernel")
    (m, n), dtype = a.shape[-2:], working_dtype(a)
    k = min(m, n)
    rows = m if mode == "complete" else k

    def factorise(matrix: Any) -> Any:
        (q, upper), r = _tall_qr(as_array(matrix[:, :k])), np.zeros((rows, n), dtype)
        r[:k, :k] = upper
        if n > k:
            r[:k, k:] = adjoint(q) @ matrix[:, k:]
        return completed(q) if mode == "complete" else q, r

    q, r = over_stack(factorise, (((m, rows), dtype), ((rows, n), dtype)), a)
    return r if mode == "r" else QRResult(q, r)
