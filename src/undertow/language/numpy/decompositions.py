"""Eigenvalues and singular values by LAPACK, and their derivatives.

A complex eigenvector or singular vector is defined only up to a phase. The rules let that phase
change as little as possible, and `_phases` then fixes it as LAPACK does, by making
its first element real.
"""

from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import require, singular
from undertow.language.numpy import implements
from undertow.language.numpy.factorisations import completed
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
    Shape,
    add_to,
    adjoint,
    as_array,
    conjugated,
    constant,
    copied,
    fold,
    fortran,
    generate,
    is_complex,
    item,
    map_elements,
    real_dtype,
)

_ROUNDING = 32  # Values that are this many units in the last place apart count as equal.
_REPEATED = "a decomposition with repeated eigenvalues or singular values"


@Routine
def _eigh(a: Any, values: Any, vectors: Any) -> None:
    (work, stride), n = by_columns(a), len(a)
    found, status = np.zeros(n, values.dtype), np.zeros((), np.int32)
    size = 1 + 64 * n + 2 * n * n
    dtypes = (a.dtype, values.dtype) if is_complex(a) else (a.dtype,)
    spaces = (*[np.zeros(size, dtype) for dtype in dtypes], np.zeros(3 + 5 * n, np.int32))
    sized = [x for space in spaces for x in (space, len(space))]
    name, written = "lapack.heevd" if is_complex(a) else "lapack.syevd", (work, found, *spaces)
    fortran(name, "V", "L", n, work, stride, found, *sized, status, writes=(*written, status))
    require(status == 0, LinAlgError, "the eigenvalues did not converge")
    add_to(values, found)
    add_to(vectors, work.T)


def _over_gaps(m: Any, values: Any, sign: int = -1) -> Any:
    """Divides `m[i, j]` by `values[j] + sign * values[i]`.

    Where the divisor is within rounding error of 0, the result is 0 by convention. So it is on the
    diagonal, unless that turns the phases of complex singular vectors.
    """
    m, limits = as_array(m), np.finfo(values.dtype)
    largest = fold("max", values.shape, lambda k: abs(detach(item(values, k))), values.dtype)

    def element(index: Shape) -> Any:
        if index[0] == index[1] and not (sign > 0 and is_complex(m)):
            return m.dtype(0)
        gap = item(values, index[1:]) + sign * item(values, index[:1])
        is_zero = abs(gap) <= largest * (_ROUNDING * limits.eps) + limits.tiny
        reciprocal = where(is_zero, 0, 1 / where(is_zero, 1, gap))
        return item(m, index) * singular(reciprocal, not is_zero, _REPEATED)

    return generate(m.shape, element)


@_eigh.forward_rule
def _(a: Any, values: Any, vectors: Any, a_tan: Any, values_tan: Any, vectors_tan: Any) -> None:
    w, v = _eigenpairs(a)
    rotated = adjoint(v) @ hermitian(a_tan) @ v
    add_to(values, w)
    add_to(vectors, v)
    add_to(values_tan, np.diag(rotated).real)
    add_to(vectors_tan, v @ _over_gaps(rotated, w))


@_eigh.reverse_rule
def _(a: Any, values: Any, vectors: Any, a_adj: Any, values_adj: Any, vectors_adj: Any) -> None:
    w, v = _eigenpairs(a)
    full = v @ (np.diag(values_adj) + _over_gaps(adjoint(v) @ vectors_adj, w)) @ adjoint(v)
    add_to(a_adj, lower_half(full + adjoint(full)))


def _eigenpairs(a: Any) -> Any:
    dtype = working_dtype(a)
    values, vectors = np.zeros(len(a), real_dtype(dtype)), np.zeros(a.shape, dtype)
    _eigh(copied(a, dtype), values, vectors)
    return values, vectors


def _first_row(v: Any) -> Any:
    return v[:1].sum(0)  # Unlike `v[0]`, this allows an empty matrix.


def _phases(row: Any) -> Any:
    """Returns the factors that make these numbers real, but for any that are about 0."""
    least = np.sqrt(np.finfo(real_dtype(row.dtype)).eps)

    def phase(z: Any) -> Any:
        z = where(abs(z) < least, 1, where(z.real < 0, -z, z))
        return z.conj() / abs(z)

    return map_elements(phase, row)


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


@implements("np.linalg.eigh")
def eigh(a: Any, UPLO: Any = "L") -> Any:
    a = square_matrices(a, "np.linalg.eigh")
    require(UPLO in ("L", "U"), ValueError, '`UPLO` must be "L" or "U"')
    n, dtype = a.shape[-1], working_dtype(a)

    def decompose(m: Any) -> Any:
        w, v = _eigenpairs(m if UPLO == "L" else as_array(adjoint(m)))
        return w, v * _phases(_first_row(v)) if is_complex(v) else v

    return EighResult(*over_stack(decompose, (((n,), real_dtype(dtype)), ((n, n), dtype)), a))


@implements("np.linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return eigh(a, UPLO).eigenvalues


@Routine
def _svd(a: Any, u: Any, s: Any, v: Any) -> None:
    (work, stride), (m, n), k = by_columns(a), a.shape, len(s)
    left, values, right = np.zeros((k, m), a.dtype), np.zeros(k, s.dtype), np.zeros((n, k), a.dtype)
    floats = np.zeros(1 + 4 * k * k + 64 * (m + n), a.dtype)
    reals = (np.zeros(1 + k * (7 + 5 * k + 2 * max(m, n)), s.dtype),) if is_complex(a) else ()
    last = *reals, np.zeros(8 * k, np.int32), np.zeros((), np.int32)
    results = values, left, stride, right, max(k, 1), floats, len(floats), *last
    # LAPACK may never return from a matrix with an infinity in it.
    require(np.all(np.isfinite(a)), LinAlgError, "the singular values did not converge")
    written = work, values, left, right, floats, *last
    fortran("lapack.gesdd", "S", m, n, work, stride, *results, writes=written)
    require(last[-1] == 0, LinAlgError, "the singular values did not converge")
    add_to(u, left.T)
    add_to(s, values)
    add_to(v, conjugated(right))


def _over(numerator: Any, denominator: Any) -> Any:
    return where(denominator == 0, 0, numerator / denominator)


@_svd.forward_rule
def _(a: Any, u: Any, s: Any, v: Any, a_tan: Any, u_tan: Any, s_tan: Any, v_tan: Any) -> None:
    left, values, right = thin_svd(a)
    rotated = adjoint(left) @ a_tan @ right
    mirrored = adjoint(rotated)
    # Both factors turn alike by the first, and in opposite ways by the second.
    alike = _over_gaps(rotated + mirrored, values) / 2
    opposite = _over_gaps(rotated - mirrored, values, 1) / 2
    add_to(u, left)
    add_to(s, values)
    add_to(v, right)
    add_to(u_tan, left @ (alike + opposite) + _over(a_tan @ right - left @ rotated, values))
    add_to(s_tan, np.diag(rotated).real)
    outside = adjoint(a_tan) @ left - right @ mirrored
    add_to(v_tan, right @ (alike - opposite) + _over(outside, values))


@_svd.reverse_rule
def _(a: Any, u: Any, s: Any, v: Any, a_adj: Any, u_adj: Any, s_adj: Any, v_adj: Any) -> None:
    left, values, right = thin_svd(a)
    by_left, by_right = adjoint(left) @ u_adj, adjoint(right) @ v_adj
    alike = _over_gaps(by_left + by_right, values)
    opposite = _over_gaps(by_left - by_right, values, 1)
    rotated = np.diag(s_adj) + (alike + adjoint(alike) + opposite - adjoint(opposite)) / 2
    add_to(a_adj, (left @ rotated + _over(u_adj - left @ by_left, values)) @ adjoint(right))
    add_to(a_adj, left @ adjoint(_over(v_adj - right @ by_right, values)))


def thin_svd(a: Any) -> Any:
    """Returns `u`, `s` and `v`, which is not transposed."""
    (m, n), dtype = a.shape, working_dtype(a)
    k = min(m, n)
    u, s, v = np.zeros((m, k), dtype), np.zeros(k, real_dtype(dtype)), np.zeros((n, k), dtype)
    _svd(copied(a, dtype), u, s, v)
    return u, s, v


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


@implements("np.linalg.svdvals")
def svdvals(x: Any, /) -> Any:
    a = matrices(x, "np.linalg.svd")
    result = (min(a.shape[-2:]),), real_dtype(working_dtype(a))
    return over_stack(lambda matrix: thin_svd(matrix)[1:2], (result,), a)[0]


@implements("np.linalg.svd")
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Any:
    if not constant(compute_uv):
        return svdvals(a)
    a = matrices(a, "np.linalg.svd")
    (m, n), dtype = a.shape[-2:], working_dtype(a)
    k, is_full = min(m, n), constant(full_matrices)

    def decompose(matrix: Any) -> Any:
        u, s, v = thin_svd(matrix)
        if is_complex(v):
            phases = _phases(where(m < n, _first_row(u), _first_row(v)))
            u, v = as_array(u * phases), as_array(v * phases)
        if is_full:
            u, v = completed(u), completed(v)
        return u, s, copied(as_array(adjoint(v)), dtype)

    left, right = ((m, m), (n, n)) if is_full else ((m, k), (k, n))
    results = (left, dtype), ((k,), real_dtype(dtype)), (right, dtype)
    return SVDResult(*over_stack(decompose, results, a))
