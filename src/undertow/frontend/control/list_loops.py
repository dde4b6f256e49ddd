"""Loops that change a local list, which is first moved into an array.

That has room for every iteration if their number is known. The loop is traced on trial until the
type of the items has settled.
"""

import ast
import functools
from collections.abc import Callable

from undertow.frontend.control import list_storage
from undertow.frontend.control.lists import appended_name, appended_names, replace_list
from undertow.frontend.control.retracing import traces
from undertow.frontend.definitions.source import facts, jumps
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Cell, GrowingList, List, LocalList, Scalar, number
from undertow.ir.nodes import ZERO, Block, Value, const

Loop = ast.For | ast.While


def _assigned_name(node: ast.AST) -> str | None:
    """Returns `name` if the node is the target `name[key]`."""
    match node:
        case ast.Subscript(ast.Name(name), _, ast.Store()):
            return name
    return None


@functools.lru_cache(maxsize=4096)
def _changes(node: ast.AST) -> tuple[list[str], list[str]]:
    """Returns the name of each `name.append(item)` within a node, and of each `name[key] = ...`."""
    parts = list(ast.walk(node))
    return [name for part in parts for name in appended_names(part)], [
        *filter(None, map(_assigned_name, parts))
    ]


def trace_changing(
    context: Context, node: Loop, count: Value | None, trace: Callable[[], None]
) -> None:
    """Calls `trace`, which traces a loop, once the lists that it changes have arrays.

    `count` is the number of its iterations, if that is known beforehand.
    """
    b, lists = context.b, dict[GrowingList, str]()
    appended, assigned = _changes(node)
    for name in dict.fromkeys(appended + assigned):
        if (cell := context.frame.find(name)) is None or name in facts(node).bound:
            continue
        first = cell.value
        is_numbers = isinstance(first, LocalList) and all(isinstance(x, Scalar) for x in first)
        if isinstance(first, List) and (name in appended or is_numbers):
            n = len(first)
            grown = GrowingList(name, first, Cell(n), b.open_block, b.loop_depth, const(n))
            replace_list(context, cell, grown)
        rows = cell.value
        if isinstance(rows, GrowingList) and rows.block is b.open_block:
            if rows.capacity and (name in appended or rows is not first):
                _make_room(context, node, name, count, rows)
            lists[rows] = name
    before = [rows.count.value for rows in lists]
    if lists:
        _find_item_types(context, node, list(lists), trace)
    trace()
    for (rows, name), start in zip(lists.items(), before, strict=True):
        if count and (each := _appends_in_every_iteration(context, node, rows, name)) is not None:
            total = b("add", numbers.value_of(b, start), b("mul", b("max", count, 0), each))
            context.write(rows.count, number(total, weak=True))  # The host can work this out.


def _make_room(
    context: Context, node: Loop, name: str, count: Value | None, rows: GrowingList
) -> None:
    """Raises a list's capacity by all that may be appended. If that is unknown, it gets a tape."""
    b, root = context.b, context.frame.node
    sites, spare = (_changes(each)[0].count(name) for each in (node, root))
    others = (x for x in facts(root).loops if x is not node and node not in facts(x).loops)
    if (sites and not count) or any(name in _changes(x)[0] for x in others):
        return list_storage.set_capacity(context, rows, None)
    added = b("add", b("mul", b("max", count or ZERO, 0), sites), spare)
    list_storage.set_capacity(context, rows, b("add", rows.capacity or ZERO, added))
    rows.spare = spare


def _appends_in_every_iteration(
    context: Context, node: Loop, rows: GrowingList, name: str
) -> int | None:
    """Returns how many items each iteration appends, or None if the syntax does not show that."""
    plain = sum(appended_name(getattr(x, "value", x)) == name for x in node.body)
    uses = ((context.frame.find(each), n) for each, n in facts(node).reads.items())
    reads = sum(n for cell, n in uses if cell and cell.value is rows)
    has_exits = any(jumps(node.body)) or facts(node).returns
    return (
        plain
        if plain == reads and not has_exits and rows.appenders <= {context.frame.node}
        else None
    )


def _find_item_types(
    context: Context, node: Loop, lists: list[GrowingList], trace: Callable[[], None]
) -> None:
    """Traces a loop and discards the result, until each list has an array that suits its items."""
    b, block, mutations = context.b, Block(()), context.mutations
    for rows in lists:
        rows.loop = node
        for item in rows.first if rows.array is None else ():
            list_storage.note_item(context, rows, item)
    for _ in traces(b.loc):
        forms = [rows.form for rows in lists]
        for rows in lists:
            if rows.needs_array:
                list_storage.allocate(context, rows, block)
        with b.block() as block, context.region():
            trace()
        if forms == [rows.form for rows in lists] and not any(x.needs_array for x in lists):
            break
    for rows in lists:
        rows.loop = None
    if context.mutations > mutations and (held := [x.name for x in lists if x.holds_a_variable]):
        raise Unsupported(
            f"this loop changes a vector in place, and appends one in use to `{held[0]}`",
            "append a `.copy()`",
        )
