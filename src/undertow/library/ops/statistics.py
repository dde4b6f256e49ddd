"""Softmax, log-sum-exp and standard deviation of buckets.

Each subtracts the bucket's maximum from its elements first, for accuracy.
"""

from typing import Any

import undertow as ut
from undertow.interop.specs import ArraySpec
from undertow.library.ops.arrays import cast, elementwise, widen
from undertow.library.ops.buckets import Buckets, bucket, scatter_specs
from undertow.library.ops.calling import operator
from undertow.library.ops.extrema import find_best
from undertow.library.ops.sums import average, unless_empty


@ut.kernel
def _add_exponentials(src: Any, index: Any, maximum: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        total[b, j, k] += ut.exp(src[b, i, k] - maximum[b, j, k])


@ut.kernel
def _normalise(src: Any, index: Any, maximum: Any, total: Any, out: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        out[b, i, k] = ut.exp(src[b, i, k] - maximum[b, j, k]) / total[b, j, k]


@ut.kernel
def _subtract(src: Any, index: Any, maximum: Any, log_total: Any, out: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        out[b, i, k] = src[b, i, k] - maximum[b, j, k] - log_total[b, j, k]


@ut.kernel
def _add_offsets(src: Any, index: Any, maximum: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        total[b, j, k] += src[b, i, k] - maximum[b, j, k]


@ut.kernel
def _add_squares(src: Any, index: Any, maximum: Any, mean: Any, total: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        j = bucket(index, b, i, k)
        deviation = src[b, i, k] - maximum[b, j, k] - mean[b, j, k]
        total[b, j, k] += deviation * deviation


@ut.func
def _log(total: Any, eps: Any) -> Any:
    return ut.log(total + eps)


@ut.func
def _finite_or_zero(maximum: Any) -> Any:
    return maximum if ut.isfinite(maximum) else 0.0


@ut.func
def _log_sum(maximum: Any, total: Any, eps: Any) -> Any:
    return maximum if ut.isinf(maximum) and not ut.isnan(total) else maximum + ut.log(total + eps)


@ut.func
def _deviation(squares: Any, count: Any, correction: Any) -> Any:
    return ut.sqrt(squares / max(int(count) - correction, 1))


def _elements_and_maxima(buckets: Buckets, name: str) -> tuple[ut.Array, ut.Array]:
    """Returns the elements in the accumulation dtype, and the maximum of each bucket."""
    buckets.require_floats(name)
    return widen(buckets.src), find_best(buckets, greatest=True)


def _exponential_sums(buckets: Buckets, src: ut.Array, maximum: ut.Array) -> ut.Array:
    total = buckets.full(0)
    _add_exponentials(src, buckets.index, maximum, total)
    return total


def _like_src(src: ArraySpec, **_: Any) -> list[ArraySpec]:
    return [src]


@operator(_like_src)
def scatter_softmax(src: Any, index: Any, dim: int = -1, dim_size: Any = None) -> Any:
    """Returns the softmax within each bucket, in the shape of `src`. An element of -inf gets 0."""
    buckets = Buckets(src, index, dim, None, dim_size)
    x, maximum = _elements_and_maxima(buckets, "scatter_softmax")
    out = ut.empty_like(x)
    _normalise(x, buckets.index, maximum, _exponential_sums(buckets, x, maximum), out)
    return cast(out, src.dtype).reshape(src.shape)


@operator(_like_src)
def scatter_log_softmax(
    src: Any, index: Any, dim: int = -1, dim_size: Any = None, eps: float = 1e-12
) -> Any:
    """Returns the log of `scatter_softmax`. `eps` is added to each sum, which is at least 1."""
    buckets = Buckets(src, index, dim, None, dim_size)
    x, maximum = _elements_and_maxima(buckets, "scatter_log_softmax")
    out, total = ut.empty_like(x), _exponential_sums(buckets, x, maximum)
    _subtract(x, buckets.index, maximum, elementwise(_log, total, total, eps), out)
    return cast(out, src.dtype).reshape(src.shape)


@operator(scatter_specs)
def scatter_logsumexp(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, eps: float = 1e-12
) -> Any:
    """Returns log(sum(exp(x))) of each bucket. An empty one gives 0, or keeps its `out`."""
    buckets = Buckets(src, index, dim, out, dim_size)
    x, maximum = _elements_and_maxima(buckets, "scatter_logsumexp")
    total = _exponential_sums(buckets, x, elementwise(_finite_or_zero, maximum, maximum))
    found = elementwise(_log_sum, total, maximum, total, eps)
    empty = 0.0 if out is None else buckets.out
    return buckets.finish(elementwise(unless_empty, found, found, buckets.counts(), empty))


@operator(scatter_specs, writes_out=False)
def scatter_std(
    src: Any,
    index: Any,
    dim: int = -1,
    out: Any = None,
    dim_size: Any = None,
    unbiased: bool = True,
) -> Any:
    """Returns the standard deviation of each bucket. Where that is 0, so is its derivative.

    `out` is added to the sums of squared deviations, and is not changed.
    """
    buckets = Buckets(src, index, dim, out, dim_size)
    # Measured from the maximum, equal elements deviate by exactly 0 however their mean rounds.
    x, maximum = _elements_and_maxima(buckets, "scatter_std")
    counts, offsets, squares = buckets.counts(), buckets.full(0), buckets.start(0)
    _add_offsets(x, buckets.index, maximum, offsets)
    _add_squares(x, buckets.index, maximum, average(offsets, counts), squares)
    return buckets.finish(elementwise(_deviation, squares, squares, counts, int(bool(unbiased))))
