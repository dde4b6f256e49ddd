"""Makes functions that launch kernels into JAX functions."""

from collections.abc import Callable
from typing import Any

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note('undertow.jax needs the extra "jax": pip install "undertow[jax]"')
    raise

from undertow.interop.jax import calling
from undertow.interop.wrapped import Wrapped

__all__ = ["wrap"]


class _Wrapped(Wrapped):  # Older pickles name this class.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return calling.call(self._f, args, kwargs, out=self._out, memory=self._memory)


def wrap(
    f: Callable[..., Any], out: Callable[..., Any] | None = None, *, memory: int | None = None
) -> Callable[..., Any]:
    """Returns `f` as a function of JAX arrays, for `jit`, `grad`, `vmap`, `scan` and the rest.

    `f` gets a `ut.Array` for each array, which it may write. It is traced once, and XLA then makes
    its launches without Python. If its host code needs values, give `out`, which takes the same
    arguments with a (shape, dtype) for each array, and returns such a pair for each result; XLA
    then calls `f` back. A traced `f` may capture tracers. `memory` is as for `ut.grad`.
    """
    return _Wrapped(f, out, memory)
