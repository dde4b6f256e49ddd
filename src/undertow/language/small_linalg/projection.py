"""`project_psd`, which is `(a + a @ sign(a)) / 2` for a symmetric `a`.

The derivative of `sign(a)` solves a Lyapunov equation, and so does that of the equation's solution.
Both divide only by sums of the eigenvalues' magnitudes, so repeated values need no care. Each func
here also takes the eigenvectors `v`, as rows, and the eigenvalues `w`, which have no derivatives.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func, jvp_of
from undertow.language.elementwise import detach, maximum, sign, where
from undertow.language.intrinsics import graft, singular
from undertow.language.small_linalg.decompositions import ROUNDING
from undertow.language.small_linalg.elimination import MOST_ROWS
from undertow.language.small_linalg.jacobi import eigenpairs
from undertow.language.small_linalg.operands import (
    binary_magnitude,
    cast_like,
    greatest_magnitude,
    loaded,
    square_matrix,
)
from undertow.language.vectors import mat

_SINGULAR = "`project_psd` of a matrix with an eigenvalue of 0"


@func(checked=False)
def _product(a: Any, *others: Any) -> Any:
    """Multiplies square matrices. Large ones take loops, where `@` would call BLAS."""
    n = len(a)
    for b in others:
        if n <= 4:
            a = a @ b
            continue
        left, right, result = [np.zeros((n, n), a.dtype) for _ in range(3)]
        left[...], right[...] = a, b
        for i in range(n):
            for k in range(n):
                for j in range(n):
                    result[i, j] += left[i, k] * right[k, j]
        a = loaded(result)
    return a


@func
def _sign(a: Any, v: Any, w: Any) -> Any:
    return _product(v.T * sign(w), v)


@jvp_of(_sign)
def _(a: Any, v: Any, w: Any, da: Any, *_: Any) -> Any:
    q = _sign(a, v, w)
    return q, _lyapunov(_product(a, q), da - _product(q, da, q), v, w)


@func
def _lyapunov(s: Any, c: Any, v: Any, w: Any) -> Any:
    """Returns the `x` with `s @ x + x @ s == c`, where `s` has the eigenvalues `abs(w)`."""
    sums = mat([abs(w) + abs(x) for x in w])
    return _product(v.T, _product(v, c, v.T) * where(sums == 0, 0, 1 / sums), v)


@jvp_of(_lyapunov)
def _(s: Any, c: Any, v: Any, w: Any, ds: Any, dc: Any, *_: Any) -> Any:
    x = _lyapunov(s, c, v, w)
    return x, _lyapunov(s, dc - _product(ds, x) - _product(x, ds), v, w)


@func
def project_psd(m: Any) -> Any:
    """Returns the symmetric positive semidefinite matrix nearest to `m`, of up to 12 rows."""
    value = square_matrix(m, "ut.project_psd", MOST_ROWS)
    scale = binary_magnitude(value)
    a = (value + value.T) * (0.5 / scale)
    w, v = eigenpairs(detach(a)) if len(a) > 1 else (detach(a[0]), detach(a * 0 + 1))
    is_zero = abs(w) <= greatest_magnitude(w) * (ROUNDING * np.finfo(w.dtype).eps)
    half = singular(w.dtype.type(0.5), not np.any(is_zero), _SINGULAR)
    smooth = (a + _product(a, _sign(a, v, where(is_zero, 0, w)))) * half
    return cast_like(graft(_product(v.T * maximum(w, 0), v), smooth) * scale, m)
