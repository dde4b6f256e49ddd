"""Seeds for operators that were given none."""

import threading
from collections.abc import Callable

import numpy as np

LIMIT = (1 << 63) - 1


class _Current(threading.local):
    stream: "Stream | None" = None


_current = _Current()


def draw() -> int:
    return _current.stream.next() if _current.stream else from_numpy()


def from_numpy() -> int:
    """From NumPy's global generator, so that `np.random.seed` makes a program repeat."""
    return int(np.random.randint(LIMIT, dtype=np.int64))


class Stream:
    """Inside a `with`, `draw` counts up from `first`, which `source` gives if it is ever needed."""

    __slots__ = ("_count", "_outer", "_source", "first")

    def __init__(self, source: Callable[[], int]) -> None:
        self.first, self._count, self._source = 0, 0, source

    def next(self) -> int:
        if not self._count:
            self.first = self._source()
        self._count += 1
        return (self.first + self._count) & LIMIT

    def __enter__(self) -> "Stream":
        self._outer, _current.stream = _current.stream, self
        return self

    def __exit__(self, *error: object) -> None:
        _current.stream = self._outer
