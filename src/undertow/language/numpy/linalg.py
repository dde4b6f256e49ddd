"""Linear algebra by LAPACK, with derivative rules that are written in the same functions.

LAPACK reads matrices by columns, so it is given transposed copies, which it may overwrite.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language import small_linalg
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import array_scale, require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    as_array,
    constant,
    copied,
    float_dtype,
    fold,
    for_each,
    fortran,
    generate,
    is_small,
    item,
    put,
    some_axes,
)
from undertow.language.numpy.reductions import reduce
from undertow.language.small_linalg.elimination import MOST_ROWS

LinAlgError = np.linalg.LinAlgError


def _working_dtype(*arrays: Any) -> Any:
    return np.float32 if all([a.dtype == np.float32 for a in arrays]) else np.float64  # noqa: C419


def _square(a: Any, name: str) -> Any:
    a = as_array(a)
    require(a.ndim <= 2, TypeError, f"`{name}` takes one matrix in a kernel; loop over the stack")
    require(a.ndim == 2, LinAlgError, f"`{name}` takes a matrix, not shape {a.shape}")
    require(a.shape[0] == a.shape[1], LinAlgError, f"`{name}` takes a square matrix, not {a.shape}")
    return a


def _by_columns(a: Any) -> Any:
    """Returns a copy of a matrix as LAPACK takes it, and its leading dimension."""
    return copied(a.T, a.dtype), max(len(a), 1)


def _add_to(target: Any, value: Any) -> None:
    value = as_array(value)
    for_each(target.shape, lambda index: put(target, index, item(value, index), "add"))


def _symmetric(a: Any) -> Any:
    """Returns the symmetric matrix that has the lower triangle of `a`."""
    return generate(a.shape, lambda index: item(a, (max(index), min(index))))


def _add_symmetric_adjoint(a_adj: Any, symmetric_adj: Any) -> None:
    _add_to(a_adj, np.tril(symmetric_adj) + np.tril(symmetric_adj.T, -1))


def _solved(routine: Any, a: Any, b: Any, name: str) -> Any:
    """Returns what `routine(a, b, x)` adds to `x`. `b` is a vector or a matrix."""
    a, b = _square(a, name), as_array(b)
    message = f"`{name}` cannot take shapes {a.shape} and {b.shape}"
    require(b.ndim in (1, 2), ValueError, message)
    require(len(a) == len(b), ValueError, message)
    dtype = _working_dtype(a, b)
    sides = copied(b if b.ndim == 2 else b[:, None], dtype)
    x = np.zeros(sides.shape, dtype)
    routine(copied(a, dtype), sides, x)
    return x if b.ndim == 2 else copied(x[:, 0], dtype)


@Routine
def _solve(a: Any, b: Any, x: Any) -> None:
    (factors, stride), (sides, _) = _by_columns(a), _by_columns(b)
    pivots, status = np.zeros(len(a), np.int32), np.zeros((), np.int32)
    arguments = len(a), b.shape[1], factors, stride, pivots, sides, stride, status
    fortran("lapack.gesv", *arguments, writes=(factors, pivots, sides, status))
    require(status == 0, LinAlgError, "the matrix is singular")
    _add_to(x, sides.T)


@_solve.forward_rule
def _(a: Any, b: Any, x: Any, a_tan: Any, b_tan: Any, x_tan: Any) -> None:
    solution = _solve_any_size(a, b)
    _add_to(x, solution)
    _add_to(x_tan, _solve_any_size(a, b_tan - a_tan @ solution))


@_solve.reverse_rule
def _(a: Any, b: Any, x: Any, a_adj: Any, b_adj: Any, x_adj: Any) -> None:
    side_adj = _solve_any_size(a.T, x_adj)
    _add_to(b_adj, side_adj)
    _add_to(a_adj, -side_adj @ _solve_any_size(a, b).T)


def _solve_any_size(a: Any, b: Any) -> Any:
    return _solved(_solve, a, b, "np.linalg.solve")


def _invert_any_size(a: Any) -> Any:
    return _solved(_solve, a, np.eye(len(a), dtype=_working_dtype(a)), "np.linalg.inv")


@implements("np.linalg.solve")
def solve(a: Any, b: Any) -> Any:
    if is_small(a, MOST_ROWS) and is_small(b, MOST_ROWS):
        return small_linalg.solve(a, b)
    return _solve_any_size(a, b)


@implements("np.linalg.inv")
def inv(a: Any) -> Any:
    if is_small(a, MOST_ROWS):
        return small_linalg.inverse(a)
    return _invert_any_size(_square(a, "np.linalg.inv"))


@Routine
def _log_determinant(a: Any, result: Any) -> None:
    """Adds the sign to `result[0]`, and the logarithm of the magnitude to `result[1]`."""
    (factors, stride), n = _by_columns(a), len(a)
    pivots, status = np.zeros(n, np.int32), np.zeros((), np.int32)
    fortran("lapack.getrf", n, n, factors, stride, pivots, status, writes=(factors, pivots, status))
    sign, total = 1.0, np.float64(0)
    for k in range(n):
        sign *= np.sign(factors[k, k]) * where(pivots[k] == k + 1, 1, -1)
        total += np.log(abs(factors[k, k]))
    result[0] += where(status == 0, sign, 0)
    result[1] += where(status == 0, total, -math.inf)


@_log_determinant.forward_rule
def _(a: Any, result: Any, a_tan: Any, result_tan: Any) -> None:
    _log_determinant(a, result)
    result_tan[1] += np.sum(_invert_any_size(a).T * a_tan)


@_log_determinant.reverse_rule
def _(a: Any, result: Any, a_adj: Any, result_adj: Any) -> None:
    _add_to(a_adj, result_adj[1] * _invert_any_size(a).T)


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


@implements("np.linalg.slogdet")
def slogdet(a: Any) -> Any:
    a = _square(a, "np.linalg.slogdet")
    result = np.zeros(2, _working_dtype(a))
    _log_determinant(copied(a, result.dtype), result)
    return SlogdetResult(result[0], result[1])


@implements("np.linalg.det")
def det(a: Any) -> Any:
    if is_small(a, MOST_ROWS):
        return small_linalg.det(a)
    sign, logarithm = slogdet(_square(a, "np.linalg.det"))
    return sign * np.exp(logarithm)


@Routine
def _solve_triangle(a: Any, b: Any, x: Any, *, lower: bool) -> None:
    (triangle, stride), (sides, _) = _by_columns(a), _by_columns(b)
    status = np.zeros((), np.int32)
    arguments = len(a), b.shape[1], triangle, stride, sides, stride, status
    fortran("lapack.trtrs", "L" if lower else "U", "N", "N", *arguments, writes=(sides, status))
    require(status == 0, LinAlgError, "the matrix is singular")
    _add_to(x, sides.T)


@_solve_triangle.forward_rule
def _(a: Any, b: Any, x: Any, a_tan: Any, b_tan: Any, x_tan: Any, *, lower: bool) -> None:
    solution = _substitute(a, b, lower)
    used = np.tril(a_tan) if lower else np.triu(a_tan)
    _add_to(x, solution)
    _add_to(x_tan, _substitute(a, b_tan - used @ solution, lower))


@_solve_triangle.reverse_rule
def _(a: Any, b: Any, x: Any, a_adj: Any, b_adj: Any, x_adj: Any, *, lower: bool) -> None:
    side_adj = _substitute(a.T, x_adj, not lower)
    full = -side_adj @ _substitute(a, b, lower).T
    _add_to(b_adj, side_adj)
    _add_to(a_adj, np.tril(full) if lower else np.triu(full))


def _substitute(a: Any, b: Any, lower: bool) -> Any:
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
    return _substitute(a, b, lower) if trans in (0, "N") else _substitute(a.T, b, not lower)


@implements("scipy.linalg.cho_solve")
def cho_solve(c_and_lower: Any, b: Any, *, check_finite: Any = True) -> Any:
    factor, lower = c_and_lower
    _require_finite(check_finite, factor, b)
    factor = factor if constant(lower) else factor.T
    return _substitute(factor.T, _substitute(factor, b, True), False)


@Routine
def _cholesky(a: Any, factor: Any) -> None:
    (work, stride), status = _by_columns(a), np.zeros((), np.int32)
    fortran("lapack.potrf", "L", len(a), work, stride, status, writes=(work, status))
    require(status == 0, LinAlgError, "the matrix is not positive definite")
    _add_to(factor, np.tril(work.T))


def _lower_half(a: Any) -> Any:
    """Returns the lower triangle, with its diagonal halved."""
    return (np.tril(a) + np.tril(a, -1)) / 2


@_cholesky.forward_rule
def _(a: Any, factor: Any, a_tan: Any, factor_tan: Any) -> None:
    lower = cholesky(a)
    inner = _substitute(lower, _substitute(lower, _symmetric(a_tan), True).T, True)
    _add_to(factor, lower)
    _add_to(factor_tan, lower @ _lower_half(inner))


@_cholesky.reverse_rule
def _(a: Any, factor: Any, a_adj: Any, factor_adj: Any) -> None:
    upper = cholesky(a).T
    inner = _lower_half(upper @ np.tril(factor_adj))
    _add_symmetric_adjoint(a_adj, _substitute(upper, _substitute(upper, inner, False).T, False))


@implements("np.linalg.cholesky")
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    a = _square(a, "np.linalg.cholesky")
    dtype, upper = _working_dtype(a), constant(upper)
    factor = np.zeros(a.shape, dtype)
    _cholesky(copied(a.T if upper else a, dtype), factor)
    return copied(factor.T, dtype) if upper else factor


@Routine
def _eigh(a: Any, values: Any, vectors: Any) -> None:
    (work, stride), n = _by_columns(a), len(a)
    found, status = np.zeros(n, a.dtype), np.zeros((), np.int32)
    floats, integers = np.zeros(1 + 64 * n + 2 * n * n, a.dtype), np.zeros(3 + 5 * n, np.int32)
    arguments = n, work, stride, found, floats, len(floats), integers, len(integers), status
    fortran("lapack.syevd", "V", "L", *arguments, writes=(work, found, floats, integers, status))
    require(status == 0, LinAlgError, "the eigenvalues did not converge")
    _add_to(values, found)
    _add_to(vectors, work.T)


def _over_gaps(m: Any, values: Any) -> Any:
    """Divides `m[i, j]` by `values[j] - values[i]`. Where that is 0, so is the result."""
    m = as_array(m)

    def element(index: Shape) -> Any:
        gap = item(values, index[1:]) - item(values, index[:1])
        return where(gap == 0, 0, item(m, index) / gap)

    return generate(m.shape, element)


@_eigh.forward_rule
def _(a: Any, values: Any, vectors: Any, a_tan: Any, values_tan: Any, vectors_tan: Any) -> None:
    w, v = eigh(a)
    rotated = v.T @ _symmetric(a_tan) @ v
    _add_to(values, w)
    _add_to(vectors, v)
    _add_to(values_tan, np.diag(rotated))
    _add_to(vectors_tan, v @ _over_gaps(rotated, w))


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
    a = _square(a, "np.linalg.eigh")
    require(UPLO == "L", TypeError, 'a kernel takes only `UPLO="L"`; transpose the matrix instead')
    dtype = _working_dtype(a)
    values, vectors = np.zeros(len(a), dtype), np.zeros(a.shape, dtype)
    _eigh(copied(a, dtype), values, vectors)
    return EighResult(values, vectors)


@implements("np.linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return eigh(a, UPLO).eigenvalues


@implements("np.linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = as_array(x), constant(ord)
    dtype, rank = float_dtype(x.dtype), len(some_axes(axis, x.ndim))
    is_euclidean = ord is None or (rank, ord) in ((1, 2), (2, "fro"))
    is_known = is_euclidean or (rank == 1 and ord != "fro" and ord != "nuc")
    require(is_known, TypeError, f"`norm` has no `ord={ord}` for {rank} axes in a kernel")

    def combine(shape: Shape, element: Any) -> Any:
        def over_sizes(code: str, f: Any) -> Any:
            return fold(code, shape, lambda index: f(np.float64(element(index))), np.float64)

        if is_euclidean:
            # The squares of all other dtypes are within the range of float64.
            scale = array_scale(detach(over_sizes("max", abs))) if dtype == np.float64 else 1.0
            return dtype(np.sqrt(over_sizes("add", lambda x: (x * scale) ** 2)) / scale)
        if abs(ord) == math.inf:
            return dtype(over_sizes("max" if ord > 0 else "min", abs) if shape[0] else 0)
        if ord == 0:
            return dtype(over_sizes("add", lambda x: x != 0))
        return dtype(over_sizes("add", lambda x: abs(x) ** ord) ** (1 / ord))

    return reduce(x, axis, keepdims, combine)
