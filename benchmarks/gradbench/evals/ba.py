"""Bundle adjustment: the errors of points seen by cameras, and their sparse Jacobian."""

from typing import Any

import numpy as np

import undertow as ut
from benchmarks.gradbench.common import reals, rotate

_CAMERA, _POINT = 11, 3  # parameters of each
_ROW = _CAMERA + _POINT + 1  # entries in a row of a reprojection error
_SHOWN = 30  # the eval wants this many entries of each array, and the last

Cameras: Any = ut.Array[ut.Vec[_CAMERA]]
Points: Any = ut.Array[ut.vec3]
Pixels: Any = ut.Array[ut.vec2]


@ut.func
def _reprojection_error(camera: Any, point: Any, weight: Any, feature: Any) -> Any:
    rx, ry, rz, cx, cy, cz, focal, x0, y0, k1, k2 = camera
    r, u = ut.vec(rx, ry, rz), point - ut.vec(cx, cy, cz)
    seen = rotate(r, u) if ut.dot(r, r) != 0 else u + ut.cross(r, u)
    z = ut.vec(seen.x, seen.y) / seen.z
    s = ut.dot(z, z)
    return weight * (focal * (1 + k1 * s + k2 * s * s) * z + ut.vec(x0, y0) - feature)


@ut.func
def _weight_error(weight: Any) -> Any:
    return 1 - weight * weight


_reprojection_slopes = ut.jacobian(_reprojection_error, argnums=(0, 1, 2))
_weight_slope = ut.grad(_weight_error)


@ut.kernel
def _errors(
    cameras: Cameras, points: Points, weights: Any, features: Pixels, out: Pixels, weight_out: Any
) -> None:
    for i in ut.parallel(len(weights)):
        camera, point = cameras[i % len(cameras)], points[i % len(points)]
        out[i] = _reprojection_error(camera, point, weights[i], features[i])
        weight_out[i] = _weight_error(weights[i])


@ut.kernel
def _entries(
    cameras: Cameras, points: Points, weights: Any, features: Pixels, columns: Any, values: Any
) -> None:
    n, m, p = len(cameras), len(points), len(weights)
    for i in ut.parallel(p):
        by_camera, by_point, by_weight = _reprojection_slopes(
            cameras[i % n], points[i % m], weights[i], features[i]
        )
        weight_column = _CAMERA * n + _POINT * m + i
        for row in range(2):
            at = (2 * i + row) * _ROW
            for k in range(_CAMERA):
                columns[at + k], values[at + k] = _CAMERA * (i % n) + k, by_camera[row, k]
            at += _CAMERA
            for k in range(_POINT):
                columns[at + k] = _CAMERA * n + _POINT * (i % m) + k
                values[at + k] = by_point[row, k]
            columns[at + _POINT], values[at + _POINT] = weight_column, by_weight[row]
        at = 2 * p * _ROW + i
        columns[at], values[at] = weight_column, _weight_slope(weights[i])


def objective(cameras: Any, points: Any, weights: Any, features: Any) -> Any:
    p = len(weights)
    errors, weight_errors = np.empty((p, 2)), np.empty(p)
    _errors(cameras, points, weights, features, errors, weight_errors)
    return {
        "reproj_error": {"elements": errors[0], "repeated": p},
        "w_err": {"element": weight_errors[0], "repeated": p},
    }


def jacobian(cameras: Any, points: Any, weights: Any, features: Any) -> Any:
    p = len(weights)
    rows = np.concatenate([_ROW * np.arange(2 * p), 2 * p * _ROW + np.arange(p + 1)])
    columns, values = np.empty(rows[-1], np.int32), np.empty(rows[-1])
    _entries(cameras, points, weights, features, columns, values)
    matrix = {"rows": rows, "cols": columns, "vals": values}
    return {name: np.append(array[:_SHOWN], array[-1]) for name, array in matrix.items()}


def arguments(given: Any) -> tuple[Any, ...]:
    counts = {"cam": given["n"], "x": given["m"], "w": given["p"], "feat": given["p"]}
    return tuple(reals([given[name]] * count) for name, count in counts.items())


FUNCTIONS = {"objective": objective, "jacobian": jacobian}
