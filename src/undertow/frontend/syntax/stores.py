"""Stores into parts of arrays, and the atomic updates."""

from typing import Any

from undertow.frontend.arrays import access, tensors, whole_arrays
from undertow.frontend.control.branches import branch
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Number,
    Scalar,
    Tensor,
    View,
    describe,
    kind_of,
)
from undertow.ir.nodes import TRUE


def write_view(context: Context, view: View, value: Any, code: str | None) -> Any:
    """Stores `value` in a part of an array, or combines it with that by the operator `code`."""
    b, shape = context.b, view.small_shape
    is_array = isinstance(value, View) and bool(value.extents)
    if view.may_be_cut_short and not isinstance(value, Tensor | tuple):
        return _write_short_slice(context, view, value, code)
    if is_array and (shape is None or _needs_broadcasting(context, value, shape)):
        return whole_arrays.write(context, view, value, code)
    value = tensors.operand(b, value, shape and shape[-len(value.extents) :] if is_array else shape)
    if shape is None and isinstance(value, Tensor):
        if len(value.shape) != len(view.extents) or 1 in value.shape:
            return whole_arrays.write(context, view, value, code)
    if shape is not None and (isinstance(value, Tensor) or code not in (None, "add", "sub")):
        value = tensors.make(b, shape, tensors.broadcast(value, shape))
    return access.write(context, view, value, code)


def _needs_broadcasting(context: Context, value: View, shape: tuple[int, ...]) -> bool:
    """Returns whether an array of run-time size may differ from the last extents of `shape`."""
    if value.small_shape is not None:
        return False
    extents = access.dims(context.b, value)
    return len(extents) > len(shape) or any(n in context.unit_extents for n in extents)


def _write_short_slice(context: Context, view: View, value: Any, code: str | None) -> None:
    """Writes a short slice item by item if it is whole, and in a loop if it was cut short."""
    b = context.b
    is_short = isinstance(value, View) and value.may_be_cut_short
    is_whole = b("and", access.is_uncut(b, view), access.is_uncut(b, value) if is_short else TRUE)

    def write_whole() -> None:
        source = access.assume_uncut(b, value) if is_short else value
        write_view(context, access.assume_uncut(b, view), source, code)

    branch(context, is_whole, write_whole, lambda: whole_arrays.write(context, view, value, code))


def _atomic_place(code: str, context: Context, a: Any, index: Any) -> View:
    if not isinstance(a, View):
        raise mistyped(
            f"an atomic updates an array, not {describe(a)}", f"write `ut.{code}(a, i, v)`"
        )
    return access.index(context, a, index if isinstance(index, tuple) else [index])


def atomic(code: str, context: Context, a: Any, index: Any, v: Any) -> Any:
    return write_view(context, _atomic_place(code, context, a, index), v, code)


def atomic_exchange(context: Context, a: Any, index: Any, v: Any) -> Scalar:
    return _swap("exchange", context, a, index, v)


def atomic_cas(context: Context, a: Any, index: Any, expected: Any, new: Any) -> Scalar:
    return _swap("cas", context, a, index, new, expected)


def _swap(kind: str, context: Context, a: Any, index: Any, *operands: Any) -> Scalar:
    b, view = context.b, _atomic_place(f"atomic_{kind}", context, a, index)
    dtype = view.dtype
    if view.extents:
        raise mistyped(f"`atomic_{kind}` needs an index for each axis of {view.label}")
    values = [tensors.scalar(b, x, f"an operand of `atomic_{kind}`") for x in operands]
    if not all(each.is_integer for each in (dtype, *(kind_of(x).dtype for x in values))):
        raise mistyped(
            f"`atomic_{kind}` works only on integers", "convert a float's bits with `ut.bitcast`"
        )
    args = [view.array, *(numbers.convert_exactly(b, x, dtype) for x in values)]
    op = b.emit("accumulate", [*args, *access.address(b, view, ())], [dtype], attr=kind)
    access.note_write(context, view)
    return Number(op.result)
