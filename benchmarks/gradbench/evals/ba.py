"""Bundle adjustment: the errors of points seen by cameras, and their sparse Jacobian."""

from typing import Any

import numpy as np
from scipy import sparse

import undertow as ut
from benchmarks.gradbench.common import reals, rotate

_CAMERA, _POINT = 11, 3  # parameters of each
_SHOWN = 30  # the eval wants this many entries of each array, and the last

Cameras: Any = ut.Array[ut.Vec[_CAMERA]]
Points: Any = ut.Array[ut.vec3]
Pixels: Any = ut.Array[ut.vec2]


@ut.func
def _reprojection_error(unknowns: Any, feature: Any) -> Any:
    rx, ry, rz, cx, cy, cz, focal, x0, y0, k1, k2, px, py, pz, weight = unknowns
    r, u = ut.vec(rx, ry, rz), ut.vec(px - cx, py - cy, pz - cz)
    seen = rotate(r, u) if ut.dot(r, r) != 0 else u + ut.cross(r, u)
    z = ut.vec(seen.x, seen.y) / seen.z
    s = ut.dot(z, z)
    return weight * (focal * (1 + k1 * s + k2 * s * s) * z + ut.vec(x0, y0) - feature)


@ut.func
def _weight_error(weight: Any) -> Any:
    return 1 - weight * weight


@ut.func
def _unknowns(cameras: Any, points: Any, i: Any, weight: Any) -> Any:
    """All that observation `i` depends on, in the order of the Jacobian's columns."""
    return ut.vec(*cameras[i % len(cameras)], *points[i % len(points)], weight)


@ut.kernel
def _errors(cameras: Cameras, points: Points, weights: Any, features: Pixels) -> Any:
    errors, weight_errors = np.empty((len(weights), 2)), np.empty(len(weights))
    for i in ut.parallel(len(weights)):
        errors[i] = _reprojection_error(_unknowns(cameras, points, i, weights[i]), features[i])
        weight_errors[i] = _weight_error(weights[i])
    return errors, weight_errors


@ut.kernel
def _rows(cameras: Cameras, points: Points, i: Any, weight: Any, feature: ut.vec2) -> Any:
    unknowns = _unknowns(cameras, points, i, weight)
    return ut.jacobian(_reprojection_error)(unknowns, feature), ut.grad(_weight_error)(weight)


@ut.jit
def _entries(cameras: Any, points: Any, weights: Any, features: Any) -> Any:
    each = ut.vmap(_rows, in_axes=(None, None, 0, 0, 0))
    blocks = each(cameras, points, np.arange(len(weights)), weights, features)
    return np.concatenate([rows.ravel() for rows in blocks])


def objective(_: Any, *problem: Any) -> Any:
    errors, weight_errors = _errors(*problem)
    return {
        "reproj_error": {"elements": errors[0], "repeated": len(errors)},
        "w_err": {"element": weight_errors[0], "repeated": len(errors)},
    }


def jacobian(pattern: Any, *problem: Any) -> Any:
    arrays = {"rows": pattern.indptr.copy(), "cols": pattern.indices.copy()}
    arrays["vals"] = np.asarray(_entries(*problem))
    return {name: np.append(array[:_SHOWN], array[-1]) for name, array in arrays.items()}


def _pattern(n: int, m: int, p: int) -> Any:
    """The eval wants whole blocks, zeros included. They are laid out once, and copied each time."""

    def blocks(count: int, width: int) -> Any:
        return sparse.kron(
            sparse.eye_array(count, format="csr")[np.arange(p) % count], np.ones((2, width))
        )

    by_observation = [blocks(n, _CAMERA), blocks(m, _POINT), blocks(p, 1)]
    return sparse.block_array([by_observation, [None, None, sparse.eye_array(p)]], format="csr")


def arguments(given: Any) -> tuple[Any, ...]:
    n, m, p = given["n"], given["m"], given["p"]
    counts = {"cam": n, "x": m, "w": p, "feat": p}
    return _pattern(n, m, p), *(reals([given[name]] * count) for name, count in counts.items())


FUNCTIONS = {"objective": objective, "jacobian": jacobian}
