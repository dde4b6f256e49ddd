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


def _for_each_observation(error: Any, weight_error: Any) -> Any:
    @ut.kernel
    def observe(cameras: Cameras, points: Points, i: Any, weight: Any, feature: ut.vec2) -> Any:
        unknowns = ut.vec(*cameras[i % len(cameras)], *points[i % len(points)], weight)
        return error(unknowns, feature), weight_error(weight)

    return ut.vmap(observe, in_axes=(None, None, 0, 0, 0))


_errors = ut.jit(_for_each_observation(_reprojection_error, _weight_error))
_slopes = _for_each_observation(ut.jacobian(_reprojection_error), ut.grad(_weight_error))


@ut.jit
def _entries(*problem: Any) -> Any:
    return np.concatenate([rows.ravel() for rows in _slopes(*problem)])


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
    """The eval wants whole blocks stored, although two entries of each are always zero."""

    def blocks(count: int, width: int) -> Any:
        return sparse.kron(
            sparse.eye_array(count, format="csr")[np.arange(p) % count], np.ones((2, width))
        )

    by_observation = [blocks(n, _CAMERA), blocks(m, _POINT), blocks(p, 1)]
    return sparse.block_array([by_observation, [None, None, sparse.eye_array(p)]], format="csr")


def arguments(given: Any) -> tuple[Any, ...]:
    n, m, p = given["n"], given["m"], given["p"]
    counts = {"cam": n, "x": m, "w": p, "feat": p}
    cameras, points, weights, features = [
        reals([given[name]] * count) for name, count in counts.items()
    ]
    return _pattern(n, m, p), cameras, points, np.arange(p), weights, features


FUNCTIONS = {"objective": objective, "jacobian": jacobian}
