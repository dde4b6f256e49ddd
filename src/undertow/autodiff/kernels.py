"""Derivatives of whole kernels. Each is again a kernel, so it can be differentiated in turn."""

from typing import NamedTuple

from undertow.ir.nodes import Function


class Derivative(NamedTuple):
    """A kernel whose parameters are the original's, then one shadow array for each of `shadows`.

    A shadow has the shape and dtype of its array. `shadows` lists, in rising order, the positions
    that were active on entry and those that the kernel writes an active value to.
    """

    function: Function
    shadows: tuple[int, ...]


def prepare(function: Function) -> Function:
    """A traced kernel, ready to run or differentiate: inner transforms resolved, and simplified."""
    return function


def activity(function: Function, active: frozenset[int]) -> tuple[int, ...]:
    """The `shadows` of either derivative, without building it."""
    raise NotImplementedError


def forward(function: Function, active: frozenset[int]) -> Derivative:
    """The kernel itself, which also updates each shadow as the tangent of its array."""
    raise NotImplementedError


def reverse(function: Function, active: frozenset[int], guarded: bool = True) -> Derivative:
    """Turns each shadow from the adjoint of its array after the launch to the one before it.

    It takes the arrays as they were before the launch, and writes none of them. Without `guarded`
    it is faster, and gives the same numbers except for NaN where a zero meets NaN or infinity.
    """
    raise NotImplementedError


def repeatable(function: Function) -> Function:
    """What to run in place of a kernel that `reverse` will replay, so both take the same path.

    That is the kernel itself, unless it uses the result of an atomic.
    """
    return function
