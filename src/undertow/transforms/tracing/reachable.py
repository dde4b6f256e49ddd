"""Finds the arrays that running Python code can get at.

The search starts from the variables of some frames. It follows what objects hold, the globals and
the attributes of modules that code names, and the methods of the user's own classes.
"""

import functools
import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from undertow.errors import is_library_file

_DEPTH = 8  # The search follows this many references from a variable.
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def reachable(frames: Iterable[FrameType], others: Iterable[Any], kinds: Any) -> list[Any]:
    """Returns the instances of `kinds` that these frames and `others` lead to."""
    search = _Search()
    level = [*others]
    for frame in frames:
        level += [*frame.f_locals.values(), *search.named(frame.f_code, frame.f_globals)]
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        fresh = {id(x): x for x in level if id(x) not in seen}
        seen |= fresh
        level = [each for x in fresh.values() for each in search.referents(x)]
        level += [module.get(name) for module in search.modules for name in search.names]
    return [x for x in seen.values() if issubclass(type(x), kinds)]


class _Search:
    """`names` are those in the code that was met, and `modules` the user's namespaces."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.modules: list[dict[str, Any]] = []

    def named(self, code: CodeType, namespace: dict[str, Any]) -> list[Any]:
        """Returns the globals that `code` may use."""
        self.names.update(names := [*_names_in(code)])
        return [*map(namespace.get, names)]

    def referents(self, x: Any) -> list[Any]:
        kind = type(x)
        if kind is FunctionType:
            if is_library_file(x.__code__.co_filename):
                return []
            cells = x.__closure__ or ()
            return [
                *cells,
                x.__defaults__,
                x.__kwdefaults__,
                *self.named(x.__code__, x.__globals__),
            ]
        if issubclass(kind, ModuleType):
            if _is_users(vars(x).get("__name__")):
                self.modules.append(vars(x))
            return []
        if issubclass(kind, type):
            classes = (each for each in x.__mro__ if _is_users(each.__module__))
            return [value for each in classes for value in vars(each).values()]
        if str(kind.__module__).partition(".")[0] == "undertow":  # It may wrap a user's function.
            return [*filter(callable, getattr(x, "__dict__", {}).values())] if callable(x) else []
        return [] if kind is FrameType else gc.get_referents(x)


def _names_in(code: CodeType) -> Iterator[str]:
    """Yields its global and attribute names, and those of the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


@functools.cache
def _is_users(module: str) -> bool:
    """Whether the module of this name is neither undertow's, nor built in, nor installed."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = module in sys.builtin_module_names or path.startswith(_INSTALLED)
    return not (is_installed or is_library_file(path))
