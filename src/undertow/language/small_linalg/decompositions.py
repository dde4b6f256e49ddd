"""`svd`, `polar` and `eigh`, and their derivatives.

Each rule is written in terms of the decomposition itself, so it applies again at the next order
and no iteration is ever differentiated.

Note [Repeated values]
Vectors that share a singular value or an eigenvalue can be rotated among themselves at will. The
exact rate of that rotation is an off-diagonal entry divided by the gap between the values, so it
is infinite. The rules leave the rotation out where the gap is within rounding of zero. Results that
do not depend on the choice of vectors, such as `u @ vt` and symmetric functions of the values, keep
their first derivative.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import Const
from undertow.frontend.definitions.func import func, jvp_of
from undertow.language.elementwise import detach, rsqrt, where
from undertow.language.intrinsics import require, singular, unrolled
from undertow.language.small_linalg.elimination import det
from undertow.language.small_linalg.jacobi import eigenpairs, singular_triples
from undertow.language.small_linalg.operands import (
    binary_magnitude,
    cast_like,
    greatest_magnitude,
    square_matrix,
)
from undertow.language.vectors import cross, dot, mat, trace, vec

ROUNDING = 32  # equal values may come out this many units in the last place apart

# These describe the singular points in the warning of `debug=True`.
_EIGH = "`eigh` with repeated eigenvalues"
_SVD = "`svd` with repeated singular values"
_POLAR = "`polar` of a matrix with two singular values of 0"


@func
def _operand(m: Any, name: str) -> Any:
    value = square_matrix(m, name, 3)
    require(len(value) > 1, TypeError, f"{name} takes a 2 x 2 or 3 x 3 matrix")
    return value


@func
def _divide_by_gap(x: Any, gap: Any, values: Any, point: str) -> Any:
    """Returns `x / gap`, or 0 if `gap` is within the rounding error of `values`.

    See Note [Repeated values]. `point` describes that case in the warning of `debug=True`.
    """
    limits = np.finfo(values.dtype)
    is_repeated = abs(gap) <= greatest_magnitude(values) * (ROUNDING * limits.eps) + limits.tiny
    return x * singular(
        where(is_repeated, 0, 1 / where(is_repeated, 1, gap)), not is_repeated, point
    )


@func
def _skew(entry: Any, n: int) -> Any:
    """Returns the antisymmetric matrix that has `entry(i, j)` above its diagonal."""
    if n == 2:
        a = entry(0, 1)
        return mat([[0, a], [-a, 0]])
    a, b, c = entry(0, 1), entry(0, 2), entry(1, 2)
    return mat([[0, a, b], [-a, 0, c], [-b, -c, 0]])


@func
def _diagonal(m: Any) -> Any:
    return vec(*[m[k, k] for k in unrolled(len(m))])


@func
def from_lower_triangle(m: Any) -> Any:
    """Returns the symmetric matrix that has the lower triangle of `m`."""
    return mat([[m[max(i, j), min(i, j)] for j in range(len(m))] for i in range(len(m))])


@func
def _eigh(m: Any) -> Any:
    scale = binary_magnitude(m)
    values, vectors = eigenpairs(m * (1 / scale))
    return values * scale, vectors.T


@jvp_of(_eigh)
def _(m: Any, dm: Any) -> Any:
    w, v = _eigh(m)
    p = v.T @ dm @ v
    rotation_rate = _skew(lambda i, j: _divide_by_gap(p[i, j], w[j] - w[i], w, _EIGH), len(m))
    return (w, v), (_diagonal(p), v @ rotation_rate)


@func
def eigh(m: Any) -> Any:
    """Returns `(w, v)`: the ascending eigenvalues, and the eigenvectors as columns.

    It reads only the lower triangle of `m`.
    """
    w, v = _eigh(from_lower_triangle(_operand(m, "ut.eigh")))
    return cast_like(w, m), cast_like(v, m)


@func
def _svd(m: Any) -> Any:
    scale = binary_magnitude(m)
    left, values, right = singular_triples(m * (1 / scale))
    return left.T, values * scale, right


@jvp_of(_svd)
def _(m: Any, dm: Any) -> Any:
    u, s, vt = _svd(m)
    p = u.T @ dm @ vt.T
    symmetric_part = _skew(
        lambda i, j: _divide_by_gap(p[i, j] + p[j, i], s[j] - s[i], s, _SVD) * 0.5, len(m)
    )
    skew_part = _skew(
        lambda i, j: _divide_by_gap(p[i, j] - p[j, i], s[j] + s[i], s, _SVD) * 0.5, len(m)
    )
    return (u, s, vt), (
        u @ (symmetric_part + skew_part),
        _diagonal(p),
        (skew_part - symmetric_part) @ vt,
    )


@func
def _handedness(m: Any) -> Any:
    """Returns ones, but for a last -1 if the orthogonal matrix `m` is a reflection."""
    return vec(*[1 for _ in range(len(m) - 1)], where(det(detach(m)) < 0, -1, 1))


@func
def svd(m: Any, signed: Const[bool] = False) -> Any:
    """Returns `(u, s, vt)` with `m == (u * s) @ vt`. `s` is descending and not negative.

    With `signed`, `u` and `vt` are rotations, and the last of `s` has the sign of `det(m)`.
    """
    u, s, vt = _svd(_operand(m, "ut.svd"))
    if signed:
        left, right = _handedness(u), _handedness(vt)
        u, s, vt = u * left, s * left * right, (vt.T * right).T
    return cast_like(u, m), cast_like(s, m), cast_like(vt, m)


@func
def _polar_factor_2(m: Any) -> Any:
    """Returns the orthogonal factor, which is a multiple of `m` plus or minus its cofactors."""
    a = m * (1 / binary_magnitude(m))
    is_reflection = cross(a[0], a[1]) < 0
    x, y = (
        a[0, 0] + where(is_reflection, -a[1, 1], a[1, 1]),
        a[1, 0] - where(is_reflection, -a[0, 1], a[0, 1]),
    )
    x = where((x == 0) & (y == 0), 1, x)
    column = vec(x, y) * rsqrt(x * x + y * y)
    return mat((column, where(is_reflection, vec(column.y, -column.x), vec(-column.y, column.x)))).T


@jvp_of(_polar_factor_2)
def _(m: Any, dm: Any) -> Any:
    """The factor `r` rotates by the angle that solves trace(s) angle = curl(r.T dm)."""
    r, shrink = _polar_factor_2(m), 1 / binary_magnitude(m)
    total, p = trace(r.T @ (m * shrink)), r.T @ dm
    angle = _divide_by_gap(p[1, 0] - p[0, 1], total, vec(total), _POLAR) * shrink
    return r, mat([vec(row.y, -row.x) * angle for row in r])


@func
def _polar_factor_3(m: Any) -> Any:
    u, _, vt = _svd(m)
    return u @ vt


@jvp_of(_polar_factor_3)
def _(m: Any, dm: Any) -> Any:
    """The factor `r` rotates about the axis that solves (trace(s) I - s) axis = curl(r.T dm)."""
    r, shrink = _polar_factor_3(m), 1 / binary_magnitude(m)
    s, p = from_lower_triangle(r.T @ m) * shrink, r.T @ dm
    a = vec(s[1, 1] + s[2, 2], -s[0, 1], -s[0, 2])
    b = vec(-s[0, 1], s[0, 0] + s[2, 2], -s[1, 2])
    c = vec(-s[0, 2], -s[1, 2], s[0, 0] + s[1, 1])
    adjugate = from_lower_triangle(mat((cross(b, c), cross(c, a), cross(a, b))))
    curl = vec(p[2, 1] - p[1, 2], p[0, 2] - p[2, 0], p[1, 0] - p[0, 1])
    axis = (
        _divide_by_gap(adjugate @ curl, dot(a, cross(b, c)), vec(detach(trace(s))), _POLAR) * shrink
    )
    return r, mat([cross(row, axis) for row in r])


@func
def polar(m: Any) -> Any:
    """Returns `(r, s)` with `m == r @ s`. `r` is orthogonal, and `s` positive semidefinite."""
    value = _operand(m, "ut.polar")
    r = _polar_factor_2(value) if len(value) == 2 else _polar_factor_3(value)
    return cast_like(r, m), cast_like(from_lower_triangle(r.T @ value), m)
