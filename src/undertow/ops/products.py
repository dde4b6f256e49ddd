"""Products of buckets.

The compiler differentiates `*=` exactly, but in order on one thread. So the product is taken
without derivatives, and they are then attached by a term whose value is zero:

- If every product is far from zero and infinity, y * exp(sum of the changes in log|x|). Its first
  derivative is one division for each element.
- Otherwise, y + sum of (change in x) * (product of the other factors). Those products carry their
  exponents as integers, so each is right whenever it is representable.

Both are identities around the point, so they give derivatives of every order.
"""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import bitcast
from undertow.ops.arrays import each, widen
from undertow.ops.buckets import Buckets, bucket, reduced
from undertow.ops.calling import operator

_ROOT_2 = math.sqrt(2)


@ut.kernel
def scatter_mul_rows(src: Any, index: Any, product: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        product[b, bucket(index, b, i, k), k] *= ut.detach(src[b, i, k])


@ut.kernel
def _count_extreme(product: Any, least: Any) -> Any:
    count = 0
    for i in ut.parallel(product.shape[0]):
        size = abs(product[i])
        count += 0 if least < size < 1 / least else 1
    return count


@ut.func
def _log_change(x: Any) -> Any:
    """log|x| less its value at this point. Adding -0.0 changes nothing, so it compiles away."""
    return x.dtype.type(-0.0)


@ut.jvp_of(_log_change)
def _log_change_jvp(x: Any, dx: Any) -> Any:
    return _log_change(x), dx / x


@ut.vjp_of(_log_change)
def _log_change_vjp(x: Any, g: Any) -> Any:
    return (g / x,)


@ut.kernel
def _add_log_changes(src: Any, index: Any, changes: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        changes[b, bucket(index, b, i, k), k] += _log_change(src[b, i, k])


@ut.func
def _grown(product: Any, change: Any, start: Any) -> Any:
    return product * ut.exp(change + _log_change(start))


@ut.func
def _power_of_2(exponent: Any) -> Any:
    return bitcast(ut.i64(exponent + 1023) << 52, ut.f64)


@ut.func
def _split(x: Any) -> Any:
    """(m, e) with x = m * 2**e, where m is near 1 unless x is 0 or not finite."""
    size = abs(ut.detach(x))
    exponent = ut.clamp((bitcast(size * _ROOT_2, ut.i64) >> 52) - 1023, -1022, 1022)
    exponent = exponent if 0 < size < math.inf else 0
    return x * _power_of_2(-exponent), exponent


@ut.func
def _join(mantissa: Any, exponent: Any) -> Any:
    exponent = ut.clamp(exponent, -2044, 2044)
    return mantissa * _power_of_2(exponent >> 1) * _power_of_2(exponent - (exponent >> 1))


@ut.func
def _take_factor(mantissas: Any, exponents: Any, b: Any, j: Any, k: Any, x: Any) -> Any:
    """Multiplies a bucket's running product by `x`, and returns what it was."""
    mantissa, exponent = mantissas[b, j, k], exponents[b, j, k]
    factor, shift = _split(ut.f64(x))
    product, carry = _split(mantissa * factor)
    mantissas[b, j, k], exponents[b, j, k] = product, exponent + shift + carry
    return mantissa, exponent


@ut.kernel
def _other_factors(src: Any, index: Any, start: Any, others: Any, whole: Any) -> None:
    """`others` gets the cofactor of each element of `src`, and `whole` that of each of `start`."""
    batches, rows, features = src.shape
    mantissas, exponents = ut.empty(start.shape, ut.f64), ut.empty(start.shape, ut.i64)
    before, shifts = ut.empty(src.shape, ut.f64), ut.empty(src.shape, ut.i64)
    for b, j, k in ut.parallel(*start.shape):
        mantissas[b, j, k], exponents[b, j, k] = _split(ut.f64(start[b, j, k]))
    for b, k in ut.parallel(batches, features):
        for i in range(rows):
            j = bucket(index, b, i, k)
            before[b, i, k], shifts[b, i, k] = _take_factor(
                mantissas, exponents, b, j, k, src[b, i, k]
            )
    for b, j, k in ut.parallel(*start.shape):
        mantissas[b, j, k], exponents[b, j, k] = 1.0, 0
    for b, k in ut.parallel(batches, features):
        for i in range(rows - 1, -1, -1):
            j = bucket(index, b, i, k)
            after, shift = _take_factor(mantissas, exponents, b, j, k, src[b, i, k])
            others[b, i, k] = _join(before[b, i, k] * after, shifts[b, i, k] + shift)
    for b, j, k in ut.parallel(*start.shape):
        whole[b, j, k] = _join(mantissas[b, j, k], exponents[b, j, k])


@ut.func
def _change(x: Any, slope: Any) -> Any:
    """Zero, but with this slope in `x`."""
    return x.dtype.type(-0.0)


@ut.jvp_of(_change)
def _change_jvp(x: Any, slope: Any, dx: Any, dslope: Any) -> Any:
    return _change(x, slope), slope * dx


@ut.kernel
def _add_changes(src: Any, index: Any, start: Any, others: Any, whole: Any, product: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        product[b, bucket(index, b, i, k), k] += _change(src[b, i, k], others[b, i, k])
    for b, j, k in ut.parallel(*start.shape):
        product[b, j, k] += _change(start[b, j, k], whole[b, j, k])


@ut.func
def _constant_at_zero(x: Any) -> Any:
    return ut.detach(x) if x == 0 else x


@ut.func
def _constant(x: Any) -> Any:
    return ut.detach(x)


def _is_moderate(product: ut.Array) -> bool:
    """Whether the products leave half of the exponent's range to the cotangent."""
    if product._span.storage.unknown:
        return False
    return not _count_extreme(product.reshape(product.size), np.finfo(product.dtype).tiny ** 0.5)


def _with_derivatives(
    product: ut.Array, src: ut.Array, buckets: Buckets, masked_grad: bool
) -> ut.Array:
    if _is_moderate(product):
        changes = buckets.full(0)
        _add_log_changes(src, buckets.index, changes)
        start = product.dtype.type(1) if buckets.out is None else widen(buckets.out)
        return each(_grown, product, product, changes, start)
    if masked_grad:
        src = each(_constant_at_zero, src, src)
    start, others, whole = buckets.start(1), ut.empty_like(src), ut.empty_like(product)
    _other_factors(src, buckets.index, start, others, whole)
    _add_changes(src, buckets.index, start, others, whole, product)
    return product


@operator(reduced)
def scatter_mul(
    src: Any,
    index: Any,
    dim: int = -1,
    out: Any = None,
    dim_size: Any = None,
    *,
    masked_grad: bool = False,
) -> Any:
    """Multiplies each element of `src` into the bucket along `dim` that `index` names.

    Buckets start from `out`, or from 1. The derivative is the product of the other factors, zeros
    among them or not; with `masked_grad` it is 0 wherever `src` is 0, as in pyg-lib.
    """
    buckets = Buckets(src, index, dim, out, dim_size)
    product = buckets.start(1)
    is_followed = src._span.is_followed or product._span.is_followed
    if product._span.is_followed:
        product = each(_constant, product, product)
    scatter_mul_rows(buckets.src, buckets.index, product)
    if is_followed:
        product = _with_derivatives(product, widen(buckets.src), buckets, masked_grad)
    return buckets.finish(product)
