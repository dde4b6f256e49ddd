"""The arguments of a scatter, checked and brought to one shape.

A bucket is the set of elements that go to one position of the result. Kernels see every `src` as
(batch, row, feature) and every result as (batch, bucket, feature). They index batches by `b`, rows
by `i`, buckets by `j` and features by `k`.
"""

from typing import Any

import numpy as np

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import require
from undertow.library.ops.arguments import require_axis, require_integer
from undertow.library.ops.arrays import (
    accumulation_dtype,
    as_three_axes,
    broadcast,
    cast,
    is_float,
    unbroadcast,
)


@ut.func
def bucket(index: Any, b: Any, i: Any, k: Any) -> Any:
    """Returns an element's bucket. An index that all features share has no axis for them."""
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
    """A reduction of `src` along `axis` to `size` results, which may start from `out`."""

    def __init__(self, src: ut.Array, axis: int, size: int, out: ut.Array | None) -> None:
        if src.dtype.kind == "b":
            raise TypeError("`src` must hold numbers, not bool; convert it first")
        self.shape = (*src.shape[:axis], size, *src.shape[axis + 1 :])
        self.dtype, self.device = src.dtype, src.device
        if out is not None and out.dtype != src.dtype:
            raise TypeError(f"`out` must have the dtype of `src`, {src.dtype}, not {out.dtype}")
        if out is not None and out.shape != self.shape:
            raise ValueError(f"`out` must have shape {self.shape}, not {out.shape}")
        self.src = as_three_axes(src, axis)
        self.out = None if out is None else as_three_axes(out, axis)
        self.folded_shape = (self.src.shape[0], size, self.src.shape[2])

    def full(self, value: Any, dtype: Any = None) -> ut.Array:
        """Returns an array with `value` for each result, by default in the accumulation dtype."""
        dtype = accumulation_dtype(self.dtype) if dtype is None else dtype
        if value == 0:
            return ut.zeros(self.folded_shape, dtype, self.device)
        return ut.full(self.folded_shape, value, dtype, self.device)

    def start(self, value: Any) -> ut.Array:
        """Returns an array to accumulate in: a copy of `out`, or else `value` everywhere."""
        return (
            self.full(value)
            if self.out is None
            else self.out.astype(accumulation_dtype(self.dtype))
        )

    def finish(self, result: ut.Array) -> ut.Array:
        """Returns `result` with the dtype and shape that the caller expects."""
        return cast(result, self.dtype).reshape(self.shape)

    def require_floats(self, name: str) -> None:
        if not is_float(self.dtype):
            raise TypeError(f"{name} needs a `src` of floats, not of {self.dtype}")


class Buckets(Reduction):
    """A reduction in which `index` says where each element goes."""

    def __init__(
        self, src: ut.Array, index: ut.Array, dim: Any, out: ut.Array | None, dim_size: Any
    ) -> None:
        axis, index = require_axis(src, dim, "dim"), require_indices(index, "index")
        self._distinct_index = unbroadcast(index)
        super().__init__(src, axis, _bucket_count(self._distinct_index, axis, out, dim_size), out)
        self.index = broadcast_index(index, src.shape, axis)
        check_range(self._distinct_index, self.shape[axis])

    def counts(self) -> ut.Array:
        """Returns the number of elements in each bucket, shaped to broadcast to the result."""
        batches, size, features = self.folded_shape
        if batches and not self.index._span.layout.strides[0]:
            batches = 1
        shape = (batches, size, features if self.index.ndim == 3 else 1)
        counts = ut.zeros(shape, ut.i64, self.device)
        _count(self.index, counts)
        return counts


def require_indices(x: ut.Array, name: str) -> ut.Array:
    if x.dtype.kind in "iu":
        return x
    if x.size:
        raise TypeError(f"`{name}` must hold integers, not {x.dtype}")
    return x.astype(ut.i64)  # An empty list has no dtype of its padded.


def check_range(index: ut.Array, size: int) -> None:
    _check_range(index.reshape(index.size), size)


def _bucket_count(index: ut.Array, axis: int, out: ut.Array | None, dim_size: Any) -> int:
    if out is not None and axis < out.ndim:
        return out.shape[axis]
    if dim_size is None:
        return max(int(ut.amax(index)) + 1, 0) if index.size else 0
    if (size := require_integer(dim_size, "dim_size")) < 0:
        raise ValueError(f"`dim_size` cannot be negative: {size}")
    return size


def broadcast_index(index: ut.Array, shape: tuple[int, ...], axis: int) -> ut.Array:
    """Returns `index` as `bucket` takes it, for a `src` of this shape."""
    padded = (1,) * axis + index.shape if index.ndim == 1 else index.shape
    padded += (1,) * (len(shape) - len(padded))
    if len(padded) > len(shape) or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise ValueError(
            f"`index` of shape {index.shape} does not fit `src` of shape {shape} along axis {axis}"
        )
    index = unbroadcast(index.reshape(padded))
    if any(n != 1 for n in index.shape[axis + 1 :]):
        return as_three_axes(broadcast(index, shape), axis)
    rows = as_three_axes(broadcast(index.reshape(index.shape[: axis + 1]), shape[: axis + 1]), axis)
    return rows.reshape(rows.shape[:2])


def resized_specs(src: ArraySpec, axis: int, size: Any) -> list[ArraySpec]:
    shape = list(src.shape)
    shape[axis] = size
    return [ArraySpec(tuple(shape), src.dtype)]


def scatter_specs(
    src: ArraySpec, dim: int, out: ArraySpec | None = None, dim_size: Any = None, **_: Any
) -> list[ArraySpec]:
    """Returns the spec of a scatter's result."""
    return [out] if out else resized_specs(src, dim, dim_size)


def with_positions(specs: list[ArraySpec]) -> list[ArraySpec]:
    """Adds the spec of the positions that a minimum or maximum returns."""
    return [*specs, ArraySpec(specs[0].shape, np.dtype(np.int64))]
