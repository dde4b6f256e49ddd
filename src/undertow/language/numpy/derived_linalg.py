"""Linear algebra that is written with NumPy's own: most of `scipy.linalg`, and sparse products."""

from typing import Any

import numpy as np

from undertow.language.elementwise import detach
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.matrices import hermitian, square_matrices, working_dtype
from undertow.language.numpy.primitives import (
    Shape,
    adjoint,
    as_array,
    common_dtype,
    constant,
    copied,
    generate,
    require_rank,
)
from undertow.language.numpy.solvers import cho_solve, require_finite, solve_triangular

# Up to this 1-norm, a Padé approximant of this degree gives `expm` to within a float64's rounding.
_PADE_DEGREE, _PADE_REACH = 9, 2.0


@implements("np.linalg.multi_dot")
def multi_dot(arrays: Any) -> Any:
    """It starts from the right if a vector is there, and otherwise from the left."""
    require(len(arrays) > 1, ValueError, "`multi_dot` takes at least two arrays")
    if len(arrays) == 2:
        return arrays[0] @ arrays[1]
    if np.ndim(arrays[-1]) == 1:
        return arrays[0] @ multi_dot(arrays[1:])
    return multi_dot(arrays[:-1]) @ arrays[-1]


@implements("np.linalg.cond")
def cond(x: Any) -> Any:
    values = np.linalg.svdvals(x)
    return np.where(values[..., 0] == 0, np.inf, values[..., 0] / values[..., -1])


@implements("scipy.linalg.solve")
def solve(
    a: Any, b: Any, lower: Any = False, *, check_finite: Any = True, assume_a: Any = None
) -> Any:
    require_finite(check_finite, a, b)
    if assume_a in ("pos", "positive definite"):
        factor = np.linalg.cholesky(a if constant(lower) else adjoint(a))
        return cho_solve((factor, True), b, check_finite=False)
    is_general = assume_a in (None, "gen", "general")
    require(
        is_general, TypeError, f"`solve` has no `assume_a={assume_a}` in a kernel; leave it out"
    )
    return np.linalg.solve(a, b)


@implements("scipy.linalg.inv")
def inv(a: Any, *, check_finite: Any = True) -> Any:
    require_finite(check_finite, a)
    return np.linalg.inv(a)


@implements("scipy.linalg.det")
def det(a: Any, *, check_finite: Any = True) -> Any:
    require_finite(check_finite, a)
    value = np.linalg.det(a)
    return value.astype(np.result_type(value, np.float64))


@implements("scipy.linalg.norm")
def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: Any = False, check_finite: Any = True
) -> Any:
    require_finite(check_finite, a)
    return np.linalg.norm(a, ord, axis, keepdims)


@implements("scipy.linalg.svd")
def svd(
    a: Any, full_matrices: Any = True, compute_uv: Any = True, *, check_finite: Any = True
) -> Any:
    require_finite(check_finite, a)
    return np.linalg.svd(a, full_matrices, compute_uv)


@implements("scipy.linalg.pinv")
def pinv(a: Any, *, check_finite: Any = True) -> Any:
    a = as_array(a)
    require_finite(check_finite, a)
    return np.linalg.pinv(a, max(a.shape[-2:]) * np.finfo(working_dtype(a)).eps)


@implements("scipy.linalg.eigh")
def eigh(
    a: Any, b: Any = None, *, lower: Any = True, eigvals_only: Any = False, check_finite: Any = True
) -> Any:
    """With `b`, its Cholesky factor turns the problem into an ordinary one."""
    require_finite(check_finite, a)
    require_rank(as_array(a), 2, "eigh")
    a = hermitian(a if constant(lower) else adjoint(a))
    if b is not None:
        require_finite(check_finite, b)
        factor = np.linalg.cholesky(b if constant(lower) else adjoint(b))
        a = solve_triangular(factor, adjoint(solve_triangular(factor, a, 0, True)), 0, True)
    if constant(eigvals_only):
        return np.linalg.eigvalsh(a)
    values, vectors = np.linalg.eigh(a)
    return values, vectors if b is None else solve_triangular(factor, vectors, "C", True)


@implements("scipy.linalg.eigvalsh")
def eigvalsh(a: Any, b: Any = None, *, lower: Any = True, check_finite: Any = True) -> Any:
    return eigh(a, b, lower=lower, eigvals_only=True, check_finite=check_finite)


@implements("np.linalg.matrix_rank")
def matrix_rank(A: Any, tol: Any = None) -> Any:
    a = as_array(detach(A))
    require_rank(a, 2, "np.linalg.matrix_rank")
    sizes = np.linalg.svdvals(a)
    usual = np.max(sizes, initial=0) * max(a.shape) * np.finfo(sizes.dtype).eps
    return np.count_nonzero(sizes > (usual if tol is None else tol))


@implements("scipy.linalg.expm")
def expm(A: Any) -> Any:
    """Halves the matrix until a Padé approximant suits it, and squares the result as often."""
    a = square_matrices(A, "expm")
    require(a.ndim == 2, TypeError, "`expm` takes one matrix in a kernel")
    size = np.max(np.sum(abs(detach(a)), 0), initial=0) / _PADE_REACH
    halvings = int(np.ceil(np.log2(size))) if 1 < size < np.inf else 0
    a = as_array(copied(a, working_dtype(a)) * 0.5**halvings)
    term = as_array(np.eye(len(a), dtype=a.dtype))
    above, below = copied(term, a.dtype), copied(term, a.dtype)
    for k in range(_PADE_DEGREE):
        term = as_array(term @ a * ((_PADE_DEGREE - k) / ((2 * _PADE_DEGREE - k) * (k + 1))))
        above += term
        below += term * (1 if k % 2 else -1)
    result = as_array(np.linalg.solve(below, above))
    for _ in range(halvings):
        result = as_array(result @ result)
    return result


@implements("ut.sparse_product")
def sparse_product(matrix: Any, x: Any) -> Any:
    """Implements `@` of one of SciPy's sparse matrices, whose properties a kernel cannot read."""
    shape, layout = matrix._shape, matrix._format
    is_known = layout in ("csr", "csc")
    require(
        is_known, TypeError, f"a kernel cannot multiply a {layout} matrix; use `.tocsr()` first"
    )
    x, values, indices, starts = as_array(x), matrix.data, matrix.indices, matrix.indptr
    fits = len(shape) == 2 and x.ndim in (1, 2) and len(x) == shape[1]
    require(fits, ValueError, f"cannot multiply shapes {shape} and {x.shape}")
    dtype = common_dtype(values, x)
    if layout == "csc":
        result = np.zeros((shape[0], *x.shape[1:]), dtype)
        for column in range(shape[1]):
            for k in range(starts[column], starts[column + 1]):
                result[indices[k]] += values[k] * x[column]
        return result

    def element(index: Shape) -> Any:
        total = dtype(0)
        for k in range(starts[index[0]], starts[index[0] + 1]):
            total += values[k] * x[(indices[k], *index[1:])]
        return total

    return generate((max(shape[0], 0), *x.shape[1:]), element)
