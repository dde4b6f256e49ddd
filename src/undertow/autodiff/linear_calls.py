"""The linear part of a call, which stands between linearizing and transposing.

                  linear_call(u, u_tan)         saved = clone(u)
    step(u)  ->   step(u)                  ->   step(u)
                                                step_vjp(saved, u_adj)

It comes first, so that it sees the arrays as they were before the call.
"""

from dataclasses import dataclass

from undertow.ir.attributes import DeclaresEffects
from undertow.ir.nodes import Function


@dataclass(eq=False)
class LinearCall(DeclaresEffects):
    """The attribute of a `linear_call`, whose operands are (*primals, *arrays, *numbers).

    The arrays and numbers are tangents. `function` is the transpose: it takes (*primals, *adjoint
    arrays, *cotangents of the results), and returns a cotangent for each of the numbers.
    """

    function: Function
    primals: int
    arrays: int = 0
    writes: frozenset[int] = frozenset()  # These are the tangents of the arrays that are written.

    def __post_init__(self) -> None:
        needed = {k for k in self.function.effects().reads if k < self.primals}
        self.reads = frozenset({*needed, *range(self.primals, self.primals + self.arrays)})
