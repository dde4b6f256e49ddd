"""SciPy's discrete cosine and sine transforms. The transpose of each is another of them."""

from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import CompileTime, PythonRoutine
from undertow.language.elementwise import where
from undertow.language.intrinsics import require
from undertow.language.numpy import implements
from undertow.language.numpy.fourier import OPPOSITE_NORMS
from undertow.language.numpy.primitives import (
    Shape,
    add_to,
    as_array,
    constant,
    copied,
    generate,
    is_complex,
    item,
    some_axes,
)

_PARTNERS = {1: 1, 2: 3, 3: 2, 4: 4}  # Each type is inverted, and transposed, by its partner.


@PythonRoutine
def _transform(x: Any, y: Any, *, kind: str, type: int, axis: int, norm: str) -> None:
    import scipy.fft

    y[...] = getattr(scipy.fft, kind)(x, type, None, axis, norm)


@_transform.forward_rule
def _(
    x: Any, y: Any, x_tan: Any, y_tan: Any, *, kind: str, type: int, axis: int, norm: str
) -> None:
    _transform(x, y, kind=kind, type=type, axis=axis, norm=norm)
    _transform(x_tan, y_tan, kind=kind, type=type, axis=axis, norm=norm)


@_transform.reverse_rule
def _(
    x: Any, y: Any, x_adj: Any, y_adj: Any, *, kind: str, type: int, axis: int, norm: str
) -> None:
    partner, result = _partner(type), np.zeros(x.shape, x.dtype)
    source = _weighted(y_adj, axis, _halved_ends(kind, partner, norm), 2.0)
    _transform(source, result, kind=kind, type=partner, axis=axis, norm=norm)
    add_to(x_adj, _weighted(result, axis, _halved_ends(kind, type, norm), 0.5))


@CompileTime
def _partner(type: int) -> int:
    return _PARTNERS[type]


@CompileTime
def _halved_ends(kind: str, type: int, norm: str) -> tuple[bool, bool]:
    """Returns whether the transform counts its first input, and its last, half as much."""
    ends = {("dct", 1): (True, True), ("dct", 3): (True, False), ("dst", 3): (False, True)}
    return (False, False) if norm == "ortho" else ends.get((kind, type), (False, False))


def _weighted(a: Any, axis: int, ends: Any, weight: float) -> Any:
    def element(index: Shape) -> Any:
        is_end = ends[0] & (index[axis] == 0) | ends[1] & (index[axis] == a.shape[axis] - 1)
        return item(a, index) * where(is_end, weight, 1.0)

    return generate(a.shape, element)


@CompileTime
def _as_forward(name: str, type: Any, norm: Any) -> tuple[str, int, str]:
    """Returns the kind, type and norm of the forward transform that does the same."""
    norm = "backward" if norm is None else norm
    if type not in _PARTNERS or norm not in OPPOSITE_NORMS:
        raise ValueError(f"`{name}` has no type {type!r} with norm {norm!r}")
    if name.startswith("i"):
        return name[1:], _PARTNERS[type], OPPOSITE_NORMS[norm]
    return name, type, norm


def _define(name: str) -> None:
    def on_any_axes(x: Any, type: Any = 2, *, axes: Any = None, norm: Any = None) -> Any:
        x, (kind, number, scaling) = as_array(x), _as_forward(name, constant(type), norm)
        require(not is_complex(x), TypeError, f"in a kernel, `{name}` takes real numbers")
        dtype = np.float32 if x.dtype in (np.float16, np.float32) else np.float64

        def along(a: Any, rest: Any) -> Any:
            if not len(rest):
                return a
            least = 2 if kind == "dct" and number == 1 else 1
            require(a.shape[rest[0]] >= least, ValueError, f"`{name}` needs {least} points or more")
            result = np.zeros(a.shape, dtype)
            _transform(a, result, kind=kind, type=number, axis=rest[0], norm=scaling)
            return along(result, rest[1:])

        return along(copied(x, dtype), some_axes(axes, x.ndim))

    def on_one_axis(x: Any, type: Any = 2, *, axis: Any = -1, norm: Any = None) -> Any:
        return on_any_axes(x, type, axes=(axis,), norm=norm)

    for full, definition in (name, on_one_axis), (f"{name}n", on_any_axes):
        definition.__name__ = full
        implements(f"scipy.fft.{full}")(definition)


for _name in "dct", "idct", "dst", "idst":
    _define(_name)
