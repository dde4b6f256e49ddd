"""Seeds for the random operators that the user calls without one."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from undertow.ir.types import I64
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.memory.layout import dense
from undertow.transforms.tracing.current import current_recorder

LIMIT = (1 << 63) - 1


class _Current(threading.local):
    stream: "Stream | None" = None


_current = _Current()


def current_stream() -> "Stream | None":
    return _current.stream


def draw() -> Any:
    """Returns an int, or an integer `ut.Array` of rank 0 if the seed is being traced."""
    if recorder := current_recorder():
        return wrap(recorder.add_source(dense(I64, (), "weak"), lambda: as_span(draw())))
    if _current.stream:
        return _current.stream.next()
    if jax_is_staging():
        raise needs_seed()
    return from_numpy()


def from_numpy() -> int:
    """Draws from NumPy's global generator, so that `np.random.seed` makes a program repeatable."""
    return int(np.random.randint(LIMIT, dtype=np.int64))


def jax_is_staging() -> bool:
    """Returns whether JAX is recording a program that it may repeat, as `jit` and `scan` do."""
    if "jax" not in sys.modules:
        return False
    import jax.extend.core

    if type(jax.extend.core.find_top_trace(())).__name__ == "EvalTrace":
        return False  # The test below would agree, but would start a backend.
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def needs_seed() -> ValueError:
    return ValueError(
        "a random operator such as dropout needs a `seed` under jax.jit, scan, vmap and the like, "
        "which would repeat one draw; pass a traced integer, such as `seed=jax.random.bits(key)`"
    )


class Stream:
    """Inside a `with`, makes `draw` count up from `first`, so that one number repeats every draw.

    `source` is called for `first` only if something is drawn.
    """

    __slots__ = ("_count", "_outer", "_source", "first")

    def __init__(self, source: Callable[[], Any]) -> None:
        self.first: Any = 0
        self._count, self._source = 0, source

    def next(self) -> Any:
        if not self._count:
            self.first = self._source()
        self._count += 1
        return (self.first + self._count) & LIMIT

    def __enter__(self) -> "Stream":
        self._outer, _current.stream = _current.stream, self
        return self

    def __exit__(self, *error: object) -> None:
        _current.stream = self._outer
