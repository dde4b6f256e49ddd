"""Takes nested tuples, lists, dicts and structs apart into leaves, and rebuilds them.

A dataclass is taken apart if it holds a `ut.Array`, or with `deep=True`. Otherwise it is a leaf,
and keeps its identity.
"""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.runtime.array.host_array import Array
from undertow.runtime.calling.results import make_struct

_HOLE = object()
_USUAL_LEAVES = frozenset({Array, np.ndarray, float, int, bool, str})


def fields_of(x: Any) -> tuple[str, ...]:
    """Returns the fields of a struct or dataclass, and any other attributes that it has set."""
    if is_struct(kind := type(x)):
        names = list(struct_fields(kind))
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    else:
        return ()
    return tuple(dict.fromkeys([*names, *getattr(x, "__dict__", ())]))


def with_fields(instance: Any, names: Iterable[str], items: Iterable[Any]) -> Any:
    """Returns a copy of `instance` with these attributes, without running its initialiser again."""
    instance = copy.copy(instance)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def _children(tree: Any, deep: bool) -> dict[Any, Any] | None:
    """Returns the children of a container by key, or None for a leaf."""
    if type(tree) in _USUAL_LEAVES:
        return None
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if is_struct(type(tree)):
        return {field: getattr(tree, field) for field in struct_fields(type(tree))}
    if dataclasses.is_dataclass(type(tree)) and (deep or _holds_array(tree, set())):
        return {field: getattr(tree, field) for field in fields_of(tree)}
    return {} if tree is None else None


def _holds_array(tree: Any, seen: set[int]) -> bool:
    if (children := _children(tree, deep=True)) is None or id(tree) in seen:
        return type(tree) is Array
    seen.add(id(tree))
    return any(_holds_array(x, seen) for x in children.values())


def _path(tree: Any, name: str, key: Any) -> str:
    return f"{name}[{key!r}]" if isinstance(tree, dict | tuple | list) else f"{name}.{key}"


def parts(tree: Any, name: str) -> dict[Any, tuple[str, Any]] | None:
    """Returns the name and value of each child by key, or None for a leaf."""
    children = _children(tree, deep=True)
    return children and {key: (_path(tree, name, key), x) for key, x in children.items()}


def leaves(tree: Any, deep: bool = False) -> list[Any]:
    """Returns each leaf. None has no leaves."""
    children = _children(tree, deep)
    if children is None:
        return [tree]
    return [leaf for x in children.values() for leaf in leaves(x, deep)]


def named_leaves(tree: Any, name: str = "", deep: bool = False) -> list[tuple[str, Any]]:
    """Returns each leaf, with the expression that reaches it from `name`."""
    return matching(tree, tree, name, deep)


def map_leaves(f: Callable[[Any], Any], tree: Any, deep: bool = False) -> Any:
    return rebuild(tree, map(f, leaves(tree, deep)), deep)


def structure(tree: Any) -> Any:
    """Returns the tree with 0 for each leaf, which keeps no array alive. Rebuild it `deep`."""
    return map_leaves(lambda _: 0, tree, deep=True)


def rebuild(like: Any, values: Iterable[Any], deep: bool = False) -> Any:
    """Returns a tree with the structure of `like` and these leaves."""
    return _rebuild(like, iter(values), deep)


def _rebuild(like: Any, values: Iterator[Any], deep: bool) -> Any:
    children = _children(like, deep)
    if children is None:
        return next(values)
    items = [_rebuild(child, values, deep) for child in children.values()]
    return make_struct(type(like), items) if is_struct(type(like)) else _like(like, children, items)


def _like(like: Any, keys: Iterable[Any], items: list[Any]) -> Any:
    """Returns a container of the class of `like`, with these children."""
    kind = type(like)
    if isinstance(like, dict):
        pairs = zip(keys, items, strict=True)
        return kind(like.default_factory, pairs) if isinstance(like, defaultdict) else kind(pairs)
    if isinstance(like, tuple | list):
        return kind(*items) if hasattr(like, "_fields") else kind(items)
    return None if like is None else with_fields(like, keys, items)


def matching(like: Any, tree: Any, name: str, deep: bool = False) -> list[tuple[str, Any]]:
    """Returns the leaves of `tree` in the order of those of `like`. None gives None for each."""
    if (children := _children(like, deep)) is None:
        return [(name, tree)]
    given = dict.fromkeys(children) if tree is None else _children(tree, deep=True)
    if given is None or given.keys() != children.keys():
        found = type(tree).__name__ if given is None else f"one with {list(given)}"
        raise TypeError(
            f"{name} must be a {type(like).__name__} with entries {list(children)}, not {found}"
        )
    return [
        leaf
        for key, child in children.items()
        for leaf in matching(child, given[key], _path(like, name, key), deep)
    ]


class Template:
    """A tree with holes for some leaves, to be filled with others later.

    It takes apart every attribute of a struct or dataclass. `key` is equal for templates whose
    structures and other leaves, the `constants`, are equal.
    """

    def __init__(self, tree: Any, is_hole: Callable[[Any], bool], taken: list[Any]) -> None:
        """Appends to `taken` the leaves that become holes."""
        self.key: list[Any] = []
        self.constants: list[Any] = []
        self._skeleton = self._visit(tree, is_hole, taken)

    def _visit(self, tree: Any, is_hole: Callable[[Any], bool], taken: list[Any]) -> Any:
        if type(tree) is tuple:  # The usual containers take a shorter way.
            self.key += tuple, len(tree)
            return tuple([self._visit(x, is_hole, taken) for x in tree])
        if type(tree) is dict:
            self.key += dict, tuple(tree)
            return {name: self._visit(x, is_hole, taken) for name, x in tree.items()}
        if not isinstance(tree, (tuple, list, dict)) and is_hole(tree):
            taken.append(tree)
            self.key.append(_HOLE)
            return _HOLE
        if (children := _all_children(tree)) is None:
            self.key += type(tree), tree
            self.constants.append(tree)
            return tree
        self.key += type(tree), tuple(children)
        return _like(tree, children, [self._visit(x, is_hole, taken) for x in children.values()])

    def fill(self, values: Iterable[Any]) -> Any:
        return _fill(self._skeleton, iter(values))


def _all_children(tree: Any) -> dict[Any, Any] | None:
    children = _children(tree, deep=True)
    if children is None or isinstance(tree, (tuple, list, dict)):
        return children
    return {name: getattr(tree, name) for name in fields_of(tree)}


def _fill(tree: Any, values: Iterator[Any]) -> Any:
    if tree is _HOLE:
        return next(values)
    if type(tree) is tuple:
        return tuple([_fill(x, values) for x in tree])
    if (children := _all_children(tree)) is None:
        return tree
    return _like(tree, children, [_fill(x, values) for x in children.values()])
