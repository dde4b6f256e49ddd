"""The annotations that a parameter or a field of a struct may have, and how they are parsed."""

import copy
import dataclasses
import inspect
import math
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, dataclass_transform

import numpy as np

from undertow.frontend.definitions.builtin import as_dtype
from undertow.frontend.definitions.vector import Vector, vector
from undertow.ir.types import DType

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class NumberOf:
    """The annotation `complex`, `float`, `int` or `bool`, which takes any width, or else a `dtype`.

    A weak number is converted to the `dtype`.
    """

    kind: type
    dtype: DType | None = None

    def accepts(self, dtype: DType, weak: bool) -> bool:
        if self.dtype and not weak:
            return dtype is self.dtype
        if self.kind is complex:
            return dtype.is_complex or (weak and dtype.kind != "b")
        if self.kind is float:  # as in Python's typing, a Python int will do
            return dtype.is_float or (weak and dtype.is_integer)
        return dtype.is_integer if self.kind is int else dtype.kind == "b"

    def __repr__(self) -> str:
        return f"ut.{self.dtype}" if self.dtype else self.kind.__name__


@dataclass(frozen=True)
class ValueOf:
    """The annotation of a vector or matrix. Calling it makes one from components or rows."""

    shape: tuple[int, ...]

    def __call__(self, *items: Any) -> Vector:
        weak = all(type(x) in (bool, int, float, complex) for x in np.array(items, object).flat)
        return vector(np.reshape(items, self.shape), weak)

    def __repr__(self) -> str:
        return f"ut.{'Vec' if len(self.shape) == 1 else 'Mat'}{list(self.shape)}"


@dataclass(frozen=True)
class ArrayOf:
    """The annotation of an array.

    `element` is the shape of the vectors or matrices that it holds. `rank` leaves out their axes.
    With a `struct`, it is an array of those, or one of floats that packs each along its last axis.
    """

    scalar: NumberOf | None = None
    rank: int | None = None
    element: tuple[int, ...] = ()
    struct: type | None = None

    def accepts(self, dtype: DType, shape: tuple[int | None, ...]) -> bool:
        """`shape` includes the element's axes. An extent of None is unknown, and fits anything."""
        rank = len(shape) - len(self.element)
        return (
            rank >= 0
            and (self.struct is None or bool(self.element))
            and self.rank in (None, rank)
            and all(n in (None, m) for n, m in zip(shape[rank:], self.element, strict=True))
            and (self.scalar is None or self.scalar.accepts(dtype, weak=False))
        )

    def __repr__(self) -> str:
        element = ValueOf(self.element) if self.element else self.scalar
        parts = StructOf(self.struct) if self.struct else element, self.rank
        inside = ", ".join(repr(part) for part in parts if part is not None)
        return f"ut.Array[{inside}]" if inside else "ut.Array"


@dataclass(frozen=True)
class ConstOf:
    """The annotation of a value of the Python type `kind`, on which a kernel is specialised."""

    kind: type

    def __repr__(self) -> str:
        return f"ut.Const[{self.kind.__name__}]"


@dataclass(frozen=True)
class StructOf:
    """The annotation of an instance of the struct class `kind`."""

    kind: type

    def __repr__(self) -> str:
        return self.kind.__name__


Annotation = NumberOf | ValueOf | ArrayOf | ConstOf | StructOf


if TYPE_CHECKING:  # to a type checker, `Const[int]` is `int`
    _T = TypeVar("_T")
    Const: TypeAlias = Annotated[_T, "constant"]
else:

    class Const:
        """`Const[int]` marks a parameter whose value the kernel is compiled for."""

        def __class_getitem__(cls, kind: type) -> ConstOf:
            if kind not in (int, float, bool, str, tuple):
                raise TypeError(f"ut.Const takes int, float, bool, str or tuple, not {kind!r}")
            return ConstOf(kind)


class Vec:
    """`Vec[n]` is a vector of `n` numbers."""

    def __class_getitem__(cls, n: int) -> ValueOf:
        return _value_of((n,), 1, "ut.Vec[3]")


class Mat:
    """`Mat[r, c]` is a matrix of `r` rows and `c` columns."""

    def __class_getitem__(cls, shape: tuple[int, int]) -> ValueOf:
        return _value_of(shape, 2, "ut.Mat[2, 3]")


def _value_of(shape: Any, rank: int, example: str) -> ValueOf:
    has_rank = isinstance(shape, tuple) and len(shape) == rank
    if not (has_rank and all(isinstance(n, int | np.integer) and n > 0 for n in shape)):
        raise TypeError(f"expected positive extents, as in {example}, not {shape!r}")
    return ValueOf(tuple(map(int, shape)))


def array_of(key: Any) -> ArrayOf:
    """Returns the annotation `ut.Array[key]`."""
    element, *rest = key if isinstance(key, tuple) and key else (key,)
    rank = rest[0] if rest else None
    if len(rest) > 1 or not (rank is None or (isinstance(rank, int) and rank >= 0)):
        raise TypeError(f"ut.Array[...] takes an element type and perhaps a rank, not {key!r}")
    parsed = parse(element)
    if isinstance(parsed, ValueOf):
        return ArrayOf(None, rank, parsed.shape)
    if isinstance(parsed, StructOf):
        size = packed_size(parsed.kind)
        return ArrayOf(NumberOf(float), rank, (size,) if size else (), parsed.kind)
    if isinstance(parsed, NumberOf) or element is Any:
        return ArrayOf(parsed if isinstance(parsed, NumberOf) else None, rank)
    raise TypeError(f"an array holds numbers, vectors, matrices or structs, not {element!r}")


def packed_size(kind: type) -> int:
    """Returns how many floats a struct has, or 0 if it may hold anything else."""
    sizes = [field_size(annotation) for annotation in struct_fields(kind).values()]
    return sum(sizes) if all(sizes) else 0


def is_packed(kind: object) -> bool:
    """Returns whether a struct class sets `__packed__`, and so serves as a vector of its floats.

    Outside kernels, its arrays are plain ones with the floats along their last axis.
    """
    return is_struct(kind) and hasattr(kind, "__packed__")


def field_size(annotation: Annotation | None) -> int:
    """Does what `packed_size` does, for one field."""
    if isinstance(annotation, StructOf):
        return packed_size(annotation.kind)
    if isinstance(annotation, ValueOf):
        return math.prod(annotation.shape)
    return int(isinstance(annotation, NumberOf) and annotation.kind is float)


def parse(written: object) -> Annotation | None:
    """Returns the meaning of an annotation, or None if it has none for undertow.

    A class may give its own meaning in the attribute `__annotation__`.
    """
    if isinstance(written, Annotation):
        return written
    if any(written is kind for kind in (complex, float, int, bool)):
        return NumberOf(written)  # type: ignore[arg-type]
    if is_struct(written):
        return StructOf(written)  # type: ignore[arg-type]
    if dtype := as_dtype(written):
        return NumberOf({"b": bool, "f": float, "c": complex}.get(dtype.kind, int), dtype)
    return getattr(written, "__annotation__", None) if isinstance(written, type) else None


def parse_all(
    annotations: Mapping[str, Any], module: dict[str, Any], scope: Mapping[str, Any]
) -> dict[str, Annotation]:
    """Parses each annotation. One that is a string is first evaluated in `scope` and `module`."""
    parsed = {}
    for name, written in annotations.items():
        for _ in range(2):  # `from __future__ import annotations` quotes a string again
            if isinstance(written, str):
                try:
                    written = eval(written, module, scope)
                except (NameError, SyntaxError) as error:
                    if "Array[" in written:  # ignoring it could change what indexing means
                        raise TypeError(
                            f"cannot read the annotation of `{name}`: {error}"
                        ) from None
                    written = None
        if annotation := parse(written):
            parsed[name] = annotation
    return parsed


def defining_scope(defined: Any, annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the local variables that the string annotations of `defined` may use.

    They come from the frame of the function that is defining it, which must still be running.
    """
    text = " ".join(written for written in annotations.values() if isinstance(written, str))
    if not text or "<locals>" not in defined.__qualname__:
        return {}
    owner = defined.__qualname__.rpartition(".<locals>")[0]
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != owner:
        frame = frame.f_back
    return {name: value for name, value in frame.f_locals.items() if name in text} if frame else {}


@dataclass_transform()
def struct(cls: Class) -> Class:
    """Makes a dataclass that groups numbers, vectors, matrices, arrays and other structs."""
    for name in inspect.get_annotations(cls):
        default = vars(cls).get(name)
        if isinstance(default, Vector) or is_struct(type(default)):  # Each instance gets a copy.
            setattr(cls, name, dataclasses.field(default_factory=default.copy))  # type: ignore[union-attr]
    dataclass_type: Any = cls if "__dataclass_fields__" in vars(cls) else dataclasses.dataclass(cls)
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        annotations |= inspect.get_annotations(base)
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    parsed = parse_all(annotations, module, defining_scope(cls, annotations))
    dataclass_type.__struct_fields__ = {
        f.name: parsed.get(f.name) for f in dataclasses.fields(dataclass_type)
    }
    if not hasattr(dataclass_type, "copy"):
        dataclass_type.copy = _copy
    return cls


def _copy(self: Any) -> Any:
    """Returns a struct with its own vectors, matrices and structs. Its arrays are shared."""
    result = copy.copy(self)
    for name, annotation in struct_fields(type(self)).items():
        value = getattr(self, name)
        if isinstance(value, Vector) or isinstance(annotation, ValueOf) or is_struct(type(value)):
            object.__setattr__(result, name, value.copy())
    return result


def is_struct(kind: object) -> bool:
    return isinstance(kind, type) and "__struct_fields__" in vars(kind)


def struct_fields(kind: type) -> dict[str, Annotation | None]:
    """Returns the annotation of each field of a struct class or a plain dataclass, in order."""
    if not is_struct(kind):
        return dict.fromkeys(field.name for field in dataclasses.fields(kind))
    fields: dict[str, Annotation | None] = vars(kind)["__struct_fields__"]
    return fields
