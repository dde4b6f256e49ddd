"""The arguments of a scatter, checked and brought to one shape.

Kernels see every `src` as (batch, row, feature), and every result as (batch, bucket, feature).
"""

from typing import Any

import numpy as np

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import require
from undertow.library.ops.arrays import (
    axis_of,
    cast,
    compact,
    fold,
    integer,
    is_float,
    stretch,
    wide,
)


@ut.func
def bucket(index: Any, b: Any, i: Any, k: Any) -> Any:
    """An index that is the same for all features has no axis for them, so rows move whole."""
    return index[b, i] if index.ndim == 2 else index[b, i, k]


@ut.kernel
def _check_range(index: Any, size: Any) -> None:
    for i in ut.parallel(index.shape[0]):
        j = index[i]
        is_inside = (int(j) >= 0) & (int(j) < size)
        require(is_inside, IndexError, f"`index` holds {j}, which is out of range for size {size}")


@ut.kernel
def _count(index: Any, counts: Any) -> None:
    for b, i, k in ut.parallel(counts.shape[0], index.shape[1], counts.shape[2]):
        counts[b, bucket(index, b, i, k), k] += 1


class Reduction:
    """`src`, to be reduced along `axis` to `size` results, which may start from `out`."""

    def __init__(self, src: ut.Array, axis: int, size: int, out: ut.Array | None) -> None:
        if src.dtype.kind == "b":
            raise TypeError("`src` must hold numbers, not bool; convert it first")
        self.shape = (*src.shape[:axis], size, *src.shape[axis + 1 :])
        self.dtype, self.device = src.dtype, src.device
        if out is not None and out.dtype != src.dtype:
            raise TypeError(f"`out` must have the dtype of `src`, {src.dtype}, not {out.dtype}")
        if out is not None and out.shape != self.shape:
            raise ValueError(f"`out` must have shape {self.shape}, not {out.shape}")
        self.src = fold(src, axis)
        self.out = None if out is None else fold(out, axis)
        self.folded = (self.src.shape[0], size, self.src.shape[2])

    def full(self, value: Any, dtype: Any = None) -> ut.Array:
        """One number for each result; by default of the dtype to accumulate in."""
        dtype = wide(self.dtype) if dtype is None else dtype
        if value == 0:
            return ut.zeros(self.folded, dtype, self.device)
        return ut.full(self.folded, value, dtype, self.device)

    def start(self, value: Any) -> ut.Array:
        """A copy of `out` to accumulate in; without one, `value` everywhere."""
        return self.full(value) if self.out is None else self.out.astype(wide(self.dtype))

    def finish(self, result: ut.Array) -> ut.Array:
        return cast(result, self.dtype).reshape(self.shape)

    def require_floats(self, name: str) -> None:
        if not is_float(self.dtype):
            raise TypeError(f"{name} needs a `src` of floats, not of {self.dtype}")


class Buckets(Reduction):
    """A reduction in which `index` says where each element goes."""

    def __init__(
        self, src: ut.Array, index: ut.Array, dim: Any, out: ut.Array | None, dim_size: Any
    ) -> None:
        axis, index = axis_of(src, dim, "dim"), indices(index, "index")
        self._given = compact(index)
        super().__init__(src, axis, _size(self._given, axis, out, dim_size), out)
        self.index = spread(index, src.shape, axis)
        check_range(self._given, self.shape[axis])

    def counts(self) -> ut.Array:
        """How many elements each bucket gets, in a shape that broadcasts to the result's."""
        batches, size, features = self.folded
        if batches and not self.index._span.layout.strides[0]:
            batches = 1
        shape = (batches, size, features if self.index.ndim == 3 else 1)
        counts = ut.zeros(shape, ut.i64, self.device)
        _count(self.index, counts)
        return counts


def indices(x: ut.Array, name: str) -> ut.Array:
    if x.dtype.kind in "iu":
        return x
    if x.size:
        raise TypeError(f"`{name}` must hold integers, not {x.dtype}")
    return x.astype(ut.i64)  # an empty list has no dtype of its own


def check_range(index: ut.Array, size: int) -> None:
    _check_range(index.reshape(index.size), size)


def _size(index: ut.Array, axis: int, out: ut.Array | None, dim_size: Any) -> int:
    if out is not None and axis < out.ndim:
        return out.shape[axis]
    if dim_size is None:
        return max(int(ut.amax(index)) + 1, 0) if index.size else 0
    if (size := integer(dim_size, "dim_size")) < 0:
        raise ValueError(f"`dim_size` cannot be negative: {size}")
    return size


def spread(index: ut.Array, shape: tuple[int, ...], axis: int) -> ut.Array:
    """`index` for a `src` of this shape, as `bucket` takes it."""
    own = (1,) * axis + index.shape if index.ndim == 1 else index.shape
    own += (1,) * (len(shape) - len(own))
    if len(own) > len(shape) or any(n not in (1, m) for n, m in zip(own, shape, strict=True)):
        raise ValueError(
            f"`index` of shape {index.shape} does not fit `src` of shape {shape} along axis {axis}"
        )
    index = compact(index.reshape(own))
    if any(n != 1 for n in index.shape[axis + 1 :]):
        return fold(stretch(index, shape), axis)
    rows = fold(stretch(index.reshape(index.shape[: axis + 1]), shape[: axis + 1]), axis)
    return rows.reshape(rows.shape[:2])


def resized(src: ArraySpec, axis: int, size: Any) -> list[ArraySpec]:
    shape = list(src.shape)
    shape[axis] = size
    return [ArraySpec(tuple(shape), src.dtype)]


def reduced(
    src: ArraySpec, dim: int, out: ArraySpec | None = None, dim_size: Any = None, **_: Any
) -> list[ArraySpec]:
    """The form of a scatter's result."""
    return [out] if out else resized(src, dim, dim_size)


def with_positions(forms: list[ArraySpec]) -> list[ArraySpec]:
    return [*forms, ArraySpec(forms[0].shape, np.dtype(np.int64))]
