"""The dtype, shape and strides of a view, without its address."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Literal

import numpy as np

from undertow.backends.interface import Contiguity
from undertow.ir.types import ArrayType, DType

Shape = tuple[int, ...]

# A kernel takes a view as an array, as a value (a number, vector or matrix), or as a weak value.
Role = Literal["array", "value", "weak"]

MOST_STATIC = 4  # Kernels are specialised on trailing extents up to this.


class Layout:
    """An immutable dtype, shape and strides. `strided` interns them, so caches may use identity.

    Strides count elements. `low` and `high` bound the view's bytes, relative to its first element.
    """

    __slots__ = (
        "contiguity",
        "dense",
        "dtype",
        "high",
        "low",
        "nbytes",
        "overlaps_itself",
        "role",
        "shape",
        "size",
        "strides",
        "type",
    )  # fmt: skip

    def __init__(self, dtype: DType, shape: Shape, strides: Shape, role: Role) -> None:
        self.dtype, self.shape, self.role = dtype, shape, role
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.size
        packed = dense_strides(shape)
        # The stride of an axis that has no second element means nothing.
        self.strides = tuple(
            given if n > 1 and self.size else usual
            for n, given, usual in zip(shape, strides, packed, strict=True)
        )
        self.dense = self.strides == packed
        self.contiguity: Contiguity = (
            "dense" if self.dense else "rows" if self.strides[-1] == 1 else "strided"
        )
        reaches = [(n - 1) * s * dtype.size for n, s in zip(shape, self.strides, strict=True)]
        self.low = sum(r for r in reaches if r < 0) if self.size else 0
        self.high = sum(r for r in reaches if r > 0) + dtype.size if self.size else 0
        self.overlaps_itself = not self.dense and _may_repeat(shape, self.strides)
        self.type = ArrayType(dtype, _static_extents(shape))

    def is_same_view(self, other: "Layout") -> bool:
        return (self.dtype, self.shape, self.strides) == (other.dtype, other.shape, other.strides)

    def packed(self) -> "Layout":
        """Returns the dense layout of the same dtype, shape and role."""
        return self if self.dense else dense(self.dtype, self.shape, self.role)


_interned = functools.lru_cache(4096)(Layout)


def strided(dtype: DType, shape: Shape, strides: Shape, role: Role = "array") -> Layout:
    return _interned(dtype, shape, strides, role)


@functools.lru_cache(4096)
def dense(dtype: DType, shape: Shape, role: Role = "array") -> Layout:
    return strided(dtype, shape, dense_strides(shape), role)


def dense_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _static_extents(shape: Shape) -> tuple[int | None, ...]:
    """Returns the shape that kernels are compiled for, with None for each run-time extent."""
    first = len(shape)
    while first > 1 and 0 < shape[first - 1] <= MOST_STATIC:
        first -= 1
    return (None,) * first + shape[first:]


def _may_repeat(shape: Shape, strides: Shape) -> bool:
    """Whether two indices may lead to the same element."""
    reach = 0
    for stride, n in sorted((abs(s), n) for n, s in zip(shape, strides, strict=True) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (n - 1)
    return False


@functools.lru_cache(4096)
def share_bytes(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two views have a byte in common, when `second` starts `distance` after `first`."""
    if distance + second.low >= first.high or distance + second.high <= first.low:
        return False
    if not (first.size and second.size):
        return False
    origin = 1 << 48  # NumPy compares the addresses, and reads nothing there.
    pair = numpy_at(origin, first), numpy_at(origin + distance, second)
    try:
        return bool(np.shares_memory(*pair, max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def numpy_at(address: int, layout: Layout, base: object = None) -> np.ndarray:
    """Returns a NumPy array over the memory at `address`, which keeps `base` alive."""
    size = layout.dtype.size
    interface = {
        "version": 3,
        "data": (address or 1 << 12, False),
        "shape": layout.shape,
        "strides": tuple([stride * size for stride in layout.strides]),
        "typestr": f"V{size}",  # The interface has no name for bf16.
    }
    holder = SimpleNamespace(__array_interface__=interface, holds=base)
    return np.asarray(holder).view(layout.dtype.numpy)


def broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    """Returns the strides that broadcast a view to `shape`."""
    own = [0 if n == 1 else s for n, s in zip(layout.shape, layout.strides, strict=True)]
    return (0,) * (len(shape) - len(own)) + tuple(own)


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Merges axes, to give the fewest that walk several views of one shape in the same order."""
    extents: list[int] = []
    columns: list[Shape] = []
    for axis, n in enumerate(shape):
        column = tuple([each[axis] for each in strides])
        if n == 1:
            continue
        if columns and columns[-1] == tuple([stride * n for stride in column]):
            extents[-1] *= n
            columns[-1] = column
        else:
            extents.append(n)
            columns.append(column)
    return tuple(extents), [tuple([column[k] for column in columns]) for k in range(len(strides))]


def reshaped_strides(layout: Layout, shape: Shape) -> Shape | None:
    """Returns the strides that show the same elements in `shape`, or None if that takes a copy."""
    if layout.dense:
        return dense_strides(shape)
    extents, (steps,) = coalesce(layout.shape, [layout.strides])
    runs = list(zip(extents, steps, strict=True))
    strides, left, step = [], 1, 1
    for n in reversed(shape):
        if left == 1 and n > 1:
            left, step = runs.pop()
        if left % n:
            return None
        strides.append(step)
        left, step = left // n, step * n
    return tuple(reversed(strides))
