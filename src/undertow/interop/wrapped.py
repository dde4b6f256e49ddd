"""The base class of the functions that `wrap` returns."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from undertow.frontend.definitions.pickling import PicklesAsFunction
from undertow.transforms.arguments import name_of


class Wrapped(PicklesAsFunction):
    def __init__(
        self, f: Callable[..., Any], out: Callable[..., Any] | None, memory: int | None
    ) -> None:
        if not callable(f):
            raise TypeError(f"wrap takes a function, not {type(f).__name__}")
        if not (out is None or callable(out)):
            raise TypeError(f"`out` must be a function of the arguments' shapes, not {out!r}")
        functools.update_wrapper(self, f, updated=())  # type: ignore[arg-type]
        self._f, self._out, self._memory = f, out, memory

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def _state(self) -> dict[str, Any]:
        return {"f": self._f, "out": self._out, "memory": self._memory}

    def _restore(self, **state: Any) -> None:
        type(self).__init__(self, **state)

    def __reduce__(self) -> Any:
        """Pickles `f` by its own name, unless `wrap` was its decorator and so took that name."""
        if self._is_found_by_name():
            return super().__reduce__()
        wrap = sys.modules[type(self).__module__].wrap  # A pickle may name only public paths.
        return functools.partial(wrap, memory=self._memory), (self._f, self._out)

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.wrap of {name_of(self._f)}>"
