"""Arithmetic, reductions and products of spans, with NumPy's broadcasting and promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from undertow.frontend.definitions.func import Func
from undertow.ir.types import BF16, BOOL, F16, F32, F64, FROM_NUMPY, I64, U64, DType
from undertow.runtime.array import copying, indexing, kernels
from undertow.runtime.memory.storage import Span


@Func
def add(a: Any, b: Any) -> Any:
    return a + b


@Func
def subtract(a: Any, b: Any) -> Any:
    return a - b


@Func
def multiply(a: Any, b: Any) -> Any:
    return a * b


@Func
def divide(a: Any, b: Any) -> Any:
    return a / b


@Func
def floor_divide(a: Any, b: Any) -> Any:
    return a // b


@Func
def remainder(a: Any, b: Any) -> Any:
    return a % b


@Func
def power(a: Any, b: Any) -> Any:
    return a**b


@Func
def bitwise_and(a: Any, b: Any) -> Any:
    return a & b


@Func
def bitwise_or(a: Any, b: Any) -> Any:
    return a | b


@Func
def bitwise_xor(a: Any, b: Any) -> Any:
    return a ^ b


@Func
def left_shift(a: Any, b: Any) -> Any:
    return a << b


@Func
def right_shift(a: Any, b: Any) -> Any:
    return a >> b


@Func
def less(a: Any, b: Any) -> Any:
    return a < b


@Func
def less_equal(a: Any, b: Any) -> Any:
    return a <= b


@Func
def greater(a: Any, b: Any) -> Any:
    return a > b


@Func
def greater_equal(a: Any, b: Any) -> Any:
    return a >= b


@Func
def equal(a: Any, b: Any) -> Any:
    return a == b


@Func
def not_equal(a: Any, b: Any) -> Any:
    return a != b


@Func
def negative(a: Any) -> Any:
    return -a


@Func
def invert(a: Any) -> Any:
    return ~a


def combine(f: Any, operands: Sequence[Any], out: Span | None = None) -> Span:
    """Applies `f` to each element. With `out`, it casts as NumPy's `+=` and the like do."""
    if f.__name__ in ("power", "pow") and type(exponent := operands[-1]) in (int, float):
        if abs(exponent) <= 8 and exponent * 2 % 1 == 0:  # These become products and roots.
            operands = [*operands[:-1], kernels.Constant(exponent, type(exponent))]
    if out is None:
        return kernels.elementwise(f, operands)
    copying.require_writeable(out)
    result, target = kernels.result_dtype(f, operands), out.layout.dtype
    if not (target.is_float or np.can_cast(result.numpy, target.numpy, "same_kind")):
        raise TypeError(f"cannot write a result of {result.numpy} into an array of {target.numpy}")
    safe = [
        copying.copy(x) if type(x) is Span and x.overlaps(out) and not x.is_same_view(out) else x
        for x in operands
    ]
    return kernels.elementwise(f, safe, out)


def add_into(target: Span, value: Span) -> None:
    """Does `target += value`. An element that `target` shows several times gets every term."""
    value = copying.moved(value, target.storage.device)
    if target.layout.overlaps_itself:
        indexing.scatter(target, (...,), value, "add")
    else:
        kernels.elementwise(add, [target, value], target)


def reduce(kind: kernels.Reduction, span: Span, axis: Any, keepdims: bool) -> Span:
    shape, dtype = span.shape, span.layout.dtype
    axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    if kind in ("min", "max") and any(shape[a] == 0 for a in axes):
        raise ValueError(f"a{kind} over an empty axis of shape {shape} has no value")
    if kind in ("add", "mean") and not dtype.is_float:
        dtype = F64 if kind == "mean" else U64 if dtype.kind == "u" else I64
    out = kernels.reduce(kind, [span], axes, dtype)
    if keepdims:
        return out
    return indexing.reshape(out, tuple([n for a, n in enumerate(shape) if a not in axes]))


def promote(spans: Sequence[Span]) -> DType:
    """Returns the dtype that NumPy 2 would give a result of these spans."""
    strong = {s.layout.dtype for s in spans if s.layout.role != "weak"}
    if strong >= {BF16, F16}:  # NumPy knows no type that holds both.
        return F64 if F64 in strong else F32
    kinds = {"b": False, "i": 0, "u": 0, "f": 0.0}
    weak = [kinds[s.layout.dtype.kind] for s in spans if s.layout.role == "weak"]
    return FROM_NUMPY[np.result_type(*(dtype.numpy for dtype in strong), *weak)]


def matmul(a: Span, b: Span) -> Span:
    rank_a, rank_b = len(a.shape), len(b.shape)
    if not (rank_a and rank_b) or a.shape[-1] != b.shape[-min(rank_b, 2)]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape} with @")
    everything = slice(None)
    # Both become (..., row, inner, column).
    left = indexing.view(a, (..., None) if rank_a > 1 else (None, everything, None))
    right = (..., None, everything, everything) if rank_b > 1 else (None, everything, None)
    factors = [left, indexing.view(b, right)]
    inner = max(len(factor.shape) for factor in factors) - 2
    dtype = promote([a, b])
    out = kernels.reduce("max" if dtype is BOOL else "add", factors, (inner,), dtype)
    *batch, rows, _, columns = out.shape
    return indexing.reshape(out, (*batch, *[rows][: rank_a > 1], *[columns][: rank_b > 1]))
