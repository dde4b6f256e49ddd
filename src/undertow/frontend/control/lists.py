"""Local lists that change, by `append` or by assignment to an item.

Where the changes are known when tracing, the variable just gets a new list. Before a loop that
changes it, the list becomes the rows of a scratch array. That has room for every iteration if their
number is known, and is otherwise a tape, which grows.
"""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, tensors, views, whole_arrays
from undertow.frontend.control import rebinding
from undertow.frontend.control.retracing import traces
from undertow.frontend.control.sequences import Items, length, rows_of, unpack
from undertow.frontend.definitions.source import facts, jumps
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    MOST_ITEMS,
    Cell,
    Dict,
    GrowingList,
    Kind,
    List,
    LocalList,
    Number,
    Scalar,
    Struct,
    Tensor,
    View,
    describe,
    freeze,
    kind_of,
    known,
    mutables,
    number,
)
from undertow.frontend.values.windows import Axis
from undertow.ir.nodes import ONE, ZERO, Block, Value, const
from undertow.ir.types import ArrayType, DType

Loop = ast.For | ast.While

METHODS = ("extend", "insert", "pop", "reverse")
_PREALLOCATE = "make an array of the greatest size, and assign its rows"


def appended_name(node: ast.AST) -> str | None:
    """Returns `name` if the node is `name.append(item)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), "append"), [_], []):
            return name
    return None


def _assigned_name(node: ast.AST) -> str | None:
    """Returns `name` if the node is the target `name[key]`."""
    match node:
        case ast.Subscript(ast.Name(name), _, ast.Store()):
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


def change(context: Context, cell: Cell, method: str, *args: Any) -> Any:
    """Traces one of `METHODS` on the list in the variable `cell`, whose length is constant."""
    items = list(cell.value)
    if method == "extend":
        args = tuple(unpack(context, x) for x in args)
    elif args and (position := known(args[0])) is not None:
        args = (position, *args[1:])
    try:
        result = getattr(items, method)(*args)
    except (TypeError, IndexError):
        raise change_refusal() from None
    _replace_list(context, cell, LocalList(items))
    return result


def assign(context: Context, cell: Cell, key: Any, item: Any) -> None:
    """Traces `name[key] = item`, for the list in the variable `cell`."""
    items, position = cell.value, known(key)
    if (
        isinstance(items, List)
        and isinstance(position, int)
        and -len(items) <= position < len(items)
    ):
        position %= len(items)
        return _replace_list(
            context, cell, LocalList((*items[:position], item, *items[position:][1:]))
        )
    holds_numbers = isinstance(items, GrowingList) and items.capacity and not items.extents
    if not (holds_numbers and isinstance(key, Scalar) and isinstance(item, Scalar)):
        raise change_refusal()
    _note_item(context, items, item)
    if not items.needs_array:
        place = access.index(context, rows_of(context.b, items), [key])
        rebinding.copy_element(context.b, place, whole_arrays.as_array(context, item), ())


def change_refusal() -> Unsupported:
    return Unsupported(
        "a list cannot be changed like this in a kernel",
        "a list that is made there has `name.append(item)`, and `name[k] = number`; otherwise use "
        "a `ut.vec` or a scratch array from `ut.zeros`, or make a new list with `+`",
    )


def repeated(context: Context, item: Scalar, count: Scalar) -> GrowingList:
    """Returns `[item] * count`, for a count that is not a small constant."""
    size = numbers.binary(
        context.b,
        "max",
        number(numbers.as_index(context.b, count, "the length of a list"), True),
        0,
    )
    return of_rows(context, context.call(np.full, (size, item), {}))


def of_rows(context: Context, array: View) -> GrowingList:
    """Returns the list of the rows of a new array."""
    count, *extents = access.dims(context.b, array)
    rows = GrowingList("", List(), Cell(number(count, weak=True)), context.b.open_block, count)
    rows.dtype, rows.extents, rows.array = array.dtype, extents, array
    array.memory.holds_a_list = True
    return rows


def as_array(context: Context, rows: GrowingList) -> View:
    """Returns a new array whose rows are the items."""
    return whole_arrays.copy(context, rows_of(context.b, rows))


def arrays_for_sequences(context: Context, values: Sequence[Any]) -> list[Any]:
    """Returns `values` with an array for each range or list of run-time length, as NumPy would."""

    def convert(x: Any) -> Any:
        if isinstance(x, Items) and x.is_range:
            if 0 < (known(x.count) or 0) <= MOST_ITEMS:  # It may list axes, which must be constant.
                return List(unpack(context, x))
            count = numbers.value_of(context.b, length(context, x))
            return whole_arrays.generate(context, [count], lambda k: x.item(Number(k[0], True)))
        return as_array(context, x) if isinstance(x, GrowingList) else x

    return [convert(x) for x in values]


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


def refuse_changes_to_sequence(context: Context, node: ast.For) -> None:
    """Refuses a loop that changes a list which it runs over, unless it would see the change."""
    given = node.iter.args if isinstance(node.iter, ast.Call) else [node.iter]
    sequences = [context.frame.find(x.id) for x in given if isinstance(x, ast.Name)]
    held = [cell.value for cell in sequences if cell and isinstance(cell.value, List | GrowingList)]
    for part in ast.walk(node) if held else ():
        method_of = getattr(part, "value", None) if getattr(part, "attr", "") in METHODS else None
        name = appended_name(part) or _assigned_name(part) or getattr(method_of, "id", "")
        cell = context.frame.find(name)
        if cell and any(cell.value is x for x in held):
            if appended_name(part) or isinstance(cell.value, List):
                verb = "appends to" if appended_name(part) else "changes"
                raise Unsupported(
                    f"this loop {verb} `{cell.name}`, which it runs over", _PREALLOCATE
                )


@functools.lru_cache(maxsize=4096)
def _changes(node: ast.AST) -> tuple[list[str], list[str]]:
    """Returns the name of each `name.append(item)` within a node, and of each `name[key] = ...`."""
    parts = list(ast.walk(node))
    return [*filter(None, map(appended_name, parts))], [*filter(None, map(_assigned_name, parts))]


def trace_changing(
    context: Context, node: Loop, count: Value | None, trace: Callable[[], None]
) -> None:
    """Calls `trace`, which traces a loop, once the lists that it changes have arrays.

    `count` is the number of its iterations, if that is known beforehand.
    """
    b, lists = context.b, dict[GrowingList, str]()
    appended, assigned = _changes(node)
    for name in appended + assigned:
        if (cell := context.frame.find(name)) is None or name in facts(node).bound:
            continue
        first = cell.value
        is_numbers = isinstance(first, LocalList) and all(isinstance(x, Scalar) for x in first)
        if isinstance(first, List) and (name in appended or is_numbers):
            capacity = _capacity(context, node, name, count, len(first))
            rows = GrowingList(name, first, Cell(len(first)), b.open_block, capacity)
            _replace_list(context, cell, rows)
        if isinstance(cell.value, GrowingList) and cell.value.block is b.open_block:
            lists[cell.value] = name
    before = [rows.count.value for rows in lists]
    if lists:
        _find_item_types(context, list(lists), trace)
    trace()
    for (rows, name), start in zip(lists.items(), before, strict=True):
        if count and (each := _appends_in_every_iteration(context, node, rows, name)) is not None:
            total = b("add", numbers.value_of(b, start), b("mul", b("max", count, 0), each))
            context.write(rows.count, number(total, weak=True))  # The host can work this out.


def _capacity(
    context: Context, node: Loop, name: str, count: Value | None, first: int
) -> Value | None:
    """Returns the most items that a list can come to have, or None if it needs a tape."""
    b, root = context.b, context.frame.node
    sites, spare = (_changes(each)[0].count(name) for each in (node, root))
    others = (x for x in facts(root).loops if x is not node and node not in facts(x).loops)
    is_bounded = (count or not sites) and not any(name in _changes(x)[0] for x in others)
    if not is_bounded:
        return None
    return b("add", b("mul", b("max", count or ZERO, 0), sites), first + spare)


def _appends_in_every_iteration(
    context: Context, node: Loop, rows: GrowingList, name: str
) -> int | None:
    """Returns how many items each iteration appends, or None if the syntax does not show that."""
    plain = sum(appended_name(getattr(x, "value", x)) == name for x in node.body)
    holders = (c for c in context.frame.variables.values() if c.value is rows)
    reads = sum(facts(node).reads[cell.name] for cell in holders)
    has_exits = any(jumps(node.body)) or facts(node).returns
    return (
        plain
        if plain == reads and not has_exits and rows.appenders <= {context.frame.node}
        else None
    )


def _find_item_types(context: Context, lists: list[GrowingList], trace: Callable[[], None]) -> None:
    """Traces a loop and discards the result, until each list has an array that suits its items."""
    b, block, mutations = context.b, Block(()), context.mutations
    for rows in lists:
        rows.is_on_trial = True
        for item in rows.first if rows.array is None else ():
            _note_item(context, rows, _as_item(context, item))
    for _ in traces(b.loc):
        for rows in lists:
            _allocate(context, rows, block)
        with b.block() as block, context.region():
            trace()
        if not any(rows.needs_array for rows in lists):
            break
    for rows in lists:
        rows.is_on_trial = False
    if context.mutations > mutations and (held := [x.name for x in lists if x.holds_a_variable]):
        raise Unsupported(
            f"this loop changes a vector in place, and appends one in use to `{held[0]}`",
            "append a `.copy()`",
        )


def _as_item(context: Context, item: Any) -> Any:
    """A tuple or a list of numbers is kept as a row."""
    is_row = isinstance(item, tuple) and item and not hasattr(item, "_fields")
    if is_row and all(isinstance(x, Scalar) for x in item):
        return tensors.operand(context.b, item)
    return as_array(context, item) if isinstance(item, GrowingList) else item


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
    if rows.needs_array and not rows.is_on_trial:
        if rows.block is not context.b.open_block:
            raise mistyped(
                f"the items of `{rows.name}` cannot become {rows.dtype} inside a branch",
                "give its first items that type",
            )
        _allocate(context, rows, Block(()))


def _allocate(context: Context, rows: GrowingList, block: Block) -> None:
    """Moves the items to a new array, if they have none of their dtype."""
    b = context.b
    if not (rows.needs_array and rows.dtype):
        return
    extents = rebinding.hoisted_extents(b, rows.extents or [], [block])
    if extents is None:
        raise Unsupported(f"the items of `{rows.name}` may differ in shape", _PREALLOCATE)
    old = rows.array and rows_of(b, rows)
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
        _store_row(context, rows, array, const(k), _as_item(context, item))


def _tape(context: Context, name: str, dtype: DType, extents: list[Value]) -> View:
    """Returns rows of these extents, one after another on a tape. Their number is left at 0."""
    if dtype.is_complex:
        raise Unsupported(f"the list `{name}` of complex numbers has no known length", _PREALLOCATE)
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
        message = f"the list `{rows.name}` has no more room; {_PREALLOCATE}"
        numbers.check(b, b("le", count, rows.capacity), IndexError, message)


def _append_row(context: Context, rows: GrowingList, item: Any) -> None:
    b, position = context.b, numbers.value_of(context.b, rows.count.read())
    item, count = _as_item(context, item), b("add", position, 1)
    _note_item(context, rows, item)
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
