"""Takes nested tuples, lists, dicts and structs apart into leaves, and rebuilds them.

With `deep=True` dataclasses are taken apart too. Otherwise one is a leaf, and keeps its identity.
"""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.runtime.calling.results import make_struct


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
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if is_struct(type(tree)):
        return {field: getattr(tree, field) for field in struct_fields(type(tree))}
    if deep and dataclasses.is_dataclass(type(tree)):
        return {field: getattr(tree, field) for field in fields_of(tree)}
    return {} if tree is None else None


def _path(tree: Any, name: str, key: Any) -> str:
    return f"{name}[{key!r}]" if isinstance(tree, dict | tuple | list) else f"{name}.{key}"


def parts(tree: Any, name: str) -> dict[Any, tuple[str, Any]] | None:
    """Returns the name and value of each child by key, or None for a leaf."""
    children = _children(tree, deep=True)
    return children and {key: (_path(tree, name, key), x) for key, x in children.items()}


def leaves(tree: Any, name: str = "", deep: bool = False) -> list[tuple[str, Any]]:
    """Returns each leaf, with the expression that reaches it from `name`. None has no leaves."""
    children = _children(tree, deep)
    if children is None:
        return [(name, tree)]
    return [leaf for key, x in children.items() for leaf in leaves(x, _path(tree, name, key), deep)]


def rebuild(like: Any, values: Iterable[Any], deep: bool = False) -> Any:
    """Returns a tree with the structure of `like` and these leaves."""
    return _rebuild(like, iter(values), deep)


def _rebuild(like: Any, values: Iterator[Any], deep: bool) -> Any:
    children = _children(like, deep)
    if children is None:
        return next(values)
    items = [_rebuild(child, values, deep) for child in children.values()]
    kind = type(like)
    if isinstance(like, dict):
        pairs = zip(children, items, strict=True)
        return kind(like.default_factory, pairs) if isinstance(like, defaultdict) else kind(pairs)
    if isinstance(like, tuple | list):
        return kind(*items) if hasattr(like, "_fields") else kind(items)
    if is_struct(kind):
        return make_struct(kind, items)
    return None if like is None else with_fields(like, children, items)


def matching(like: Any, tree: Any, name: str, deep: bool = False) -> list[tuple[str, Any]]:
    """Returns the leaves of `tree` in the order of those of `like`. None gives None for each."""
    children, given = _children(like, deep), _children(tree, deep)
    if children is None:
        return [(name, tree)]
    if tree is None:
        return [(path, None) for path, _ in leaves(like, name, deep)]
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
