"""`svd`, `polar` and `eigh`, and their derivatives.

Each rule is written in terms of the decomposition itself, so it applies again at the next order
and no iteration is ever differentiated.

Note [Repeated values]
Vectors that share a singular value or an eigenvalue can be turned among themselves at will, and
the exact derivative of that turn, a coupling over a gap, is infinite. The rules leave the turn out
where the gap is within rounding of zero. What does not depend on the choice of vectors, such as
`u @ vt` and symmetric functions of the values, keeps its first derivative.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func, jvp_of
from undertow.language.elementwise import detach, rsqrt, where
from undertow.language.intrinsics import require, singular, unrolled
from undertow.language.small_linalg.jacobi import eigenpairs, singular_triples
from undertow.language.small_linalg.operands import greatest, like, octave, square
from undertow.language.vectors import cross, dot, mat, trace, vec

_ROUNDING = 32  # how far apart equal values may come out, in units of the last place

# These describe the singular points in the warning of `debug=True`.
_EIGH = "`eigh` with repeated eigenvalues"
_SVD = "`svd` with repeated singular values"
_POLAR = "`polar` of a matrix with two singular values of 0"


@func
def _operand(m: Any, name: str) -> Any:
    value = square(m, name, 3)
    require(len(value) > 1, TypeError, f"{name} takes a 2 x 2 or 3 x 3 matrix")
    return value


@func
def _over(x: Any, gap: Any, values: Any, point: str) -> Any:
    """`x / gap`, or 0 if `gap` is lost in the rounding of `values`. See Note [Repeated values]."""
    limits = np.finfo(values.dtype)
    lost = abs(gap) <= greatest(values) * (_ROUNDING * limits.eps) + limits.tiny
    return x * singular(where(lost, 0, 1 / where(lost, 1, gap)), not lost, point)


@func
def _skew(entry: Any, n: int) -> Any:
    """The antisymmetric matrix that has `entry(i, j)` above its diagonal."""
    if n == 2:
        a = entry(0, 1)
        return mat([[0, a], [-a, 0]])
    a, b, c = entry(0, 1), entry(0, 2), entry(1, 2)
    return mat([[0, a, b], [-a, 0, c], [-b, -c, 0]])


@func
def _diagonal(m: Any) -> Any:
    return vec(*[m[k, k] for k in unrolled(len(m))])


@func
def _mirrored(m: Any) -> Any:
    """The symmetric matrix with the lower triangle of `m`."""
    return mat([[m[max(i, j), min(i, j)] for j in range(len(m))] for i in range(len(m))])


@func
def _eigh(m: Any) -> Any:
    scale = octave(m)
    values, vectors = eigenpairs(m * (1 / scale))
    return values * scale, vectors.T


@jvp_of(_eigh)
def _(m: Any, dm: Any) -> Any:
    w, v = _eigh(m)
    p = v.T @ dm @ v
    spin = _skew(lambda i, j: _over(p[i, j], w[j] - w[i], w, _EIGH), len(m))
    return (w, v), (_diagonal(p), v @ spin)


@func
def eigh(m: Any) -> Any:
    """`(w, v)`: ascending eigenvalues, and eigenvectors as columns. It reads the lower triangle."""
    w, v = _eigh(_mirrored(_operand(m, "ut.eigh")))
    return like(w, m), like(v, m)


@func
def _svd(m: Any) -> Any:
    scale = octave(m)
    left, values, right = singular_triples(m * (1 / scale))
    return left.T, values * scale, right


@jvp_of(_svd)
def _(m: Any, dm: Any) -> Any:
    u, s, vt = _svd(m)
    p = u.T @ dm @ vt.T
    together = _skew(lambda i, j: _over(p[i, j] + p[j, i], s[j] - s[i], s, _SVD) * 0.5, len(m))
    opposed = _skew(lambda i, j: _over(p[i, j] - p[j, i], s[j] + s[i], s, _SVD) * 0.5, len(m))
    return (u, s, vt), (u @ (together + opposed), _diagonal(p), (opposed - together) @ vt)


@func
def svd(m: Any) -> Any:
    """`(u, s, vt)` with `m == (u * s) @ vt`. `s` is descending and not negative."""
    u, s, vt = _svd(_operand(m, "ut.svd"))
    return like(u, m), like(s, m), like(vt, m)


@func
def _orthogonal_2(m: Any) -> Any:
    """`m` plus or minus its cofactors is a multiple of the result."""
    a = m * (1 / octave(m))
    mirror = cross(a[0], a[1]) < 0
    x, y = a[0, 0] + where(mirror, -a[1, 1], a[1, 1]), a[1, 0] - where(mirror, -a[0, 1], a[0, 1])
    x = where((x == 0) & (y == 0), 1, x)
    column = vec(x, y) * rsqrt(x * x + y * y)
    return mat((column, where(mirror, vec(column.y, -column.x), vec(-column.y, column.x)))).T


@jvp_of(_orthogonal_2)
def _(m: Any, dm: Any) -> Any:
    """`r` rotates by the angle that solves trace(s) angle = curl(r.T dm)."""
    r, shrink = _orthogonal_2(m), 1 / octave(m)
    total, p = trace(r.T @ (m * shrink)), r.T @ dm
    angle = _over(p[1, 0] - p[0, 1], total, vec(total), _POLAR) * shrink
    return r, mat([vec(row.y, -row.x) * angle for row in r])


@func
def _orthogonal_3(m: Any) -> Any:
    u, _, vt = _svd(m)
    return u @ vt


@jvp_of(_orthogonal_3)
def _(m: Any, dm: Any) -> Any:
    """`r` turns about the axis that solves (trace(s) I - s) axis = curl(r.T dm)."""
    r, shrink = _orthogonal_3(m), 1 / octave(m)
    s, p = _mirrored(r.T @ m) * shrink, r.T @ dm
    a = vec(s[1, 1] + s[2, 2], -s[0, 1], -s[0, 2])
    b = vec(-s[0, 1], s[0, 0] + s[2, 2], -s[1, 2])
    c = vec(-s[0, 2], -s[1, 2], s[0, 0] + s[1, 1])
    adjugate = _mirrored(mat((cross(b, c), cross(c, a), cross(a, b))))
    curl = vec(p[2, 1] - p[1, 2], p[0, 2] - p[2, 0], p[1, 0] - p[0, 1])
    axis = _over(adjugate @ curl, dot(a, cross(b, c)), vec(detach(trace(s))), _POLAR) * shrink
    return r, mat([cross(row, axis) for row in r])


@func
def polar(m: Any) -> Any:
    """`(r, s)` with `m == r @ s`: `r` orthogonal, `s` symmetric and positive semidefinite."""
    value = _operand(m, "ut.polar")
    r = _orthogonal_2(value) if len(value) == 2 else _orthogonal_3(value)
    return like(r, m), like(_mirrored(r.T @ value), m)
