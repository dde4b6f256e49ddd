"""Products of buckets.

The compiler differentiates `*=` exactly and to any order, but only on one thread. So where possible
the product y is computed as a constant, and its derivatives come from a term whose value is zero.
Below, the "change" in a quantity is that quantity minus its present value: it is zero, but has the
quantity's derivatives.

- If every product is far from zero and infinity, the result is y * exp(sum of the changes in
  log|x|). That equals the product near the present point, so it is right to every order.
- Otherwise, for a first derivative, it is y + the sum of (change in x) * (product of the other
  factors). Mantissas and exponents are combined separately, so the product of the other factors is
  right whenever it is representable.
"""

import math
from typing import Any

import numpy as np

import undertow as ut
from undertow.language.intrinsics import bitcast, graft
from undertow.library.ops.arrays import elementwise, widen
from undertow.library.ops.buckets import Buckets, bucket, scatter_specs
from undertow.library.ops.calling import operator
from undertow.runtime.launch.dispatch import running
from undertow.transforms.tracing.callbacks import call_back
from undertow.transforms.tracing.current import current_recorder

_ROOT_2 = math.sqrt(2)
# A factor of zero gets this exponent. The other exponents cannot cancel it, and their sum with it
# is still exact.
_EXPONENT_OF_ZERO = -(2.0**50)


@ut.kernel
def scatter_mul_rows(src: Any, index: Any, product: Any, masked: ut.Const[bool]) -> None:
    for b, i, k in ut.parallel(*src.shape):
        x = src[b, i, k]
        product[b, bucket(index, b, i, k), k] *= ut.detach(x) if masked and x == 0 else x


@ut.kernel
def constant_product(src: Any, index: Any, product: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        product[b, bucket(index, b, i, k), k] *= ut.detach(src[b, i, k])


@ut.kernel
def _count_extreme(product: Any, least: Any) -> Any:
    count = 0
    for i in ut.parallel(product.shape[0]):
        size = abs(ut.detach(product[i]))
        count += 0 if least < size < 1 / least else 1
    return count


def _is_moderate(product: ut.Array) -> bool:
    """Returns whether the products use at most half of the exponent's range."""
    count = _count_extreme(product.reshape(product.size), np.finfo(product.dtype).tiny ** 0.5)
    if recorder := current_recorder():
        recorder.expect(count._span, lambda found: not found)
        return True
    return not count


@ut.func
def _log_change(x: Any) -> Any:
    """Returns the change in log|x|. It is -0.0, because adding that compiles to nothing."""
    return x.dtype.type(-0.0)


@ut.jvp_of(_log_change)
def _log_change_jvp(x: Any, dx: Any) -> Any:
    return _log_change(x), dx / x


@ut.vjp_of(_log_change)
def _log_change_vjp(x: Any, g: Any) -> Any:
    return (g / x,)


@ut.kernel(checked=False)  # `constant_product` has checked the same indices.
def add_log_changes(src: Any, index: Any, changes: Any) -> None:
    for b, i, k in ut.parallel(*src.shape):
        changes[b, bucket(index, b, i, k), k] += graft(-0.0, _log_change(src[b, i, k]))


@ut.func
def _times_exp(product: Any, change: Any) -> Any:
    return product * ut.exp(change)


@ut.func
def _times_exp_with_start(product: Any, change: Any, start: Any) -> Any:
    return product * ut.exp(change + _log_change(start))


def _differentiable_by_logarithms(product: ut.Array, buckets: Buckets) -> ut.Array:
    changes = buckets.full(0)
    add_log_changes(widen(buckets.src), buckets.index, changes)
    if buckets.out is None:
        return elementwise(_times_exp, product, product, changes)
    return elementwise(_times_exp_with_start, product, product, changes, widen(buckets.out))


@ut.func
def _power_of_2(exponent: Any) -> Any:
    return bitcast((exponent + 1023) << 52, ut.f64)


@ut.func
def _mantissa_and_exponent(x: Any) -> Any:
    """Returns constants (m, e) with x = m * 2**e, where m is near 1 if x is finite."""
    x = ut.f64(ut.detach(x))
    exponent = ut.clamp((bitcast(abs(x) * _ROOT_2, ut.i64) >> 52) - 1023, -1022, 1022)
    return (1.0, _EXPONENT_OF_ZERO) if x == 0 else (x * _power_of_2(-exponent), ut.f64(exponent))


@ut.func(checked=False)
def _other_factors(x: Any, mantissa: Any, exponent: Any) -> Any:
    """Returns the product mantissa * 2**exponent with its factor `x` left out."""
    own_mantissa, own_exponent = _mantissa_and_exponent(x)
    rest = ut.i64(ut.clamp(exponent - own_exponent, -2044, 2044))
    return x.dtype.type(
        mantissa / own_mantissa * _power_of_2(rest >> 1) * _power_of_2(rest - (rest >> 1))
    )


@ut.kernel
def split_product(src: Any, index: Any, start: Any, mantissas: Any, exponents: Any) -> None:
    for b, j, k in ut.parallel(*start.shape):
        mantissas[b, j, k], exponents[b, j, k] = _mantissa_and_exponent(start[b, j, k])
    for b, i, k in ut.parallel(*src.shape):
        j, (mantissa, exponent) = bucket(index, b, i, k), _mantissa_and_exponent(src[b, i, k])
        mantissas[b, j, k] *= mantissa
        exponents[b, j, k] += exponent


@ut.func
def _change(x: Any, slope: Any) -> Any:
    """Returns zero, with the derivative `slope` in `x`."""
    return x.dtype.type(-0.0)


@ut.jvp_of(_change)
def _change_jvp(x: Any, slope: Any, dx: Any, dslope: Any) -> Any:
    return _change(x, slope), slope * dx


@ut.kernel
def add_changes(
    src: Any, index: Any, start: Any, mantissas: Any, exponents: Any, masked: Any, product: Any
) -> None:
    for b, i, k in ut.parallel(*src.shape):
        x, j = src[b, i, k], bucket(index, b, i, k)
        others = _other_factors(x, mantissas[b, j, k], exponents[b, j, k])
        product[b, j, k] += _change(x, 0.0 if masked and x == 0 else others)
    for b, j, k in ut.parallel(*start.shape):
        x = start[b, j, k]
        product[b, j, k] += _change(x, _other_factors(x, mantissas[b, j, k], exponents[b, j, k]))


def _differentiable_by_cofactors(
    product: ut.Array, buckets: Buckets, masked: bool
) -> ut.Array | None:
    """Returns None if a factor is not finite, or if a bucket's mantissas leave their range."""
    src, start = widen(buckets.src), buckets.start(1)
    mantissas, exponents = (ut.empty_like(product, ut.f64) for _ in range(2))
    split_product(src, buckets.index, start, mantissas, exponents)
    if not _is_moderate(mantissas):
        return None
    add_changes(src, buckets.index, start, mantissas, exponents, masked, product)
    return product


@ut.func
def _constant(x: Any) -> Any:
    return ut.detach(x)


def _in_parallel(buckets: Buckets, masked: bool) -> ut.Array | None:
    """Returns products whose derivatives run in parallel, if they are needed and possible."""
    spans = [x._span for x in (buckets.src, buckets.index, buckets.out) if x is not None]
    transforms = {
        transform for span in spans if span.is_active for transform in span.storage.shadows
    }
    if recorder := current_recorder():
        transforms.discard(recorder)
    has_values = recorder.speculates if recorder else not any(x.storage.is_traced for x in spans)
    if not (transforms and has_values):
        return None
    product = buckets.start(1)
    if product._span.is_active:
        product = elementwise(_constant, product, product)
    constant_product(buckets.src, buckets.index, product)
    if _is_moderate(product):
        return _differentiable_by_logarithms(product, buckets)
    return _differentiable_by_cofactors(product, buckets, masked) if len(transforms) == 1 else None


@operator(scatter_specs)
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

    Buckets start from `out`, or from 1. The derivative is the product of the other factors, even if
    some are zero. With `masked_grad` it is 0 wherever `src` is 0, as in pyg-lib.
    """
    return _scatter_mul(src, index, dim, out, dim_size, bool(masked_grad))


def _scatter_mul(src: Any, index: Any, dim: int, out: Any, dim_size: Any, masked: bool) -> Any:
    recorder = current_recorder()
    if recorder and recorder.is_first_stage and running.transform is recorder:
        # The best kernels depend on the derivative, which only the second stage knows.
        if out is None and dim_size is None:
            Buckets(src, index, dim, out, dim_size)  # It refuses a size that depends on data.
        arguments = src, index, dim, out, dim_size, masked
        return call_back(recorder, _scatter_mul, arguments, "scatter_mul")
    buckets = Buckets(src, index, dim, out, dim_size)
    product = _in_parallel(buckets, masked)
    if product is None:
        product = buckets.start(1)
        scatter_mul_rows(buckets.src, buckets.index, product, masked)
    return buckets.finish(product)
