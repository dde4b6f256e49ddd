"""The pseudo-inverse and least squares.

They have rules of their own, since the SVD's are not exact where singular values repeat.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.decompositions import thin_svd
from undertow.language.numpy.matrices import LinAlgError, matrices, over_stack, working_dtype
from undertow.language.numpy.primitives import (
    add_to,
    adjoint,
    as_array,
    copied,
    real_dtype,
    squared_size,
    wide_dtype,
)


@Routine
def _pseudo_inverse(a: Any, known: Any, loss: Any, result: Any) -> None:
    """Adds `known`, which is the pseudo-inverse of `a` but has no derivative, to `result`.

    `loss[0]` is the largest singular value that was dropped, over the least that was kept.
    """
    # The rules need `a` and `loss`, and the compiler keeps only what the routine itself reads.
    require(np.all(np.isfinite(a)) & (~(loss[0] < 0)), LinAlgError, "there is no pseudo-inverse")
    add_to(result, known)


def _with_derivative(a: Any, known: Any, loss: Any) -> Any:
    result = np.zeros(known.shape, known.dtype)
    _pseudo_inverse(a, known, loss, result)
    return result


def _require_clear_rank(loss: Any) -> None:
    message = "`rcond` drops singular values that are not negligible; differentiate `svd` instead"
    require(loss[0] <= np.sqrt(np.finfo(loss.dtype).eps), LinAlgError, message)


@_pseudo_inverse.forward_rule
def _(a: Any, known: Any, loss: Any, result: Any, a_tan: Any, *shadows: Any) -> None:
    _require_clear_rank(loss)
    p, mirrored = _with_derivative(a, known, loss), adjoint(a_tan)
    left, right = p @ adjoint(p) @ mirrored, mirrored @ adjoint(p) @ p
    add_to(result, p)
    add_to(shadows[-1], left + right - (p @ a_tan + left @ a) @ p - p @ a @ right)


@_pseudo_inverse.reverse_rule
def _(a: Any, known: Any, loss: Any, result: Any, a_adj: Any, *shadows: Any) -> None:
    _require_clear_rank(loss)
    p, mirrored = _with_derivative(a, known, loss), adjoint(shadows[-1])
    left, right = mirrored @ (p @ adjoint(p)), adjoint(p) @ (p @ mirrored)
    add_to(a_adj, left - a @ (p @ left) + right - right @ (p @ a) - adjoint(p @ mirrored @ p))


def _truncated_inverse(a: Any, rcond: Any) -> Any:
    """Returns the pseudo-inverse of a matrix, its rank, and its singular values."""
    u, s, v = thin_svd(a)
    sizes = as_array(detach(s))
    is_kept = sizes > rcond * np.max(sizes, initial=0)
    reciprocals = where(is_kept, 1 / sizes, 0)
    known = as_array((detach(v) * reciprocals) @ adjoint(detach(u)))
    loss = np.full(1, np.max(where(is_kept, 0, sizes), initial=0) * np.max(reciprocals, initial=0))
    inverse = _with_derivative(copied(a, u.dtype), copied(known, u.dtype), loss)
    return inverse, np.int32(np.count_nonzero(is_kept)), s


@implements("np.linalg.pinv")
def pinv(a: Any, rcond: Any = 1e-15) -> Any:
    a = matrices(a, "np.linalg.pinv")
    result = (a.shape[-1], a.shape[-2]), working_dtype(a)
    return over_stack(lambda m: _truncated_inverse(m, rcond)[:1], (result,), a)[0]


@implements("np.linalg.lstsq")
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    message = f"`np.linalg.lstsq` cannot take shapes {a.shape} and {b.shape}"
    require(a.ndim == 2 and b.ndim in (1, 2), LinAlgError, message)
    require(len(a) == len(b), LinAlgError, message)
    (m, n), dtype = a.shape, working_dtype(a, b)
    wide, real, eps = wide_dtype(dtype), real_dtype(dtype), np.finfo(np.float64).eps
    rcond = eps * max(m, n) if rcond is None else where(rcond < 0, eps, rcond)
    inverse, rank, s = _truncated_inverse(as_array(copied(a, wide)), rcond)
    x = inverse @ b
    errors = as_array(a @ x - b)
    residuals = as_array(real(np.sum(squared_size(errors if b.ndim == 2 else errors[:, None]), 0)))
    count = where((rank == n) & (m > n), len(residuals), 0)
    return dtype(x), residuals[:count], rank, real(s)
