"""The functions that a graph can call. A graph names each by a string, its handle."""

import uuid
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from undertow.frontend.definitions.builtin import as_dtype
from undertow.interop import seeds
from undertow.interop.functions import Call, insert_arrays
from undertow.interop.operators import OPERATORS, Operator
from undertow.interop.specs import ArraySpec, parse_declared
from undertow.interop.torch.captures import refuse_tracked
from undertow.interop.torch.tensors import NUMPY_DTYPES, TORCH_DTYPES
from undertow.interop.tracing import trace
from undertow.transforms.arguments import name_of


class Target:
    """A wrapped function or an operator.

    An operator captures nothing, always repeats its results, and never writes an integer argument.
    """

    handle: str
    f: Callable[..., Any]
    # Each kind of call has its `Replay`, or None if it has come once, or False if it can have none.
    # `traced` keeps its traces here too.
    replays: dict[Hashable, Any]
    memory: int | None = None
    is_operator = False
    is_linear = False
    may_capture = True  # False if it runs none of the user's Python.
    only_reads = False  # True if it takes arguments of any strides, and writes none of them.
    captured_last_time = True  # False once a call in grad mode has captured nothing.

    def may_draw_seed(self, template: Any) -> bool:
        return True

    def output_specs(
        self, template: Any, inputs: list[ArraySpec], grad_enabled: bool
    ) -> tuple[Any, list[ArraySpec]]:
        """Returns the structure of the result, and the specs of the arrays in it."""
        raise NotImplementedError


class _OperatorTarget(Target):
    is_operator = True
    may_capture = False

    def __init__(self, name: str, operator: Operator) -> None:
        self.handle, self.f, self._operator = name, operator.body, operator
        self.is_linear = operator.linear

    def may_draw_seed(self, template: Any) -> bool:
        _, kwargs = template
        return "seed" in self._operator.signature.parameters and kwargs.get("seed") is None

    def output_specs(
        self, template: Any, inputs: list[ArraySpec], grad_enabled: bool
    ) -> tuple[Any, list[ArraySpec]]:
        _, kwargs = insert_arrays(template, inputs)
        bound = self._operator.signature.bind(**kwargs)
        bound.apply_defaults()
        specs = self._operator.shape_rule(**bound.arguments)
        return (0,) * len(specs) if len(specs) > 1 else 0, specs


class FunctionTarget(Target):
    def __init__(
        self, f: Callable[..., Any], out: Callable[..., Any] | None, memory: int | None
    ) -> None:
        # The handle is unique across processes, because compiled graphs are cached on disk.
        self.handle, self.f, self.out, self.memory = uuid.uuid4().hex, f, out, memory
        self.replays = {}
        _FUNCTIONS[self.handle] = self

    def output_specs(
        self, template: Any, inputs: list[ArraySpec], grad_enabled: bool
    ) -> tuple[Any, list[ArraySpec]]:
        if self.out:
            specs = [ArraySpec(shape, TORCH_DTYPES[dtype]) for shape, dtype in inputs]
            args, kwargs = insert_arrays(template, specs)
            return parse_declared(self.out(*args, **kwargs), _numpy_dtype)
        # A trace holds for one size only, so this specialises a graph that has symbolic sizes.
        args, kwargs = template
        call = Call(self.f, ([*map(_concrete, args)], {k: _concrete(x) for k, x in kwargs.items()}))
        specs = [ArraySpec(tuple(map(int, shape)), dtype) for shape, dtype in inputs]
        name = name_of(self.f)
        # The tensors that `f` captures are real, even while the graph is traced with fake ones.
        with _disable_current_modes(), seeds.Stream(lambda: 0), refuse_tracked(name, grad_enabled):
            outputs = trace(call, specs, name).output_specs
        return call.structure, outputs


def _concrete(x: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.SymInt, int, x)


def _numpy_dtype(dtype: Any) -> Any:
    found = as_dtype(NUMPY_DTYPES.get(dtype, dtype))
    if found is None:
        raise TypeError(f"`out` gave the dtype {dtype!r}, which kernels do not have")
    return found.numpy


_FUNCTIONS: weakref.WeakValueDictionary[str, Target] = weakref.WeakValueDictionary()
_OPERATORS: dict[str, Target] = {}


def find_target(handle: str) -> Target:
    if found := _OPERATORS.get(handle) or _FUNCTIONS.get(handle):
        return found
    if handle in OPERATORS:
        return _OPERATORS.setdefault(handle, _OperatorTarget(handle, OPERATORS[handle]))
    raise RuntimeError(
        "this graph calls a wrapped function that is gone, or that lives in another process; "
        "keep a reference to what undertow.torch.wrap returned"
    )
