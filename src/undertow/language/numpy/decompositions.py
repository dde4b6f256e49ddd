"""Cholesky, eigenvalue, singular value and QR decompositions by LAPACK, and their derivatives."""

from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import require, singular
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    constant,
    copied,
    fold,
    fortran,
    generate,
    item,
)
from undertow.language.numpy.solvers import (
    LinAlgError,
    add_to,
    by_columns,
    one_matrix,
    square_matrix,
    substitute,
    working_dtype,
)

_ROUNDING = 32  # Values that are this many units in the last place apart count as equal.
_REPEATED = "a decomposition with repeated eigenvalues or singular values"


def _symmetric(a: Any) -> Any:
    """Returns the symmetric matrix that has the lower triangle of `a`."""
    return generate(a.shape, lambda index: item(a, (max(index), min(index))))


def _add_symmetric_adjoint(a_adj: Any, symmetric_adj: Any) -> None:
    add_to(a_adj, np.tril(symmetric_adj) + np.tril(symmetric_adj.T, -1))


@Routine
def _cholesky(a: Any, factor: Any) -> None:
    (work, stride), status = by_columns(a), np.zeros((), np.int32)
    fortran("lapack.potrf", "L", len(a), work, stride, status, writes=(work, status))
    require(status == 0, LinAlgError, "the matrix is not positive definite")
    add_to(factor, np.tril(work.T))


def _lower_half(a: Any) -> Any:
    """Returns the lower triangle, with its diagonal halved."""
    return (np.tril(a) + np.tril(a, -1)) / 2


@_cholesky.forward_rule
def _(a: Any, factor: Any, a_tan: Any, factor_tan: Any) -> None:
    lower = cholesky(a)
    inner = substitute(lower, substitute(lower, _symmetric(a_tan), True).T, True)
    add_to(factor, lower)
    add_to(factor_tan, lower @ _lower_half(inner))


@_cholesky.reverse_rule
def _(a: Any, factor: Any, a_adj: Any, factor_adj: Any) -> None:
    upper = cholesky(a).T
    inner = _lower_half(upper @ np.tril(factor_adj))
    _add_symmetric_adjoint(a_adj, substitute(upper, substitute(upper, inner, False).T, False))


@implements("np.linalg.cholesky")
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    a = square_matrix(a, "np.linalg.cholesky")
    dtype, upper = working_dtype(a), constant(upper)
    factor = np.zeros(a.shape, dtype)
    _cholesky(copied(a.T if upper else a, dtype), factor)
    return copied(factor.T, dtype) if upper else factor


@Routine
def _eigh(a: Any, values: Any, vectors: Any) -> None:
    (work, stride), n = by_columns(a), len(a)
    found, status = np.zeros(n, a.dtype), np.zeros((), np.int32)
    floats, integers = np.zeros(1 + 64 * n + 2 * n * n, a.dtype), np.zeros(3 + 5 * n, np.int32)
    arguments = n, work, stride, found, floats, len(floats), integers, len(integers), status
    fortran("lapack.syevd", "V", "L", *arguments, writes=(work, found, floats, integers, status))
    require(status == 0, LinAlgError, "the eigenvalues did not converge")
    add_to(values, found)
    add_to(vectors, work.T)


def _over_gaps(m: Any, values: Any, sign: int = -1) -> Any:
    """Divides `m[i, j]` by `values[j] + sign * values[i]`, and clears the diagonal.

    Where the divisor is within rounding error of 0, the result is 0 by convention.
    """
    m, limits = as_array(m), np.finfo(values.dtype)
    largest = fold("max", values.shape, lambda k: abs(detach(item(values, k))), values.dtype)

    def element(index: Shape) -> Any:
        if index[0] == index[1]:
            return values.dtype(0)
        gap = item(values, index[1:]) + sign * item(values, index[:1])
        is_zero = abs(gap) <= largest * (_ROUNDING * limits.eps) + limits.tiny
        reciprocal = where(is_zero, 0, 1 / where(is_zero, 1, gap))
        return item(m, index) * singular(reciprocal, not is_zero, _REPEATED)

    return generate(m.shape, element)


@_eigh.forward_rule
def _(a: Any, values: Any, vectors: Any, a_tan: Any, values_tan: Any, vectors_tan: Any) -> None:
    w, v = eigh(a)
    rotated = v.T @ _symmetric(a_tan) @ v
    add_to(values, w)
    add_to(vectors, v)
    add_to(values_tan, np.diag(rotated))
    add_to(vectors_tan, v @ _over_gaps(rotated, w))


@_eigh.reverse_rule
def _(a: Any, values: Any, vectors: Any, a_adj: Any, values_adj: Any, vectors_adj: Any) -> None:
    w, v = eigh(a)
    rotated = np.diag(values_adj) + _over_gaps(v.T @ vectors_adj, w)
    _add_symmetric_adjoint(a_adj, v @ rotated @ v.T)


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


@implements("np.linalg.eigh")
def eigh(a: Any, UPLO: Any = "L") -> Any:
    a = square_matrix(a, "np.linalg.eigh")
    require(UPLO == "L", TypeError, 'a kernel takes only `UPLO="L"`; transpose the matrix instead')
    dtype = working_dtype(a)
    values, vectors = np.zeros(len(a), dtype), np.zeros(a.shape, dtype)
    _eigh(copied(a, dtype), values, vectors)
    return EighResult(values, vectors)


@implements("np.linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return eigh(a, UPLO).eigenvalues


@Routine
def _svd(a: Any, u: Any, s: Any, v: Any) -> None:
    (work, stride), (m, n), k = by_columns(a), a.shape, len(s)
    left, values, right = [np.zeros(shape, a.dtype) for shape in ((k, m), k, (n, k))]
    floats = np.zeros(1 + 4 * k * k + 64 * (m + n), a.dtype)
    integers, status = np.zeros(8 * k, np.int32), np.zeros((), np.int32)
    results = values, left, stride, right, max(k, 1), floats, len(floats), integers, status
    written = work, values, left, right, floats, integers, status
    # LAPACK may never return from a matrix with an infinity in it.
    require(np.all(np.isfinite(a)), LinAlgError, "the singular values did not converge")
    fortran("lapack.gesdd", "S", m, n, work, stride, *results, writes=written)
    require(status == 0, LinAlgError, "the singular values did not converge")
    add_to(u, left.T)
    add_to(s, values)
    add_to(v, right)


def _over(numerator: Any, denominator: Any) -> Any:
    return where(denominator == 0, 0, numerator / denominator)


@_svd.forward_rule
def _(a: Any, u: Any, s: Any, v: Any, a_tan: Any, u_tan: Any, s_tan: Any, v_tan: Any) -> None:
    left, values, right = _thin_svd(a)
    rotated = left.T @ a_tan @ right
    # Both factors turn alike by the first, and in opposite ways by the second.
    alike = _over_gaps(rotated + rotated.T, values) / 2
    opposite = _over_gaps(rotated - rotated.T, values, 1) / 2
    add_to(u, left)
    add_to(s, values)
    add_to(v, right)
    add_to(u_tan, left @ (alike + opposite) + _over(a_tan @ right - left @ rotated, values))
    add_to(s_tan, np.diag(rotated))
    add_to(v_tan, right @ (alike - opposite) + _over(a_tan.T @ left - right @ rotated.T, values))


@_svd.reverse_rule
def _(a: Any, u: Any, s: Any, v: Any, a_adj: Any, u_adj: Any, s_adj: Any, v_adj: Any) -> None:
    left, values, right = _thin_svd(a)
    by_left, by_right = left.T @ u_adj, right.T @ v_adj
    alike = _over_gaps(by_left + by_right, values)
    opposite = _over_gaps(by_left - by_right, values, 1)
    rotated = np.diag(s_adj) + (alike + alike.T + opposite - opposite.T) / 2
    add_to(a_adj, (left @ rotated + _over(u_adj - left @ by_left, values)) @ right.T)
    add_to(a_adj, left @ _over(v_adj - right @ by_right, values).T)


def _thin_svd(a: Any) -> Any:
    """Returns `u`, `s` and `v`, which is not transposed."""
    (m, n), dtype = a.shape, working_dtype(a)
    k = min(m, n)
    u, s, v = [np.zeros(shape, dtype) for shape in ((m, k), k, (n, k))]
    _svd(copied(a, dtype), u, s, v)
    return u, s, v


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


@implements("np.linalg.svd")
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Any:
    a = one_matrix(a, "np.linalg.svd")
    u, s, v = _thin_svd(a)
    if not constant(compute_uv):
        return s
    message = "`np.linalg.svd` in a kernel needs a square matrix, or `full_matrices=False`"
    require(not full_matrices or a.shape[0] == a.shape[1], ValueError, message)
    return SVDResult(u, s, copied(v.T, v.dtype))


@Routine
def _qr(a: Any, q: Any, r: Any) -> None:
    (work, stride), (m, n) = by_columns(a), a.shape
    scales, floats = np.zeros(n, a.dtype), np.zeros(1 + 64 * n, a.dtype)
    status = np.zeros((), np.int32)
    arguments = work, stride, scales, floats, len(floats), status
    fortran("lapack.geqrf", m, n, *arguments, writes=(work, scales, floats, status))
    add_to(r, generate(r.shape, lambda i: where(i[0] <= i[1], item(work, i[::-1]), 0)))
    fortran("lapack.orgqr", m, n, n, *arguments, writes=(work, floats, status))
    add_to(q, work.T)


@_qr.forward_rule
def _(a: Any, q: Any, r: Any, a_tan: Any, q_tan: Any, r_tan: Any) -> None:
    basis, upper = qr(a)
    scaled = substitute(upper.T, a_tan.T, True).T
    inner = basis.T @ scaled
    triangle = np.triu(inner) + np.tril(inner, -1).T
    add_to(q, basis)
    add_to(r, upper)
    add_to(q_tan, scaled - basis @ triangle)
    add_to(r_tan, triangle @ upper)


@_qr.reverse_rule
def _(a: Any, q: Any, r: Any, a_adj: Any, q_adj: Any, r_adj: Any) -> None:
    basis, upper = qr(a)
    triangle_adj = np.triu(r_adj) @ upper.T - basis.T @ q_adj
    scaled_adj = q_adj + basis @ _symmetric(as_array(triangle_adj.T))
    add_to(a_adj, substitute(upper, scaled_adj.T, False).T)


class QRResult(NamedTuple):
    Q: Any
    R: Any


@implements("np.linalg.qr")
def qr(a: Any) -> Any:
    a = one_matrix(a, "np.linalg.qr")
    (m, n), dtype = a.shape, working_dtype(a)
    require(m >= n, ValueError, "`np.linalg.qr` in a kernel takes no more columns than rows")
    q, r = np.zeros((m, n), dtype), np.zeros((n, n), dtype)
    _qr(copied(a, dtype), q, r)
    return QRResult(q, r)
