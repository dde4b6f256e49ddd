"""Takes nested tuples, lists, dicts and structs apart into leaves, and rebuilds them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.runtime.calling.results import make_struct


def _children(tree: Any) -> dict[Any, Any] | None:
    """Returns the children of a container by key, or None for a leaf."""
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if is_struct(type(tree)):
        return {field: getattr(tree, field) for field in struct_fields(type(tree))}
    return {} if tree is None else None


def _path(tree: Any, name: str, key: Any) -> str:
    return f"{name}.{key}" if is_struct(type(tree)) else f"{name}[{key!r}]"


def leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    """Returns each leaf, with the expression that reaches it from `name`. None has no leaves."""
    children = _children(tree)
    if children is None:
        return [(name, tree)]
    return [leaf for key, x in children.items() for leaf in leaves(x, _path(tree, name, key))]


def rebuild(like: Any, values: Iterable[Any]) -> Any:
    """Returns a tree with the structure of `like` and these leaves."""
    return _rebuild(like, iter(values))


def _rebuild(like: Any, values: Iterator[Any]) -> Any:
    children = _children(like)
    if children is None:
        return next(values)
    items = [_rebuild(child, values) for child in children.values()]
    kind = type(like)
    if isinstance(like, dict):
        pairs = zip(children, items, strict=True)
        return kind(like.default_factory, pairs) if isinstance(like, defaultdict) else kind(pairs)
    if is_struct(kind):
        return make_struct(kind, items)
    return None if like is None else kind(*items) if hasattr(like, "_fields") else kind(items)


def matching(like: Any, tree: Any, name: str) -> list[tuple[str, Any]]:
    """Returns the leaves of `tree` in the order of those of `like`. None gives None for each."""
    children, given = _children(like), _children(tree)
    if children is None:
        return [(name, tree)]
    if tree is None:
        return [(path, None) for path, _ in leaves(like, name)]
    if given is None or given.keys() != children.keys():
        found = type(tree).__name__ if given is None else f"one with {list(given)}"
        raise TypeError(
            f"{name} must be a {type(like).__name__} with entries {list(children)}, not {found}"
        )
    return [
        leaf
        for key, child in children.items()
        for leaf in matching(child, given[key], _path(like, name, key))
    ]
