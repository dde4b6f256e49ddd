"""Keeps pickles independent of where things are defined inside the package.

A pickle names each function and class by its module. New pickles name only public modules. Those
of the first release named private ones, which therefore stay importable under their old names.
"""

import copyreg
import importlib
import operator
import sys
import types
from typing import Any

from undertow.frontend import unsupported
from undertow.frontend.definitions import annotations, builtin, func
from undertow.runtime.array.host_array import Array
from undertow.runtime.calling.kernel import Kernel

# These tables list what pickles of the first release may name, by its module at the time. They omit
# `undertow.errors`, `undertow.ir.types` and the others that still define the same names.
_OLD_PRIVATE_NAMES: dict[str, tuple[Any, ...]] = {
    "undertow.frontend.annotations": (
        annotations.ArrayOf,
        annotations.ConstOf,
        annotations.NumberOf,
        annotations.StructOf,
        annotations.ValueOf,
    ),
    "undertow.frontend.builtin": (builtin.Builtin, builtin.scalar_type),
    "undertow.frontend.func": (func.Func, func.Rules),
    "undertow.frontend.refusal": (unsupported.KernelTypeError, unsupported.UnassignedError),
    "undertow.runtime.kernel": (Kernel,),
}
_OLD_HOMES_OF_PUBLIC_NAMES = {
    "undertow.frontend.annotations": "Const Mat Vec struct",
    "undertow.frontend.func": "func jvp_of vjp_of",
    "undertow.frontend.vector": "Vector",
    "undertow.language.linalg": "",  # importing a module imports its package first
    "undertow.language.linalg.decompositions": "eigh polar svd",
    "undertow.language.linalg.elimination": "det inverse solve",
    "undertow.runtime.array": "Array asarray",
    "undertow.runtime.functions": "amax amin mean sum empty empty_like full full_like ones "
    "ones_like zeros zeros_like",
    "undertow.runtime.kernel": "kernel",
}
_OLD_MODULES_OF_OPS = "by_name coo csr extrema masking products softmaxes statistics sums transfer"


def publish(module_name: str) -> None:
    """Makes the functions and classes in a public module's `__all__` pickle as its members."""
    module = sys.modules[module_name]
    for name in module.__all__:
        member = getattr(module, name)
        if getattr(member, "__name__", None) == name and not isinstance(member, types.ModuleType):
            member.__module__ = module_name


def restore_old_names() -> None:
    """Lets `pickle` find all that the first release named. Call it once `undertow` is complete."""
    for module_name, members in _OLD_PRIVATE_NAMES.items():
        _namespace(module_name).update({member.__name__: member for member in members})
    public = vars(sys.modules["undertow"])
    for module_name, names in _OLD_HOMES_OF_PUBLIC_NAMES.items():
        _namespace(module_name).update({name: public[name] for name in names.split()})
    for name in _OLD_MODULES_OF_OPS.split():
        _namespace(f"undertow.ops.{name}")["__getattr__"] = _find_operator


def _namespace(module_name: str) -> dict[str, Any]:
    return vars(sys.modules.setdefault(module_name, types.ModuleType(module_name)))


def _find_operator(name: str) -> Any:
    """Imports `ut.ops` only when a pickle asks for an operator, since most programs need none."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("undertow.ops"), name)


def _subscript_of(annotation: Any) -> tuple[Any, Any]:
    """Returns the public class and the key that make `annotation`, such as `(ut.Vec, 3)`."""
    if isinstance(annotation, annotations.ConstOf):
        return annotations.Const, annotation.kind
    if isinstance(annotation, annotations.ValueOf):
        shape = annotation.shape
        return (annotations.Vec, shape[0]) if len(shape) == 1 else (annotations.Mat, shape)
    element: Any = Any
    if annotation.element:
        element = annotations.ValueOf(annotation.element)
    elif scalar := annotation.scalar:
        element = builtin.scalar_type(scalar.dtype) if scalar.dtype else scalar.kind
    return Array, (element, annotation.rank)


for _class in (annotations.ArrayOf, annotations.ConstOf, annotations.ValueOf):
    copyreg.pickle(_class, lambda annotation: (operator.getitem, _subscript_of(annotation)))
