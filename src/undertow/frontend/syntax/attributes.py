"""Reads the attributes of arrays, containers, structs and captured objects."""

import ast
import types
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, reshaping, struct_arrays, tensors
from undertow.frontend.control import lists
from undertow.frontend.definitions.builtin import Builtin, ScalarType, scalar_type
from undertow.frontend.definitions.func import Func
from undertow.frontend.syntax import elementwise, methods, standard_library
from undertow.frontend.syntax.methods import Method
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.captures import MISSING
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Dict,
    GrowingList,
    List,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    View,
    describe,
    kind_of,
)

_METHODS = {"copy", "astype", "sum", "mean", "dot", "any", "all", "trace", "conjugate"}
_RENAMED = {"min": "amin", "max": "amax", "conj": "conjugate"}
PARTS = {"real": 0, "imag": 1}


def read(context: Context, owner: Any, node: ast.Attribute) -> Any:
    name = node.attr
    if isinstance(owner, Scalar | Tensor | View):
        if name in ("shape", "ndim", "size", "dtype", "itemsize"):
            return _layout(context, owner, name)
        if name in PARTS:
            return elementwise.part(PARTS[name], context, owner)
        if name == "T":
            return reshaping.transpose(context, owner)
        if name == "mT":
            return context.call(np.swapaxes, (owner, -1, -2), {})
        if name == "nbytes":
            sizes = (_layout(context, owner, each) for each in ("size", "itemsize"))
            return numbers.binary(context.b, "mul", *sizes)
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
    elif methods.is_scipy_sparse(owner) and name == "dot":
        return Method(methods.SPARSE_PRODUCT, owner)
    elif methods.is_scipy_sparse(owner) and name == "shape" and isinstance(owner, Struct):
        return context.call(standard_library.sparse_shape, (owner,), {})
    elif struct_arrays.is_array(owner) and name in ("shape", "ndim", "size"):
        return _layout(context, struct_arrays.columns(owner)[0], name)
    elif name in getattr(type(owner), "_fields", ()) and isinstance(owner, tuple):
        return getattr(owner, name)
    elif name == "_replace" and isinstance(owner, tuple) and hasattr(owner, name):
        return Method(standard_library.replace_items, owner)
    elif (member := methods.member(context, owner, node)) is not MISSING:
        return member
    elif isinstance(owner, Dict):
        if name in ("keys", "values", "items"):
            return Method(Builtin("python_tuple", id), tuple(getattr(owner.entries, name)()))
        if name == "get":
            return Method(standard_library.get, owner)
    elif isinstance(owner, List | GrowingList):
        if name == "copy":
            return Method(standard_library.collected, owner)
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
