"""What structs and named tuples have from their classes: methods, properties and operators."""

import ast
import inspect
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from undertow.frontend.arrays import tensors
from undertow.frontend.control import sequences
from undertow.frontend.definitions.annotations import is_struct
from undertow.frontend.definitions.builtin import Builtin, ScalarType
from undertow.frontend.definitions.func import Func
from undertow.frontend.definitions.vector import Vector
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.captures import MISSING
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Callback,
    Dict,
    GrowingList,
    List,
    Number,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    View,
    describe,
    number,
)
from undertow.ir.nodes import Value

# These operators have other names in the IR than in Python.
_OPERATORS = {"div": "truediv", "shl": "lshift", "shr": "rshift"}
# Each comparison has the name of its method, and of the one to try with the operands swapped.
_COMPARISONS: dict[type, tuple[str, str]] = {
    ast.Lt: ("lt", "gt"),
    ast.LtE: ("le", "ge"),
    ast.Gt: ("gt", "lt"),
    ast.GtE: ("ge", "le"),
    ast.Eq: ("eq", "eq"),
    ast.NotEq: ("ne", "ne"),
}
_BUILTINS = {
    f"python_{name}": f"__{name}__" for name in "len abs complex float int bool pow round".split()
}
SPARSE_PRODUCT = Builtin("sparse_product", id)


@dataclass(eq=False)
class Method(Scoped):
    """A function that is bound to its first argument."""

    function: Any
    owner: Any
    description = "a method"


@dataclass(eq=False)
class Super(Scoped):
    """The result of `super()` in a method of the class `kind`."""

    kind: type
    instance: Any
    description = "`super()`"


@dataclass
class Accessor:
    """A place that methods read and write: a property, or an item of a struct."""

    read: Callable[[], Any]
    write: Callable[[Any], Any] | None


def _own_class(value: Any) -> type | None:
    """Returns the class of a struct or a named tuple."""
    if isinstance(value, Struct):
        return value.kind
    return type(value) if isinstance(value, tuple) and hasattr(value, "_fields") else None


def is_scipy_sparse(value: Any) -> bool:
    return class_of(value).__module__.startswith("scipy.sparse")


def _has_source(function: Any) -> bool:
    """The methods that `dataclass` generates, and those of arrays of structs, are not traced."""
    if not isinstance(function, types.FunctionType):
        return isinstance(function, Func)
    is_ours = str(function.__module__).startswith("undertow.frontend")
    return not is_ours and function.__code__.co_filename != "<string>"


def special(context: Context, value: Any, name: str) -> Method | None:
    """Returns the special method `name` of a value, if its class defines one."""
    kind = _own_class(value)
    function = kind and context.captures.attribute(kind, name)
    return Method(function, value) if _has_source(function) else None


def result(context: Context, method: Any, *args: Any) -> Any:
    """Calls a method that the program reaches by an operator or an attribute."""
    outer = context.frame.passed_names
    context.frame.passed_names = frozenset(context.frame.variables)
    with context.within(method.function):
        value = context.call(method, args, {})
    context.frame.passed_names = outer
    return context.usable(value, f"the result of `{method.function.__name__}`")


def _first_implemented(context: Context, *calls: tuple[str, Any, Any]) -> Any:
    for name, owner, other in calls:
        if method := special(context, owner, f"__{name}__"):
            if (value := result(context, method, other)) is not NotImplemented:
                return value
    return NotImplemented


def binary(context: Context, code: str, x: Any, y: Any) -> Any:
    """Applies an operator as the class of either operand defines it, or returns NotImplemented."""
    name = _OPERATORS.get(code, code)
    if is_scipy_sparse(x) and code == "matmul":
        return context.call(SPARSE_PRODUCT, (x, y), {})
    if is_scipy_sparse(x) or is_scipy_sparse(y):
        raise mistyped(
            "a sparse matrix has only `matrix @ x` in a kernel", "do the rest on the host"
        )
    value = _first_implemented(context, (name, x, y), (f"r{name}", y, x))
    if value is NotImplemented and any(isinstance(z, Struct) for z in (x, y)):
        raise mistyped(
            f"this operator is not defined for {describe(x)} and {describe(y)}",
            f"give the struct a method `__{'r' * (not isinstance(x, Struct))}{name}__`",
        )
    return value


def in_place(context: Context, code: str, x: Any, y: Any) -> Any:
    return _first_implemented(context, (f"i{_OPERATORS.get(code, code)}", x, y))


def compare(context: Context, op: type, x: Any, y: Any) -> Any:
    """Does what `binary` does, for a comparison or `in`."""
    if op in (ast.In, ast.NotIn):
        value = _first_implemented(context, ("contains", y, x))
        return value if value is NotImplemented else _as_bool(context, value, op is ast.In)
    if op not in _COMPARISONS:
        return NotImplemented
    name, swapped = _COMPARISONS[op]
    value = _first_implemented(context, (name, x, y), (swapped, y, x))
    if value is NotImplemented and op is ast.NotEq:
        value = compare(context, ast.Eq, x, y)
        return value if value is NotImplemented else _as_bool(context, value, False)
    return value


def _as_bool(context: Context, value: Any, wanted: bool) -> Any:
    test = truth(context, value)
    return number(test if wanted else context.b("not", test), weak=True)


def truth(context: Context, value: Any) -> Value:
    """Returns `bool(value)` as an IR value."""
    b = context.b
    if isinstance(value, GrowingList | Dict):
        return numbers.truth(b, sequences.length(context, value))
    if isinstance(value, View | Tensor) and (item := _only_item(context, value)) is not None:
        return numbers.truth(b, item)
    method = special(context, value, "__bool__") or special(context, value, "__len__")
    return tensors.truth(context.b, result(context, method) if method else value)


def _only_item(context: Context, a: View | Tensor) -> Scalar | None:
    """Returns the number in an array whose shape is all 1s, or else None."""
    shape = a.shape if isinstance(a, Tensor) else a.small_shape
    if shape is None or any(n != 1 for n in shape):
        return None
    return tensors.items_of(tensors.operand(context.b, a))[0]


def call_builtin(context: Context, meaning: str, args: Sequence[Any]) -> Any:
    """Applies a builtin such as `len` by the method for it, or returns NotImplemented."""
    if args and meaning in _BUILTINS and (method := special(context, args[0], _BUILTINS[meaning])):
        return result(context, method, *args[1:])
    return NotImplemented


def item(context: Context, owner: Any, key: Any) -> Accessor | None:
    """Returns the place `owner[key]`, if the class of `owner` defines it."""
    getter, setter = (special(context, owner, f"__{x}item__") for x in ("get", "set"))
    return _accessor(context, getter, setter, key) if getter or setter else None


def _accessor(
    context: Context, getter: Method | None, setter: Method | None, *key: Any
) -> Accessor:
    def read() -> Any:
        if getter is None:
            raise mistyped("this can only be assigned, since its class has no method to read it")
        return result(context, getter, *key)

    return Accessor(read, (lambda value: result(context, setter, *key, value)) if setter else None)


def member(context: Context, owner: Any, node: ast.Attribute) -> Any:
    """Returns an attribute that `owner` has from its class, or MISSING."""
    if isinstance(owner, Super):
        inherited = getattr(super(owner.kind, class_of(owner.instance)), node.attr, MISSING)
        if inherited is object.__init__:
            return Callback(lambda: None)
        return Method(inherited, owner.instance) if _has_source(inherited) else MISSING
    if (kind := _own_class(owner)) is None:
        return MISSING
    context.captures.require_bound(kind, node.attr)
    if node.attr == "__class__":
        return kind
    found = context.captures.attribute(kind, node.attr)
    declared = inspect.getattr_static(kind, node.attr, None)
    if isinstance(declared, property):
        getter, setter = (Method(f, owner) if f else None for f in (declared.fget, declared.fset))
        return _accessor(context, getter, setter)
    if node.attr == "copy" and is_struct(kind) and not _has_source(declared):
        return Method(Builtin("copy", id), owner)
    if isinstance(declared, Func | types.FunctionType):
        return Method(found, owner)
    return context.captures.constant(found, ast.unparse(node))


def make_super(context: Context, *given: Any) -> Super:
    if len(given) == 2:
        return Super(*given)
    frame = context.frame
    kind = context.captures.variable(frame.func.py_func, "__class__")
    if given or kind is MISSING:
        raise mistyped("`super()` takes no arguments or two, and is for methods")
    return Super(kind, frame.variables[frame.node.args.args[0].arg].read())


def has_attribute(context: Context, value: Any, name: str, /) -> bool:
    """Traces `hasattr`, whose result is known when compiling."""
    if isinstance(value, Struct):
        context.captures.require_bound(value.kind, name)
        if name in value.fields:
            value.fields[name].read()  # It raises if only some paths have set it.
        return name in value.fields or hasattr(value.kind, name)
    if isinstance(value, Number | Tensor | View | Scoped):
        return hasattr(class_of(value), name)
    return context.captures.attribute(value, name) is not MISSING


def class_of(value: Any) -> type:
    """Returns the class that a value would have in Python."""
    if isinstance(value, Number):
        numpy_type = value.value.dtype.numpy.type
        return type(numpy_type(0).item()) if value.weak else numpy_type
    classes = {View: np.ndarray, Tensor: Vector, List: list, GrowingList: list, Dict: dict}
    found = (python for traced, python in classes.items() if isinstance(value, traced))
    return _own_class(value) or next(found, type(value))


def is_instance(context: Context, value: Any, classes: Any, /) -> bool:
    """Traces `isinstance`, whose result is known when compiling."""
    if isinstance(classes, tuple):
        return any(is_instance(context, value, each) for each in classes)
    kind = classes.dtype.type if isinstance(classes, ScalarType) else classes
    if not isinstance(kind, type):
        raise mistyped(f"`isinstance` takes a class or a tuple of them, not {describe(classes)}")
    return issubclass(class_of(value), kind)
