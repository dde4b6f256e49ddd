"""Indexing by integer arrays, as `ut.Array` launches it."""

from typing import Any


def _key(kinds: Any, indices: Any) -> Any:
    """A kernel cannot be passed a slice or an ellipsis, so `kinds` has ":" and "..." for them."""
    pairs = tuple(zip(kinds, indices, strict=True))
    return tuple([slice(None) if kind == ":" else ... if kind == "..." else k for kind, k in pairs])


def gather(a: Any, kinds: Any, indices: Any) -> Any:
    return a[_key(kinds, indices)]


def gather_copy(a: Any, kinds: Any, indices: Any) -> Any:
    return gather(a, kinds, indices).copy()


def scatter(a: Any, kinds: Any, indices: Any, value: Any) -> None:
    key = _key(kinds, indices)
    a[key]  # Reading tests every index before anything is written.
    a[key] = value
