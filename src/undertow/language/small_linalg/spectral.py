"""Functions of the eigenvalues or singular values of a matrix, with derivatives where they repeat.

Where the values are well apart, the decomposition itself is differentiated. Elsewhere it is held
fixed, and the derivatives come from a Taylor series in the change `e` of the matrix, written in the
basis of its eigenvectors:

    f(w + e)[i, j] = f(w)[i, j] + f[i, j] e[i, j] + sum(f[i, k, j] e[i, k] e[k, j] for k) + ...

`f[i, j]` and `f[i, k, j]` are divided differences of `f` at those eigenvalues, which become its
derivatives as the values meet. The value of `e` is 0, so the series costs a plain run nothing.

Singular values reduce to this case. `[[0, m], [m.T, 0]]` has the eigenvalues `-s` and `s`, and with
`f` continued as an odd function, the result is the upper right block of `f` of that matrix.
"""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import Const
from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.func import func, jvp_of
from undertow.language.elementwise import detach, where
from undertow.language.intrinsics import graft, require, unrolled
from undertow.language.small_linalg.decompositions import eigh, from_lower_triangle, svd
from undertow.language.small_linalg.operands import (
    cast_like,
    greatest_magnitude,
    square_matrix,
)
from undertow.language.vectors import mat, vec

_grad = Builtin("grad", NotImplemented)  # In a kernel it means `ut.grad`, which is defined above.
_ROUNDING = 8  # A value of `f` may be off by this many units in the last place.


@func
def _with_derivatives(f: Any, x: Any) -> Any:
    """Returns the value of `f` at each of `x`, and its first and second derivatives."""

    def value(t: Any) -> Any:
        return t.dtype.type(f(t))

    return [vec(*[g(t) for t in x]) for g in (value, _grad(value), _grad(_grad(value)))]


@func
def _quotient(rise: Any, run: Any, estimate: Any, error: Any, nodes: Any) -> Any:
    """Returns `rise / run`, or the `estimate` of it if that is as right as `rise` can tell."""
    eps = float(np.finfo(nodes.dtype).eps) * _ROUNDING
    is_repeated = abs(run) <= 4 * eps * greatest_magnitude(nodes)
    agrees = abs(estimate * run - rise) <= eps * error
    return where(is_repeated | (agrees & (error < math.inf)), estimate, rise / run)


@func
def _is_steady(a: Any, b: Any) -> Any:
    """Whether two slopes are so alike that differences of values would lose many digits."""
    return abs(a - b) <= float(np.finfo(a.dtype).eps) ** (1 / 3) * abs(a + b)


@func
def _series(x: Any, y: Any, slope: Any, bend: Any, e: Any, rows: int) -> Any:
    """Returns the terms in `e` for the last `rows` rows. `f` at the rising `x` is `y`."""
    n, size = len(x), abs(y) + abs(x * slope) + abs(x * x * bend)

    def first_difference(i: int, j: int) -> Any:
        if i == j:
            return slope[i]
        run = x[j] - x[i]
        estimate = (slope[i] + slope[j]) / 2 - run * (bend[j] - bend[i]) / 12
        # Near 0, a function such as `log(1 + x)` rounds as if its argument were 1.
        error = size[i] + size[j] + where(_is_steady(slope[i], slope[j]), abs(slope[i]), 0)
        return _quotient(y[j] - y[i], run, estimate, error, x)

    table = [[first_difference(i, j) for j in range(i, n)] for i in range(n)]

    def first(i: int, j: int) -> Any:
        return table[min(i, j)][abs(i - j)]

    def second(a: int, b: int, c: int) -> Any:
        i, k = min(a, b, c), max(a, b, c)
        j = a + b + c - i - k
        if i == k:
            return bend[i] / 2
        error = abs(slope[i]) + abs(slope[k]) + abs(x[i] * bend[i]) + abs(x[k] * bend[k])
        estimate = (bend[i] + bend[j] + bend[k]) / 6
        return _quotient(first(j, k) - first(i, j), x[k] - x[i], estimate, error, x)

    def entry(i: int, j: int) -> Any:
        squares = [second(i, k, j) * (e[i, k] * e[k, j]) for k in unrolled(n)]
        return first(i, j) * e[i, j] + sum(squares)

    terms = mat([[entry(i, j) for j in range(n)] for i in range(n - rows, n)])
    weighted = [e[i, j] * math.sqrt(2 + i * n + j) for i in range(n) for j in range(n)]
    return terms + _remainder(sum(weighted), 3)


@func
def _remainder(x: Any, order: int) -> Any:
    """Stands for the terms that the series omits: from this order on, its derivatives are NaN."""
    return x.dtype.type(0 if order else math.nan)


@jvp_of(_remainder)
def _(x: Any, order: int, dx: Any, _: Any) -> Any:
    return _remainder(x, order), _remainder(x, max(order - 1, 0)) * dx


@func
def _has_close_pair(x: Any, slope: Any) -> Any:
    """Whether the derivatives of the eigenvectors would lose too many digits."""
    close, largest = float(np.finfo(x.dtype).eps) ** (1 / 5), greatest_magnitude(x)
    found = False
    for k in unrolled(len(x) - 1):
        gap = x[k + 1] - x[k]
        found |= (gap <= close * largest) | ((gap <= close) & _is_steady(slope[k], slope[k + 1]))
    return found


@func
def _symmetric_map(m: Any, f: Any) -> Any:
    w, v = eigh(detach(m))
    y, slope, bend = _with_derivatives(f, w)
    value = detach((v * y) @ v.T)
    if _has_close_pair(w, slope):
        e = v.T @ graft(0 * m, m) @ v
        result = (v * y) @ v.T + v @ _series(w, y, slope, bend, e, len(m)) @ v.T
    else:
        w, v = eigh(m)
        result = (v * _with_derivatives(f, w)[0]) @ v.T
    return graft(value, result)


@func
def _singular_map(m: Any, f: Any) -> Any:
    n = len(m)
    u, s, vt = svd(detach(m))
    y, slope, bend = _with_derivatives(f, s)
    value = detach((u * y) @ vt)
    order = [k if k < n else 2 * n - 1 - k for k in range(2 * n)]

    def mirrored(x: Any, sign: int) -> Any:
        return vec(*[x[order[k]] * (sign if k < n else 1) for k in range(2 * n)])

    nodes, slopes = mirrored(s, -1), mirrored(slope, 1)
    if _has_close_pair(nodes, slopes):
        p = u.T @ graft(0 * m, m) @ vt.T

        def change(i: int, j: int) -> Any:
            a, b = p[order[i], order[j]] / 2, p[order[j], order[i]] / 2
            return (a if j >= n else -a) + (b if i >= n else -b)

        e = mat([[change(i, j) for j in range(2 * n)] for i in range(2 * n)])
        t = _series(nodes, mirrored(y, -1), slopes, mirrored(bend, -1), e, n)
        block = [
            [t[n - 1 - i, 2 * n - 1 - j] - t[n - 1 - i, j] for j in range(n)] for i in range(n)
        ]
        result = (u * y) @ vt + u @ mat(block) @ vt
    else:
        u, s, vt = svd(m)
        result = (u * _with_derivatives(f, s)[0]) @ vt
    return graft(value, result)


@func
def spectral_map(m: Any, f: Any, symmetric: Const[bool] = False) -> Any:
    """Applies `f`, a function of one number, to the singular values of a 2 x 2 or 3 x 3 matrix.

    The result is `(u * f(s)) @ vt`. With `symmetric` it is `(v * f(w)) @ v.T`, from `eigh`. Where
    values repeat, the first and second derivatives are exact, and later ones are NaN.
    """
    value = square_matrix(m, "ut.spectral_map", 3)
    require(len(value) > 1, TypeError, "ut.spectral_map takes a 2 x 2 or 3 x 3 matrix")
    if symmetric:
        return cast_like(_symmetric_map(from_lower_triangle(value), f), m)
    return cast_like(_singular_map(value, f), m)
