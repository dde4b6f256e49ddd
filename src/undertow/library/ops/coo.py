"""Segments given by a sorted index. They lie along its last axis, and the others are batches."""

from typing import Any

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import require
from undertow.library.ops.arrays import as_three_axes, elementwise, widen
from undertow.library.ops.buckets import (
    Buckets,
    Reduction,
    broadcast_index,
    bucket,
    check_range,
    require_indices,
    resized_specs,
    scatter_specs,
    with_positions,
)
from undertow.library.ops.calling import operator
from undertow.library.ops.extrema import extremum
from undertow.library.ops.sums import accumulator, add_elements, average, unless_empty


@ut.kernel
def _check_sorted(index: Any) -> None:
    for b, i in ut.parallel(index.shape[0], range(1, index.shape[1])):
        before, here = index[b, i - 1, 0], index[b, i, 0]
        require(
            before <= here,
            ValueError,
            f"`index` must be sorted, but holds {here} at position {i}, after {before}",
        )


@ut.kernel
def gather_rows(src: Any, index: Any, out: Any) -> None:
    for b, i, k in ut.parallel(*out.shape):
        out[b, i, k] = src[b, bucket(index, b, i, k), k]


def segment_axis(src: ut.Array, index: ut.Array, name: str) -> int:
    """Returns the last axis of `index`. Its other extents must be those of `src`, or 1."""
    batches = zip(index.shape[:-1], src.shape, strict=False)
    if not 0 < index.ndim <= src.ndim or any(n not in (1, m) for n, m in batches):
        raise ValueError(f"`{name}` of shape {index.shape} does not fit `src` of shape {src.shape}")
    return index.ndim - 1


def _segments(src: ut.Array, index: ut.Array, out: ut.Array | None, dim_size: Any) -> Buckets:
    axis = segment_axis(src, index, "index")
    buckets = Buckets(src, index, axis, out, dim_size)
    _check_sorted(as_three_axes(index, axis))
    return buckets


def _reduction_specs(index: ArraySpec, **arguments: Any) -> list[ArraySpec]:
    return scatter_specs(dim=len(index.shape) - 1, **arguments)


def _extremum_specs(**arguments: Any) -> list[ArraySpec]:
    return with_positions(_reduction_specs(**arguments))


def _gather_specs(src: ArraySpec, index: ArraySpec, **_: Any) -> list[ArraySpec]:
    return resized_specs(src, len(index.shape) - 1, index.shape[-1])


@operator(_reduction_specs, linear=True)
def segment_sum_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """Returns `scatter_sum` along the last axis of `index`, which must be sorted."""
    buckets = _segments(src, index, out, dim_size)
    return buckets.finish(add_elements(buckets, accumulator(buckets)))


@operator(_reduction_specs, linear=True)
def segment_mean_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """Returns the mean of each segment. An empty one gives 0, or keeps what `out` holds."""
    buckets = _segments(src, index, out, dim_size)
    counts = buckets.counts()
    mean = average(add_elements(buckets, buckets.full(0)), counts)
    if out is not None:
        mean = elementwise(unless_empty, mean, mean, counts, buckets.out)
    return buckets.finish(mean)


@operator(_extremum_specs)
def segment_min_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """Returns `scatter_min` along the last axis of `index`, which must be sorted."""
    return extremum(_segments(src, index, out, dim_size), greatest=False)


@operator(_extremum_specs)
def segment_max_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
    """Returns `scatter_max` along the last axis of `index`, which must be sorted."""
    return extremum(_segments(src, index, out, dim_size), greatest=True)


@operator(_gather_specs, linear=True)
def gather_coo(src: Any, index: Any, out: Any = None) -> Any:
    """Repeats `src[k]` wherever `index` is k, along its last axis. It need not be sorted."""
    axis, index = segment_axis(src, index, "index"), require_indices(index, "index")
    rows = Reduction(src, axis, index.shape[-1], out)
    check_range(index, src.shape[axis])
    result = ut.empty(rows.folded_shape, src.dtype, src.device)
    gather_rows(widen(rows.src), broadcast_index(index, rows.shape, axis), result)
    return rows.finish(result)
