"""Segments given by their bounds: segment k is `indptr[k]:indptr[k + 1]`, along its last axis."""

from typing import Any

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.language.intrinsics import require
from undertow.library.ops.arrays import as_three_axes, broadcast, cast, widen
from undertow.library.ops.buckets import Reduction, require_indices, resized_specs, with_positions
from undertow.library.ops.calling import operator
from undertow.library.ops.coo import segment_axis
from undertow.library.ops.extrema import is_better, pick
from undertow.library.ops.sums import accumulator, average


@ut.kernel
def _check_bounds(indptr: Any, rows: Any) -> None:
    for b, j in ut.parallel(*indptr.shape):
        before, here = indptr[b, max(j - 1, 0)], indptr[b, j]
        require(
            before <= here,
            ValueError,
            f"`indptr` must not decrease, but holds {here} at position {j}, after {before}",
        )
    for b in ut.parallel(indptr.shape[0]):
        first, last = indptr[b, 0], indptr[b, -1]
        require(
            (first >= 0) & (last <= rows),
            IndexError,
            f"`indptr` runs from {first} to {last}, which is out of range for {rows} rows",
        )


@ut.kernel
def segment_add_rows(src: Any, indptr: Any, total: Any) -> None:
    for b, j, k in ut.parallel(*total.shape):
        partial = total[b, j, k]
        for i in range(indptr[b, j], indptr[b, j + 1]):
            partial += src[b, i, k]
        total[b, j, k] = partial


@ut.kernel
def _label_rows(indptr: Any, labels: Any) -> None:
    for b, j in ut.parallel(indptr.shape[0], indptr.shape[1] - 1):
        for i in range(indptr[b, j], indptr[b, j + 1]):
            labels[b, i] = j


@ut.kernel
def add_labelled_rows(src: Any, labels: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = labels[b, i]
        total[b, max(j, 0), k] += src[b, i, k] if j >= 0 else 0.0


@ut.kernel
def segment_best(src: Any, indptr: Any, positions: Any, greatest: ut.Const[bool]) -> None:
    rows = src.shape[1]
    for b, j, k in ut.parallel(*positions.shape):
        position, best = rows, src.dtype.type(0)
        for i in range(indptr[b, j], indptr[b, j + 1]):
            x = src[b, i, k]
            if (x == x) & ((position == rows) | is_better(x, best, greatest)):
                position, best = i, x
        positions[b, j, k] = position


@ut.kernel
def repeat_rows(src: Any, indptr: Any, out: Any) -> None:
    for b, j, k in ut.parallel(*src.shape):
        for i in range(indptr[b, j], indptr[b, j + 1]):
            out[b, i, k] = src[b, j, k]


def _bounds(indptr: ut.Array, src: ut.Array, rows: int) -> ut.Array:
    """Returns `indptr`, checked, with a row for each batch of `src`."""
    axis, indptr = indptr.ndim - 1, cast(require_indices(indptr, "indptr"), ut.i64.dtype)
    bounds = as_three_axes(broadcast(indptr, (*src.shape[:axis], indptr.shape[-1])), axis)
    bounds = bounds.reshape(bounds.shape[:2])
    if bounds.size:
        _check_bounds(bounds, rows)
    return bounds


class _Segments(Reduction):
    def __init__(self, src: ut.Array, indptr: ut.Array, out: ut.Array | None) -> None:
        axis = segment_axis(src, indptr, "indptr")
        super().__init__(src, axis, max(indptr.shape[-1] - 1, 0), out)
        self.indptr = _bounds(indptr, src, src.shape[axis])

    def add_elements(self, total: ut.Array) -> ut.Array:
        if not (self.src._span.is_active and total.size):
            segment_add_rows(self.src, self.indptr, total)
            return total
        # The compiler cannot know that the segments are disjoint, so the adjoint of the kernel
        # above would need atomics. With each row labelled by its segment, the adjoint is a gather.
        dtype = ut.i32 if self.folded_shape[1] < 1 << 31 else ut.i64
        labels = ut.full(self.src.shape[:2], -1, dtype, self.device)
        _label_rows(self.indptr, labels)
        add_labelled_rows(self.src, labels, total)
        return total

    def extremum(self, greatest: bool) -> tuple[ut.Array, ut.Array]:
        positions = ut.empty(self.folded_shape, ut.i64, self.device)
        segment_best(self.src, self.indptr, positions, greatest)
        return pick(self, positions, greatest)


def _reduction_specs(src: ArraySpec, indptr: ArraySpec, **_: Any) -> list[ArraySpec]:
    return resized_specs(src, len(indptr.shape) - 1, max(indptr.shape[-1] - 1, 0))


def _extremum_specs(**arguments: Any) -> list[ArraySpec]:
    return with_positions(_reduction_specs(**arguments))


def _gather_specs(src: ArraySpec, indptr: ArraySpec, out: ArraySpec | None) -> list[ArraySpec]:
    return [out] if out else resized_specs(src, len(indptr.shape) - 1, None)


@operator(_reduction_specs, linear=True)
def segment_sum_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Returns the sum of each segment, added to `out`. Elements in no segment are ignored."""
    segments = _Segments(src, indptr, out)
    return segments.finish(segments.add_elements(accumulator(segments)))


@operator(_reduction_specs, linear=True)
def segment_mean_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Returns the mean of each segment, or 0 for an empty one. All of `out` is overwritten."""
    segments = _Segments(src, indptr, out)
    counts = segments.indptr[:, 1:, None] - segments.indptr[:, :-1, None]
    return segments.finish(average(segments.add_elements(segments.full(0)), counts))


@operator(_extremum_specs)
def segment_min_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Returns `(values, arg)` for each segment, as `scatter_min` does for each bucket."""
    return _Segments(src, indptr, out).extremum(greatest=False)


@operator(_extremum_specs)
def segment_max_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Returns `(values, arg)` for each segment, as `scatter_max` does for each bucket."""
    return _Segments(src, indptr, out).extremum(greatest=True)


@operator(_gather_specs, linear=True)
def gather_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Repeats `src[k]` over segment k. Other elements are 0, or keep what `out` holds."""
    axis = segment_axis(src, indptr, "indptr")
    if max(indptr.shape[-1] - 1, 0) != src.shape[axis]:
        raise ValueError(
            f"`indptr` of shape {indptr.shape} must have one more entry along its last axis than "
            f"`src` of shape {src.shape} has along axis {axis}"
        )
    if out is not None and axis < out.ndim:
        size = out.shape[axis]
    else:
        size = max(int(ut.amax(require_indices(indptr, "indptr"))), 0) if indptr.size else 0
    rows = Reduction(src, axis, size, out)
    bounds, result = _bounds(indptr, src, size), rows.start(0)
    repeat_rows(widen(rows.src), bounds, result)
    return rows.finish(result)
