"""undertow: differentiable kernels, written as plain Python loops."""

import importlib
from typing import Any

import undertow.runtime.numpy.protocols  # noqa: F401  (gives `Array` NumPy's protocols)
from undertow import language, pickles, random
from undertow.errors import CompileError, DifferentiationError, RaceError, SingularPointWarning
from undertow.frontend.definitions.vector import Vector
from undertow.language import *  # noqa: F403
from undertow.runtime.array.host_array import Array, asarray
from undertow.runtime.calling.kernel import kernel
from undertow.runtime.devices import synchronize
from undertow.runtime.numpy.functions import (
    amax,
    amin,
    empty,
    empty_like,
    full,
    full_like,
    mean,
    ones,
    ones_like,
    sum,
    zeros,
    zeros_like,
)
from undertow.runtime.options import config
from undertow.runtime.profiling import profile
from undertow.transforms import (
    check_grads,
    custom,
    grad,
    hessian,
    hvp,
    implicit,
    jacobian,
    jit,
    jvp,
    value_and_grad,
    vjp,
    vmap,
)
from undertow.version import __version__

__all__ = [
    "Array",
    "CompileError",
    "DifferentiationError",
    "RaceError",
    "SingularPointWarning",
    "Vector",
    "__version__",
    "amax",
    "amin",
    "asarray",
    "check_grads",
    "config",
    "custom",
    "empty",
    "empty_like",
    "full",
    "full_like",
    "grad",
    "hessian",
    "hvp",
    "implicit",
    "jacobian",
    "jit",
    "jvp",
    "kernel",
    "mean",
    "ones",
    "ones_like",
    "profile",
    "random",
    "sum",
    "synchronize",
    "value_and_grad",
    "vjp",
    "vmap",
    "zeros",
    "zeros_like",
]
__all__ += language.__all__
pickles.publish(__name__)
pickles.restore_old_names()


def __getattr__(name: str) -> Any:
    """These modules are imported on first use, since most programs need none of them."""
    if name in ("geometry", "jax", "mpi", "ops", "sparse", "torch"):
        return importlib.import_module(f"undertow.{name}")
    raise AttributeError(f"module 'undertow' has no attribute {name!r}")
