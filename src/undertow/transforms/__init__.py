"""Derivatives of Python functions that launch kernels.

Read `forward` and `reverse` first, which are the two kinds of transform. `tape` has what reverse
mode records and its backward sweep, and `checkpoint` keeps that within a memory budget. The public
functions are in `derivatives`, `jacobians`, `checking`, `custom` and `implicit`. `jitting` has
`ut.jit`, which is built from `jitted` and `tracing`. `mapping` has `ut.vmap`, which `mapped` builds
on the same recorder. Jacobians are made by `directions` and `sparse`.
"""

from undertow.transforms.checking import check_grads
from undertow.transforms.custom import custom
from undertow.transforms.derivatives import grad, hvp, jvp, value_and_grad, vjp
from undertow.transforms.implicit import implicit
from undertow.transforms.jacobians import hessian, jacobian
from undertow.transforms.jitting import jit
from undertow.transforms.mapping import vmap

__all__ = [
    "check_grads",
    "custom",
    "grad",
    "hessian",
    "hvp",
    "implicit",
    "jacobian",
    "jit",
    "jvp",
    "value_and_grad",
    "vjp",
    "vmap",
]
