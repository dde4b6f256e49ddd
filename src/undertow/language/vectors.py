"""The functions of vectors and matrices as plain Python runs them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import ValueOf
from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.vector import Vector, vector

vec2, vec3, vec4 = (ValueOf((n,)) for n in (2, 3, 4))
mat22, mat23, mat24 = (ValueOf((2, n)) for n in (2, 3, 4))
mat32, mat33, mat34 = (ValueOf((3, n)) for n in (2, 3, 4))
mat42, mat43, mat44 = (ValueOf((4, n)) for n in (2, 3, 4))


def _is_weak(x: Any) -> bool:
    return type(x) in (bool, int, float, complex) or (isinstance(x, Vector) and x.weak)


def _vec(*items: Any) -> Vector:
    """Returns a vector of these numbers."""
    if not items or any(np.ndim(x) for x in items):
        raise TypeError("ut.vec takes numbers, as in ut.vec(x, y, z) or ut.vec(*numbers)")
    return vector(np.array(items, np.result_type(*items)), all(map(_is_weak, items)))


def _mat(rows: Sequence[Any]) -> Vector:
    """Returns a matrix of these rows."""
    if np.ndim(rows) != 2:
        raise TypeError("ut.mat takes a list of rows, as in ut.mat([[a, b], [c, d]])")
    items = [x.item() if _is_weak(row) else x for row in rows for x in row]
    flat = _vec(*items)
    return vector(flat.reshape(len(rows), -1), flat.weak)


def _eye(n: int, dtype: Any = None) -> Vector:
    """Returns the identity matrix."""
    return vector(np.eye(n, dtype=dtype), weak=dtype is None)


def _as_vector_like(result: Any, *operands: Any) -> Any:
    """Returns `result` as a `Vector` if it is no number and all the operands are `Vector`s."""
    if np.ndim(result) and all(isinstance(x, Vector) for x in operands):
        return vector(result, all(x.weak for x in operands))
    return result


def _cross(a: Any, b: Any) -> Any:
    """Returns the cross product, which is a vector in three dimensions and a number in two."""
    if np.shape(a) == np.shape(b) == (2,):
        return a[0] * b[1] - a[1] * b[0]
    return _as_vector_like(np.cross(a, b), a, b)


class _AlongAxis(Builtin):
    """A builtin of one array and an optional `axis`."""

    def __call__(self, v: Any, axis: Any = None) -> Any:
        return super().__call__(v) if axis is None else super().__call__(v, axis)


def _scaled(v: Any, axis: Any) -> tuple[Any, Any, Any]:
    """Returns `v / 2**exponent` widened, its length, and an exponent that brings it near 1."""
    wide = np.asanyarray(v).astype(complex if np.iscomplexobj(v) else float, casting="same_kind")
    keeps = axis is not None
    exponent = np.frexp(np.abs(np.asarray(wide)).max(axis, initial=0, keepdims=keeps))[1]
    scaled = np.ldexp(wide.real, -exponent)
    if np.iscomplexobj(v):
        scaled = scaled + 1j * np.ldexp(wide.imag, -exponent)
    return scaled, np.sqrt(np.sum(np.abs(scaled) ** 2, axis, keepdims=keeps)), exponent


def _float_dtype(v: Any) -> Any:
    dtype = np.asarray(v).dtype
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


@np.errstate(all="ignore")
def _norm(v: Any, axis: Any = None) -> Any:
    """Returns the Euclidean length of a vector, or the Frobenius norm of a matrix."""
    _, length, exponent = _scaled(v, axis)
    result = np.ldexp(length, exponent).astype(_float_dtype(np.real(v)))
    return result if axis is None else np.squeeze(result, axis)[()]


@np.errstate(all="ignore")
def _normalize(v: Any, axis: Any = None) -> Any:
    """Returns `v` divided by its length, or zeros if that is zero."""
    scaled, length, _ = _scaled(v, axis)
    return (scaled / np.where(length == 0, 1.0, length)).astype(_float_dtype(v))


vec = Builtin("vec", _vec)
mat = Builtin("mat", _mat)
eye = Builtin("eye", _eye)
dot = Builtin("dot", lambda a, b: _as_vector_like(np.dot(a, b), a, b))
cross = Builtin("cross", _cross)
outer = Builtin("outer", lambda a, b: _as_vector_like(np.outer(a, b), a, b))
norm = _AlongAxis("norm", _norm)
normalize = _AlongAxis("normalize", _normalize)
trace = Builtin("trace", lambda m: np.trace(np.asarray(m)))
