"""Nested containers with some of their leaves taken out, to be filled with others later."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from undertow.transforms.trees import fields_of, with_fields

_HOLE = object()


class _Container(NamedTuple):
    """`make` takes a list of items, and returns a container like the one that was taken apart."""

    make: Callable[[list[Any]], Any]
    items: list[Any]


class Template:
    """The structure of tuples, lists, dicts, dataclasses and structs, with holes for some leaves.

    `key` is equal for templates whose structures and other leaves, the `constants`, are equal.
    """

    def __init__(self, tree: Any, is_hole: Callable[[Any], bool], taken: list[Any]) -> None:
        """Appends to `taken` the leaves that become holes."""
        self.key: list[Any] = []
        self.constants: list[Any] = []
        self._root = self._visit(tree, is_hole, taken)

    def _visit(self, tree: Any, is_hole: Callable[[Any], bool], taken: list[Any]) -> Any:
        kind = type(tree)
        if isinstance(tree, tuple | list):
            label: Any = len(tree)
            make, items = getattr(kind, "_make", kind), tree
        elif is_hole(tree):
            taken.append(tree)
            self.key.append(_HOLE)
            return _HOLE
        elif isinstance(tree, dict):
            label, make, items = tuple(tree), _dict_maker(tree), list(tree.values())
        elif label := fields_of(tree):
            make, items = _instance_maker(tree, label), [getattr(tree, name) for name in label]
        else:
            self.key += kind, tree
            self.constants.append(tree)
            return tree
        self.key += kind, label
        return _Container(make, [self._visit(item, is_hole, taken) for item in items])

    def fill(self, values: Iterable[Any]) -> Any:
        return _fill(self._root, iter(values))


def _fill(node: Any, values: Iterator[Any]) -> Any:
    if type(node) is _Container:
        return node.make([_fill(item, values) for item in node.items])
    return next(values) if node is _HOLE else node


def _dict_maker(like: dict[Any, Any]) -> Callable[[list[Any]], Any]:
    kind: Any = type(like)
    keys, first = list(like), [like.default_factory] if isinstance(like, defaultdict) else []
    return lambda items: kind(*first, zip(keys, items, strict=True))


def _instance_maker(like: Any, names: tuple[str, ...]) -> Callable[[list[Any]], Any]:
    blank = with_fields(like, names, [None] * len(names))  # The template must keep no array alive.
    return lambda items: with_fields(blank, names, items)
