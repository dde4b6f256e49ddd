"""Which elements of arrays, named at one point of a program, may be the same."""

from collections.abc import Container
from typing import Generic, TypeVar

from undertow.ir.nodes import Const, Value

Element = tuple[Value, tuple[Value, ...]]  # an array and an index
Item = TypeVar("Item")


def may_alias(first: Element, second: Element) -> bool:
    if first[0] is not second[0]:
        return False
    pairs = zip(map(_base_and_offset, first[1]), map(_base_and_offset, second[1]), strict=True)
    return not any(i[0] is j[0] and i[1] != j[1] for i, j in pairs)


def _base_and_offset(index: Value) -> tuple[Value | None, int]:
    if isinstance(index, Const):
        return None, index.value
    if index.op and index.op.code == "add" and isinstance(index.op.args[1], Const):
        return index.op.args[0], index.op.args[1].value
    return index, 0


def _bases(element: Element) -> tuple[Value | None, ...]:
    return tuple([_base_and_offset(index)[0] for index in element[1]])


class ElementMap(Generic[Item]):
    """A dict by element, which finds the keys that may alias one without comparing all of them.

    It groups the elements of each array by the bases of their indices. Those of one group differ by
    constants, so they never alias one another.
    """

    def __init__(self) -> None:
        self._groups: dict[Value, dict[tuple[Value | None, ...], dict[Element, Item]]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def get(self, element: Element) -> Item | None:
        groups = self._groups.get(element[0])
        return groups.get(_bases(element), {}).get(element) if groups else None

    def __setitem__(self, element: Element, item: Item) -> None:
        self._groups.setdefault(element[0], {}).setdefault(_bases(element), {})[element] = item

    def __delitem__(self, element: Element) -> None:
        groups, bases = self._groups[element[0]], _bases(element)
        del groups[bases][element]
        if not groups[bases]:
            del groups[bases]

    def aliases(self, element: Element) -> list[tuple[Element, Item]]:
        """Returns the entries whose keys may be `element`."""
        own, found = _bases(element), []
        for bases, group in self._groups.get(element[0], {}).items():
            if bases != own:
                found += [entry for entry in group.items() if may_alias(entry[0], element)]
            elif element in group:
                found.append((element, group[element]))
        return found

    def without(self, arrays: Container[Value] = ()) -> "ElementMap[Item]":
        """Returns a copy that lacks the elements of these arrays."""
        copy = ElementMap[Item]()
        for array, groups in self._groups.items():
            if array not in arrays:
                copy._groups[array] = {bases: dict(group) for bases, group in groups.items()}
        return copy
