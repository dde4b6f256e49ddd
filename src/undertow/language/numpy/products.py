"""Products of arrays. Those of two float matrices go to BLAS, and the rest are loops."""

import math
from typing import Any

import numpy as np

from undertow.frontend.definitions.routine import Routine
from undertow.language.intrinsics import fma, provable, require
from undertow.language.numpy import implements
from undertow.language.numpy.primitives import (
    Shape,
    add_to,
    as_array,
    broadcast_shapes,
    common_dtype,
    conjugated,
    copied,
    delivered,
    fold,
    for_each,
    fortran,
    generate,
    in_parallel,
    is_complex,
    is_inexact,
    is_short,
    item,
    put,
    real_dtype,
    require_equal,
    same_array,
    share_array,
    stretch,
    whole_array,
    wide_dtype,
)
from undertow.language.numpy.reductions import float_sums

# Up to this many multiplications, BLAS uses one thread. Beyond that, its threads compete with ours.
_MOST_SERIAL_WORK = 1 << 18
# Our own loops then win, as they do on a stack, up to this many in a real or a complex product.
_MOST_LOOP_WORK = {"f": 1 << 24, "c": 1 << 11}
# Loops beat BLAS if the left matrix has fewer rows than this, and the right one more elements.
_FEW_ROWS, _BEYOND_CACHE = 9, 1 << 21
_TERMS_IN_BLOCK = 1024  # Summing in blocks keeps rounding errors as small as BLAS's.


@Routine
def _gemm(a: Any, b: Any, c: Any, *, flip_a: bool, flip_b: bool) -> None:
    """Adds `a @ b` to `c`. A flipped operand is transposed first."""
    inner = a.shape[0 if flip_a else 1]
    is_medium = (c.size * inner > _MOST_SERIAL_WORK) & (c.size * inner <= _MOST_LOOP_WORK["f"])
    is_flat = (len(a) < _FEW_ROWS) & (b.size > _BEYOND_CACHE)
    if not (is_complex(c) or flip_a or flip_b) and provable(is_flat):
        _add_product_of_few_rows(a, b, c)
    elif not is_complex(c) and provable(is_medium & (inner <= _TERMS_IN_BLOCK)):
        _add_product_by_loops(a.T if flip_a else a, b.T if flip_b else b, c)
    else:
        _call_gemm(a, b, c, flip_a, flip_b)


def _add_product_of_few_rows(a: Any, b: Any, c: Any) -> None:
    """Reads `b` once and in order. BLAS would spend most of its time making a copy of it."""

    def add_block(first: Any) -> None:
        totals = np.zeros(c.shape, c.dtype)

        def add_terms(index: Shape) -> None:
            k, j = first + index[0], index[1]
            for i in range(len(a)):
                put(totals, (i, j), item(a, (i, k)) * item(b, (k, j)), "add")

        for_each((min(len(b) - first, _TERMS_IN_BLOCK), b.shape[1]), add_terms)
        add_to(c, totals)

    for first in range(0, len(b), _TERMS_IN_BLOCK):
        add_block(first)


def _call_gemm(a: Any, b: Any, c: Any, flip_a: bool, flip_b: bool) -> None:
    (rows, columns), inner = c.shape, a.shape[0 if flip_a else 1]
    # Fortran sees each matrix transposed, so it is asked for `b.T @ a.T`.
    letters = "T" if flip_b else "N", "T" if flip_a else "N"
    operands = b, max(b.shape[1], 1), a, max(a.shape[1], 1)
    result = c, max(columns, 1)
    fortran("blas.gemm", *letters, columns, rows, inner, 1.0, *operands, 1.0, *result, writes=(c,))


def _add_product_by_loops(a: Any, b: Any, c: Any) -> None:
    def add_element(index: Shape) -> None:
        total = item(c, index)
        for k in range(a.shape[1]):
            x, y = item(a, (index[0], k)), item(b, (k, index[1]))
            total = total + x * y if is_complex(c) else fma(x, y, total)
        put(c, index, total)

    for_each(c.shape, add_element)


@_gemm.portable_form
def _(a: Any, b: Any, c: Any, *, flip_a: bool, flip_b: bool) -> None:
    _add_product_by_loops(a.T if flip_a else a, b.T if flip_b else b, c)


@_gemm.forward_rule
def _(
    a: Any, b: Any, c: Any, a_tan: Any, b_tan: Any, c_tan: Any, *, flip_a: bool, flip_b: bool
) -> None:
    _gemm(a, b, c, flip_a=flip_a, flip_b=flip_b)
    _gemm(a_tan, b, c_tan, flip_a=flip_a, flip_b=flip_b)
    _gemm(a, b_tan, c_tan, flip_a=flip_a, flip_b=flip_b)


@_gemm.reverse_rule
def _(
    a: Any, b: Any, c: Any, a_adj: Any, b_adj: Any, c_adj: Any, *, flip_a: bool, flip_b: bool
) -> None:
    a, b = _conjugate_copy(a), _conjugate_copy(b)
    if flip_a:
        _gemm(b, c_adj, a_adj, flip_a=flip_b, flip_b=True)
    else:
        _gemm(c_adj, b, a_adj, flip_a=False, flip_b=not flip_b)
    if flip_b:
        _gemm(c_adj, a, b_adj, flip_a=True, flip_b=flip_a)
    else:
        _gemm(a, c_adj, b_adj, flip_a=not flip_a, flip_b=False)


def _conjugate_copy(a: Any) -> Any:
    return generate(a.shape, lambda index: item(a, index).conj()) if is_complex(a) else a


@Routine
def _gram(a: Any, c: Any, *, flip: bool) -> None:
    """Adds `a @ a.T` to `c`, or `a.T @ a` if `flip`. BLAS needs to compute only one triangle."""
    n, inner = a.shape[::-1] if flip else a.shape
    lower = np.zeros(c.shape, c.dtype)
    operands = a, max(a.shape[1], 1), 0.0, lower, max(n, 1)
    fortran("blas.syrk", "U", "N" if flip else "T", n, inner, 1.0, *operands, writes=(lower,))
    add_to(c, generate(c.shape, lambda index: item(lower, (max(index), min(index)))))


@_gram.portable_form
def _(a: Any, c: Any, *, flip: bool) -> None:
    _add_product_by_loops(a.T if flip else a, a if flip else a.T, c)


@_gram.forward_rule
def _(a: Any, c: Any, a_tan: Any, c_tan: Any, *, flip: bool) -> None:
    half = np.zeros(c.shape, c.dtype)
    _gram(a, c, flip=flip)
    _gemm(a_tan, a, half, flip_a=flip, flip_b=not flip)
    add_to(c_tan, half + half.T)


@_gram.reverse_rule
def _(a: Any, c: Any, a_adj: Any, c_adj: Any, *, flip: bool) -> None:
    both = generate(c.shape, lambda index: item(c_adj, index) + item(c_adj, index[::-1]))
    operands = (_conjugate_copy(a), both) if flip else (both, _conjugate_copy(a))
    _gemm(*operands, a_adj, flip_a=False, flip_b=False)


def _for_blas(a: Any, dtype: Any) -> Any:
    """Returns a whole array, and whether it is the transpose of the matrix `a`."""
    if a.dtype == dtype and whole_array(a) is not None:
        return whole_array(a), False
    if a.dtype == dtype and whole_array(a.T) is not None:
        return whole_array(a.T), True
    return copied(a, dtype), False


def _product_by_blas(a: Any, b: Any, dtype: Any) -> Any:
    result = np.zeros((a.shape[0], b.shape[1]), dtype)
    (left, flip_a), (right, flip_b) = _for_blas(a, dtype), _for_blas(b, dtype)
    if not share_array(left, right):
        _gemm(left, right, result, flip_a=flip_a, flip_b=flip_b)
    elif flip_a != flip_b and same_array(left, right):
        _gram(left, result, flip=flip_a)
    else:  # The arrays of a call must be distinct.
        _gemm(left, copied(right, dtype), result, flip_a=flip_a, flip_b=flip_b)
    return result


def _sum_of_products(count: Any, dtype: Any, left: Any, right: Any) -> Any:
    """Sums `left(k) * right(k)`, in float64 if they are floats."""
    wide = wide_dtype(dtype) if is_inexact(dtype) else dtype
    return fold("add", (count,), lambda k: wide(left(k[0])) * wide(right(k[0])), dtype)


def _product_by_loops(a: Any, b: Any, dtype: Any) -> Any:
    """Multiplies stacks of matrices whose leading extents are equal."""

    def element(index: Shape) -> Any:
        *stack, i, j = index
        return _sum_of_products(
            a.shape[-1], dtype, lambda k: item(a, (*stack, i, k)), lambda k: item(b, (*stack, k, j))
        )

    return generate((*a.shape[:-1], b.shape[-1]), element)


def _store_products_by_loops(a: Any, b: Any, result: Any) -> None:
    def store(index: Shape) -> None:
        *stack, i, j = index
        total = result.dtype(0)
        for k in range(a.shape[-1]):
            total = total + result.dtype(item(a, (*stack, i, k))) * item(b, (*stack, k, j))
        put(result, index, total)

    for_each(result.shape, store)


def _store_stacked_products(a: Any, b: Any, result: Any) -> None:
    if a.ndim == 2:
        result[...] = _product_by_blas(a, b, result.dtype)
    else:
        for k in range(len(a)):
            _store_stacked_products(a[k], b[k], result[k])


def _matrix_product(a: Any, b: Any, dtype: Any, may_use_blas: bool) -> Any:
    uses_blas = may_use_blas and real_dtype(dtype) in (np.float32, np.float64) and not in_parallel()
    # With a few columns or terms, loops are as fast, and can be fused with their neighbours.
    uses_blas = uses_blas and not (is_short(b.shape[-1]) or is_short(a.shape[-1]))
    if uses_blas and b.ndim == 2:
        if a.ndim == 2:
            return _product_by_blas(a, b, dtype)
        rows = as_array(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]))
        return _product_by_blas(rows, b, dtype).reshape(*a.shape[:-1], b.shape[1])
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = stretch(a, stack + a.shape[-2:]), stretch(b, stack + b.shape[-2:])
    if not uses_blas:
        return _product_by_loops(a, b, dtype)
    result = np.empty((*a.shape[:-1], b.shape[-1]), dtype)
    work, most = math.prod((*a.shape[-2:], b.shape[-1])), _MOST_LOOP_WORK[dtype.kind]
    # The backend omits the other arm if a test of this form holds.
    if (max(work - most, 0) == 0) & (max(a.shape[-1] - _TERMS_IN_BLOCK, 0) == 0):
        _store_products_by_loops(a, b, result)
    else:
        _store_stacked_products(a, b, result)
    return result


def _vector_times_matrix(x: Any, b: Any, dtype: Any) -> Any:
    if not is_inexact(dtype):
        return _matrix_times_vector(np.swapaxes(b, -1, -2), x, dtype)

    def term(index: Shape) -> Any:
        return wide_dtype(dtype)(item(x, (index[-2],))) * item(b, index)

    return float_sums(b.shape, (b.ndim - 2,), term, dtype, wide_dtype(dtype))


def _matrix_times_vector(a: Any, x: Any, dtype: Any) -> Any:
    if a.ndim == 2 and is_inexact(dtype) and whole_array(a.T) is not None:
        return _vector_times_matrix(x, a.T, dtype)

    def element(row: Shape) -> Any:
        return _sum_of_products(
            len(x), dtype, lambda k: item(a, (*row, k)), lambda k: item(x, (k,))
        )

    return generate(a.shape[:-1], element)


def _product(x1: Any, x2: Any, may_use_blas: bool) -> Any:
    a, b = as_array(x1), as_array(x2)
    message, dtype = f"cannot multiply shapes {a.shape} and {b.shape} with @", common_dtype(a, b)
    require(a.ndim > 0 and b.ndim > 0, ValueError, message)
    require(a.shape[-1] == b.shape[max(b.ndim - 2, 0)], ValueError, message)
    if b.ndim == 1:
        return _matrix_times_vector(a, b, dtype)
    if a.ndim == 1:
        return _vector_times_matrix(a, b, dtype)
    return _matrix_product(a, b, dtype, may_use_blas)


@implements("np.matmul")
def matmul(x1: Any, x2: Any, out: Any = None) -> Any:
    return delivered(_product(x1, x2, may_use_blas=True), out)


def small_matmul(a: Any, b: Any) -> Any:
    """The host launches this for a product that is not worth a call of BLAS."""
    return _product(a, b, may_use_blas=False)


def large_matmul(a: Any, b: Any, flips: Any) -> Any:
    """The host launches this for any other. `flips` says which operands it has transposed."""
    return matmul(a.T if flips[0] else a, b.T if flips[1] else b)


@implements("np.dot")
def dot(a: Any, b: Any, out: Any = None) -> Any:
    left, right = as_array(a), as_array(b)
    if left.ndim == 0 or right.ndim == 0:
        return delivered(left * right, out)
    if left.ndim == 1 or right.ndim <= 2:
        return matmul(left, right, out)
    return delivered(np.tensordot(left, right, (-1, -2)), out)


@implements("np.vdot")
def vdot(a: Any, b: Any) -> Any:
    return matmul(conjugated(as_array(a).reshape(-1)), as_array(b).reshape(-1))


@implements("np.inner")
def inner(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return dot(a, b) if a.ndim == 0 or b.ndim <= 1 else np.tensordot(a, b, (-1, -1))


@implements("np.outer")
def outer(a: Any, b: Any, out: Any = None) -> Any:
    x, y = as_array(as_array(a).reshape(-1)), as_array(as_array(b).reshape(-1))
    result = generate(x.shape + y.shape, lambda index: item(x, index[:1]) * item(y, index[1:]))
    return delivered(result, out)


@implements("np.cross")
def cross(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    require_equal((a.shape[-1], b.shape[-1]), (3, 3), "`np.cross` of arrays takes vectors of 3")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axis=-1)


@implements("np.trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    return np.sum(np.diagonal(as_array(a), offset, axis1, axis2), -1)


@implements("np.convolve")
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = as_array(a), as_array(v)
    require(a.ndim == 1 and v.ndim == 1, ValueError, "`np.convolve` takes two vectors")
    require(mode in ("full", "same", "valid"), ValueError, f"`np.convolve` has no mode {mode}")
    n, m, dtype = len(a), len(v), common_dtype(a, v)
    require(min(n, m) > 0, ValueError, "`np.convolve` cannot take an empty vector")
    skipped = 0 if mode == "full" else (min(n, m) - 1) // (2 if mode == "same" else 1)
    count = max(n, m) if mode == "same" else n + m - 1 - 2 * skipped

    result = np.empty(count, dtype)
    # All of `v` meets `a` at these positions, so their sums have one length and share SIMD lanes.
    inner_start = min(max(m - 1 - skipped, 0), count)
    inner_count = max(min(n - skipped, count) - inner_start, 0)

    def store(index: Any, first: Any, terms: Any) -> None:
        def sample(k: Any) -> Any:
            return item(a, (index + skipped - first - k,))

        total = _sum_of_products(terms, dtype, lambda k: item(v, (first + k,)), sample)
        put(result, (index,), total)

    def store_edge(index: Shape) -> None:
        k = index[0] + inner_count * (index[0] >= inner_start)
        first, last = max(k + skipped - n + 1, 0), min(k + skipped, m - 1)
        store(k, first, last - first + 1)

    for_each((inner_count,), lambda index: store(inner_start + index[0], 0, m))
    for_each((count - inner_count,), store_edge)
    return result


@implements("np.correlate")
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = as_array(a), as_array(v)
    if mode == "same" and len(a) < len(v):  # NumPy then centres the result on the other side.
        return convolve(a[::-1], conjugated(v), mode)[::-1].copy()
    return convolve(a, conjugated(v)[::-1], mode)


@implements("np.vecdot")
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    x, y = np.moveaxis(as_array(x1), axis, -1), np.moveaxis(as_array(x2), axis, -1)
    require_equal(x.shape[-1:], y.shape[-1:], f"cannot multiply shapes {x.shape} and {y.shape}")
    return np.einsum("...i,...i", conjugated(x), y)


@implements("np.kron")
def kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    x, y = [as_array(z[(*(None,) * (max(a.ndim, b.ndim) - z.ndim), ...)]) for z in (a, b)]
    pairs = tuple(zip(x.shape, y.shape, strict=True))
    blocks = generate(
        tuple([n for pair in pairs for n in pair]), lambda i: item(x, i[::2]) * item(y, i[1::2])
    )
    return blocks.reshape(tuple([n * m for n, m in pairs]))


@implements("np.linalg.matrix_power")
def matrix_power(a: Any, n: Any) -> Any:
    a = as_array(a)
    require(a.ndim == 2, TypeError, "`matrix_power` takes one matrix in a kernel")
    require(len(a) == a.shape[1], np.linalg.LinAlgError, f"shape {a.shape} is not square")
    if is_inexact(a.dtype):
        square = copied(as_array(np.linalg.inv(a)), a.dtype) if n < 0 else copied(a, a.dtype)
    else:
        require(n >= 0, ValueError, "convert the matrix to floats for a negative power")
        square = copied(a, a.dtype)
    result, rest = np.eye(len(a), dtype=a.dtype), abs(n)
    while rest > 0:
        if rest & 1:
            result = result @ square
        rest >>= 1
        if rest > 0:
            square = square @ square
    return result
