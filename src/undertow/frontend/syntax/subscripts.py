"""Attributes and subscripts: finding the place that one names, and reading it."""

import ast
import functools
import types
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from undertow.frontend.arrays import (
    access,
    choices,
    reshaping,
    selections,
    slices,
    struct_arrays,
    tensors,
    whole_arrays,
)
from undertow.frontend.arrays.selections import Selection
from undertow.frontend.control import lists, sequences
from undertow.frontend.control.branches import branch, switch
from undertow.frontend.control.sequences import Items, rows_of
from undertow.frontend.definitions.builtin import Builtin, ScalarType, scalar_type
from undertow.frontend.definitions.func import Func
from undertow.frontend.definitions.source import root_name
from undertow.frontend.definitions.vector import COMPONENTS
from undertow.frontend.syntax import elementwise, formatting, methods, standard_library
from undertow.frontend.syntax.methods import Accessor, Method
from undertow.frontend.unsupported import UnassignedError, Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.captures import MISSING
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
    Scoped,
    Struct,
    Tensor,
    View,
    describe,
    kind_of,
    known,
    quoted,
)
from undertow.ir.nodes import TRUE, Value

_METHODS = {"copy", "astype", "sum", "mean", "dot", "any", "all", "trace", "conjugate"}
_RENAMED = {"min": "amin", "max": "amax", "conj": "conjugate"}
_PARTS = {"real": 0, "imag": 1}


@dataclass
class TensorPart:
    """The place `tensor[keys]`, which has not been read yet."""

    tensor: Tensor
    keys: list[Any]
    name: str

    @property
    def needs_array(self) -> bool:
        """Whether the keys can only be applied to a copy of the tensor in a scratch array."""
        return any(selections.is_array_key(key) or _is_run_time_slice(key) for key in self.keys)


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
    if node.attr in _PARTS and isinstance(base, View):
        if base.dtype.is_complex or node.attr == "real":
            return Column(elementwise.part(_PARTS[node.attr], context, base))
    if isinstance(base, Struct) and node.attr in base.fields:
        cell = base.fields[node.attr]
        return Column(cell.read()) if struct_arrays.is_array(base) else Field(base, cell)
    return _attribute(context, read(context, base, node.value), node)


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
    if isinstance(base, TensorPart):
        if all(map(_is_position, base.keys)) and not any(map(selections.is_array_key, keys)):
            return TensorPart(base.tensor, base.keys + keys, name)
        base = tensors.get(context, base.tensor, base.keys, name)
    if isinstance(base, GrowingList) and isinstance(key, Scalar):
        return Entry(access.index(context, rows_of(context.b, base), keys), base, key)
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
        if any(isinstance(x, slice | str) for x in keys):
            raise Unsupported("`np.r_` and `np.c_` take only arrays and numbers in a kernel")
        return context.call(np.hstack if base is np.r_ else np.column_stack, (tuple(keys),), {})
    if base is np.mgrid and all(isinstance(k, slice) for k in keys):
        ranges = tuple((k.start, k.stop, k.step) for k in keys)
        return context.call(base, (ranges, isinstance(key, tuple)), {})
    if hasattr(base, "__class_getitem__") and base.__module__.startswith("undertow"):
        return base[key]
    raise mistyped(f"`{name}` is {describe(base)} here, which cannot be indexed")


def _entry(mapping: Dict, key: Any, name: str) -> Any:
    if not isinstance(key, str | int) or key not in mapping.entries:
        raise Unsupported(f"`{name}` can only be indexed by a constant among {[*mapping.entries]}")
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
    return Cell(_choose(context, selector, items), f"{name}[...]").read()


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


def _attribute(context: Context, owner: Any, node: ast.Attribute) -> Any:
    name = node.attr
    if isinstance(owner, Scalar | Tensor | View):
        if name in ("shape", "ndim", "size", "dtype", "itemsize"):
            return _layout(context, owner, name)
        if name in _PARTS:
            return elementwise.part(_PARTS[name], context, owner)
        if name == "T":
            return reshaping.transpose(context, owner)
        if name == "mT":
            return context.call(np.swapaxes, (owner, -1, -2), {})
        if name == "flat":
            return reshaping.reshape(context, owner, -1)
        if name == "tolist":
            return Method(standard_library.to_list, owner)
        if name in reshaping.METHODS:
            return Method(Builtin(name, id), owner)
        if name in _METHODS or name in _RENAMED:
            return Method(Builtin(_RENAMED.get(name, name), id), owner)
        if callable(method := getattr(np.ndarray, name, None)):
            return Method(method, owner)
    elif struct_arrays.is_array(owner) and name in ("shape", "ndim", "size"):
        return _layout(context, struct_arrays.columns(owner)[0], name)
    elif name in getattr(type(owner), "_fields", ()) and isinstance(owner, tuple):
        return getattr(owner, name)
    elif (member := methods.member(context, owner, node)) is not MISSING:
        return member
    elif isinstance(owner, Dict):
        if name in ("keys", "values", "items"):
            return Method(Builtin("python_tuple", id), tuple(getattr(owner.entries, name)()))
        if name == "get":
            return Method(standard_library.get, owner)
    elif isinstance(owner, List | GrowingList):
        raise lists.change_refusal()
    elif isinstance(owner, ScalarType):
        if name in ("kind", "itemsize", "type"):
            return {"kind": owner.ir.kind, "itemsize": owner.ir.size, "type": owner}[name]
    elif not isinstance(owner, Scoped | Struct | tuple):
        member = context.captures.attribute(owner, name)
        if member is not MISSING:
            plain = isinstance(member, types.ModuleType | Builtin | Func | np.ufunc)
            return member if plain else context.captures.constant(member, ast.unparse(node))
    raise Unsupported(
        f"`{ast.unparse(node.value)}` is {describe(owner)}, which has no `.{name}` here"
    )


def _layout(context: Context, owner: Scalar | Tensor | View, name: str) -> Any:
    """Returns `.shape`, `.ndim`, `.size` or `.dtype`."""
    b = context.b
    if name in ("dtype", "itemsize"):
        dtype = (owner if isinstance(owner, View) else kind_of(tensors.items_of(owner)[0])).dtype
        return scalar_type(dtype) if name == "dtype" else dtype.size
    if isinstance(owner, View) and context.frame.is_library:
        owner = access.require_uncut(b, owner)  # Built-ins for vectors need a constant shape.
    shape = access.shape_of(b, owner) if isinstance(owner, View) else tensors.shape_of(owner)
    if name == "size":
        return tensors.combine(b, "mul", (1, *shape))
    return shape if name == "shape" else len(shape)


def write_view(context: Context, view: View, value: Any, code: str | None) -> Any:
    """Stores `value` in a part of an array, or combines it with that by the operator `code`."""
    b, shape = context.b, view.small_shape
    is_array = isinstance(value, View) and bool(value.extents)
    if view.may_be_cut_short and not isinstance(value, Tensor | tuple):
        return _write_short_slice(context, view, value, code)
    if is_array and (shape is None or _needs_broadcasting(context, value, shape)):
        return whole_arrays.write(context, view, value, code)
    value = tensors.operand(b, value, shape and shape[-len(value.extents) :] if is_array else shape)
    if shape is None and isinstance(value, Tensor):
        if len(value.shape) != len(view.extents) or 1 in value.shape:
            return whole_arrays.write(context, view, value, code)
    if shape is not None and (isinstance(value, Tensor) or code not in (None, "add", "sub")):
        value = tensors.make(b, shape, tensors.broadcast(value, shape))
    return access.write(context, view, value, code)


def _needs_broadcasting(context: Context, value: View, shape: tuple[int, ...]) -> bool:
    """Returns whether an array of run-time size may differ from the last extents of `shape`."""
    if value.small_shape is not None:
        return False
    extents = access.dims(context.b, value)
    return len(extents) > len(shape) or any(n in context.unit_extents for n in extents)


def _write_short_slice(context: Context, view: View, value: Any, code: str | None) -> None:
    """Writes a short slice item by item if it is whole, and in a loop if it was cut short."""
    b = context.b
    is_short = isinstance(value, View) and value.may_be_cut_short
    is_whole = b("and", access.is_uncut(b, view), access.is_uncut(b, value) if is_short else TRUE)

    def write_whole() -> None:
        source = access.assume_uncut(b, value) if is_short else value
        write_view(context, access.assume_uncut(b, view), source, code)

    branch(context, is_whole, write_whole, lambda: whole_arrays.write(context, view, value, code))


def _atomic_place(code: str, context: Context, a: Any, index: Any) -> View:
    if not isinstance(a, View):
        raise mistyped(
            f"an atomic updates an array, not {describe(a)}", f"write `ut.{code}(a, i, v)`"
        )
    return access.index(context, a, index if isinstance(index, tuple) else [index])


def atomic(code: str, context: Context, a: Any, index: Any, v: Any) -> Any:
    return write_view(context, _atomic_place(code, context, a, index), v, code)


def atomic_exchange(context: Context, a: Any, index: Any, v: Any) -> Scalar:
    return _swap("exchange", context, a, index, v)


def atomic_cas(context: Context, a: Any, index: Any, expected: Any, new: Any) -> Scalar:
    return _swap("cas", context, a, index, new, expected)


def _swap(kind: str, context: Context, a: Any, index: Any, *operands: Any) -> Scalar:
    b, view = context.b, _atomic_place(f"atomic_{kind}", context, a, index)
    dtype = view.dtype
    if view.extents:
        raise mistyped(f"`atomic_{kind}` needs an index for each axis of {view.label}")
    values = [tensors.scalar(b, x, f"an operand of `atomic_{kind}`") for x in operands]
    if not all(each.is_integer for each in (dtype, *(kind_of(x).dtype for x in values))):
        raise mistyped(
            f"`atomic_{kind}` works only on integers", "convert a float's bits with `ut.bitcast`"
        )
    args = [view.array, *(numbers.convert_exactly(b, x, dtype) for x in values)]
    op = b.emit("accumulate", [*args, *access.address(b, view, ())], [dtype], attr=kind)
    access.note_write(context, view)
    return Number(op.result)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Scalar)


def combine(context: Context, code: str, x: Any, y: Any) -> Any:
    """Applies a binary operator to any operands, tuples included."""
    if (result := methods.binary(context, code, x, y)) is not NotImplemented:
        return result
    if isinstance(x, str | formatting.Text):
        return formatting.combine(context, code, x, y)
    if isinstance(x, GrowingList) != isinstance(y, GrowingList) and View in (type(x), type(y)):
        x, y = (lists.as_array(context, z) if isinstance(z, GrowingList) else z for z in (x, y))
    if code == "or" and isinstance(y, type | ScalarType):  # `isinstance` takes a tuple too.
        return x, y
    if isinstance(x, tuple) and isinstance(y, tuple) and code == "add":
        return LocalList(x + y) if isinstance(x, List) else x + y
    items, times = (x, y) if isinstance(x, tuple) else (y, x)
    if isinstance(items, tuple) and not isinstance(times, Tensor | View):
        if code == "mul" and isinstance(known(times), int) and known(times) <= 1024:
            return (LocalList if isinstance(items, List) else tuple)(items * known(times))
        if code == "mul" and isinstance(items, List) and [*map(_is_scalar, items)] == [True]:
            return lists.repeated(context, items[0], times)
        raise mistyped("tuples have no arithmetic", "make a vector with `ut.vec(*numbers)`")
    if code == "matmul":
        return context.call(Builtin("matmul", id), (x, y), {})
    return whole_arrays.binary(context, code, x, y)


def read_variable(context: Context, cell: Cell) -> Any:
    """Returns a variable's value, with a run-time check if it may be unassigned."""
    value = context.usable(cell.value, quoted(cell.name))
    if isinstance(value, MaybeAssigned):
        context.maybe_unassigned.add(cell)
        error: type[Exception] = TypeError if cell.may_be_none else UnassignedError
        fault = "is None here" if cell.may_be_none else "is read before it is assigned"
        message = f"`{cell.name}` {fault}; give it a value on every path"
        numbers.check(context.b, numbers.truth(context.b, value.assigned), error, message)
        value = value.value
    if isinstance(value, View):
        value.memory.note_read()
    if isinstance(value, Tensor) and not context.frame.is_library:
        value.cells[0].name = cell.name
    return value
