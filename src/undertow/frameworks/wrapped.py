"""What `wrap` returns, apart from how it is called."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from undertow.transforms.arguments import name_of


class Wrapped:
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

    def __reduce__(self) -> Any:
        """By name if it decorates a function of a module, since that name no longer finds `f`."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self and self.__module__ != "__main__":
            return name
        return type(self), (self._f, self._out, self._memory)

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.wrap of {name_of(self._f)}>"
