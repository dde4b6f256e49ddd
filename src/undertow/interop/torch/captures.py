"""Tensors that a wrapped function uses without being passed them.

Note [Captured tensors]
In plain eager mode the function runs before its autograd node is made, under the caller's grad
mode. Each tracked tensor that reaches undertow becomes an input of the node. That may be a
parameter, or something that the function computed from one with PyTorch's own operators.

Under torch.func, torch.compile and dispatch modes the function runs inside the node, when its
inputs are already fixed. There `refuse_tracked` raises `UndeclaredInput`, and `calling` recovers.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor, unwrap_if_dead
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from undertow.interop import residuals
from undertow.interop.captures import intercept, undeclared_input
from undertow.interop.functions import SpanFunction, read_only
from undertow.interop.torch.tensors import is_inexact
from undertow.runtime.memory.storage import Span


def is_tracked(tensor: Tensor) -> bool:
    """Returns whether autograd, forward mode or a torch.func transform must see its uses."""
    tensor = unwrap_if_dead(tensor)
    if is_functorch_wrapped_tensor(tensor) or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_compiling() -> bool:
    """Returns whether torch.compile is making a graph."""
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def _must_be_input(x: Any) -> bool:
    # torch.compile puts off assignments, those of `functional_call` too, until its graph has run.
    # So any tensor that a function in the graph captures may be out of date.
    return isinstance(x, Tensor) and (is_compiling() or is_tracked(x))


def snapshot(tensor: Tensor) -> Tensor:
    """Returns a differentiable copy, which later writes to the tensor do not affect."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _version(tensor: Tensor) -> int:
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return 0 if tensor.is_inference() else tensor._version


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    span: Span | None


class NumberingHook:
    """A hook that numbers tensors in order of first use, and asks `span_for` about each once.

    A tensor that has been written since its last use counts as a new one. The numbers identify the
    captured tensors when the function runs again, and computes them anew.
    """

    def __init__(self, span_for: Callable[[Tensor, int], Span | None]) -> None:
        self._span_for, self.count = span_for, 0
        self._seen: dict[int, _Seen] = {}  # The key is the tensor's id.

    def __call__(self, x: Any) -> Span | None:
        if not isinstance(x, Tensor):
            return None
        seen, version = self._seen.get(id(x)), _version(x)
        if seen is None or seen.tensor() is not x or seen.version != version:
            span = self._span_for(x, self.count)
            self.count += 1
            seen = self._seen[id(x)] = _Seen(weakref.ref(x), version, span and read_only(span))
        return seen.span


def with_captures_as_arguments(f: SpanFunction, numbers: Sequence[int], name: str) -> SpanFunction:
    """Returns `f` as a function whose last arguments replace the tensors with these numbers."""

    def run(spans: Sequence[Span]) -> list[Span]:
        count = len(spans) - len(numbers)
        unused = dict(zip(numbers, spans[count:], strict=True))

        def replace(tensor: Tensor, number: int) -> Span | None:
            span = unused.pop(number, None)
            if span and span.shape != tensor.shape:
                raise residuals.not_repeatable(name)
            return span

        with intercept(NumberingHook(replace) if numbers else None):
            results = f(spans[:count])
        if unused:
            raise residuals.not_repeatable(name)
        return results

    return run


def _operator_name(func: Any) -> str:
    is_attribute = getattr(func, "__name__", "") == "__get__"
    return getattr(func.__self__ if is_attribute else func, "__name__", "")


class _RefuseOperators(TorchFunctionMode):
    """Refuses PyTorch's operators on a tracked tensor, whose results would not be tracked."""

    _DETACHING = ("detach", "data", "empty_like", "zeros_like", "ones_like", "full_like")

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        leaves = tree_leaves((args, kwargs))
        tracked = [x for x in leaves if _must_be_input(x)]
        # A wrapped tensor's transform is suspended here, so the operator could not even run.
        if tracked and (is_compiling() or any(map(is_functorch_wrapped_tensor, tracked))):
            raise undeclared_input(self._name, "PyTorch")
        result = func(*args, **(kwargs or {}))
        if tracked and (name := _operator_name(func)) not in self._DETACHING:
            outputs = [args[0]] if name == "__setitem__" else tree_leaves(result)
            if any(isinstance(x, Tensor) and is_inexact(x) for x in outputs):
                raise undeclared_input(self._name, "PyTorch")
        return result


@contextlib.contextmanager
def refuse_tracked(name: str, grad_enabled: bool) -> Iterator[None]:
    """Raises `UndeclaredInput` if the function called `name` uses a tracked tensor."""

    def refuse(x: Any) -> None:
        if _must_be_input(x):
            raise undeclared_input(name, "PyTorch")

    with (
        torch.set_grad_enabled(grad_enabled),
        forward_ad._set_fwd_grad_enabled(True),
        _RefuseOperators(name),
        intercept(refuse),
    ):
        yield
