"""What the functions that `ut.jit`, `ut.vmap` and `wrap` return have in common."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from undertow.frontend.definitions.pickling import PicklesAsFunction
from undertow.transforms.arguments import name_of


class RecordedFunction(PicklesAsFunction):
    """It has the name of `f`, and binds as a method does.

    `_state` must give the arguments of `ut.<_transform>` in order, under the initialiser's names.
    """

    _transform: str
    __call__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any]) -> None:
        self.__name__ = self.__qualname__ = name_of(f)
        functools.update_wrapper(self, f, updated=())
        self._f = f

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _state(self) -> dict[str, Any]:
        return {"f": self._f}

    def _restore(self, **state: Any) -> None:
        type(self).__init__(self, **state)

    def __reduce__(self) -> Any:
        """Pickles `f` by its own name, unless the transform was its decorator and took that."""
        return super().__reduce__() if self._is_found_by_name() else self._public_call()

    def _public_call(self) -> tuple[Any, tuple[Any, ...]]:
        """Returns a function and arguments that make it. A pickle may name only public paths."""
        return getattr(sys.modules["undertow"], self._transform), tuple(self._state().values())

    def __repr__(self) -> str:
        return f"<{self._transform} of {name_of(self._f)}>"
