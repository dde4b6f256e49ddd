"""Makes a decorated function pickle as the plain function would.

`pickle` stores a function by its name. cloudpickle does too, except that it stores closures and
the functions of `__main__` by value. To leave that choice to the pickler, such an object is
pickled as two plain functions, which can both be found by name as its attributes.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from undertow.caching import cached_property

Helper = TypeVar("Helper", bound=Callable[[], Any])


class PicklesAsFunction:
    __qualname__: str

    def _state(self) -> dict[str, Any]:
        """Returns the arguments for `_restore`."""
        raise NotImplementedError

    def _restore(self, **state: Any) -> None:
        raise NotImplementedError

    @cached_property
    def _creator(self) -> Callable[[], Any]:
        """A function that returns a blank instance. It keeps the class's path out of pickles."""
        cls = type(self)
        return self._named("_creator", lambda: cls.__new__(cls))

    @cached_property
    def _carrier(self) -> Callable[[], dict[str, Any]]:
        """A function that returns the state, which may refer back to the instance."""
        state = self._state()
        return self._named("_carrier", lambda: state)

    def _named(self, attribute: str, helper: Helper) -> Helper:
        helper.__module__, helper.__qualname__ = self.__module__, f"{self.__qualname__}.{attribute}"
        return helper

    def _is_found_by_name(self) -> bool:
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return found is self

    def __reduce__(self) -> Any:
        if self._is_found_by_name() and self.__module__ != "__main__":
            return self.__qualname__
        self._carrier().update(self._state())  # a rule may have been added since the last pickle
        return operator.call, (self._creator,), self._carrier

    def __setstate__(self, carrier: Callable[[], dict[str, Any]]) -> None:
        self._restore(**carrier())
