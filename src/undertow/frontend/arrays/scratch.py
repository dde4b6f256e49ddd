"""Arrays that a kernel makes for itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from undertow.frontend.arrays import access, struct_arrays, tensors, whole_arrays
from undertow.frontend.definitions.annotations import ValueOf, is_packed, is_struct, packed_size
from undertow.frontend.definitions.builtin import as_dtype, scalar_type
from undertow.frontend.definitions.struct_array import array_class, element_types
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    Scalar,
    Struct,
    Tensor,
    View,
    describe,
    kind_of,
    map_parts,
    number,
)
from undertow.ir.nodes import Const, Value, const
from undertow.ir.types import F64, DType

_MOST_ELEMENTS = 2.0**48  # more than any machine holds, and far from overflowing an i64


def dtype_of(value: Any) -> DType:
    dtype = as_dtype(value)
    if dtype is None:
        raise mistyped(f"expected a dtype, not {describe(value)}", "use one such as `ut.f32`")
    return dtype


def _allocate(context: Context, extents: Sequence[Value], dtype: DType, fill: Any) -> View:
    view = context.view(context.b.alloc(dtype, extents), "")
    if repr(fill) not in ("0", "0.0", "False"):
        whole_arrays.write(context, view, fill)
    return view


def _full(
    context: Context, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C"
) -> Any:
    shape = shape.items if isinstance(shape, Tensor) else shape
    if is_packed(dtype):
        floats = _full(context, shape, fill_value, ValueOf((packed_size(dtype),)))
        return struct_arrays.unpacked(context.b, floats, dtype)
    if is_struct(dtype):
        return _structs(dtype, partial(_full, context, shape, fill_value))
    if isinstance(dtype, ValueOf):
        shape = (*(shape if isinstance(shape, tuple) else (shape,)), *dtype.shape)
        return replace(_full(context, shape, fill_value, float), element=len(dtype.shape))
    b, extents, size = context.b, [], const(1, F64)
    for extent in shape if isinstance(shape, tuple) else (shape,):
        n = numbers.as_index(b, extent, "an extent of a scratch array")
        numbers.check(b, b("le", 0, n), ValueError, "an array cannot have the extent {}", n)
        extents.append(const(0) if isinstance(n, Const) and n.value < 0 else n)
        size = b("mul", size, b.cast(n, F64))
    message = "a scratch array of {:.0f} elements is too large"
    numbers.check(b, b("le", size, _MOST_ELEMENTS), MemoryError, message, size)
    fill = fill_value if isinstance(fill_value, View) else tensors.operand(b, fill_value)
    natural = (fill if isinstance(fill, View) else kind_of(tensors.items_of(fill)[0])).dtype
    return _allocate(context, extents, natural if dtype is None else dtype_of(dtype), fill)


def uninitialised(context: Context, shape: Any, dtype: Any) -> View:
    extents = shape if isinstance(shape, tuple) else (shape,)
    sizes = [numbers.as_index(context.b, n, "an extent of a scratch array") for n in extents]
    return context.view(context.b.alloc(dtype_of(dtype), sizes, zeroed=False), "")


def _structs(kind: type, make_field: Callable[[Any], Any]) -> Struct:
    try:
        dtypes = element_types(kind)
    except TypeError as error:
        raise mistyped(str(error)) from None
    return Struct(array_class(kind), {name: make_field(dtype) for name, dtype in dtypes.items()})


def _full_like(
    context: Context,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    *,
    shape: Any = None,
) -> Any:
    b = context.b
    if shape is not None:
        own = whole_arrays.as_array(context, a).dtype
        return _full(context, shape, fill_value, scalar_type(own) if dtype is None else dtype)
    if struct_arrays.is_array(a) and dtype is None:

        def column(view: View) -> View:
            made = _allocate(context, access.dims(b, view), view.dtype, fill_value)
            return replace(made, element=view.element)

        return map_parts(a, column)
    if isinstance(a, View) and not (a.window and a.small_shape):
        own = a.dtype if dtype is None else dtype_of(dtype)
        made = _allocate(context, access.dims(b, a), own, fill_value)
        return View(made.memory, "", a.element)
    like = tensors.operand(b, a)
    kind = kind_of(tensors.items_of(like)[0]) if dtype is None else Kind(dtype_of(dtype))
    fill: Scalar = tensors.scalar(b, fill_value, "the fill value")
    item = number(numbers.cast(context, fill, kind.dtype), kind.weak)
    return tensors.each(b, lambda _: item, like)


def copy(context: Context, view: View) -> Any:
    """A small part of an array becomes a vector or matrix; anything else, a scratch array."""
    b = context.b
    if whole_arrays.may_be_cut(context, [view]):
        copied = whole_arrays.copy(context, view)
        return whole_arrays.as_short_slice(b, copied, view.small_shape or ())
    if view.small_shape is not None:
        return access.load(b, view)
    return whole_arrays.copy(context, view)


def _filled(value: float, context: Context, shape: Any, dtype: Any = None, order: Any = "C") -> Any:
    return _full(context, shape, value, float if dtype is None else dtype)


def _filled_like(
    value: float,
    context: Context,
    a: Any,
    dtype: Any = None,
    order: Any = "K",
    *,
    shape: Any = None,
) -> Any:
    return _full_like(context, a, value, dtype, shape=shape)


_FILLS = {"zeros": 0, "empty": 0, "ones": 1}
MEANINGS: dict[str, Callable[..., Any]] = {
    "full": _full,
    "full_like": _full_like,
    **{name: partial(_filled, value) for name, value in _FILLS.items()},
    **{f"{name}_like": partial(_filled_like, value) for name, value in _FILLS.items()},
}
