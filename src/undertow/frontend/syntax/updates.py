"""Changes in place: `a[i] = v`, `p.x = v` and every augmented assignment."""

import ast
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from undertow.frontend.arrays import (
    access,
    reshaping,
    selections,
    struct_arrays,
    tensors,
    whole_arrays,
)
from undertow.frontend.arrays.selections import Selection
from undertow.frontend.control import lists
from undertow.frontend.control.parallel import Shared
from undertow.frontend.definitions.annotations import StructOf
from undertow.frontend.definitions.source import root_name
from undertow.frontend.definitions.vector import COMPONENTS
from undertow.frontend.functions.calls import conform
from undertow.frontend.syntax import methods
from undertow.frontend.syntax.methods import Accessor
from undertow.frontend.syntax.operators import combine, refuse_numpy_matrices
from undertow.frontend.syntax.stores import write_view
from undertow.frontend.syntax.subscripts import (
    Column,
    Entry,
    Field,
    TensorPart,
    array_place,
    locate,
    read,
    read_variable,
)
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Cell,
    Dict,
    GrowingList,
    List,
    Scalar,
    Struct,
    Tensor,
    Unusable,
    View,
    kind_of,
    leaves,
)
from undertow.ir.nodes import TRUE


def store(context: Context, target: ast.Subscript | ast.Attribute, value: Any) -> None:
    """Traces `target = value`."""
    match target:
        case ast.Attribute(ast.Name(name), field) if cell := context.frame.find(name):
            if isinstance(cell.value, Struct):
                _declare(context, name, cell.value, field)
    match target:
        case ast.Attribute(ast.Name(name) as array, "shape"):
            if isinstance(view := context.evaluate(array), View):
                return _reshape_in_place(context, name, view, value)
    place, root = _locate_target(context, target), root_name(target)
    if isinstance(place, View | Selection | TensorPart):
        (value,) = lists.arrays_for_sequences(context, [value])
    if isinstance(place, Entry):
        lists.assign(context, context.frame.find(str(root)), place.key, value)  # type: ignore[arg-type]
    elif isinstance(place, Field):
        context.before_mutation(place.owner, root)
        context.write(place.cell, value)
    elif isinstance(place, View):
        write_view(context, place, value, None)
    elif isinstance(place, Accessor):
        _write_by_methods(place, value, target)
    elif isinstance(place, Struct):
        _write_structs(context, place, value)
    elif isinstance(place, Selection) or place.needs_array:
        _write_through_arrays(context, place, value, None, root)
    else:
        shape, found = tensors.choices(context, place.tensor.shape, place.keys, place.name)
        values = tensors.broadcast(tensors.operand(context.b, value, shape), shape)
        _replace(context, place.tensor, found, values, root)


def _declare(context: Context, name: str, owner: Struct, field: str) -> None:
    """Gives an object the attribute that is being assigned, if it lacks that."""
    if owner.is_being_made:
        return owner.declare(field)
    if field in owner.fields or dataclasses.is_dataclass(owner.kind):
        return None
    context.captures.require_bound(owner.kind, field)
    is_property = isinstance(getattr(owner.kind, field, None), property)
    if not is_property and (
        context.is_in_a_region_since(owner.created) or owner not in owner.roots
    ):
        raise Unsupported(
            f"`{name}` has no attribute `{field}`, and a branch or a loop cannot give it one",
            "assign it in `__init__`, or before the branch or the loop",
        )
    return owner.declare(field)


def _reshape_in_place(context: Context, name: str, view: View, shape: Any) -> None:
    """Traces `name.shape = shape`, by giving a new view to each variable that holds the array."""
    new = reshaping.reshape(context, view, shape)
    cells = [cell for frame in context.frames for cell in frame.variables.values()]
    held = (x for cell in cells for x in lists.inside(cell.value))
    is_the_callers = view.is_whole and any(x.array.op is None for x in view.memory.originals)
    if is_the_callers or new.memory is not view.memory or any(x is view for x in held):
        raise Unsupported(
            f"a kernel cannot assign `{name}.shape` here", f"write `{name} = {name}.reshape(...)`"
        )
    for cell in cells:
        if cell.value is view:
            context.write(cell, new)
        elif isinstance(cell.value, View) and _is_same_view(cell.value, view):
            context.write(cell, Unusable(f"may be `{name}`, whose shape has been assigned"))


def _is_same_view(x: View, y: View) -> bool:
    return (x.memory, x.prefix, x.window) == (y.memory, y.prefix, y.window)


def _write_by_methods(place: Accessor, value: Any, target: ast.expr) -> None:
    if place.write is None:
        method = "a setter" if isinstance(target, ast.Attribute) else "`__setitem__`"
        raise Unsupported(f"cannot assign to `{ast.unparse(target)}`", f"give its class {method}")
    place.write(value)


def _write_structs(context: Context, array: Any, value: Any) -> None:
    """Stores a struct, or an array of structs, in a part of an array of them."""
    if not (isinstance(value, Struct) and value.kind is array.kind):
        value = conform(context, value, StructOf(array.kind.__element__), "the value")
    for name, cell in array.fields.items():
        place, part = cell.read(), value.fields[name].read()
        if isinstance(place, Struct):
            _write_structs(context, place, part)
        elif isinstance(place, Selection):
            selections.write(context, place, part, None)
        else:
            write_view(context, place, part, None)


def _locate_target(
    context: Context, target: ast.Subscript | ast.Attribute, is_update: bool = False
) -> View | Selection | TensorPart | Field | Accessor | Struct | Entry:
    place = locate(context, target)
    if isinstance(place, Column):
        return place.value  # type: ignore[no-any-return]
    if isinstance(place, Accessor):
        return place
    if isinstance(target, ast.Subscript) and struct_arrays.is_array(place):
        return place  # type: ignore[no-any-return]
    if isinstance(place, Entry):
        if is_update and isinstance(place.value, View) and place.value.extents:
            return place.value  # The item stays the same array.
        if isinstance(place.container, Dict):
            raise Unsupported(
                "a dict cannot be changed in a kernel", "write into its arrays with `[:]`"
            )
        if isinstance(target.value, ast.Name) and context.frame.find(target.value.id):
            return place
        raise lists.change_refusal()
    own = isinstance(target, ast.Subscript) or target.attr in COMPONENTS
    if isinstance(place, Field) or (own and isinstance(place, View | Selection | TensorPart)):
        return place
    cell = context.frame.find(root_name(target) or "")
    if cell and isinstance(cell.value, List):
        raise lists.change_refusal()
    raise Unsupported(
        f"cannot assign to `{ast.unparse(target)}`",
        "only arrays, vectors, matrices and structs can be changed in place",
    )


def _write_through_arrays(
    context: Context, place: Selection | TensorPart, value: Any, code: str | None, root: str | None
) -> None:
    """Writes a selection, or a part of a vector or matrix by way of a scratch array."""
    if code == "matmul":
        raise Unsupported("`@=` cannot follow an array of indices", "write `a[k] = a[k] @ b`")
    if isinstance(place, Selection):
        if code:
            refuse_truncation(place.view, code, value)
        return selections.write(context, place, value, code)
    array = whole_arrays.as_array(context, place.tensor)
    part = array_place(context, array, place.keys)
    if code:
        refuse_truncation(replace(array, name=place.name), code, value)
    if isinstance(part, Selection):
        selections.write(context, part, value, code)
    else:
        write_view(context, part, value, code)
    items = tensors.items_of(access.load(context.b, array, place.tensor.shape))
    _replace(context, place.tensor, [(TRUE, list(range(len(items))))], items, root)


def _replace(
    context: Context,
    tensor: Tensor,
    found: Sequence[tensors.Choice],
    values: Sequence[Scalar],
    root: str | None,
) -> None:
    """Replaces the items of a vector or matrix that `found` picks."""
    items = tensors.replaced(context, tensor, found, values)
    context.before_mutation(tensor, root)
    context.write(tensor.cells[0], items)


def update(context: Context, target: ast.expr, code: str, operand: Callable[[], Any]) -> None:
    """Traces `target op= operand()`, where `code` is the IR's name for the operator."""
    root, owner = root_name(target), None
    if isinstance(target, ast.Subscript | ast.Attribute):
        place: Any = _locate_target(context, target, is_update=True)
    else:
        place = context.frame.variables[str(root)]
    if isinstance(place, Entry):
        value = _updated(context, code, read(context, place, target), operand())
        return lists.assign(context, context.frame.find(str(root)), place.key, value)  # type: ignore[arg-type]
    if isinstance(place, Accessor):
        return _write_by_methods(place, _updated(context, code, place.read(), operand()), target)
    if isinstance(place, Struct):
        value = _updated(context, code, struct_arrays.read(context, place, False), operand())
        return _write_structs(context, place, value)
    if isinstance(place, Field):
        owner, place = place.owner, place.cell
    if isinstance(place, Cell):
        cell = place
        if isinstance(cell.value, Shared):
            return _reduce(context, cell.value, code, operand())
        place = read_variable(context, cell)
        if isinstance(place, List | GrowingList) and code == "add" and not owner:
            return lists.change(context, cell, "extend", operand())  # type: ignore[no-any-return]
        if isinstance(place, List | GrowingList):
            raise lists.change_refusal()
        if not isinstance(place, Tensor | View):
            value = _updated(context, code, place, operand())
            if owner:
                context.before_mutation(owner, root)
            return context.write(cell, value)
    if isinstance(place, Selection) or (isinstance(place, TensorPart) and place.needs_array):
        return _write_through_arrays(context, place, operand(), code, root)
    if isinstance(place, View):
        return _update_view(context, place, code, operand, isinstance(target, ast.Name))
    part = (
        place
        if isinstance(place, TensorPart)
        else TensorPart(place, [], root or ast.unparse(target))
    )
    _update_part(context, part, code, operand, root)


def _updated(context: Context, code: str, old: Any, operand: Any) -> Any:
    """Returns what `old op= operand` assigns. An array, a vector or a matrix changes in place."""
    if isinstance(old, View) and old.extents:
        _update_view(context, old, code, lambda: operand)
    elif isinstance(old, Tensor):
        _update_part(context, TensorPart(old, [], "this value"), code, lambda: operand, None)
    elif (new := methods.in_place(context, code, old, operand)) is NotImplemented:
        return combine(context, code, old, operand)
    else:
        return new
    return old


def _update_view(
    context: Context, view: View, code: str, operand: Callable[[], Any], is_variable: bool = False
) -> None:
    """Updates a part of an array. One element truncates a float, unless a variable holds it."""
    writes = view.memory.writes
    value = operand()
    if view.memory.writes != writes:
        raise Unsupported(
            f"the right side of this update writes {view.label} too",
            "assign the right side to a variable first",
        )
    refuse_numpy_matrices(context, code, view, value)
    if view.extents or is_variable:
        refuse_truncation(view, code, value)
    if code == "matmul":
        write_view(context, view, combine(context, code, view, value), None)
    else:
        write_view(context, view, value, code)


def refuse_truncation(view: View, code: str, value: Any) -> None:
    """Refuses, as NumPy does, to update an array of integers with a result that is a float."""
    dtypes = (x.dtype if isinstance(x, View) else kind_of(x).dtype for x in leaves(value))
    if not view.dtype.is_inexact and (code == "div" or any(d.is_float for d in dtypes)):
        raise mistyped(
            f"{view.label} holds {view.dtype}, so a float result cannot be stored in place",
            "make a new array, as in `a = a / 2`, or use `//=`",
        )


def _update_part(
    context: Context, part: TensorPart, code: str, operand: Callable[[], Any], root: str | None
) -> None:
    b, tensor = context.b, part.tensor
    shape, found = tensors.choices(context, tensor.shape, part.keys, part.name)
    contents = tensor.cells[0].value
    if isinstance(contents, Shared):
        values = tensors.broadcast(tensors.operand(b, operand(), shape), shape)
        return contents.update(context, code, found, values)
    old = None if shape else tensors.read(b, tensor, shape, found)
    value = operand()
    old = tensors.read(b, tensor, shape, found) if old is None else old
    values = tensors.broadcast(tensors.binary(b, code, old, value), shape)
    dtype, weak = kind_of(tensor.items[0])
    if shape and not weak and not dtype.is_inexact and kind_of(values[0]).dtype.is_float:
        raise mistyped(
            f"`{part.name}` holds {dtype}, so a float result cannot be stored in place",
            "write `v = v + w`",
        )
    _replace(context, tensor, found, values, root)


def _reduce(context: Context, variable: Shared, code: str, value: Any) -> None:
    """Updates the whole of a reduction variable."""
    shape = variable.shape
    if code == "div":
        code, value = "mul", combine(context, "div", 1, value)
    values = tensors.broadcast(tensors.operand(context.b, value, shape), shape)
    variable.update(context, code, [(TRUE, list(range(len(values))))], values)
