"""The Python objects that a kernel captures, and the test of whether they have been rebound."""

import operator
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from undertow.frontend.definitions.annotations import ArrayOf, is_struct, struct_fields
from undertow.frontend.definitions.builtin import as_dtype, scalar_type
from undertow.frontend.definitions.struct_array import StructArray
from undertow.frontend.definitions.vector import Vector
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values.traced import (
    PYTHON_NUMBERS,
    Dict,
    List,
    Number,
    Struct,
    Tensor,
    View,
    freeze,
)
from undertow.ir.nodes import const
from undertow.ir.types import FROM_NUMPY

MISSING = object()
_COMPARABLE = (
    int,
    float,
    complex,
    str,
    tuple,
    np.generic,
    types.MethodType,
    types.BuiltinMethodType,
)
_MOST_ITEMS = 1024
_TO_CHANGE = "pass it as an argument, or change a `.copy()` if the original is meant to stay"


class NeedsBinding(Exception):
    """The kernel reads something that the launch has not passed, and must be traced again with it.

    It is a captured `array`, or the `attribute` of an argument, given as its class and a name.
    """

    def __init__(
        self, name: str, array: Any = None, attribute: tuple[type, str] | None = None
    ) -> None:
        self.name, self.array, self.attribute = name, array, attribute


class Captures:
    """Reads Python's namespaces for the tracer, and remembers what it saw."""

    def __init__(self) -> None:
        # Rules are traced late, while another thread may be in `is_current`, so these only grow.
        self.entries: list[tuple[dict[str, Any], str, object]] = []
        self.attributes: list[tuple[object, str, object]] = []
        self.tests: list[Callable[[], bool]] = []  # for objects that compare by value
        # These are the values of captured arrays, by `id`. With None, no array may be captured.
        self.arrays: dict[int, Any] | None = None
        self.unbound: set[tuple[type, str]] = set()  # Arguments have these attributes too.
        self._seen: set[tuple[int, str]] = set()

    def is_current(self) -> bool:
        """Returns whether everything that was read is still the same."""
        for namespace, name, value in self.entries:
            if namespace.get(name, MISSING) is not value:
                return False
        for owner, name, value in self.attributes:
            if getattr(owner, name, MISSING) is not value:
                return False
        for test in self.tests:
            if not test():
                return False
        return True

    def require_bound(self, kind: type, name: str) -> None:
        if (kind, name) in self.unbound and self.arrays is None:
            raise Unsupported(
                f"a custom rule reads `.{name}`, but its func does not", "pass its value"
            )
        if (kind, name) in self.unbound:
            raise NeedsBinding(name, attribute=(kind, name))

    def has_read(self, owner: object, name: str) -> bool:
        return (id(owner), name) in self._seen

    def _watch(self, owner: object, name: str, watched: list[Any], record: Any) -> None:
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            watched.append(record)

    def entry(self, namespace: dict[str, Any], name: str) -> Any:
        """Returns and watches `namespace[name]`, which may be MISSING."""
        value = namespace.get(name, MISSING)
        self._watch(namespace, name, self.entries, (namespace, name, value))
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Returns and watches an attribute, which may be MISSING."""
        value = getattr(owner, name, MISSING)
        if isinstance(owner, types.ModuleType) and name in vars(owner):
            return self.entry(vars(owner), name)

        def unchanged() -> bool:  # A property or a method is a new object every time.
            now = getattr(owner, name, MISSING)
            plain = type(now) is type(value) and isinstance(now, _COMPARABLE)
            return now is value or (plain and repr(now) == repr(value))

        if isinstance(value, _COMPARABLE) and getattr(owner, name) is not value:
            self._watch(owner, name, self.tests, unchanged)
        else:
            self._watch(owner, name, self.attributes, (owner, name, value))
        return value

    def variable(self, function: Any, name: str) -> Any:
        """Returns what the free variable `name` of `function` is bound to, or MISSING."""
        free = function.__code__.co_freevars
        if name not in free:
            value = self.entry(function.__globals__, name)
            return function.__builtins__.get(name, MISSING) if value is MISSING else value
        cell = function.__closure__[free.index(name)]
        try:
            value = cell.cell_contents
        except ValueError:
            return MISSING
        self._watch(cell, name, self.attributes, (cell, "cell_contents", value))
        return value

    def constant(self, value: Any, name: str) -> Any:
        """Returns a Python object as the tracer holds it. `name` is for messages."""
        if isinstance(value, np.generic) and value.dtype in FROM_NUMPY:
            return Number(const(value, FROM_NUMPY[value.dtype]))
        for kind in PYTHON_NUMBERS:
            if isinstance(value, kind):
                return kind(value)
        if isinstance(value, tuple):
            items = [self.constant(item, name) for item in value]
            return getattr(type(value), "_make", tuple)(items)
        if (
            isinstance(value, Vector)
            and value.dtype in FROM_NUMPY
            and 0 < value.size <= _MOST_ITEMS
        ):
            before = value.tobytes()
            self._watch(value, "", self.tests, lambda: value.tobytes() == before)
            items = [x.item() if value.weak else self.constant(x, name) for x in value.flat]
            return freeze(Tensor(value.shape, tuple(items)), "is a captured constant", _TO_CHANGE)
        if is_struct(type(value)):
            fields = {
                field: self.constant(self.attribute(value, field), f"{name}.{field}")
                for field in struct_fields(type(value))
            }
            for field, annotation in struct_fields(type(value)).items():
                if isinstance(value, StructArray) and isinstance(annotation, ArrayOf):
                    fields[field] = _with_element(fields[field], annotation.element, name)
            return freeze(Struct(type(value), fields), "is a captured constant", _TO_CHANGE)
        if isinstance(value, np.dtype) and (dtype := as_dtype(value)):
            return scalar_type(dtype)
        if isinstance(value, type) and issubclass(value, np.generic) and (dtype := as_dtype(value)):
            return scalar_type(dtype)
        if hasattr(type(value), "__dlpack__") and self.arrays is not None:
            if id(value) not in self.arrays:
                raise NeedsBinding(name, array=value)
            return self.arrays[id(value)]
        if hasattr(type(value), "__dlpack__"):
            raise Unsupported(
                f"`{name}` is an array captured from outside the kernel",
                "pass it as an argument; a small constant can be a tuple or a `ut.vec`",
            )
        if type(value).__module__ == "numba.core.types.scalars" and (dtype := as_dtype(str(value))):
            return scalar_type(dtype)
        if isinstance(value, list | dict) and len(value) <= _MOST_ITEMS:
            return self._container(value, name)
        if isinstance(value, list | dict | set):
            raise Unsupported(
                f"`{name}` is a captured {type(value).__name__}, which a kernel cannot read",
                "use a tuple, or pass an array",
            )
        return value

    def _container(self, value: list[Any] | dict[Any, Any], name: str) -> Any:
        """Returns a list or a dict as a constant, which goes out of date if an item changes."""

        def contents() -> list[Any]:
            return [*value, *value.values()] if isinstance(value, dict) else [*value]

        def unchanged() -> bool:
            return len(now := contents()) == len(before) and all(map(operator.is_, now, before))

        before = contents()
        self._watch(value, "", self.tests, unchanged)
        if isinstance(value, list):
            return List(self.constant(item, name) for item in value)
        return Dict({key: self.constant(item, f"{name}[{key!r}]") for key, item in value.items()})


def _with_element(column: Any, element: tuple[int, ...], name: str) -> View:
    """Returns a field of a captured array of structs as an array of vectors or matrices."""
    if not isinstance(column, View) or (element and column.extents[-len(element) :] != element):
        raise Unsupported(f"a kernel cannot capture `{name}`", "pass it as an argument")
    return replace(column, element=len(element))
