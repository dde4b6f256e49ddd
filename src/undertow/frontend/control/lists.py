"""Local lists that grow by `append`.

Where the number of appends is known when tracing, the variable just gets a longer list. Before a
`for` loop that appends, the list becomes the rows of a scratch array with room for every iteration.
"""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from undertow.frontend.arrays import access, tensors, whole_arrays
from undertow.frontend.control import rebinding
from undertow.frontend.control.retracing import traces
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Cell,
    Dict,
    GrowingList,
    Kind,
    List,
    LocalList,
    Scalar,
    Struct,
    Tensor,
    View,
    describe,
    freeze,
    kind_of,
    mutables,
    number,
)
from undertow.ir.nodes import Block, Value, const

_PREALLOCATE = "make an array of the greatest size, and assign its rows"


def appended_name(node: ast.AST) -> str | None:
    """Returns `name` if the node is `name.append(item)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), "append"), [_], []):
            return name
    return None


def append(context: Context, name: str, item: Any) -> None:
    cell = context.frame.find(name)
    items = cell and cell.read()
    if isinstance(items, GrowingList):
        _append_row(context, items, item)
    else:
        assert cell and isinstance(items, List)
        _replace_list(context, cell, LocalList((*items, item)))


def _replace_list(context: Context, cell: Cell, new: LocalList | GrowingList) -> None:
    """Gives `new` to every variable that holds the list in `cell`."""
    old = cell.value
    cells = {cell: None} | {c: None for f in context.frames for c in f.variables.values()}
    if not isinstance(old, LocalList) or any(old is x for c in cells for x in inside(c.value)):
        raise Unsupported(
            f"a list cannot be changed in a kernel, unless it is made there and only variables "
            f"hold it, which is not known of `{cell.name}`",
            _PREALLOCATE,
        )
    for holder in [c for c in cells if c.value is old]:
        context.write(holder, new)


def inside(value: Any) -> Iterator[Any]:
    """Yields all that a container holds, at any depth."""
    if isinstance(value, Struct):
        value = tuple(cell.value for cell in value.cells)
    elif isinstance(value, Dict):
        value = tuple(value.entries.values())
    for part in value if isinstance(value, tuple) else ():
        yield part
        yield from inside(part)


def refuse_appends_to_sequence(context: Context, node: ast.For) -> None:
    """Refuses a loop that appends to what it runs over, since its length is read only once."""
    given = node.iter.args if isinstance(node.iter, ast.Call) else [node.iter]
    sequences = [context.frame.find(x.id) for x in given if isinstance(x, ast.Name)]
    held = [cell.value for cell in sequences if cell and isinstance(cell.value, List | GrowingList)]
    for part in ast.walk(node) if held else ():
        cell = context.frame.find(appended_name(part) or "")
        if cell and any(cell.value is x for x in held):
            raise Unsupported(
                f"this loop appends to `{cell.name}`, which it runs over", _PREALLOCATE
            )


def trace_appending(
    context: Context, node: ast.For, count: Value, trace: Callable[[], None]
) -> None:
    """Calls `trace`, which traces a loop, once the lists that it appends to have room."""
    b = context.b
    names = [name for part in ast.walk(node) if (name := appended_name(part))]
    cells = [cell for name in names if (cell := context.frame.find(name))]
    lists = list[GrowingList]()
    for cell in [cell for cell in cells if isinstance(cell.value, List)]:
        if isinstance(first := cell.value, List):
            _replace_list(context, cell, GrowingList(cell.name, first, Cell(len(first))))
            lists.append(cell.value)
    capacities = []
    for rows in lists:
        sites = sum(cell.value is rows for cell in cells)
        spare = sum(appended_name(x) == rows.name for x in ast.walk(context.frame.node))
        capacities.append(b("add", b("mul", b("max", count, 0), sites), len(rows.first) + spare))
        for item in rows.first:
            _note_item(context, rows, item)
    # The dtype and shape of the rows are found by tracing the loop and discarding the result.
    block, mutations = Block(()), context.mutations
    for _ in traces(b.loc) if lists else ():
        for rows, capacity in zip(lists, capacities, strict=True):
            _allocate(context, rows, capacity, block)
        with b.block() as block, context.region():
            trace()
        if not any(rows.needs_array for rows in lists):
            break
    if context.mutations > mutations and (held := [x.name for x in lists if x.holds_a_variable]):
        raise Unsupported(
            f"this loop changes a vector in place, and appends one in use to `{held[0]}`",
            "append a `.copy()`",
        )
    trace()


def _note_item(context: Context, rows: GrowingList, item: Any) -> None:
    """Widens the type of the rows to suit `item`."""
    if not isinstance(item, Scalar | Tensor | View):
        raise mistyped(
            f"a list that grows in a loop holds numbers or arrays, not {describe(item)}",
            "use one list for each part",
        )
    if isinstance(item, View):
        dtype, extents = item.dtype, access.dims(context.b, item)
    else:
        dtype = kind_of(tensors.items_of(item)[0]).dtype
        extents = [const(n) for n in tensors.shape_of(item)]
    rows.extents = extents if rows.extents is None else rows.extents
    if len(extents) != len(rows.extents):
        raise mistyped(f"the items of `{rows.name}` differ in rank", "use one list for each shape")
    rows.dtype = numbers.promote((Kind(rows.dtype or dtype), Kind(dtype))).dtype


def _allocate(context: Context, rows: GrowingList, capacity: Value, block: Block) -> None:
    if not (rows.needs_array and rows.dtype):
        return
    extents = rebinding.hoisted_extents(context.b, rows.extents or [], [block])
    if extents is None:
        raise Unsupported(f"the items of `{rows.name}` may differ in shape", _PREALLOCATE)
    rows.extents = extents
    rows.array = context.view(context.b.alloc(rows.dtype, [capacity, *extents]), rows.name)
    rows.array.memory.holds_a_list = True
    for k, item in enumerate(rows.first):
        _store_row(context, rows, rows.array, const(k), item)


def _append_row(context: Context, rows: GrowingList, item: Any) -> None:
    b, position = context.b, numbers.value_of(context.b, rows.count.read())
    _note_item(context, rows, item)
    if rows.array and rows.array.dtype is rows.dtype:
        message = (
            f"`{rows.name}` has no more room: a list may grow by one item for each `append` in "
            f"each iteration of the first `for` loop that appends to it; {_PREALLOCATE}"
        )
        numbers.check(b, b("lt", position, b.dim(rows.array.array, 0)), IndexError, message)
        _store_row(context, rows, rows.array, position, item)
    context.write(rows.count, number(b("add", position, 1), weak=True))


def _store_row(
    context: Context, rows: GrowingList, array: View, position: Value, item: Any
) -> None:
    """Copies an item. In Python the list holds the item itself, so that may not change later."""
    b, row = context.b, access.at(context.b, array, [position])
    if isinstance(item, View):
        for other in rebinding.shared_by(item) - {array.memory}:
            array.memory.may_stand_for(other)
    elif isinstance(item, Tensor):
        variables = tuple(c.value for frame in context.frames for c in frame.variables.values())
        rows.holds_a_variable |= any(
            item.roots.keys() & x.roots.keys() for x in mutables(variables)
        )
        freeze((item, *item.roots), f"has been appended to `{rows.name}`", "append a `.copy()`")
    source = whole_arrays.as_array(context, item)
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
