"""The values of the 2 x 2 and 3 x 3 decompositions, by Jacobi rotations. Vectors are rows here.

A 3 x 3 loop rotates one pair and then renames the axes cyclically, so its code is one rotation
long. Every matrix has been scaled to about 1.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func
from undertow.language.elementwise import rsqrt, sqrt, where
from undertow.language.intrinsics import copysign
from undertow.language.vectors import cross, dot, eye, mat, vec

_MOST_ROTATIONS = 60  # about 15 are needed in f64


@func
def _rotation(first: Any, second: Any, coupling: Any) -> Any:
    """The cosine, sine and tangent of the least turn that makes a symmetric 2 x 2 diagonal."""
    gap, twice = second - first, 2 * coupling
    run = abs(gap) + sqrt(gap * gap + twice * twice)
    rise = where(gap < 0, -twice, twice)
    square = run * run + rise * rise
    negligible = square < np.finfo(square.dtype).tiny * 2.0**24
    scale = rsqrt(square)
    return (
        where(negligible, 1, run * scale),
        where(negligible, 0, rise * scale),
        where(negligible, 0, rise / run),
    )


@func
def _turn(p: Any, q: Any, cosine: Any, sine: Any) -> Any:
    return cosine * p - sine * q, sine * p + cosine * q


@func
def _exchange(x: Any, k: int, condition: Any) -> Any:
    result = x.copy()
    result[k], result[k + 1] = where(condition, x[k + 1], x[k]), where(condition, x[k], x[k + 1])
    return result


@func
def _sort(*columns: Any) -> Any:
    """The first, a vector, in ascending order, and the rows of the others in the same order."""
    for k in (0,) if len(columns[0]) == 2 else (0, 1, 0):
        columns = tuple(_exchange(x, k, columns[0][k] > columns[0][k + 1]) for x in columns)
    return columns


@func
def eigenpairs(m: Any) -> Any:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors."""
    if len(m) == 2:
        cosine, sine, tangent = _rotation(m[0, 0], m[1, 1], m[1, 0])
        shift = tangent * m[1, 0]
        return _sort(vec(m[0, 0] - shift, m[1, 1] + shift), mat([[cosine, -sine], [sine, cosine]]))
    a, b, c, ab, bc, ca = m[0, 0], m[1, 1], m[2, 2], m[1, 0], m[2, 1], m[2, 0]
    p, q, r = eye(3, m.dtype)
    turns = np.int32(0)
    while (abs(ab) + abs(bc) + abs(ca) > np.finfo(m.dtype).eps / 4) & (turns < _MOST_ROTATIONS):
        cosine, sine, tangent = _rotation(a, b, ab)
        ca, bc = _turn(ca, bc, cosine, sine)
        p, q = _turn(p, q, cosine, sine)
        a, b, c = b + tangent * ab, c, a - tangent * ab
        ab, bc, ca = bc, ca, 0.0
        p, q, r = q, r, p
        turns += 1
    poison = (ab + bc + ca + a + b + c) * 0  # a NaN ends the loop, and must reach every result
    return _sort(vec(a, b, c) + poison, mat((p, q, r)) + poison)


@func
def _orthogonalise(m: Any) -> Any:
    """`w @ m`, whose rows are orthogonal, and the rotation `w`: Hestenes's one-sided method."""
    if len(m) == 2:
        cosine, sine, _ = _rotation(dot(m[0], m[0]), dot(m[1], m[1]), dot(m[0], m[1]))
        w = mat([[cosine, -sine], [sine, cosine]])
        return w @ m, w
    limits = np.finfo(m.dtype)
    a, b, c = m
    p, q, r = eye(3, m.dtype)
    turns = settled = np.int32(0)
    while (settled < 3) & (turns < _MOST_ROTATIONS):
        aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
        coupled = ab * ab > 4 * limits.eps**2 * aa * bb + limits.tiny * 2.0**24
        cosine, sine, _ = _rotation(aa, bb, where(coupled, ab, 0))
        a, b = _turn(a, b, cosine, sine)
        p, q = _turn(p, q, cosine, sine)
        a, b, c, p, q, r = b, c, a, q, r, p
        turns, settled = turns + 1, where(coupled, 0, settled + 1)
    return mat((a, b, c)), mat((p, q, r))


@func
def _direction(v: Any, fallback: Any) -> Any:
    """The length of `v` and `v` over it; or `fallback`, if it is too short to have a square."""
    square = dot(v, v)
    length = sqrt(square)
    lost = square < np.finfo(v.dtype).tiny * 2.0**24
    return length, where(lost, fallback, v * (1 / length))


@func
def singular_triples(m: Any) -> Any:
    """The left singular vectors, the descending singular values, and the right vectors."""
    rows, left = _orthogonalise(m)
    _, rows, left = _sort(-vec(*[dot(row, row) for row in rows]), rows, left)
    largest, first = _direction(rows[0], eye(len(m), m.dtype)[0])
    if len(m) == 2:
        values, right, last = [largest], [first], vec(-first.y, first.x)
    else:
        # Two unit vectors across `first`, by Frisvad's construction with Duff's choice of sign.
        pole = copysign(1, first.z)
        lean = vec(first.x, first.y, first.z + pole) * (pole / (first.z + pole))
        across = vec(1, 0, 0) - first.x * lean, vec(0, 1, 0) - first.y * lean
        middle, bearing = _direction(mat(across) @ rows[1], vec(1, 0))
        second = bearing @ mat(across)
        values, right = [largest, min(middle, largest)], [first, second]
        last = cross(first, second)
    least = dot(last, rows[-1])
    last = where(least < 0, -last, last)
    return left, vec(*values, min(abs(least), values[-1])), mat((*right, last))
