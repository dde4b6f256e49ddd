"""Arithmetic on arrays whose extents are not small constants. Each result is a scratch array."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, broadcasting, tensors, views
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    Memory,
    Number,
    Scalar,
    Tensor,
    View,
    kind_of,
    leaves,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Value, const

Index = tuple[Value, ...]

_LONGEST_TINY_SLICE = 4


def is_long(value: Any) -> bool:
    return isinstance(value, View) and value.small_shape is None


def may_be_cut(context: Context, values: Sequence[Any], anywhere: bool = True) -> bool:
    """Whether an operation on short slices should allow for their being cut, as NumPy's does.

    It does not where they are likely to be vectors, which are much faster: beside a vector, in a
    parallel loop, or if they are tiny. Tiny ones count outside all loops, though, with `anywhere`.
    """
    short = [x.small_shape or () for x in values if isinstance(x, View) and x.may_be_cut_short]
    if not short or context.in_parallel or any(isinstance(x, Tensor | tuple) for x in values):
        return False
    is_tiny = max(map(max, short)) <= _LONGEST_TINY_SLICE
    return not is_tiny or (anywhere and not context.b.is_in_loop)


def as_short_slice(b: Builder, view: View, shape: Sequence[int]) -> View:
    """Returns a new array as one that serves as a vector or matrix if it has this shape."""
    view.memory.frozen = None  # A vector that is read from it may change, and then replaces it.
    pairs = zip(views.window_of(b, view).axes, shape, strict=True)
    return views.with_axes(b, view, [replace(axis, full_extent=n) for axis, n in pairs])


def generate(
    context: Context, extents: Sequence[Value], element: Callable[[Index], Scalar]
) -> View:
    """Returns a new array that holds `element(index)` at each index."""
    b, made = context.b, list[Value]()
    depth = b.depth

    def compute(index: Index) -> None:
        value = numbers.value_of(b, element(index))
        with b.at(depth):  # Only now is the dtype known.
            made.append(b.alloc(value.dtype, extents, zeroed=False))
        b.store(made[0], value, index)

    for_each_index(context, extents, compute)
    return context.view(made[0], "")


def for_each_index(
    context: Context, extents: Sequence[Value], visit: Callable[[Index], object]
) -> None:
    """Calls `visit` in a parallel loop, or in serial loops if this is inside a parallel one."""
    if context.in_parallel:
        access.nest_loops(context.b, extents, visit)
    else:
        context.b.parallel(extents, lambda index: visit(tuple(index)))


def as_array(context: Context, value: Any) -> View:
    """Returns an array as it is, and a scratch copy of a number, a vector, a matrix or a tuple."""
    if isinstance(value, View):
        return value
    b = context.b
    value = tensors.operand(b, value)
    dtype = kind_of(tensors.items_of(value)[0]).dtype
    view = context.view(b.alloc(dtype, [const(n) for n in tensors.shape_of(value)], False), "")
    access.write(context, view, value)
    return view


def as_alias(context: Context, value: Any) -> View:
    """Does what `as_array` does, for a result that in Python would share memory with `value`."""
    view = as_array(context, value)
    for root in value.roots if isinstance(value, Tensor) else ():
        for other in root.and_partners() if isinstance(root, Memory) else [root]:
            view.memory.may_stand_for(other)
    return view


def each(context: Context, f: Callable[..., Scalar], *values: Any) -> Any:
    """Applies `f` elementwise to numbers, vectors, matrices or arrays, with broadcasting."""
    b = context.b
    values = tuple(_stacked(context, x) for x in values)
    if not any(map(is_long, values)):
        if not may_be_cut(context, values):
            return tensors.each(b, f, *values)
        shape = tensors.common_shape([x.small_shape or () for x in values if isinstance(x, View)])
        cut = (access.assume_cut(b, x) if isinstance(x, View) else x for x in values)
        result = each(context, f, *cut)
        return as_short_slice(b, result, shape) if shape and len(shape) <= 2 else result
    operands: list[Any] = [_as_operand(b, x) for x in values]
    if all(_serves_as_tensor(context, x, operands) for x in operands if is_long(x)):
        return tensors.each(b, f, *operands)
    arrays = [x if isinstance(x, Scalar) else as_array(context, x) for x in operands]
    shapes = [access.dims(b, x) for x in arrays if isinstance(x, View)]
    extents = broadcasting.common_extents(context, shapes)

    def reader(operand: Any, array: Any) -> Callable[[Index], Scalar]:
        if not isinstance(array, View):
            return lambda index: operand
        weak = isinstance(operand, Tensor) and kind_of(operand.items[0]).weak
        view = broadcasting.stretch(context, array, extents)
        return lambda index: Number(access.read(b, view, index).value, weak)

    readers = list(map(reader, operands, arrays))
    result = generate(context, extents, lambda index: f(*(read(index) for read in readers)))
    widest = max(filter(is_long, operands), key=lambda view: len(view.extents))
    keeps_element = result.extents[-widest.element :] == widest.extents[-widest.element :]
    return replace(result, element=widest.element * keeps_element)


def _stacked(context: Context, value: Any) -> Any:
    """Returns a tuple or list of arrays as one array, and anything else as it is."""
    has_arrays = (
        isinstance(value, tuple) and all(map(is_long, leaves(value))) and any(leaves(value))
    )
    return context.call(np.array, (value,), {}) if has_arrays else value


def _as_operand(b: Builder, value: Any) -> Scalar | Tensor | View:
    return value if isinstance(value, View) and value.extents else tensors.operand(b, value)


def _serves_as_tensor(context: Context, view: View, operands: Sequence[Any]) -> bool:
    """Returns whether the array must have the shape of a vector or matrix among `operands`."""
    shapes = {len(x.shape): x.shape for x in operands if isinstance(x, Tensor)}
    shape = shapes.get(len(view.extents))
    if shape is None:
        return False
    pairs = zip(access.dims(context.b, view), shape, strict=True)
    return all(n is const(m) or not (m == 1 or n in context.unit_extents) for n, m in pairs)


def copy(context: Context, view: View) -> View:
    """Returns a new array with the contents of `view`."""
    b = context.b
    made = generate(context, access.dims(b, view), partial(access.read, b, view))
    return replace(made, element=view.element)


def write(context: Context, target: View, value: Any, code: str | None = None) -> None:
    """Traces `target[...] = value`, or `target op= value`, as if `value` were read first."""
    b = context.b
    value = _as_operand(b, value)
    if isinstance(value, Scalar):
        access.write(context, target, value, code)
        return
    weak = isinstance(value, Tensor) and kind_of(value.items[0]).weak
    source = as_array(context, value)
    is_itself = source.memory is target.memory and (
        views.window_of(b, source) == views.window_of(b, target)
    )
    if source.memory.overlaps(target.memory) and not is_itself:
        source = copy(context, source)  # Fusion removes the copy if they turn out not to overlap.
    source = broadcasting.broadcast_to(context, source, access.dims(b, target))

    def assign(index: Index) -> None:
        element = Number(access.read(b, source, index).value, weak)
        access.write(context, access.at(b, target, index), element, code)

    access.for_each_unordered(context, target, assign)
    access.note_write(context, target)


def are_vectors(*values: Any) -> bool:
    return all(is_long(x) and len(x.extents) == 1 for x in values)


def inner(b: Builder, x: View, y: View) -> Scalar:
    """The dot product. Like other sums of arrays, it accumulates floats in float64."""
    kind = numbers.promote(Kind(view.dtype) for view in (x, y))
    dtype = kind.dtype.widest
    (n,), (m,) = access.dims(b, x), access.dims(b, y)
    message = "arrays differ in shape: one has the extent {} where the other has {}"
    numbers.check(b, b("eq", n, m), ValueError, message, n, m)

    def add(k: Value, total: Value) -> list[Value]:
        p, q = (Number(numbers.convert(b, access.read(b, view, (k,)), dtype)) for view in (x, y))
        product = numbers.binary(b, "mul", p, q)
        return [numbers.value_of(b, numbers.binary(b, "add", Number(total), product))]

    (total,) = b.loop(n, [const(0, dtype)], add)
    return Number(b.cast(total, kind.dtype))


def binary(context: Context, code: str, x: Any, y: Any) -> Any:
    b = context.b
    if code != "matmul":
        return each(context, partial(numbers.binary, b, code), x, y)
    return inner(b, x, y) if are_vectors(x, y) else tensors.matmul(b, x, y)
