"""Keeps pickles independent of where things are defined inside the package.

A pickle names each function and class by its module. New pickles name only public modules. Those
of the first release named private ones, which therefore stay importable under their old names.
"""

import sys
import types

from undertow.frontend.definitions import annotations, builtin, vector
from undertow.runtime.array import host_array

# What version 1 of the format may name, apart from the dtypes in `undertow.ir.types`.
_VERSION_1: dict[str, dict[str, object]] = {
    "undertow.frontend.annotations": {"ValueOf": annotations.ValueOf},
    "undertow.frontend.builtin": {"scalar_type": builtin.scalar_type},
    "undertow.frontend.vector": {"Vector": vector.Vector},
    "undertow.runtime.array": {"Array": host_array.Array, "asarray": host_array.asarray},
}


def publish(module_name: str) -> None:
    """Makes the functions and classes in a public module's `__all__` pickle as its members."""
    module = sys.modules[module_name]
    for name in module.__all__:
        member = getattr(module, name)
        if getattr(member, "__name__", None) == name and not isinstance(member, types.ModuleType):
            member.__module__ = module_name


def restore_old_names() -> None:
    """Lets `pickle` find what version 1 names."""
    for name, members in _VERSION_1.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
