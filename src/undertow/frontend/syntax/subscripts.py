"""Attributes and subscripts: finding the place that one names, and reading it."""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from undertow.frontend.arrays import (
    access,
    choices,
    list_items,
    selections,
    slices,
    struct_arrays,
    tensors,
    whole_arrays,
)
from undertow.frontend.arrays.selections import Selection
from undertow.frontend.control import lists, sequences
from undertow.frontend.control.branches import switch
from undertow.frontend.control.sequences import Items
from undertow.frontend.definitions.source import root_name
from undertow.frontend.definitions.vector import COMPONENTS
from undertow.frontend.syntax import attributes, elementwise, methods
from undertow.frontend.syntax.formatting import Text, plain
from undertow.frontend.syntax.methods import Accessor
from undertow.frontend.unsupported import UnassignedError, Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.holes import Hole
from undertow.frontend.values.traced import (
    Cell,
    Dict,
    GrowingList,
    List,
    LocalList,
    MaybeAssigned,
    Number,
    Scalar,
    Struct,
    Tensor,
    Unusable,
    View,
    describe,
    kind_of,
    known,
    quoted,
)
from undertow.ir.nodes import Value


@dataclass
class TensorPart:
    """The place `tensor[keys]`, which has not been read yet."""

    tensor: Tensor
    keys: list[Any]
    name: str

    @property
    def needs_array(self) -> bool:
        """Whether the keys can only be applied to a copy of the tensor in a scratch array."""
        if any(selections.is_array_key(key) or _is_run_time_slice(key) for key in self.keys):
            return True
        keys = [key for key in self.keys if key is not None]
        pairs = list(zip(keys, self.tensor.shape, strict=False))
        if Ellipsis in keys:
            last = zip(keys[: keys.index(Ellipsis) : -1], self.tensor.shape[::-1], strict=False)
            pairs[keys.index(Ellipsis) :] = last
        # A vector or matrix is never empty.
        return any(isinstance(k, slice) and not range(n)[tensors.static_slice(k)] for k, n in pairs)


def _is_run_time_slice(key: Any) -> bool:
    bounds = (key.start, key.stop, key.step) if isinstance(key, slice) else ()
    return any(x is not None and known(x) is None for x in bounds)


def array_place(context: Context, view: View, keys: list[Any]) -> View | Selection:
    if any(map(selections.is_array_key, keys)):
        return selections.select(context, view, keys)
    return slices.subscript(context, view, keys)


@dataclass
class Field:
    """A field of a struct, as a place."""

    owner: Struct
    cell: Cell


@dataclass
class Entry:
    """An item of a list or a dict, as a place."""

    value: Any
    container: List | GrowingList | Dict
    key: Any


@dataclass
class Column:
    """An attribute that is the array `value`, and writes that when it is assigned.

    It is a field of an array of structs, or the `.real` or `.imag` of an array.
    """

    value: Any


def locate(context: Context, node: ast.expr) -> Any:
    """Evaluates `node`, but returns a place that it names without reading it.

    A place is a `View`, a `Selection`, a `TensorPart`, a `Field`, an `Entry`, a `Column`, an
    `Accessor`, or a part of an array of structs.
    """
    if not isinstance(node, ast.Subscript | ast.Attribute):
        return context.evaluate(node)
    base, name = locate(context, node.value), root_name(node) or ast.unparse(node.value)
    base = base.value if isinstance(base, Entry | Column) else base
    if isinstance(base, Field | Selection | Accessor) or (
        isinstance(base, TensorPart) and base.needs_array
    ):
        base = read(context, base, node.value)
    if isinstance(node, ast.Subscript):
        key = context.evaluate(node.slice)
        is_several = isinstance(key, tuple) and not isinstance(key, List)
        return _subscript(context, base, list(key) if is_several else [key], name, key)
    if node.attr in COMPONENTS and _rank(base) == 1:
        return _subscript(context, base, [COMPONENTS[node.attr]], name, None)
    if node.attr in attributes.PARTS and isinstance(base, View):
        if base.dtype.is_complex or node.attr == "real":
            return Column(elementwise.part(attributes.PARTS[node.attr], context, base))
    if isinstance(base, Struct) and node.attr in base.fields:
        cell = base.fields[node.attr]
        return Column(cell.read()) if struct_arrays.is_array(base) else Field(base, cell)
    return attributes.read(context, read(context, base, node.value), node)


def read(context: Context, place: Any, node: ast.expr) -> Any:
    """Returns the value of what `locate` found for `node`."""
    place = place.value if isinstance(place, Entry | Column) else place
    if isinstance(place, Accessor):
        return place.read()
    if struct_arrays.is_array(place):
        return struct_arrays.read(context, place)
    if isinstance(place, TensorPart) and place.needs_array:
        copy = whole_arrays.as_alias(context, place.tensor)
        place = array_place(context, replace(copy, name=place.name), place.keys)
    if isinstance(place, Selection):
        return selections.read(context, place)
    if isinstance(place, TensorPart):
        return tensors.get(context, place.tensor, place.keys, place.name)
    if isinstance(place, Field):
        return place.cell.read()
    if isinstance(place, View) and (not place.is_whole or isinstance(node, ast.Subscript)):
        return access.load_if_element(context.b, place)
    return place


def _rank(base: Any) -> int | None:
    if isinstance(base, TensorPart):
        added = sum(key is None for key in base.keys)
        return len(base.tensor.shape) + added - sum(map(_is_position, base.keys))
    if isinstance(base, Tensor):
        return len(base.shape)
    return len(base.extents) if isinstance(base, View) else None


def _is_position(key: Any) -> bool:
    return not (key is None or key is Ellipsis or isinstance(key, slice))


def _subscript(context: Context, base: Any, keys: list[Any], name: str, key: Any) -> Any:
    if isinstance(base, View | Tensor | TensorPart):
        keys = lists.arrays_for_sequences(context, keys)
    if isinstance(base, TensorPart):
        if all(map(_is_position, base.keys)) and not any(map(selections.is_array_key, keys)):
            return TensorPart(base.tensor, base.keys + keys, name)
        base = tensors.get(context, base.tensor, base.keys, name)
    if isinstance(base, GrowingList) and isinstance(key, Scalar):
        return Entry(list_items.item(context, base, key), base, key)
    if isinstance(base, GrowingList) and isinstance(key, slice):
        part = slices.subscript(context, list_items.rows_of(context, base), keys)
        return list_items.of_rows(context.b, whole_arrays.copy(context, part), base.form)
    if struct_arrays.is_array(base):
        return struct_arrays.subscript(context, base, keys)
    if accessor := methods.item(context, base, key):
        return accessor
    if isinstance(base, Dict):
        return Entry(_entry(base, key, name), base, key)
    if isinstance(base, View):
        return array_place(context, base, keys)
    if isinstance(base, Tensor):
        return TensorPart(base, keys, name)
    if isinstance(base, tuple):
        item = _tuple_item(context, base, key, name)
        return Entry(item, base, key) if isinstance(base, List) else item
    if isinstance(base, Items) and base.is_range and isinstance(key, Scalar):
        return base.item(sequences.position(context, base, key))
    if base is np.s_ or base is np.index_exp:
        return key if base is np.s_ else tuple(keys)
    if base is np.r_ or base is np.c_:
        if any(isinstance(x, str) for x in keys):
            raise Unsupported("`np.r_` and `np.c_` take no string in a kernel", "use `np.stack`")
        keys = [
            _subscript(context, np.mgrid, [x], name, x) if isinstance(x, slice) else x for x in keys
        ]
        return context.call(np.hstack if base is np.r_ else np.column_stack, (tuple(keys),), {})
    if (base is np.mgrid or base is np.ogrid) and all(isinstance(k, slice) for k in keys):
        ranges = tuple((k.start, k.stop, k.step) for k in keys)
        return context.call(base, (ranges, isinstance(key, tuple)), {})
    if hasattr(base, "__class_getitem__") and base.__module__.startswith("undertow"):
        return base[key]
    raise mistyped(f"`{name}` is {describe(base)} here, which cannot be indexed")


def _entry(mapping: Dict, key: Any, name: str) -> Any:
    key = plain(key) if isinstance(key, Text) else key
    if not isinstance(key, str | int) or key not in mapping.entries:
        message = f"`{name}` can only be indexed by a constant among {[*mapping.entries]}"
        unknowns = tuple(map(Number, key.values)) if isinstance(key, Text) else (key,)
        raise Unsupported(message, unknowns=unknowns)
    return mapping.entries[key]


def _tuple_item(context: Context, items: tuple[Any, ...], key: Any, name: str) -> Any:
    if isinstance(key, slice):
        part = items[tensors.static_slice(key)]
        return LocalList(part) if isinstance(items, List) else part
    fixed = known(key)
    if isinstance(fixed, int) and -len(items) <= fixed < len(items):
        return items[fixed]
    if not items:
        raise Unsupported(f"`{name}` is an empty tuple, and cannot be indexed")
    if all(isinstance(item, Scalar) for item in items) and not _would_change_integers(items):
        _, found = tensors.choices(context, (len(items),), [key], name)
        values = tensors.make(context.b, (len(items),), items)
        return tensors.read(context.b, values, (), found)  # type: ignore[arg-type]
    selector = tensors.position(context, (len(items),), 0, key, name)
    if isinstance(chosen := _choose(context, selector, items), Unusable):
        raise Unusable(chosen.reason, chosen.hint, (key,)).error(f"`{name}[...]`")
    return chosen


def _choose(context: Context, selector: Value, items: Sequence[Any]) -> Any:
    """Returns `items[selector]`. Like arrays are not copied, even inside tuples and structs."""

    def pick(options: Sequence[Any]) -> Any:
        arms = [functools.partial(options.__getitem__, k) for k in range(len(options))]
        return switch(context, selector, arms)

    return pick(choices.with_chosen_arrays(context, selector, items))


def _would_change_integers(items: Sequence[Scalar]) -> bool:
    """Returns whether promoting the items to one dtype could change the value of an integer."""
    hole = functools.reduce(Hole.join, map(Hole.of, items))
    return hole.is_mixed or hole.kind != numbers.promote(map(kind_of, items))


def read_variable(context: Context, cell: Cell) -> Any:
    """Returns a variable's value, with a run-time check if it may be unassigned."""
    value = context.usable(cell.value, quoted(cell.name))
    if isinstance(value, MaybeAssigned):
        context.maybe_unassigned.add(cell)
        error: type[Exception] = TypeError if cell.may_be_none else UnassignedError
        fault = "is None here" if cell.may_be_none else "is read before it is assigned"
        message = f"`{cell.name}` {fault}; give it a value on every path"
        if cell.needs_an_iteration:
            message = (
                f"`{cell.name}` gets another type or shape in a loop, which ran no times; "
                "give it that one before the loop"
            )
        numbers.check(context.b, numbers.truth(context.b, value.assigned), error, message)
        value = value.value
    if isinstance(value, View):
        value.memory.note_read()
    if isinstance(value, Tensor) and not context.frame.is_library:
        value.cells[0].name = cell.name
    return value
