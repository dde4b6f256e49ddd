"""The items of a list of run-time length, which are kept as the rows of one array.

A *form* says how to turn a row back into the item that Python would have. It is the `Kind` of a
number, a tuple or a `List` of kinds, a `ListOf`, or `ARRAY`.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from undertow.frontend.arrays import access, views, whole_arrays
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context, Request
from undertow.frontend.values.traced import (
    Cell,
    GrowingList,
    Kind,
    List,
    Scalar,
    Tensor,
    View,
    describe,
    kind_of,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import const

ARRAY = "array"
AN_ITEM = "is an item of a list that grows in a loop"


@dataclass(frozen=True)
class ListOf:
    """The form of an item that is itself a list of run-time length."""

    form: Any


def form_of(item: Any) -> Any:
    if isinstance(item, Scalar):
        return kind_of(item)
    if isinstance(item, View) and not item.extents:
        return Kind(item.dtype)
    if isinstance(item, Tensor | View):
        return ARRAY
    if isinstance(item, GrowingList):
        return ListOf(item.form)
    if isinstance(item, tuple) and item and all(isinstance(x, Scalar) for x in item):
        return getattr(type(item), "_make", tuple)(map(kind_of, item))
    raise mistyped(
        f"a list that grows in a loop holds numbers, arrays or tuples of numbers, not "
        f"{describe(item)}",
        "use one list for each part",
    )


def join(old: Any, new: Any) -> Any:
    """Returns a form that suits the items of both forms, which have one shape."""
    if isinstance(old, Kind) and isinstance(new, Kind):
        kind = numbers.promote((old, new))
        keeps_values = kind.weak or kind.dtype.is_inexact
        return kind if keeps_values else numbers.promote((Kind(old.dtype), Kind(new.dtype)))
    if ARRAY in (old, new):
        return ARRAY
    if isinstance(old, ListOf) or isinstance(new, ListOf):
        forms = (k for x in (old, new) for k in ([x.form] if isinstance(x, ListOf) else x))
        return ListOf(functools.reduce(join, forms))
    if len(old) != len(new):
        raise mistyped("the items of this list differ in length", "use one list for each length")
    return getattr(type(old), "_make", tuple)(map(join, old, new))


def holds(old: Any, new: Any) -> bool:
    """Returns whether reading items in the form `old` keeps their values once it becomes `new`."""
    if isinstance(old, Kind):
        return numbers.promote((Kind(old.dtype), Kind(new.dtype))).dtype is old.dtype
    if type(old) is not type(new):
        return False
    if isinstance(old, ListOf):
        return holds(old.form, new.form)
    return old is ARRAY or all(map(holds, old, new))


def rows_of(context: Context, items: GrowingList) -> View:
    """Returns the items of a list as a view of its array."""
    b = context.b
    if items.array is None and items.loop and items.dtype:  # This trace will be dropped.
        count = numbers.value_of(b, items.count.read())
        return context.view(b.alloc(items.dtype, [count, *(items.extents or ())]), items.name)
    if items.array is None:  # The first iteration by itself may not read it.
        requests = (Request(items.loop, context.lessons.peeled),) if items.loop else ()
        message = f"`{items.name}` is read before its first `append`"
        raise Unsupported(message, "give it a first item", unknowns=requests)
    first, *rest = views.window_of(b, items.array).axes
    # The `min` changes nothing, but tells the host how much room a returned copy may need.
    count = numbers.value_of(b, items.count.read())
    count = b("min", count, items.capacity) if items.capacity else count
    return views.with_axes(b, items.array, [replace(first, extent=count), *rest])


def as_array(context: Context, items: GrowingList) -> View:
    """Returns a new array whose rows are the items."""
    return whole_arrays.copy(context, rows_of(context, items))


def of_rows(b: Builder, array: View, form: Any) -> GrowingList:
    """Returns the list whose items are the rows of `array`, which is not copied."""
    count, *extents = access.dims(b, array)
    array.memory.holds_a_list = True
    length = Cell(number(count, weak=True))
    return GrowingList(
        "", List(), length, b.open_block, b.loop_depth, count, form, array.dtype, extents, array
    )


def item(context: Context, items: GrowingList, key: Scalar) -> Any:
    """Returns `items[key]`."""
    b, form = context.b, items.form
    row = access.index(context, rows_of(context, items), [key])

    def read(kind: Kind, *index: int) -> Scalar:
        value = access.read(b, row, [*map(const, index)]).value
        if value.dtype.is_complex and not kind.dtype.is_complex:
            value = b.parts(value)[0]
        return number(b.cast(value, kind.dtype), kind.weak)

    if isinstance(form, Kind):
        return read(form)
    if isinstance(form, tuple):
        return getattr(type(form), "_make", tuple)(read(kind, k) for k, kind in enumerate(form))
    if isinstance(form, ListOf):
        inner = of_rows(b, row, form.form)
        inner.frozen = AN_ITEM
        return inner
    return row
