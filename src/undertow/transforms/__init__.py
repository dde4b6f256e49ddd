"""Derivatives of Python functions that launch kernels.

Reading order: `forward` and `reverse` are the two kinds of level; `keeping` saves what a reverse
level needs, and `sweep` plays its tape backwards. `custom` is for functions with rules. The public
transforms are in `derivatives`, `jacobians` and `checking`. For speed, `repeating` leads to quicker
records of time steps, and `fusion` to one kernel for a loss and what feeds it.
"""

from undertow.transforms.checking import check_grads
from undertow.transforms.custom import custom
from undertow.transforms.derivatives import grad, hvp, jvp, value_and_grad, vjp
from undertow.transforms.jacobians import hessian, jacobian

__all__ = [
    "check_grads",
    "custom",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "value_and_grad",
    "vjp",
]
