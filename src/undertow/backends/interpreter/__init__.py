"""The backend that interprets IR on NumPy scalars. It needs no LLVM, and it runs `debug=True`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from undertow.backends.interface import Argument, Executable, Target, View
from undertow.backends.interpreter.debug import DebugInterpreter
from undertow.backends.interpreter.evaluate import Interpreter, Memory
from undertow.ir.limits import depth_limit
from undertow.ir.nodes import Function, Value, is_separate_call
from undertow.ir.printer import show
from undertow.passes.inline import inline

__all__ = ["load"]


def load(function: Function, target: Target) -> Executable:
    return _Interpreted(function, target.debug)


class _Interpreted:
    def __init__(self, function: Function, debug: bool) -> None:
        # Inlining adds the line of each call to the locations in its callee.
        self._function = function = inline(function, is_separate_call)
        with depth_limit(function):
            self._interpreter = (DebugInterpreter if debug else Interpreter)(function)

    def run(self, args: Sequence[Argument], threads: int) -> None:
        with np.errstate(all="ignore"):
            pairs = zip(self._function.params, args, strict=True)
            self._interpreter.run([_bind(param, arg) for param, arg in pairs])

    def text(self, stage: str, args: Sequence[Argument], threads: int) -> str:
        if stage != "ir":
            raise ValueError(f"the python backend has only the stage 'ir', not {stage!r}")
        return show(self._function)


def _bind(param: Value, arg: Argument) -> Any:
    """Returns `arg` as the interpreter holds it: a NumPy scalar, or a view of the array."""
    dtype = param.dtype.numpy
    if not isinstance(arg, View):
        return dtype.type(arg)
    if not arg.address:
        return Memory(np.broadcast_to(np.zeros((), dtype), arg.shape))
    interface = {
        "version": 3,
        "data": (arg.address, False),
        "shape": tuple(arg.shape),
        "strides": tuple(stride * dtype.itemsize for stride in arg.strides),
        "typestr": f"u{dtype.itemsize}",  # The array interface has no name for bf16.
    }
    return Memory(np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype))
