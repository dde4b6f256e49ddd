"""Checks of the positions that structures are built from, and of those that queries take."""

from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import require, unrolled


@ut.func(checked=False)
def require_finite_rows(x: Any, name: str) -> None:
    first = len(x)
    for i, axis in ut.parallel(*x.shape):
        first = min(first, ut.where(ut.isfinite(x[i, axis]), len(x), i))
    require(first == len(x), ValueError, f"`{name}[{first}]` holds NaN or infinity")


@ut.func
def as_vector(p: Any, name: str, axes: Any) -> Any:
    """Returns a query's vector or row as a vector of floats. `axes` must be a constant."""
    require(len(p) == axes, ValueError, f"`{name}` must have {axes} coordinates, not {len(p)}")
    return ut.vec(*[p[axis] * 1.0 for axis in unrolled(axes)])


@ut.func
def as_point(p: Any, name: str, axes: Any, dtype: Any) -> Any:
    """As `as_vector`, but its coordinates must be finite, and are promoted with `dtype`."""
    point = as_vector(p, name, axes) * dtype.type(1)
    require(np.all(ut.isfinite(point)), ValueError, f"`{name}` holds NaN or infinity")
    return point
