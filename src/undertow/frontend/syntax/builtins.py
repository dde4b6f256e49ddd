"""The table that says how to trace each builtin, and the builtins that belong to no group."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from undertow.frontend.arrays import (
    primitives,
    scratch,
    struct_arrays,
    tensors,
    vector_builtins,
    whole_arrays,
)
from undertow.frontend.control import lists, sequences
from undertow.frontend.functions import derivatives, routines
from undertow.frontend.syntax import (
    elementwise,
    formatting,
    library,
    standard_names,
    stores,
)
from undertow.frontend.syntax.methods import SPARSE_PRODUCT
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Number,
    Scalar,
    Tensor,
    View,
    kind_of,
    known,
    leaves,
    map_leaves,
    mutables,
)
from undertow.ir.nodes import FALSE
from undertow.ir.types import BOOL

Meaning = Callable[..., Any]


def _copy(context: Context, value: Any, order: Any = "C") -> Any:
    if isinstance(value, View):
        return scratch.copy(context, value)
    if struct_arrays.is_array(value):
        return map_leaves(value, partial(whole_arrays.copy, context))
    return map_leaves(value, lambda leaf: leaf)


def _astype(context: Context, value: Any, dtype: Any, *, copy: Any = True) -> Any:
    if copy is False:
        return (
            context.call(np.asarray, (value, dtype), {})
            if isinstance(value, View | Tensor)
            else _astype(context, value, dtype)
        )
    return elementwise.cast_to(scratch.dtype_of(dtype), context, value)


def _array(
    context: Context,
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "C",
    ndmin: Any = 0,
) -> Any:
    if ndmin != 0 or copy is not True:
        made = context.call(np.array if copy is True else np.asarray, (object, dtype), {})
        rank = len(made.extents if isinstance(made, View) else tensors.shape_of(made))
        added = tuple(range(known(ndmin) - rank))
        return context.call(np.expand_dims, (made, added), {}) if added else made
    if isinstance(object, tuple) and not object:
        return context.call(np.zeros, (0, dtype), {})
    if isinstance(object, tuple):
        object = tuple(lists.arrays_for_sequences(context, object))
    if isinstance(object, tuple) and not any(mutables(object)):
        if any(map(whole_arrays.is_long, leaves(object))):
            object = context.call(np.stack, (object,), {})
    if dtype is not None:
        return _astype(context, object, dtype)
    if isinstance(object, View):
        return scratch.copy(context, object)
    return elementwise.with_weakness(context.b, object, weak=False)


def _bitcast(context: Context, x: Any, dtype: Any) -> Any:
    b, to = context.b, scratch.dtype_of(dtype)

    def reinterpret(x: Scalar) -> Scalar:
        dtype = kind_of(x).dtype
        if dtype.size != to.size or not {dtype.kind, to.kind} <= {*"iuf"}:
            raise mistyped(f"`bitcast` takes integers or floats of one size, not {dtype} and {to}")
        return Number(b("bitcast", numbers.value_of(b, x), attr=to))

    return whole_arrays.each(context, reinterpret, x)


def _singular(context: Context, value: Any, probe: Scalar, point: str) -> Any:
    b = context.b

    def mark(x: Scalar) -> Scalar:
        dtype, weak = kind_of(x)
        detached = b("detach", numbers.convert(b, probe, dtype))
        return Number(b("singular", numbers.value_of(b, x), detached, attr=point), weak)

    return tensors.each(b, mark, value)


def _require(context: Context, condition: Any, error: type[Exception], message: Any) -> None:
    ok, shown = tensors.truth(context.b, condition), formatting.show(context, message)
    if ok is FALSE and all(known(Number(v)) is not None for v in shown.values):
        message = shown.template.format(*(known(Number(v)) for v in shown.values))
        raise mistyped(message) if error is TypeError else Unsupported(message, error=error)
    numbers.check(context.b, ok, error, shown.template, *shown.values)


def _unrolled(context: Context, *bounds: Any) -> Any:
    return sequences.unpack(context, sequences.make_range(context, *bounds))


def _limits(kind: type, context: Context, dtype: Any) -> Any:
    found = scratch.dtype_of(dtype)
    if found.is_inexact != (kind is np.finfo) or found is BOOL:
        raise mistyped(f"`{kind.__name__}` does not describe {found}")
    if found.name == "bf16":
        import ml_dtypes

        return ml_dtypes.finfo(found.numpy)
    return kind(found.numpy)


MEANINGS: dict[str, Meaning] = {
    **{
        f"atomic_{code}": partial(stores.atomic, f"atomic_{code}")
        for code in ("add", "mul", "min", "max")
    },
    **{
        name: partial(derivatives.transform, name)
        for name in ("grad", "value_and_grad", "jacobian", "hessian")
    },
    **elementwise.MEANINGS,
    **standard_names.MEANINGS,
    **vector_builtins.MEANINGS,
    **primitives.MEANINGS,
    **scratch.MEANINGS,
    "atomic_cas": stores.atomic_cas,
    "atomic_exchange": stores.atomic_exchange,
    "call_by_name": library.call_by_name,
    "sparse_product": lambda context, *operands: library.call(
        context, SPARSE_PRODUCT, operands, {}
    ),
    "fortran": routines.call_fortran,
    "jvp": derivatives.jvp,
    "vjp": derivatives.vjp,
    "hvp": derivatives.hvp,
    "parallel": sequences.make_parallel,
    "copy": _copy,
    "astype": _astype,
    "array": _array,
    "finfo": partial(_limits, np.finfo),
    "iinfo": partial(_limits, np.iinfo),
    "bitcast": _bitcast,
    "weak": lambda context, x: elementwise.with_weakness(context.b, x, weak=True),
    "is_weak": lambda context, x: kind_of(tensors.items_of(tensors.operand(context.b, x))[0]).weak,
    "uninitialised": scratch.uninitialised,
    "unrolled": _unrolled,
    "unroll_if_short": sequences.unroll_if_short,
    "require": _require,
    "provable": lambda context, x: Number(context.b("provable", tensors.truth(context.b, x))),
    "singular": _singular,
}
