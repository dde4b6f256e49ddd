"""Converts and checks the arrays that grids, trees and sparse matrices are made from."""

from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import require
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.memory.layout import strided

_MOST_ITEMS = 2**28 - 1  # Positions have 32 bits, and a sparse matrix may use 16 for an entry.


def as_array(x: Any, name: str) -> ut.Array:
    """Returns a view of any kind of array. Unlike `ut.asarray`, it promises nothing."""
    span = as_span(x, f"`{name}`")
    layout = span.layout
    return wrap(span.seen_as(strided(layout.dtype, layout.shape, layout.strides, "array")))


def as_floats(x: Any, name: str) -> ut.Array:
    """Returns `x` in float32 if it has floats of at most 32 bits, and otherwise in float64."""
    array = as_array(x, name)
    if array.dtype.kind == "c":
        raise TypeError(f"`{name}` must hold real numbers, not {array.dtype}")
    is_narrow = array.dtype.kind not in "biu" and array.dtype.itemsize <= 4
    dtype = np.float32 if is_narrow else np.float64
    return array if array.dtype == dtype else array.astype(dtype)


def as_integers(x: Any, name: str, device: str) -> ut.Array:
    array = as_array(x, name).to(device)
    if array.dtype.kind in "iu":
        return array
    if array.size:
        raise TypeError(f"`{name}` must hold integers, not {array.dtype}")
    return array.astype(ut.i64)  # An empty list has no dtype of its own.


def require_rows(x: ut.Array, name: str, widths: tuple[int, ...]) -> None:
    """Raises unless `x` is a matrix with one of these numbers of columns."""
    if x.ndim != 2 or x.shape[1] not in widths:
        shapes = " or ".join(f"(n, {width})" for width in widths)
        raise ValueError(f"`{name}` must have shape {shapes}, not {x.shape}")
    require_count(len(x), f"rows in `{name}`")


@ut.func
def refuse_construction(self: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in kernels for the initialiser of a grid, a mesh or a tree."""
    hint = "make it in Python and pass it in; the kernel can then call `rebuild` or `refit`"
    require(False, TypeError, f"a kernel cannot make a grid, a mesh or a tree; {hint}")


def require_count(count: int, what: str) -> None:
    if count > _MOST_ITEMS:
        raise ValueError(f"there can be at most {_MOST_ITEMS:,} {what}, not {count:,}")
