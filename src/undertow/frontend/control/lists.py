"""Local lists that change, by a method or by assignment to an item.

Where the changes are known when tracing, the variable just gets a new list. Any other list is a
`GrowingList`: see `list_loops.py` and `list_storage.py`.
"""

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, list_items, slices, whole_arrays
from undertow.frontend.control import list_storage, rebinding
from undertow.frontend.control.sequences import Items, length, unpack
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    MOST_ITEMS,
    Cell,
    Dict,
    GrowingList,
    List,
    LocalList,
    Number,
    Scalar,
    Struct,
    kind_of,
    known,
    number,
)

METHODS = ("extend", "insert", "pop", "reverse")
_IN_A_LOOP = "is what this loop runs over"


def appended_name(node: ast.AST) -> str | None:
    """Returns `name` if the node is `name.append(item)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), "append"), [_], []):
            return name
    return None


def appended_names(node: ast.AST) -> list[str]:
    """Returns `name` once for each item that the node's syntax adds to that list."""
    match node:
        case ast.Call(
            ast.Attribute(ast.Name(name), "extend"), [ast.List(items) | ast.Tuple(items)]
        ) | ast.AugAssign(ast.Name(name), ast.Add(), ast.List(items)):
            return [name] * len(items)
    return [single] if (single := appended_name(node)) else []


def append(context: Context, name: str, item: Any) -> None:
    cell = context.frame.find(name)
    items = cell and cell.read()
    if isinstance(items, GrowingList):
        _refuse_if_frozen(items, name)
        list_storage.append(context, items, item)
    else:
        assert cell and isinstance(items, List)
        replace_list(context, cell, LocalList((*items, item)))


def change(context: Context, cell: Cell, method: str, *args: Any) -> Any:
    """Traces one of `METHODS` on the list in the variable `cell`."""
    if isinstance(cell.value, GrowingList):
        if method == "reverse" and not args and cell.value.block is context.b.open_block:
            return _reverse(context, cell.name, cell.value)
        if method != "extend" or len(args) != 1:
            raise change_refusal()
        for item in unpack(context, args[0]):
            append(context, cell.name, item)
        return None
    items = list(cell.value)
    if method == "extend":
        args = tuple(unpack(context, x) for x in args)
    elif args and (position := known(args[0])) is not None:
        args = (position, *args[1:])
    try:
        result = getattr(items, method)(*args)
    except (TypeError, IndexError):
        raise change_refusal() from None
    replace_list(context, cell, LocalList(items))
    return result


def _reverse(context: Context, name: str, items: GrowingList) -> None:
    _refuse_if_frozen(items, name)
    rows = list_items.rows_of(context, items)
    items.array = whole_arrays.copy(
        context, slices.subscript(context, rows, [slice(None, None, -1)])
    )
    items.array.memory.holds_a_list = True
    for other in rows.memory.partners:
        items.array.memory.may_stand_for(other)
    items.capacity, items.spare = access.dims(context.b, rows)[0], 0


def assign(context: Context, cell: Cell, key: Any, item: Any) -> None:
    """Traces `name[key] = item`, for the list in the variable `cell`."""
    items, position = cell.value, known(key)
    if (
        isinstance(items, List)
        and isinstance(position, int)
        and -len(items) <= position < len(items)
    ):
        position %= len(items)
        return replace_list(
            context, cell, LocalList((*items[:position], item, *items[position:][1:]))
        )
    holds_numbers = isinstance(items, GrowingList) and items.capacity and not items.extents
    if not (holds_numbers and isinstance(key, Scalar) and isinstance(item, Scalar)):
        raise change_refusal()
    if items.frozen is not _IN_A_LOOP:  # That loop reads each item when it gets there.
        _refuse_if_frozen(items, cell.name)
    list_storage.note_item(context, items, item)
    if not items.needs_array:
        place = access.index(context, list_items.rows_of(context, items), [key])
        rebinding.copy_element(context.b, place, whole_arrays.as_array(context, item), ())


def change_refusal() -> Unsupported:
    return Unsupported(
        "a list cannot be changed like this in a kernel",
        "a list that is made there and held in a variable has `name.append(item)` and "
        "`name[k] = number`; otherwise make an array with `np.zeros`, and keep a count of its rows",
    )


def repeated(context: Context, item: Scalar, count: Scalar) -> GrowingList:
    """Returns `[item] * count`, for a count that is not a small constant."""
    b = context.b
    size = number(b("max", numbers.as_index(b, count, "the length of a list"), 0), weak=True)
    return list_items.of_rows(b, context.call(np.full, (size, item), {}), kind_of(item))


def arrays_for_sequences(context: Context, values: Sequence[Any]) -> list[Any]:
    """Returns `values` with an array for each range or list of run-time length, as NumPy would."""

    def convert(x: Any) -> Any:
        if isinstance(x, Items) and x.is_range:
            if 0 < (known(x.count) or 0) <= MOST_ITEMS:  # It may list axes, which must be constant.
                return List(unpack(context, x))
            count = numbers.value_of(context.b, length(context, x))
            return whole_arrays.generate(context, [count], lambda k: x.item(Number(k[0], True)))
        if isinstance(x, tuple) and any(isinstance(part, GrowingList) for part in inside(x)):
            return getattr(type(x), "_make", tuple)(map(convert, x))
        return list_items.as_array(context, x) if isinstance(x, GrowingList) else x

    return [convert(x) for x in values]


def replace_list(context: Context, cell: Cell, new: LocalList | GrowingList) -> None:
    """Gives `new` to every variable that holds the list in `cell`."""
    old = cell.value
    cells = {cell: None} | {c: None for f in context.frames for c in f.variables.values()}
    if not isinstance(old, LocalList) or any(old is x for c in cells for x in inside(c.value)):
        raise Unsupported(
            f"a list cannot be changed in a kernel, unless it is made there and only variables "
            f"hold it, which is not known of `{cell.name}`",
            list_storage.PREALLOCATE,
        )
    _refuse_if_frozen(old, cell.name)
    old.was_changed = True
    for holder in [c for c in cells if c.value is old]:
        context.write(holder, new)


def _refuse_if_frozen(items: LocalList | GrowingList, name: str) -> None:
    if items.frozen:
        raise Unsupported(
            f"cannot change `{name}`: it {items.frozen}",
            f"use `{name}.copy()` there, or a scratch array",
        )


@contextmanager
def frozen_during_loop(sequence: Items) -> Iterator[None]:
    """Refuses the changes to a list that a loop over it would miss."""
    lists = [x for x in sequence.lists if not x.frozen]
    for each in lists:
        each.frozen = _IN_A_LOOP
    yield
    for each in lists:
        each.frozen = None if each.frozen is _IN_A_LOOP else each.frozen


def inside(value: Any) -> Iterator[Any]:
    """Yields all that a container holds, at any depth."""
    if isinstance(value, Struct):
        value = tuple(cell.value for cell in value.cells)
    elif isinstance(value, Dict):
        value = tuple(value.entries.values())
    for part in value if isinstance(value, tuple) else ():
        yield part
        yield from inside(part)
