"""Sums and means of buckets."""

from typing import Any

import undertow as ut
from undertow.library.ops.arrays import accumulation_dtype, elementwise, is_float
from undertow.library.ops.buckets import Buckets, Reduction, bucket, scatter_specs
from undertow.library.ops.calling import operator


@ut.kernel
def scatter_add_rows(src: Any, index: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        total[b, bucket(index, b, i, k), k] += src[b, i, k]


@ut.func
def _quotient(total: Any, count: Any) -> Any:
    return total / max(int(count), 1)


@ut.func
def _signed_quotient(total: Any, count: Any) -> Any:
    return ut.i64(total) // max(count, 1)


@ut.func
def _unsigned_quotient(total: Any, count: Any) -> Any:
    return ut.u64(total) // ut.u64(max(count, 1))


@ut.func
def unless_empty(value: Any, count: Any, otherwise: Any) -> Any:
    return value if count > 0 else otherwise


def accumulator(reduction: Reduction) -> ut.Array:
    """Returns the array to add into. That is `out` itself where it is safe, which saves a copy."""
    out = reduction.out
    if out is None or out.dtype != accumulation_dtype(out.dtype) or not out._span.writeable:
        return reduction.start(0)
    return (
        out if is_float(out.dtype) and not out._span.overlaps(reduction.src._span) else out.copy()
    )


def add_elements(buckets: Buckets, total: ut.Array) -> ut.Array:
    scatter_add_rows(buckets.src, buckets.index, total)
    return total


def average(total: ut.Array, counts: ut.Array) -> ut.Array:
    """Divides totals by counts. Integers round down, and an empty bucket keeps its total."""
    quotients = {"i": _signed_quotient, "u": _unsigned_quotient}
    return elementwise(quotients.get(total.dtype.kind, _quotient), total, total, counts)


@operator(scatter_specs, linear=True)
def scatter_sum(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """Adds each element of `src` to the bucket along `dim` that `index` names.

    The sums are added to `out` if it is given. The number of buckets comes from `out`, or else from
    `dim_size`, or else from the largest index.
    """
    buckets = Buckets(src, index, dim, out, dim_size)
    return buckets.finish(add_elements(buckets, accumulator(buckets)))


@operator(scatter_specs, linear=True)
def scatter_mean(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
    """Returns `scatter_sum` divided by the size of each non-empty bucket. Integers round down."""
    buckets = Buckets(src, index, dim, out, dim_size)
    return buckets.finish(average(add_elements(buckets, buckets.start(0)), buckets.counts()))
