"""Seeds for operators that were given none, and a way to have a second run draw the same ones."""

import threading
from collections.abc import Callable

import numpy as np

LIMIT = (1 << 63) - 1


class _Current(threading.local):
    seeds: "Seeds | None" = None


_current = _Current()


def draw() -> int:
    """By default from NumPy's global generator, so `np.random.seed` makes a program repeat."""
    seeds = _current.seeds
    return seeds.next() if seeds else int(np.random.randint(LIMIT, dtype=np.int64))


class Seeds:
    """Inside a `with`, `draw` gives the items of `drawn`, and extends that from `source`."""

    __slots__ = ("_outer", "_position", "_source", "drawn")

    def __init__(self, drawn: list[int], source: Callable[[], int]) -> None:
        self.drawn, self._source, self._position = drawn, source, 0

    def next(self) -> int:
        if self._position == len(self.drawn):
            self.drawn.append(self._outer.next() if self._outer else self._source())
        self._position += 1
        return self.drawn[self._position - 1]

    def __enter__(self) -> None:
        self._outer, _current.seeds = _current.seeds, self

    def __exit__(self, *error: object) -> None:
        _current.seeds = self._outer
