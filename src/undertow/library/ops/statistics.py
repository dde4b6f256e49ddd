"""Softmax, log-sum-exp and standard deviation of buckets. Each works from the bucket's maximum."""

from typing import Any

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.library.ops.arrays import cast, each, widen
from undertow.library.ops.buckets import Buckets, bucket, reduced
from undertow.library.ops.calling import operator
from undertow.library.ops.extrema import find_best
from undertow.library.ops.sums import average, unless_empty


@ut.kernel
def _add_exponentials(src: Any, index: Any, peak: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        total[b, j, k] += ut.exp(src[b, i, k] - peak[b, j, k])


@ut.kernel
def _normalise(src: Any, index: Any, peak: Any, total: Any, out: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        out[b, i, k] = ut.exp(src[b, i, k] - peak[b, j, k]) / total[b, j, k]


@ut.kernel
def _subtract(src: Any, index: Any, peak: Any, rest: Any, out: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        out[b, i, k] = src[b, i, k] - peak[b, j, k] - rest[b, j, k]


@ut.kernel
def _add_offsets(src: Any, index: Any, peak: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        total[b, j, k] += src[b, i, k] - peak[b, j, k]


@ut.kernel
def _add_squares(src: Any, index: Any, peak: Any, mean: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        deviation = src[b, i, k] - peak[b, j, k] - mean[b, j, k]
        total[b, j, k] += deviation * deviation


@ut.func
def _log(total: Any, eps: Any) -> Any:
    return ut.log(total + eps)


@ut.func
def _finite(peak: Any) -> Any:
    return peak if ut.isfinite(peak) else 0.0


@ut.func
def _log_sum(peak: Any, total: Any, eps: Any) -> Any:
    return peak if ut.isinf(peak) and not ut.isnan(total) else peak + ut.log(total + eps)


@ut.func
def _deviation(squares: Any, count: Any, correction: Any) -> Any:
    return ut.sqrt(squares / max(int(count) - correction, 1))


def _prepare(buckets: Buckets, name: str) -> tuple[ut.Array, ut.Array]:
    """The elements, and the maximum of each bucket."""
    buckets.require_floats(name)
    return widen(buckets.src), find_best(buckets, greatest=True)


def _exponential_sums(buckets: Buckets, src: ut.Array, peak: ut.Array) -> ut.Array:
    total = buckets.full(0)
    _add_exponentials(src, buckets.index, peak, total)
    return total


def _like_src(src: ArraySpec, **_: Any) -> list[ArraySpec]:
    return [src]


@operator(_like_src)
def scatter_softmax(src: Any, index: Any, dim: int = -1, dim_size: Any = None) -> Any:
    """The softmax within each bucket, in the shape of `src`. An element of -inf gets 0."""
    buckets = Buckets(src, index, dim, None, dim_size)
    x, peak = _prepare(buckets, "scatter_softmax")
    out = ut.empty_like(x)
    _normalise(x, buckets.index, peak, _exponential_sums(buckets, x, peak), out)
    return cast(out, src.dtype).reshape(src.shape)


@operator(_like_src)
def scatter_log_softmax(
    src: Any, index: Any, dim: int = -1, dim_size: Any = None, eps: float = 1e-12
) -> Any:
    """The logarithm of `scatter_softmax`. `eps` is added to each sum, which is at least 1."""
    buckets = Buckets(src, index, dim, None, dim_size)
    x, peak = _prepare(buckets, "scatter_log_softmax")
    out, total = ut.empty_like(x), _exponential_sums(buckets, x, peak)
    _subtract(x, buckets.index, peak, each(_log, total, total, eps), out)
    return cast(out, src.dtype).reshape(src.shape)


@operator(reduced)
def scatter_logsumexp(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, eps: float = 1e-12
) -> Any:
    """log(sum(exp(x))) of each bucket. An empty one gives 0, or keeps what `out` holds."""
    buckets = Buckets(src, index, dim, out, dim_size)
    x, peak = _prepare(buckets, "scatter_logsumexp")
    total = _exponential_sums(buckets, x, each(_finite, peak, peak))
    found, empty = each(_log_sum, total, peak, total, eps), 0.0 if out is None else buckets.out
    return buckets.finish(each(unless_empty, found, found, buckets.counts(), empty))


@operator(reduced, writes_out=False)
def scatter_std(
    src: Any,
    index: Any,
    dim: int = -1,
    out: Any = None,
    dim_size: Any = None,
    unbiased: bool = True,
) -> Any:
    """The standard deviation of each bucket, with derivative 0 where that is 0.

    `out` is added to the sums of squared deviations, and is not changed.
    """
    buckets = Buckets(src, index, dim, out, dim_size)
    # Measured from the maximum, equal elements deviate by exactly 0 however their mean rounds.
    x, peak = _prepare(buckets, "scatter_std")
    counts, offsets, squares = buckets.counts(), buckets.full(0), buckets.start(0)
    _add_offsets(x, buckets.index, peak, offsets)
    _add_squares(x, buckets.index, peak, average(offsets, counts), squares)
    return buckets.finish(each(_deviation, squares, squares, counts, int(bool(unbiased))))
