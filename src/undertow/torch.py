"""Makes functions that launch kernels into PyTorch functions."""

from collections.abc import Callable
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    error.add_note('undertow.torch needs the extra "torch": pip install "undertow[torch]"')
    raise

from undertow.interop.torch import calling
from undertow.interop.torch.targets import FunctionTarget, find_target
from undertow.interop.wrapped import Wrapped

__all__ = ["wrap"]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(handle: str, /, *args: Any, **kwargs: Any) -> Any:
    return calling.call(find_target(handle), args, kwargs)


class _Wrapped(Wrapped):  # Older pickles name this class.
    def __init__(
        self, f: Callable[..., Any], out: Callable[..., Any] | None, memory: int | None
    ) -> None:
        super().__init__(f, out, memory)
        self._target = FunctionTarget(f, out, memory)
        self._handle = self._target.handle

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._handle, *args, **kwargs)


def wrap(
    f: Callable[..., Any], out: Callable[..., Any] | None = None, *, memory: int | None = None
) -> Callable[..., Any]:
    """Returns `f` as a function of tensors, for autograd, torch.func and torch.compile.

    `f` gets a `ut.Array` for each tensor, which it may write: the tensor does not change. A
    parameter that `f` captures, such as `self.weight`, gets its gradient too, and is read-only.
    torch.compile traces `f` for the shapes of its results. If its host code needs values, give
    `out`, which takes the same arguments with a (shape, dtype) for each tensor, and returns such a
    pair for each result. `memory` is as for `ut.grad`.
    """
    return _Wrapped(f, out, memory)
