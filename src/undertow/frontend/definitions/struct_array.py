"""The classes of arrays of structs. Such an array is itself a struct, with an array per field."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from undertow.frontend.definitions.annotations import (
    Annotation,
    ArrayOf,
    NumberOf,
    StructOf,
    ValueOf,
    array_of,
    is_packed,
    is_struct,
    packed_size,
    struct_fields,
)
from undertow.frontend.definitions.builtin import scalar_type
from undertow.frontend.hooks import hooks


class StructArray:
    """An array of the struct `__element__`, as `ut.zeros(n, Body)` makes it.

    A subscript gives a view, and assigning a field writes that field's array.
    """

    __element__: ClassVar[type]

    def __getattr__(self, name: str) -> Any:  # A field of the same name takes precedence.
        if name not in ("shape", "ndim"):
            raise AttributeError(f"an array of {self.__element__.__name__} has no `.{name}`")
        return _shape(self) if name == "shape" else len(_shape(self))

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)[...] = value

    def __len__(self) -> int:
        if not _shape(self):
            raise TypeError("an array of rank 0 has no length")
        return _shape(self)[0]

    def __iter__(self) -> Iterator["StructArray"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> "StructArray":
        key = _within(key, len(_shape(self)))
        return _mapped(self, lambda field: field[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, self.__element__ | type(self)):
            raise TypeError(f"an array of {self.__element__.__name__} cannot hold {value!r}")
        for name, field in vars(self).items():
            field[_within(key, len(_shape(self)))] = getattr(value, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Returns a copy that has the numbers of each struct along its last axis."""
        if copy is False:
            raise ValueError("an array of structs cannot become a NumPy array without a copy")
        shape, fields = _shape(self), map(np.asarray, vars(self).values())
        columns = [x.reshape(*shape, int(np.prod(x.shape[len(shape) :]))) for x in fields]
        return np.concatenate(columns, axis=-1, dtype=dtype)

    def copy(self) -> "StructArray":
        return _mapped(self, lambda field: field.copy())

    def __copy__(self) -> "StructArray":
        return _new(type(self), vars(self))

    def __reduce__(self) -> Any:
        return hooks.zeros, (_shape(self), self.__element__), vars(self)


def _shape(array: StructArray) -> tuple[int, ...]:
    name, annotation = next(iter(struct_fields(type(array)).items()))
    field = vars(array)[name]
    if not isinstance(annotation, ArrayOf):
        return _shape(field)
    return tuple(field.shape[: field.ndim - len(annotation.element)])


def _within(key: Any, rank: int) -> tuple[Any, ...]:
    """Returns a key that reaches only the first `rank` axes, and gives a view where it can."""
    keys = [*key] if isinstance(key, tuple) else [key]
    used = sum(np.ndim(k) if _is_mask(k) else k is not None and k is not ... for k in keys)
    if used > rank:
        raise IndexError(f"too many indices for an array of structs of rank {rank}")
    spread = ([slice(None)] * (rank - used) if k is ... else [k] for k in keys)
    return (*(k for group in spread for k in group), ...)


def _is_mask(key: Any) -> bool:
    return bool(getattr(key, "dtype", None) == np.bool_)


def _mapped(array: StructArray, f: Callable[[Any], Any]) -> StructArray:
    return _new(type(array), {name: f(field) for name, field in vars(array).items()})


def _new(kind: type[StructArray], fields: dict[str, Any]) -> StructArray:
    array = object.__new__(kind)
    vars(array).update(fields)
    return array


def element_types(kind: type) -> dict[str, Any]:
    """Returns, for each field of a struct, the `dtype` with which `ut.zeros` makes its array."""
    found: dict[str, Any] = {}
    for name, annotation in struct_fields(kind).items():
        match annotation:
            case NumberOf(python, dtype):
                found[name] = scalar_type(dtype) if dtype else python
            case StructOf(inner):
                found[name] = inner
            case ValueOf():
                found[name] = annotation
            case _:
                raise TypeError(
                    f"an array cannot hold a {kind.__name__}, whose field `{name}` is not "
                    "annotated as a number, a vector, a matrix or a struct of those"
                )
    if not found:
        raise TypeError(f"an array cannot hold a {kind.__name__}, which has no fields")
    return found


def is_element_type(dtype: Any) -> bool:
    """Returns whether `dtype` is a struct class, or the type of a vector or matrix."""
    return isinstance(dtype, ValueOf) or is_struct(dtype)


def make(kind: Any, make_array: Callable[[tuple[int, ...], Any], Any]) -> Any:
    """Returns an array of an element type, by calling `make_array(last_extents, dtype)`."""
    if isinstance(kind, ValueOf):
        return make_array(kind.shape, float)
    if is_packed(kind):
        return make_array((packed_size(kind),), float)
    fields = {name: make_array((), dtype) for name, dtype in element_types(kind).items()}
    return _new(array_class(kind), fields)


@functools.cache
def array_class(kind: type) -> type[StructArray]:
    def column(annotation: Annotation | None) -> Annotation:
        if isinstance(annotation, StructOf):
            inner = annotation.kind
            return array_of(inner) if is_packed(inner) else StructOf(array_class(inner))
        return ArrayOf(element=annotation.shape if isinstance(annotation, ValueOf) else ())

    fields = {name: column(annotation) for name, annotation in struct_fields(kind).items()}
    return dataclasses.make_dataclass(
        f"{kind.__name__}Array",
        fields,
        bases=(StructArray,),
        namespace={"__element__": kind, "__struct_fields__": fields},
        init=False,
        eq=False,
    )
