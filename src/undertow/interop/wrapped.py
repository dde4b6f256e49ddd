"""What `wrap` returns, apart from how it is called."""

import functools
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
        """`f` can go as itself, unless this decorates it, and so has taken its name."""
        if self._is_found_by_name():
            return super().__reduce__()
        return type(self), (self._f, self._out, self._memory)

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.wrap of {name_of(self._f)}>"
