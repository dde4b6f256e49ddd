"""What serial and parallel loops share: a body is traced again until its variables are known."""

import ast
import itertools
from collections.abc import Hashable, Iterator

from undertow.errors import InternalError, Location
from undertow.frontend.definitions.source import LOOP_BODY, facts, repeated_reads
from undertow.frontend.values.context import Changes, Frame, Region
from undertow.frontend.values.traced import (
    Cell,
    GrowingList,
    Tensor,
    View,
    mutables,
)

_MOST_TRACES = 200


def scopes(frame: Frame, node: ast.For | ast.While) -> Iterator[tuple[Frame, ast.For | ast.While]]:
    """Yields a loop with its frame, and then each loop whose body it runs by yielding."""
    yield frame, node
    if frame.consumer and LOOP_BODY in facts(node).reads:
        yield from scopes(*frame.consumer)


def changed_cells(frame: Frame, node: ast.For | ast.While) -> Iterator[Cell]:
    """Yields the cells that the loop writes, as far as its syntax shows."""
    for owner, loop in scopes(frame, node):
        inside = facts(loop)
        for name in dict.fromkeys((*inside.bound, *inside.updated, *inside.changed)):
            cell = owner.variables.get(name)
            if cell is None:
                continue
            if name in inside.bound:
                yield cell
            elif isinstance(cell.value, Tensor):
                yield cell.value.cells[0]
            elif name in inside.updated and not isinstance(cell.value, View | GrowingList):
                yield cell


def reachable_cells(frame: Frame, node: ast.For | ast.While) -> dict[Hashable, Cell]:
    """Returns the cells that a loop can reach, under keys that are the same in every trace."""
    found: dict[Hashable, Cell] = {}
    for level, (owner, _) in enumerate(scopes(frame, node)):
        for name, variable in owner.variables.items():
            inner = (cell for part in mutables(variable.value) for cell in part.cells)
            found.update(((level, name, k), cell) for k, cell in enumerate((variable, *inner)))
    return found


def is_read_outside(frame: Frame, node: ast.For | ast.While, name: str) -> bool:
    return facts(frame.node).reads[name] > repeated_reads(node)[name]


def outer_changes(region: Region, start: int, frame: Frame) -> Changes:
    """Returns what a loop's body changed among the cells that are older than the loop."""
    return {
        cell: value
        for cell, value in region.changes.items()
        if cell.created < start and cell is not frame.running
    }


def traces(at: Location | None) -> Iterator[None]:
    """Yields once for each trace of a loop's body, and raises if the traces never end.

    Each trace but the last widens a type or finds a variable, so few are needed.
    """
    yield from itertools.repeat(None, _MOST_TRACES)
    raise InternalError("the types of this loop's variables did not settle", at)
