"""The base class of the functions that `wrap` returns."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from undertow.transforms.recorded_function import RecordedFunction


class Wrapped(RecordedFunction):
    _transform = "wrap"

    def __init__(
        self, f: Callable[..., Any], out: Callable[..., Any] | None, memory: int | None
    ) -> None:
        if not callable(f):
            raise TypeError(f"wrap takes a function, not {type(f).__name__}")
        if not (out is None or callable(out)):
            raise TypeError(f"`out` must be a function of the arguments' shapes, not {out!r}")
        super().__init__(f)
        self._out, self._memory = out, memory

    def _state(self) -> dict[str, Any]:
        return {"f": self._f, "out": self._out, "memory": self._memory}

    def _public_call(self) -> tuple[Any, tuple[Any, ...]]:
        wrap = sys.modules[type(self).__module__].wrap
        return functools.partial(wrap, memory=self._memory), (self._f, self._out)
