"""Computes the decompositions of small matrices by Jacobi rotations. Vectors are rows here.

A 3 x 3 loop rotates one pair of axes and then renames the axes cyclically, so its code is one
rotation long. The caller has scaled every matrix to a magnitude of about 1.
"""

from typing import Any

import numpy as np

from undertow.frontend.definitions.func import func
from undertow.language.elementwise import rsqrt, sqrt, where
from undertow.language.intrinsics import copysign, unrolled
from undertow.language.small_linalg.operands import loaded
from undertow.language.vectors import cross, dot, eye, mat, vec

_MOST_ROTATIONS = 60  # about 15 are needed in f64
_MOST_SWEEPS = 30  # about 8 are needed for 12 rows


@func
def _rotation(first: Any, second: Any, coupling: Any) -> Any:
    """Returns the cosine, sine and tangent of the least rotation that diagonalises a 2 x 2.

    The symmetric matrix has `first` and `second` on its diagonal, and `coupling` off it.
    """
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
def _rotate(p: Any, q: Any, cosine: Any, sine: Any) -> Any:
    return cosine * p - sine * q, sine * p + cosine * q


@func
def _exchange(x: Any, k: int, condition: Any) -> Any:
    """Returns `x` with items `k` and `k + 1` exchanged if `condition` holds."""
    result = x.copy()
    result[k], result[k + 1] = where(condition, x[k + 1], x[k]), where(condition, x[k], x[k + 1])
    return result


@func
def _sort(*columns: Any) -> Any:
    """Sorts the first argument, a vector, and puts the rows of the others in the same order."""
    for k in (0,) if len(columns[0]) == 2 else (0, 1, 0):
        columns = tuple(_exchange(x, k, columns[0][k] > columns[0][k + 1]) for x in columns)
    return columns


@func(checked=False)
def _large_eigenpairs(m: Any) -> Any:
    """Sweeps over the pairs of axes in loops, since unrolled code would be far too long."""
    n = len(m)
    a, vectors = np.zeros((n, n), m.dtype), np.zeros((n, n), m.dtype)
    a[...], vectors[...] = m, eye(n)
    sweeps, coupling = 0, m.dtype.type(1)
    while (coupling > np.finfo(m.dtype).eps / 4) & (sweeps < _MOST_SWEEPS):
        sweeps, coupling = sweeps + 1, m.dtype.type(0)
        for q in range(1, n):
            for p in range(q):
                coupling += abs(a[p, q])
                cosine, sine, tangent = _rotation(a[p, p], a[q, q], a[p, q])
                first, second = a[p, p] - tangent * a[p, q], a[q, q] + tangent * a[p, q]
                for k in range(n):
                    vectors[p, k], vectors[q, k] = _rotate(
                        vectors[p, k], vectors[q, k], cosine, sine
                    )
                    a[p, k], a[q, k] = a[k, p], a[k, q] = _rotate(a[k, p], a[k, q], cosine, sine)
                a[p, p], a[q, q], a[p, q], a[q, p] = first, second, 0, 0
    return vec(*[a[k, k] for k in unrolled(n)]) + coupling * 0, loaded(vectors)


@func
def eigenpairs(m: Any) -> Any:
    """Returns the eigenvalues and eigenvectors of a symmetric matrix, ascending up to 3 x 3."""
    if len(m) > 3:
        return _large_eigenpairs(m)
    if len(m) == 2:
        cosine, sine, tangent = _rotation(m[0, 0], m[1, 1], m[1, 0])
        shift = tangent * m[1, 0]
        return _sort(vec(m[0, 0] - shift, m[1, 1] + shift), mat([[cosine, -sine], [sine, cosine]]))
    a, b, c, ab, bc, ca = m[0, 0], m[1, 1], m[2, 2], m[1, 0], m[2, 1], m[2, 0]
    p, q, r = eye(3, m.dtype)
    rotations = np.int32(0)
    while (abs(ab) + abs(bc) + abs(ca) > np.finfo(m.dtype).eps / 4) & (rotations < _MOST_ROTATIONS):
        cosine, sine, tangent = _rotation(a, b, ab)
        ca, bc = _rotate(ca, bc, cosine, sine)
        p, q = _rotate(p, q, cosine, sine)
        a, b, c = b + tangent * ab, c, a - tangent * ab
        ab, bc, ca = bc, ca, 0.0
        p, q, r = q, r, p
        rotations += 1
    # A NaN ends the loop at once, and must still reach every result.
    nan_if_any = (ab + bc + ca + a + b + c) * 0
    return _sort(vec(a, b, c) + nan_if_any, mat((p, q, r)) + nan_if_any)


@func
def _orthogonalise(m: Any) -> Any:
    """Returns `w @ m`, whose rows are orthogonal, and the rotation `w`, by Hestenes's method."""
    if len(m) == 2:
        cosine, sine, _ = _rotation(dot(m[0], m[0]), dot(m[1], m[1]), dot(m[0], m[1]))
        w = mat([[cosine, -sine], [sine, cosine]])
        return w @ m, w
    limits = np.finfo(m.dtype)
    a, b, c = m
    p, q, r = eye(3, m.dtype)
    rotations = uncoupled_pairs = np.int32(0)
    while (uncoupled_pairs < 3) & (rotations < _MOST_ROTATIONS):
        aa, bb, ab = dot(a, a), dot(b, b), dot(a, b)
        coupled = ab * ab > 4 * limits.eps**2 * aa * bb + limits.tiny * 2.0**24
        cosine, sine, _ = _rotation(aa, bb, where(coupled, ab, 0))
        a, b = _rotate(a, b, cosine, sine)
        p, q = _rotate(p, q, cosine, sine)
        a, b, c, p, q, r = b, c, a, q, r, p
        rotations, uncoupled_pairs = rotations + 1, where(coupled, 0, uncoupled_pairs + 1)
    return mat((a, b, c)), mat((p, q, r))


@func
def _length_and_direction(v: Any, fallback: Any) -> Any:
    """Returns the length and direction of `v`. The latter is `fallback` if squares underflow."""
    square = dot(v, v)
    length = sqrt(square)
    is_too_short = square < np.finfo(v.dtype).tiny * 2.0**24
    return length, where(is_too_short, fallback, v * (1 / length))


@func
def singular_triples(m: Any) -> Any:
    """Returns the left singular vectors, the descending singular values and the right vectors."""
    rows, left = _orthogonalise(m)
    _, rows, left = _sort(-vec(*[dot(row, row) for row in rows]), rows, left)
    largest, first = _length_and_direction(rows[0], eye(len(m), m.dtype)[0])
    if len(m) == 2:
        values, right, last = [largest], [first], vec(-first.y, first.x)
    else:
        # The basis is two unit vectors perpendicular to `first`. It comes from Frisvad's
        # construction, with Duff's choice of sign.
        sign = copysign(1, first.z)
        reflector = vec(first.x, first.y, first.z + sign) * (sign / (first.z + sign))
        basis = vec(1, 0, 0) - first.x * reflector, vec(0, 1, 0) - first.y * reflector
        middle, in_basis = _length_and_direction(mat(basis) @ rows[1], vec(1, 0))
        second = in_basis @ mat(basis)
        values, right = [largest, min(middle, largest)], [first, second]
        last = cross(first, second)
    least = dot(last, rows[-1])
    last = where(least < 0, -last, last)
    return left, vec(*values, min(abs(least), values[-1])), mat((*right, last))
