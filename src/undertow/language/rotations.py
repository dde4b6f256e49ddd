"""Quaternions and rigid motions.

Functions such as `sin(angle) / angle` are smooth in the squared angle, but their formulas are not
at 0. Near there each is its power series, so derivatives of any order are exact at rest.
"""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import struct
from undertow.frontend.definitions.func import func
from undertow.language.elementwise import atan2, cos, rsqrt, sin, sqrt, where
from undertow.language.intrinsics import require
from undertow.language.vectors import cross, eye, mat, norm, normalize, vec, vec3

# Each series is exact to float64 below its limit, and so are its first several derivatives.
_TRIGONOMETRIC_LIMIT, _ARCTANGENT_LIMIT = 1.0, 0.04
_COSINE, _SINE, _SINE_REMAINDER = (
    tuple((-1) ** k / math.factorial(2 * k + first) for k in range(11)) for first in (0, 1, 3)
)
_SINE_LESS_COSINE = tuple((-1) ** k * (2 * k + 2) / math.factorial(2 * k + 3) for k in range(11))
_ARCTANGENT = tuple((-1) ** k / (2 * k + 1) for k in range(14))


@func
def _polynomial(coefficients: Any, x: Any) -> Any:
    total = 0.0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


@func
def _cosine_and_sinc(square: Any) -> Any:
    """Returns `cos(t)` and `sin(t) / t`, given the square of `t`."""
    if square < _TRIGONOMETRIC_LIMIT:
        return _polynomial(_COSINE, square), _polynomial(_SINE, square)
    t = sqrt(square)
    return cos(t), sin(t) / t


@func
def _vector(v: Any, n: int = 3) -> Any:
    require(len(v) == n, ValueError, f"expected {n} numbers, not {len(v)}")
    return vec(*[v[k] for k in range(n)])


@func
def skew(v: Any) -> Any:
    """Returns the matrix `m` for which `m @ x` is `cross(v, x)`."""
    x, y, z = _vector(v)
    return mat([[0, -z, y], [z, 0, -x], [-y, x, 0]])


@struct
class quat:
    """A quaternion, with its scalar part `w` last. One of length 1 is a rotation.

    `a * b` applies `b` first. Quaternions also add, subtract, and multiply and divide by numbers.
    """

    x: float
    y: float
    z: float
    w: float

    __packed__ = True
    __array_priority__ = 1  # A NumPy number then leaves `number * q` to `__rmul__`.

    @staticmethod
    @func
    def identity() -> "quat":
        return quat(0.0, 0.0, 0.0, 1.0)

    @staticmethod
    @func
    def exp(rotation_vector: Any) -> Any:
        """Returns the rotation about this vector, by its length in radians."""
        half = _vector(rotation_vector) * 0.5
        cosine, sinc = _cosine_and_sinc(half @ half)
        return _from_parts(half * sinc, cosine)

    @staticmethod
    @func
    def from_axis_angle(axis: Any, angle: Any) -> Any:
        """`axis` may have any length. A zero axis gives no rotation."""
        return quat.exp(normalize(_vector(axis)) * angle)

    @staticmethod
    @func
    def from_matrix(m: Any) -> "quat":
        """Returns the quaternion of a rotation matrix, with `w` not negative."""
        require(len(m) == 3, ValueError, f"expected a 3 x 3 matrix, not {len(m)} rows")
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = [_vector(m[k]) * 1.0 for k in range(3)]
        # Each row is a multiple of the result, and the one with the greatest diagonal is accurate.
        best = vec(zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz)
        greatest = best.w
        for k, row in enumerate(
            (
                vec(1 + xx - yy - zz, xy + yx, xz + zx, zy - yz),
                vec(xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx),
                vec(xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy),
            )
        ):
            best, greatest = where(row[k] > greatest, row, best), max(greatest, row[k])
        return quat(*(best * where(best.w < 0, -1, 1) * rsqrt(best @ best)))

    @func
    def _items(self) -> Any:
        return vec(self.x, self.y, self.z, self.w)

    @func
    def _axis(self) -> Any:
        return vec(self.x, self.y, self.z)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array([self.x, self.y, self.z, self.w], dtype)

    def __len__(self) -> int:
        return 4

    def __getitem__(self, k: Any) -> Any:
        return vec(self.x, self.y, self.z, self.w)[k]

    @func
    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, quat):
            return quat(self.x * other, self.y * other, self.z * other, self.w * other)
        a, b = self._axis(), other._axis()
        return _from_parts(self.w * b + other.w * a + cross(a, b), self.w * other.w - a @ b)

    @func
    def __rmul__(self, number: Any) -> Any:
        return self * number

    @func
    def __truediv__(self, number: Any) -> "quat":
        return quat(*(self._items() / number))

    @func
    def __add__(self, other: "quat") -> "quat":
        return quat(*(self._items() + other._items()))

    @func
    def __sub__(self, other: "quat") -> "quat":
        return quat(*(self._items() - other._items()))

    @func
    def __neg__(self) -> "quat":
        return quat(*(-self._items()))

    @func
    def normalized(self) -> "quat":
        """Returns it with length 1, which rounding wears away over many products."""
        return quat(*normalize(self._items()))

    @func
    def inverse(self) -> Any:
        return quat(-self.x, -self.y, -self.z, self.w) / (self._items() @ self._items())

    @func
    def rotate(self, v: Any) -> Any:
        """Returns the rotated vector. The quaternion may have any length but 0."""
        v, axis = _vector(v), self._axis()
        turned = cross(axis, v) * (2 / (self._items() @ self._items()))
        return v + self.w * turned + cross(axis, turned)

    @func
    def matrix(self) -> Any:
        """Returns the matrix `m` for which `m @ v` is `rotate(v)`."""
        (x, y, z), w = self._axis(), self.w
        turn = mat(
            [
                [-y * y - z * z, x * y - w * z, x * z + w * y],
                [x * y + w * z, -x * x - z * z, y * z - w * x],
                [x * z - w * y, y * z + w * x, -x * x - y * y],
            ]
        )
        return eye(3) + turn * (2 / (self._items() @ self._items()))

    @func
    def log(self) -> Any:
        """Returns the rotation vector of angle at most π. It is the same for `q` and `-q`."""
        axis, w = self._axis() * 1.0, self.w * 1.0
        if axis @ axis < _ARCTANGENT_LIMIT * w * w:
            tangent = axis / w
            return 2 * _polynomial(_ARCTANGENT, tangent @ tangent) * tangent
        leading = where(w != 0, w, where(axis.x != 0, axis.x, where(axis.y != 0, axis.y, axis.z)))
        sign, length = where(leading < 0, -1, 1), norm(axis)
        return axis * (2 * sign * atan2(length, sign * w) / length)


@func
def _from_parts(axis: Any, w: Any) -> quat:
    return quat(axis.x, axis.y, axis.z, w)


@func
def slerp(a: quat, b: quat, t: Any) -> Any:
    """Returns the rotation a fraction `t` of the way from `a` to `b`, along the shorter arc."""
    return a * quat.exp((a.inverse() * b).log() * t)


@struct
class transform:
    """A rigid motion, which rotates by `q` and then moves by `p`. `a * b` applies `b` first."""

    p: vec3  # type: ignore[valid-type]
    q: quat

    __packed__ = True

    @staticmethod
    @func
    def identity() -> "transform":
        return transform(vec(0.0, 0.0, 0.0), quat.identity())

    @staticmethod
    @func
    def exp(twist: Any) -> "transform":
        """Returns the motion in unit time at a constant angular and then linear velocity."""
        twist = _vector(twist, 6) * 1.0
        spin, velocity = vec(*twist[:3]), vec(*twist[3:])
        square = spin @ spin
        if square < _TRIGONOMETRIC_LIMIT:
            remainder = _polynomial(_SINE_REMAINDER, square)
        else:
            remainder = (1 - _cosine_and_sinc(square)[1]) / square
        turned, sinc = cross(spin, velocity), _cosine_and_sinc(square / 4)[1]
        p = velocity + sinc * sinc / 2 * turned + remainder * cross(spin, turned)
        return transform(p, quat.exp(spin))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.concatenate([self.p, self.q], dtype=dtype)

    @func
    def __mul__(self, other: "transform") -> "transform":
        return transform(self.point(other.p), self.q * other.q)

    @func
    def point(self, p: Any) -> Any:
        return self.q.rotate(p) + self.p

    @func
    def vector(self, v: Any) -> Any:
        return self.q.rotate(v)

    @func
    def inverse(self) -> "transform":
        q = self.q.inverse()
        return transform(-q.rotate(self.p), q)

    @func
    def log(self) -> Any:
        """Returns the twist, of six numbers, that `exp` turns into this motion."""
        spin = self.q.log()
        square = spin @ spin / 4
        cosine, sinc = _cosine_and_sinc(square)
        if square < _TRIGONOMETRIC_LIMIT:
            excess = _polynomial(_SINE_LESS_COSINE, square)
        else:
            excess = (sinc - cosine) / square
        turned = cross(spin, self.p)
        return vec(*spin, *(self.p - turned / 2 + excess / (4 * sinc) * cross(spin, turned)))
