"""Arithmetic on spans, with NumPy's broadcasting and promotion."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Value
from undertow.ir.types import BF16, F16, F32, F64, FROM_NUMPY, I64, ArrayType, DType
from undertow.runtime.array import copying, indexing, kernels
from undertow.runtime.launch.dispatch import launch
from undertow.runtime.launch.program import Program, prepare
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span


def combine(f: Any, operands: Sequence[Any], out: Span | None = None) -> Span:
    """Applies `f` to each element. With `out`, it casts as NumPy's `+=` and the like do."""
    if type(exponent := operands[-1]) in (int, float) and f.__name__ in ("power", "pow"):
        if abs(exponent) <= 8 and exponent * 2 % 1 == 0:  # These become products and roots.
            operands = [*operands[:-1], kernels.Constant(exponent, type(exponent))]
    if out is None:
        return kernels.elementwise(f, operands)
    copying.require_writeable(out)
    result, target = kernels.result_dtype(f, operands), out.layout.dtype
    is_to_float = target.is_float and not result.is_complex  # NumPy has no rules for bf16.
    if not (is_to_float or np.can_cast(result.numpy, target.numpy, "same_kind")):
        raise TypeError(f"cannot write a result of {result.numpy} into an array of {target.numpy}")
    safe = [
        copying.copy(x) if type(x) is Span and x.overlaps(out) and not x.is_same_view(out) else x
        for x in operands
    ]
    return kernels.elementwise(f, safe, out)


def add_into(target: Span, value: Span) -> None:
    """Does `target += value`. An element that `target` shows several times gets every term."""
    value, layout = copying.moved(value, target.storage.device), target.layout
    if not layout.overlaps_itself:
        kernels.elementwise(np.add, [target, value], target)
        return
    if layout.dtype.is_complex:
        for k in (0, 1):
            add_into(target.part(k), value.part(k))
        return
    first, stop = layout.low // layout.dtype.size, layout.high // layout.dtype.size
    memory = target.seen_as(dense(layout.dtype, (stop - first,)), first)
    value = indexing.broadcast_to(value, layout.shape)
    launch(_strided_sum(layout.dtype, value.layout.type), [memory, value, -first, *layout.strides])


@functools.cache
def _strided_sum(dtype: DType, terms: ArrayType) -> Program:
    """Returns a kernel that adds each term to a row, at the place that a start and strides give."""
    row, values = Value(ArrayType(dtype, (None,)), "row"), Value(terms, "values")
    start, *strides = (Value(I64, "stride") for _ in range(1 + len(terms.shape)))
    b = Builder((row, values, start, *strides))

    def add(index: Values) -> None:
        offsets = map(functools.partial(b, "mul"), index, strides)
        place = functools.reduce(functools.partial(b, "add"), offsets, start)
        b.accumulate(row, b.cast(b.load(values, index), dtype), [place])

    b.parallel(b.dims(values), add)
    return prepare(Function("add", b.root), "add", is_builtin=True)


def promote(spans: Sequence[Span]) -> DType:
    """Returns the dtype that NumPy 2 would give a result of these spans."""
    strong = {s.layout.dtype for s in spans if s.layout.role != "weak"}
    if strong >= {BF16, F16}:  # NumPy knows no type that holds both.
        return F64 if F64 in strong else F32
    kinds = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}
    weak = [kinds[s.layout.dtype.kind] for s in spans if s.layout.role == "weak"]
    return FROM_NUMPY[np.result_type(*(dtype.numpy for dtype in strong), *weak)]
