"""Gives a list of run-time length an array, and stores its items there.

The array has a fixed capacity if that is known, and is otherwise a tape, which grows. Derivatives
rely on no element of a tape being written twice, so only a list with a capacity can be assigned to.
"""

import functools
from collections.abc import Sequence
from typing import Any

from undertow.frontend.arrays import access, list_items, tensors, views, whole_arrays
from undertow.frontend.control import rebinding
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    GrowingList,
    Kind,
    LocalList,
    Number,
    Tensor,
    View,
    freeze,
    kind_of,
    mutables,
    number,
)
from undertow.frontend.values.windows import Axis
from undertow.ir.nodes import ONE, ZERO, Block, Value, const
from undertow.ir.types import ArrayType, DType

PREALLOCATE = "make an array of the greatest size, and assign its rows"
_SPARE_ROWS = 8  # An `append` outside any loop that finds no room makes this much more.


def note_item(context: Context, rows: GrowingList, item: Any) -> None:
    """Widens the type of the rows to suit `item`."""
    form, row = list_items.form_of(item), _as_row(context, item)
    if isinstance(row, View):
        dtype, extents = row.dtype, access.dims(context.b, row)
    else:
        dtype = kind_of(tensors.items_of(row)[0]).dtype
        extents = [const(n) for n in tensors.shape_of(row)]
    rows.extents = extents if rows.extents is None else rows.extents
    if len(extents) != len(rows.extents):
        raise mistyped(f"the items of `{rows.name}` differ in rank", "use one list for each shape")
    if rows.loop and any(map(rebinding.must_differ, rows.extents, extents)):
        rebinding.request_unrolling(context, rows.loop)
    if rows.loop and not (rows.array or rows.first):  # The loop's variables may have settled since.
        rows.extents = extents
    old, rows.form = rows.form, list_items.join(rows.form or form, form)
    rows.dtype = numbers.promote((Kind(rows.dtype or dtype), Kind(dtype))).dtype
    if rows.loop:
        return
    # Earlier lines of a loop have already read the items in their old form.
    is_too_late = context.b.loop_depth > rows.loop_depth and not list_items.holds(old, rows.form)
    if is_too_late or (rows.needs_array and rows.block is not context.b.open_block):
        raise mistyped(
            f"the items of `{rows.name}` cannot become {dtype} here",
            "give its first items that type",
        )
    if rows.needs_array:
        allocate(context, rows, Block(()))


def _as_row(context: Context, item: Any) -> Any:
    """Returns an item as a number, a vector or an array. A tuple's dtype is that of `np.array`."""
    b = context.b
    if isinstance(item, tuple):
        return tensors.operand(b, tuple(Number(numbers.value_of(b, x)) for x in item))
    return list_items.rows_of(context, item) if isinstance(item, GrowingList) else item


def allocate(context: Context, rows: GrowingList, block: Block) -> None:
    """Moves the items to a new array, whose extents may not depend on `block`."""
    b = context.b
    assert rows.dtype
    extents = rebinding.hoisted_extents(b, rows.extents or [], [block])
    if extents is None:
        if rows.loop:
            rebinding.request_unrolling(context, rows.loop)
        raise Unsupported(f"the items of `{rows.name}` may differ in shape", PREALLOCATE)
    old = rows.array and list_items.rows_of(context, rows)
    if rows.capacity:
        array = context.view(b.alloc(rows.dtype, [rows.capacity, *extents]), rows.name)
    else:
        array = _tape(context, rows.name, rows.dtype, extents)
    rows.array, rows.extents, array.memory.holds_a_list = array, extents, True
    _reserve(context, rows, numbers.value_of(b, rows.count.read()))
    if old:
        copy = functools.partial(rebinding.copy_element, b, array, old)
        whole_arrays.for_each_index(context, access.dims(b, old), copy)
    for k, item in enumerate(() if old else rows.first):
        _store_row(context, rows, array, const(k), item)


def set_capacity(context: Context, rows: GrowingList, capacity: Value | None) -> None:
    rows.capacity = capacity
    if rows.array:
        allocate(context, rows, Block(()))


def _tape(context: Context, name: str, dtype: DType, extents: list[Value]) -> View:
    """Returns rows of these extents, one after another on a tape. Their number is left at 0."""
    if dtype.is_complex:
        raise Unsupported(f"the list `{name}` of complex numbers has no known length", PREALLOCATE)
    b, axes, step = context.b, list[Axis](), ONE
    for n in reversed([ZERO, *extents]):
        axes.insert(0, Axis(n, 0, step))
        step = b("mul", step, n)
    tape = context.view(b.emit("tape", (), [ArrayType(dtype, (None,))]).result, name)
    return views.with_axes(b, tape, axes)


def _reserve(context: Context, rows: GrowingList, count: Value) -> None:
    b, array = context.b, rows.array
    assert array
    if rows.capacity is None:
        b.emit("reserve", (array.array, b("mul", count, views.window_of(b, array).axes[0].step)))
    else:
        message = f"the list `{rows.name}` has no more room; {PREALLOCATE}"
        numbers.check(b, b("le", count, rows.capacity), IndexError, message)


def append(context: Context, rows: GrowingList, item: Any) -> None:
    b, position = context.b, numbers.value_of(context.b, rows.count.read())
    count = b("add", position, 1)
    if rows.capacity and b.loop_depth == rows.loop_depth and not rows.loop:
        if rows.spare <= 0 and rows.block is b.open_block:
            set_capacity(context, rows, b("add", rows.capacity, _SPARE_ROWS))
            rows.spare = _SPARE_ROWS
        rows.spare -= 1
    note_item(context, rows, item)
    rows.appenders.add(context.frame.node)
    if rows.array and not rows.needs_array:
        _reserve(context, rows, count)
        _store_row(context, rows, rows.array, position, item)
    context.write(rows.count, number(count, weak=True))


def _store_row(
    context: Context, rows: GrowingList, array: View, position: Value, item: Any
) -> None:
    """Copies an item. In Python the list holds the item itself, so that may not change later."""
    b, row = context.b, access.at(context.b, array, [position])
    if isinstance(item, LocalList | GrowingList):
        item.frozen = list_items.AN_ITEM
    elif isinstance(item, View):
        for other in rebinding.shared_by(item) - {array.memory}:
            array.memory.may_stand_for(other)
    elif isinstance(item, Tensor):
        variables = tuple(c.value for frame in context.frames for c in frame.variables.values())
        rows.holds_a_variable |= any(
            item.roots.keys() & x.roots.keys() for x in mutables(variables)
        )
        freeze((item, *item.roots), f"has been appended to `{rows.name}`", "append a `.copy()`")
    source = whole_arrays.as_array(context, _as_row(context, item))
    _require_shape(context, rows.name, access.dims(b, row), access.dims(b, source))
    copy = functools.partial(rebinding.copy_element, b, row, source)
    whole_arrays.for_each_index(context, access.dims(b, row), copy)


def _require_shape(
    context: Context, name: str, own: Sequence[Value], given: Sequence[Value]
) -> None:
    first, second = (access.shape_template(k, len(own)) for k in (0, len(own)))
    message = f"the items of `{name}` must have one shape, but have {first} and {second}"
    for n, m in zip(own, given, strict=True):
        numbers.check(context.b, context.b("eq", n, m), ValueError, message, *own, *given)
