"""Turns the arguments of a Python call into a signature and the slots of a launch."""

import dataclasses
import enum
import functools
import types
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from undertow.frontend.definitions.annotations import (
    Annotation,
    ArrayOf,
    ConstOf,
    StructOf,
    ValueOf,
    is_struct,
    struct_fields,
)
from undertow.frontend.definitions.builtin import Builtin, meaning_of
from undertow.frontend.definitions.func import Func, Transformed
from undertow.frontend.definitions.source import facts
from undertow.frontend.functions.signature import (
    Arg,
    ArrayArg,
    ConstantArg,
    GroupArg,
    NamedArg,
    NumberArg,
    Signature,
    ValueArg,
)
from undertow.ir.types import FROM_NUMPY, ArrayType, Type
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array
from undertow.runtime.array.kernels import PYTHON_NUMBERS
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import MOST_STATIC
from undertow.runtime.memory.storage import Span

_CONSTANTS = (Func, Transformed, Builtin, ValueOf, type, np.dtype, str, type(None), enum.Enum)


class Extras(NamedTuple):
    """What traces have found that a kernel reads, beyond what its arguments plainly hold."""

    arrays: tuple[tuple[str, Any], ...] = ()  # Each captured array has its name.
    attributes: frozenset[tuple[type, str]] = frozenset()  # Each has the class of its owner.


class Binding:
    """The arguments of one call. With `small_vectors`, a small array is compiled for its shape."""

    def __init__(
        self, func: Func, values: tuple[Any, ...], small_vectors: bool, extras: Extras
    ) -> None:
        self.extras = extras
        self.owners = Counter[int]()  # This counts how often each object with fields is passed.
        self._open: list[int] = []  # These objects hold the one that is being bound.
        self._func, self._small_vectors = func, small_vectors
        self.slots: list[Any] = []
        self._types: list[Type] = []
        self._names: list[str] = []
        self._values: set[int] = set()  # These slots are read once, when the kernel starts.
        self._read_only: dict[int, str] = {}
        self._foreign: list[tuple[int, foreign.Kind, Any]] = []
        # Kernels cannot use these arrays directly, so their slots hold copies.
        self._staged: dict[int, np.ndarray] = {}
        # True if the slots are just the arguments, with nothing to copy before or after the launch.
        self.is_simple = True
        annotations = func.annotations
        names = func.signature.parameters
        args = [
            self._bind(x, name, annotations.get(name))
            for name, x in zip(names, values, strict=True)
        ]
        captured = tuple((name, self._array(x, name, None)) for name, x in extras.arrays)
        self.is_simple &= not captured
        self.signature = Signature(tuple(args), tuple(self._types), captured=captured)

    def _label(self, name: str) -> str:
        return f"argument `{name}` of `{self._func.__name__}`"

    def _bind(self, x: Any, name: str, annotation: Annotation | None) -> Arg:
        if isinstance(annotation, ConstOf):
            return self._constant(x, name, annotation)
        if isinstance(x, int | float | complex | np.generic) and not isinstance(x, str):
            return self._number(x, name)
        if type(x) is Array or foreign.kind_of(x):
            return self._array(x, name, annotation)
        if isinstance(x, _CONSTANTS) or meaning_of(x) or _is_function(x):
            return ConstantArg(x, type(x))
        if is_struct(type(x)):
            self.owners[id(x)] += 1
            fields = struct_fields(type(x)).items()
            items = [self._bind(getattr(x, f), f"{name}.{f}", each) for f, each in fields]
            return GroupArg(type(x), tuple(items))
        if isinstance(x, list | dict) or _has_attributes(x):
            if id(x) in self._open:
                raise TypeError(f"{self._label(name)} is a {type(x).__name__} that holds itself")
            self._open.append(id(x))
            arg = self._container(x, name)
            self._open.pop()
            return arg
        if isinstance(x, tuple):
            items = [self._bind(item, f"{name}[{k}]", None) for k, item in enumerate(x)]
            return GroupArg(type(x) if hasattr(x, "_fields") else tuple, tuple(items))
        remedy = (
            "pass a function" if callable(x) else "pass arrays, numbers, or objects that hold them"
        )
        raise TypeError(f"{self._label(name)} is a {type(x).__name__}; {remedy}")

    def _container(self, x: Any, name: str) -> Arg:
        """Binds a list, a dict, or an object with attributes."""
        kind = type(x)
        if isinstance(x, list):
            return GroupArg(
                list, tuple(self._bind(y, f"{name}[{k}]", None) for k, y in enumerate(x))
            )
        if isinstance(x, dict):
            if not all(type(key) in (str, int) for key in x):
                raise TypeError(f"{self._label(name)} is a dict whose keys are not strings or ints")
            return NamedArg(dict, tuple((k, self._bind(x[k], f"{name}[{k!r}]", None)) for k in x))
        self.owners[id(x)] += 1
        declared = [f.name for f in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else []
        others = {*getattr(x, "__dict__", ()), *_slots(x)}.difference(declared)
        # Other attributes are bound only once a trace reads them, since they may hold anything.
        read = sorted(key for key in others if (kind, key) in self.extras.attributes)
        items = tuple((k, self._bind(getattr(x, k), f"{name}.{k}", None)) for k in declared + read)
        return NamedArg(kind, items, frozenset(others.difference(read)))

    def _constant(self, x: Any, name: str, annotation: ConstOf) -> Arg:
        if isinstance(x, np.generic) or (type(x) is Array and not x.shape):
            x = x.item()
        if isinstance(x, enum.Enum) or (annotation.kind is float and type(x) is int):
            x = annotation.kind(x)
        if not isinstance(x, annotation.kind):
            raise TypeError(f"{self._label(name)} must be {annotation}, not {type(x).__name__}")
        if isinstance(x, tuple):
            items = [self._constant(item, name, ConstOf(object)) for item in x]
            return GroupArg(tuple, tuple(items))
        if not isinstance(x, (int, float, *_CONSTANTS)):
            raise TypeError(f"{self._label(name)} holds a {type(x).__name__}, not a constant")
        return ConstantArg(x, type(x))

    def _number(self, x: Any, name: str) -> Arg:
        if isinstance(x, np.generic):
            if x.dtype not in FROM_NUMPY:
                raise TypeError(f"{self._label(name)} is a {x.dtype}, which kernels do not have")
            return NumberArg(self._add(x.item(), FROM_NUMPY[x.dtype], name), weak=False)
        kind = next(kind for kind in PYTHON_NUMBERS if isinstance(x, kind))
        if kind is int and not -(1 << 63) <= x < 1 << 63:
            raise ValueError(f"{self._label(name)} is {x}, which does not fit in 64 bits")
        return NumberArg(self._add(kind(x), PYTHON_NUMBERS[kind], name), weak=True)

    def _array(self, x: Any, name: str, annotation: Annotation | None) -> Arg:
        kind = None if type(x) is Array else foreign.kind_of(x)
        span = kind.device_span(x, self._label(name)) if kind else x._span
        array = None
        if kind and span is None:
            array = kind.to_numpy(x, self._label(name))
            span = foreign.plain_span(array, self._label(name))
        assert span
        staged = array if array is not None and span.source is not array else None
        layout = span.layout
        shape, weak = layout.type.shape, layout.role == "weak"
        is_value = isinstance(annotation, ValueOf | StructOf) or (
            layout.role != "array" and annotation is None
        )
        if isinstance(annotation, ArrayOf):
            dynamic = max(0, len(shape) - len(annotation.element))
            shape = shape[:dynamic] + layout.shape[dynamic:]
        elif is_value or (self._small_vectors and _is_small(layout.shape)):
            shape = layout.shape
        slot = self._slot_for(span, staged, ArrayType(layout.dtype, shape), name, is_value)
        if not (span.writeable if staged is None else staged.flags.writeable):
            self._read_only[slot] = name
        if kind and kind is not foreign.NUMPY:
            self._foreign.append((slot, kind, x))
        if not layout.shape and not isinstance(annotation, ArrayOf):
            if not (type(x) is np.ndarray and annotation is None and self._is_changed(name)):
                return NumberArg(slot, weak)
        return ValueArg(slot, weak) if is_value else ArrayArg(slot, isinstance(x, np.matrix))

    def _is_changed(self, name: str) -> bool:
        """Returns whether the func changes this parameter in place, and never rebinds it."""
        body = facts(self._func.definition)
        return name not in body.bound and (name in body.updated or name in body.changed)

    def _slot_for(
        self, span: Span, staged: np.ndarray | None, type: ArrayType, name: str, is_value: bool
    ) -> int:
        """Returns the position of an array's slot. An array that is passed twice has just one."""
        for k, other in enumerate(self.slots):
            known = self._types[k]
            if not isinstance(known, ArrayType) or (k in self._values) != is_value:
                continue
            if staged is not None and k in self._staged:
                same = staged.__array_interface__ == self._staged[k].__array_interface__
            else:
                same = span.is_same_view(other)
            if same:
                extents = zip(known.shape, type.shape, strict=True)
                self._types[k] = ArrayType(type.dtype, tuple(a or b for a, b in extents))
                self.slots[k] = other if span.source is None else span
                return k
        if is_value:
            self._values.add(len(self.slots))
        if staged is not None:
            self._staged[len(self.slots)] = staged
            self.is_simple = False
        return self._add(span, type, name)

    def _add(self, slot: Any, type: Type, name: str) -> int:
        self.slots.append(slot)
        self._types.append(type)
        self._names.append(name)
        return len(self.slots) - 1

    def unit_axes(self) -> tuple[tuple[int, int], ...]:
        """Returns the slot and the axis of each extent that is 1 and is not static."""
        return tuple(
            (k, axis)
            for k, type in enumerate(self._types)
            if isinstance(type, ArrayType)
            for axis, n in enumerate(self.slots[k].shape)
            if n == 1 and type.shape[axis] is None
        )

    def strided_slots(self) -> tuple[int, ...]:
        return tuple(k for k, x in enumerate(self.slots) if type(x) is Span and not x.layout.dense)

    def check_writes(self, writes: tuple[int, ...]) -> None:
        """Refuses to write an array that is read-only, or that overlaps itself or another."""
        for k in writes:
            span, label = self.slots[k], self._label(self._names[k])
            if k in self._read_only:
                raise ValueError(f"{self._label(self._read_only[k])} is written, but is read-only")
            if span.layout.overlaps_itself:
                raise ValueError(
                    f"{label} is written, but its elements overlap, as in a broadcast view"
                )
            for n, other in enumerate(self.slots):
                if n == k or type(other) is not Span or not self._overlap(k, n):
                    continue
                if other.shape and other.layout.role == "array":
                    raise ValueError(
                        f"{label} is written, and overlaps part of `{self._names[n]}`; pass the "
                        "whole array twice and index the parts in the kernel"
                    )
                self.slots[n] = copying.copy(other)  # A number or vector is passed by value.
                self.is_simple = False

    def _overlap(self, k: int, n: int) -> bool:
        if k in self._staged or n in self._staged:
            a, b = (self._staged.get(m, host_memory.peek(self.slots[m])) for m in (k, n))
            return np.shares_memory(a, b)
        return bool(self.slots[k].overlaps(self.slots[n]))

    def finish(self, writes: tuple[int, ...]) -> None:
        """Hands writes on to the caller's arrays. Call it after the launch, even if that raised."""
        for k, original in self._staged.items():
            if k in writes:
                original[...] = self.slots[k].source
        for k, kind, x in self._foreign:
            if k in writes:
                kind.was_written(x)


def _has_attributes(x: Any) -> bool:
    """Whether `x` is an instance of a dataclass, or of an ordinary class written in Python."""
    if isinstance(x, tuple | types.ModuleType | types.MethodType | functools.partial):
        return False
    return dataclasses.is_dataclass(x) or hasattr(x, "__dict__") or bool(_slots(x))


def _slots(x: Any) -> list[str]:
    """Returns the attributes that `x` has in `__slots__`."""
    members = (
        each for kind in type(x).__mro__ if "__slots__" in vars(kind) for each in vars(kind).items()
    )
    return [
        k for k, each in members if isinstance(each, types.MemberDescriptorType) and hasattr(x, k)
    ]


def _is_function(x: Any) -> bool:
    """Whether `x` is a function written in Python, one of Numba's, or one of NumPy's."""
    is_numpy = isinstance(x, np.ufunc | type(np.sum))
    return is_numpy or isinstance(getattr(x, "py_func", x), types.FunctionType)


def _is_small(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 2 and all(0 < n <= MOST_STATIC for n in shape)
