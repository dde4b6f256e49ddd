"""Parallel loops and atomics as plain Python runs them, one iteration after another."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import define


def parallel(*axes: int | range) -> Iterable[Any]:
    """Returns indices whose iterations may run in any order. An axis is an extent or a `range`."""
    ranges = [axis if isinstance(axis, range) else range(axis) for axis in axes]
    return ranges[0] if len(ranges) == 1 else itertools.product(*ranges)


def _update(combine: Callable[[Any, Any], Any], a: Any, index: Any, value: Any) -> Any:
    old = a[index].copy()
    a[index] = combine(old, value)
    return old if a.dtype.kind in "iu" else None


def atomic_add(a: Any, index: Any, v: Any) -> Any:
    """Adds `v` to `a[index]`. Returns the old value if `a` holds integers."""
    return _update(np.add, a, index, v)


def atomic_mul(a: Any, index: Any, v: Any) -> Any:
    """Multiplies `a[index]` by `v`. Returns the old value if `a` holds integers."""
    return _update(np.multiply, a, index, v)


def atomic_min(a: Any, index: Any, v: Any) -> Any:
    """Lowers `a[index]` to `v`. Returns the old value if `a` holds integers."""
    return _update(np.minimum, a, index, v)


def atomic_max(a: Any, index: Any, v: Any) -> Any:
    """Raises `a[index]` to `v`. Returns the old value if `a` holds integers."""
    return _update(np.maximum, a, index, v)


def atomic_exchange(a: Any, index: Any, v: Any) -> Any:
    """Stores `v` in the integer `a[index]`, and returns the old value."""
    return _update(lambda old, new: new, a, index, v)


def atomic_cas(a: Any, index: Any, expected: Any, new: Any) -> Any:
    """Stores `new` in the integer `a[index]` if that equals `expected`. Returns the old value."""
    return _update(lambda old, new: new if old == expected else old, a, index, new)


_ATOMICS = atomic_add, atomic_mul, atomic_min, atomic_max, atomic_exchange, atomic_cas
for _function in (parallel, *_ATOMICS):
    define(_function, _function.__name__)
