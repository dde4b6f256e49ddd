"""Pickles a decorated function as each pickler would the plain one.

That is by name, except that cloudpickle takes closures and what `__main__` defines by value.
"""

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any


class PicklesAsFunction:
    __qualname__: str

    def _state(self) -> dict[str, Any]:
        """What `_restore` needs."""
        raise NotImplementedError

    def _restore(self, **state: Any) -> None:
        raise NotImplementedError

    @functools.cached_property
    def _carrier(self) -> Callable[[], dict[str, Any]]:
        """A plain function that holds the state, and that can be found under this object's name."""
        state = self._state()

        def carrier() -> dict[str, Any]:
            return state

        carrier.__module__, carrier.__qualname__ = self.__module__, f"{self.__qualname__}._carrier"
        return carrier

    def _is_found_by_name(self) -> bool:
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return found is self

    def __reduce__(self) -> Any:
        if self._is_found_by_name() and self.__module__ != "__main__":
            return self.__qualname__
        self._carrier().update(self._state())
        return copyreg.__newobj__, (type(self),), self._carrier  # type: ignore[attr-defined]

    def __setstate__(self, carrier: Callable[[], dict[str, Any]]) -> None:
        self._restore(**carrier())
