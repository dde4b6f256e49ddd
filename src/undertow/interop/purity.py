"""Proves of a Python function that it does nothing but launch kernels on its arguments.

Such a function makes the same launches whenever its arguments are alike, so replaying one run
cannot be told from calling it. The proof reads the bytecode: every outside name must lead to a
number, a kernel, an array function or another such Python function, and none may be assigned.
"""

import builtins
import dis
import math
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.func import Func, Transformed
from undertow.frontend.values.captures import Captures
from undertow.runtime.array.host_array import Array
from undertow.transforms.jitted import Jitted

_CONSTANT_TYPES = (type(None), bool, int, float, complex, str, np.number, np.dtype)
_PURE_TYPES = (type(np.sum), Builtin, Jitted)  # A jitted function is pure by contract.
_FUNCTION_TYPES = (FunctionType, Func, Transformed, Jitted)
_PURE_MODULES = ("undertow.runtime.numpy.", "undertow.runtime.array.", "undertow.library.ops.")
_BUILTINS = "abs bool enumerate float int len list max min range reversed slice sum tuple zip"
_PURE_OBJECTS = {
    id(x)
    for x in (
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *filter(callable, vars(math).values()),
        *np.sctypeDict.values(),
    )
}
_ATTRIBUTES = {"append", *(name for name in dir(Array) if not name.startswith("_"))}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_IMPURE = {
    *("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_NAME"),
    *("LOAD_BUILD_CLASS", "LOAD_SUPER_ATTR", "PUSH_EXC_INFO"),
}


def purity_test(f: Callable[..., Any]) -> Callable[[], bool] | None:
    """Returns None, unless `f` is pure. Then it returns a test that `f` still means the same.

    That covers what its kernels have captured, for the signatures that they have been called with.
    """
    proof = _Proof()
    if not proof.is_pure(f):
        return None
    return proof.captures.is_current


class _Proof:
    def __init__(self) -> None:
        self.captures = Captures()
        self._seen: set[int] = set()

    def is_pure(self, x: Any) -> bool:
        if isinstance(x, _FUNCTION_TYPES) and not _ATTRIBUTES.isdisjoint(vars(x)):
            return False  # An attribute such as `f.mean` would pass for a method of an array.
        if isinstance(x, np.ufunc):  # One that takes only objects comes from `np.frompyfunc`.
            return any("O" not in loop for loop in x.types)
        if isinstance(x, _CONSTANT_TYPES + _PURE_TYPES) or id(x) in _PURE_OBJECTS:
            return True
        if type(x) is tuple:
            return all(map(self.is_pure, x))
        if id(x) in self._seen:
            return True
        self._seen.add(id(x))
        if isinstance(x, Transformed):
            return self.is_pure(x.function) and getattr(x, "sparse", False) is False
        if isinstance(x, Func):
            if launcher := vars(x).get("_launcher"):
                self.captures.tests += [each.is_current for each in launcher.current_captures()]
            return True
        if type(x) is not FunctionType:
            return False
        if x.__globals__.get("__name__", "").startswith(_PURE_MODULES):
            return True
        code, defaults = (self.captures.attribute(x, name) for name in ("__code__", "__defaults__"))
        return not x.__kwdefaults__ and self.is_pure(defaults) and self._is_pure_code(x, code)

    def _is_pure_code(self, f: FunctionType, code: CodeType) -> bool:
        """`code` is that of `f`, or of a function or comprehension inside it."""
        module: ModuleType | None = None  # The last instruction loaded this.
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            is_free = operation.endswith("_DEREF") and name in f.__code__.co_freevars
            if operation == "EXTENDED_ARG":
                continue
            if module and operation in _ATTRIBUTE_LOADS and not instruction.is_jump_target:
                value = self.captures.attribute(module, name)
            elif module or operation in _IMPURE or (is_free and operation != "LOAD_DEREF"):
                return False
            elif is_free or (operation == "LOAD_GLOBAL" and name not in f.__code__.co_freevars):
                value = self.captures.variable(f, name)
            elif operation == "LOAD_GLOBAL":
                return False
            elif operation in _ATTRIBUTE_LOADS and name not in _ATTRIBUTES:
                return False
            else:
                continue
            module = value if type(value) is ModuleType else None
            if not (module or self.is_pure(value)):
                return False
        return all(self._is_pure_code(f, x) for x in code.co_consts if type(x) is CodeType)
