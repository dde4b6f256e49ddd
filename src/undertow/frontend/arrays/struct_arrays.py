"""Arrays of structs inside kernels. Each is a `Struct` that holds an array for each field."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from undertow.frontend.arrays import access, selections, slices, views, whole_arrays
from undertow.frontend.arrays.selections import Selection
from undertow.frontend.definitions.annotations import (
    StructOf,
    ValueOf,
    field_size,
    is_packed,
    packed_size,
    struct_fields,
)
from undertow.frontend.definitions.struct_array import StructArray, array_class
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Kind, Scalar, Struct, Tensor, View, map_parts
from undertow.frontend.values.windows import Axis
from undertow.ir.builder import Builder
from undertow.ir.nodes import const


def is_array(value: Any) -> bool:
    return isinstance(value, Struct) and issubclass(value.kind, StructArray)


def columns(array: Struct) -> list[Any]:
    """Returns the array of each number, vector or matrix in the struct."""
    found: list[Any] = []
    map_parts(array, found.append)
    return found


def shape_of(b: Builder, array: Struct) -> tuple[Scalar, ...]:
    return access.shape_of(b, columns(array)[0])


def unpacked(b: Builder, view: View, kind: type, start: int = 0) -> Struct:
    """Returns the array of structs whose numbers lie along the last axis of `view`."""
    window, fields = views.window_of(b, view), dict[str, Any]()
    *outer, last = window.axes
    for name, annotation in struct_fields(kind).items():
        if isinstance(annotation, StructOf):
            fields[name] = unpacked(b, view, annotation.kind, start)
        else:
            shape = annotation.shape if isinstance(annotation, ValueOf) else ()
            steps = (b("mul", last.step, math.prod(shape[k + 1 :])) for k in range(len(shape)))
            inner = (Axis(const(n), last.source, s) for n, s in zip(shape, steps, strict=True))
            origin = views.moved(b, window.origin, last, const(start))
            part = views.with_window(view, replace(window, origin=origin, axes=(*outer, *inner)))
            fields[name] = replace(part, element=len(shape))
        start += field_size(annotation)
    return Struct(array_class(kind), fields)


def repacked(context: Context, value: Any) -> Any:
    """Returns `value` with its arrays of packed structs as the plain arrays that Python has."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)([repacked(context, x) for x in value])
    if not isinstance(value, Struct):
        return value
    if is_array(value) and is_packed(kind := vars(value.kind)["__element__"]):
        return _packed(context, value, kind)
    return Struct(value.kind, {k: repacked(context, c.read()) for k, c in value.fields.items()})


def _packed(context: Context, array: Struct, kind: type) -> View:
    """Returns the view that `array` was unpacked from, or else a copy of its numbers."""
    b, parts, size = context.b, columns(array), const(packed_size(kind))
    first = parts[0]
    outer = views.window_of(b, first).axes[: first.rank]
    view = views.with_axes(b, first, [*outer, Axis(size, len(first.array.shape) - 1)])
    pairs = zip(parts, columns(unpacked(b, view, kind)), strict=True)
    if all((x.memory, x.window) == (y.memory, y.window) for x, y in pairs):
        return replace(view, element=0)
    dtype = numbers.promote(Kind(part.dtype) for part in parts).dtype
    view = context.view(b.alloc(dtype, [*(axis.extent for axis in outer), size], False), "")
    for target, part in zip(columns(unpacked(b, view, kind)), parts, strict=True):
        whole_arrays.write(context, target, part)
    return view


def from_numbers(items: Iterator[Scalar], kind: type) -> Struct:
    """Returns the struct that has the next of `items` as its numbers."""

    def field(annotation: Any) -> Any:
        if isinstance(annotation, StructOf):
            return from_numbers(items, annotation.kind)
        own = tuple(next(items) for _ in range(field_size(annotation)))
        return Tensor(annotation.shape, own) if isinstance(annotation, ValueOf) else own[0]

    return Struct(kind, {name: field(each) for name, each in struct_fields(kind).items()})


def subscript(context: Context, array: Struct, keys: Sequence[Any]) -> Any:
    """Returns the place `array[keys]`, which holds a view or a selection for each field."""
    if isinstance(first := columns(array)[0], Selection):
        return subscript(context, read(context, array), keys)
    given = sum(key is not None and key is not ... for key in keys)
    if given > first.rank:
        raise Unsupported(f"too many indices for an array of structs of rank {first.rank}")
    keys = [
        x for key in keys for x in ([slice(None)] * (first.rank - given) if key is ... else [key])
    ]

    def part(view: View) -> View | Selection:
        if any(map(selections.is_array_key, keys)):
            return selections.select(context, view, keys)
        return replace(slices.subscript(context, view, keys), element=view.element)

    return map_parts(array, part)


def read(context: Context, place: Struct, is_element: bool = True) -> Any:
    """Returns a copy of the struct at a place of rank 0, and an array for any other place."""
    first = columns(place)[0]
    if isinstance(first, Selection):
        return map_parts(place, lambda selection: selections.read(context, selection))
    if first.rank > 0:
        return place
    kind = vars(place.kind)["__element__"]
    parts = ((name, cell.read()) for name, cell in place.fields.items())
    fields = {
        name: read(context, x, False) if isinstance(x, Struct) else access.load(context.b, x)
        for name, x in parts
    }
    made = Struct(kind, fields)
    made.is_element = is_element
    return made


def item(context: Context, array: Struct, k: Scalar) -> Any:
    return read(context, subscript(context, array, [k]))
