"""What a node of PyTorch's graph computes: a call, or a derivative of one."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch

from undertow.frontend.definitions.builtin import as_dtype
from undertow.interop import seeds
from undertow.interop.flat import Call, Step, fill
from undertow.interop.forms import Form, declared
from undertow.interop.operators import OPERATORS, Operator
from undertow.interop.torch.tensors import NUMPY_DTYPES, TORCH_DTYPES
from undertow.interop.tracing import trace_call
from undertow.transforms.arguments import name_of


class Target:
    """A function that a graph names by its `handle`."""

    handle: str
    f: Callable[..., Any]
    memory: int | None = None
    is_operator = False  # so it is repeatable, and never writes an array of integers
    is_linear = False
    may_draw = True  # a seed

    def forms(self, template: Any, inputs: list[Form]) -> tuple[Any, list[Form]]:
        """The structure of its result, and the forms in that."""
        raise NotImplementedError


class _OperatorTarget(Target):
    is_operator = True

    def __init__(self, name: str, operator: Operator) -> None:
        self.handle, self.f, self._operator = name, operator.body, operator
        self.is_linear, self.may_draw = operator.linear, "seed" in operator.signature.parameters

    def forms(self, template: Any, inputs: list[Form]) -> tuple[Any, list[Form]]:
        bound = self._operator.signature.bind(**fill(template, inputs)[1])
        bound.apply_defaults()
        forms = self._operator.forms(**bound.arguments)
        return (0,) * len(forms) if len(forms) > 1 else 0, forms


class FunctionTarget(Target):
    def __init__(
        self, f: Callable[..., Any], out: Callable[..., Any] | None, memory: int | None
    ) -> None:
        # Unique across processes, since compiled graphs are cached on disk.
        self.handle, self.f, self.out, self.memory = uuid.uuid4().hex, f, out, memory
        _FUNCTIONS[self.handle] = self

    def forms(self, template: Any, inputs: list[Form]) -> tuple[Any, list[Form]]:
        if self.out:
            given = [Form(shape, TORCH_DTYPES[dtype]) for shape, dtype in inputs]
            args, kwargs = fill(template, given)
            return declared(self.out(*args, **kwargs), _numpy_dtype)
        # A trace is of one size, so a graph of symbolic sizes is specialised here.
        args, kwargs = template
        call = Call(self.f, ([*map(_concrete, args)], {k: _concrete(x) for k, x in kwargs.items()}))
        with seeds.Stream(lambda: 0):
            sizes = [Form(tuple(map(int, shape)), dtype) for shape, dtype in inputs]
            script = trace_call(call, sizes, name_of(self.f))
        return call.structure, script.forms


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


class Recipe:
    """Without `steps`, it gives the call's results and then its note; with them, it takes the note
    after the call's arrays. `active` are the arrays whose gradients will be wanted."""

    __slots__ = ("active", "call", "steps", "target")

    def __init__(
        self, target: Target, call: Call, steps: tuple[Step, ...] = (), active: tuple[int, ...] = ()
    ) -> None:
        self.target, self.call, self.steps, self.active = target, call, steps, active

    @property
    def name(self) -> str:
        return name_of(self.target.f)

    def then(self, step: Step) -> "Recipe":
        return Recipe(self.target, self.call, (*self.steps, step))
