"""The solution of a linear system, whose derivatives of every order are further solves.

If `A(p) x = b`, then `A dx = db - dA x`. In reverse mode, `A.T w = g` gives `w` as the cotangent of
`b`, and the pullback of `A(p) x` at `-w` as that of `p`. No solver's steps are differentiated.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from undertow.errors import DifferentiationError, users_line
from undertow.frontend.definitions.func import jvp_of, vjp_of
from undertow.runtime.array.host_array import Array, as_span
from undertow.transforms import trees
from undertow.transforms.arguments import is_numeric
from undertow.transforms.custom import custom
from undertow.transforms.derivatives import jvp, vjp

Operands = Sequence[Any]


class System:
    """A square matrix that is a function of some operands. Its vectors are flat."""

    def apply(self, x: Any, operands: Operands) -> Any:
        """Returns the matrix times `x`, by operations that can be differentiated."""
        raise NotImplementedError

    def solve(self, b: Any, operands: Operands, transposed: bool, hints: Operands) -> Any:
        """Returns the solution, by any means. It is given plain values."""
        raise NotImplementedError

    def product(self, x: Any, operands: Operands, transposed: bool) -> Any:
        if not transposed:
            return self.apply(x, operands)
        return vjp(lambda v: self.apply(v, operands), x)[1](x)[0]

    def varies_with(self, operands: Operands) -> list[int]:
        """Returns the positions of the operands that have derivatives."""
        return float_positions(operands)


@custom
def solve_system(
    system: System, transposed: bool, b: Any, operands: Operands, hints: Operands = ()
) -> Any:
    """`hints` go to the solver, and have no effect on the solution."""
    return system.solve(b, operands, transposed, hints)


@jvp_of(solve_system)
def _(system: System, transposed: bool, b: Any, operands: Operands, hints: Any, *dots: Any) -> Any:
    x, (_, _, change, tangents, _) = solve_system(system, transposed, b, operands, hints), dots
    if positions := system.varies_with(operands):
        product = partial(system.product, x, transposed=transposed)
        change = change - push(product, operands, tangents, positions)
    return x, solve_system(system, transposed, change, operands)


@vjp_of(solve_system, output=True)
def _(system: System, transposed: bool, b: Any, operands: Operands, _: Any, x: Any, g: Any) -> Any:
    w, cotangents = solve_system(system, not transposed, g, operands), None
    if positions := system.varies_with(operands):
        right, left = (w, x) if transposed else (x, w)
        cotangents = pull(partial(system.apply, right), operands, -left, positions)
    return None, None, w, cotangents, None


def float_positions(operands: Operands) -> list[int]:
    return [
        k
        for k, x in enumerate(operands)
        if is_numeric(x) and not isinstance(x, int) and as_span(x).layout.dtype.is_inexact
    ]


def _replaced(operands: Operands, positions: Sequence[int], items: Operands) -> tuple[Any, ...]:
    new = dict(zip(positions, items, strict=True))
    return tuple([new.get(k, x) for k, x in enumerate(operands)])


def push(f: Callable[..., Any], operands: Operands, tangents: Operands, at: Sequence[int]) -> Any:
    """Returns the change of `f(operands)` with the operands at these positions."""
    primals, changes = [operands[k] for k in at], [tangents[k] for k in at]
    return jvp(lambda *items: f(_replaced(operands, at, items)), primals, changes)[1]


def pull(f: Callable[..., Any], operands: Operands, cotangent: Any, at: Sequence[int]) -> Operands:
    """Returns a cotangent for each operand at these positions, and None for the others."""
    _, pullback = vjp(lambda *items: f(_replaced(operands, at, items)), *[operands[k] for k in at])
    return _replaced([None] * len(operands), at, pullback(cotangent))


def require_constant(evaluate: Callable[[], Any], subject: str, hint: str) -> None:
    """Raises if what a function of constants returns has a derivative, which it has captured."""
    results = [x for x in trees.leaves(evaluate(), deep=True) if type(x) is Array]
    if any(not t.is_recorder for x in results for t in x._span.storage.shadows):
        raise DifferentiationError(
            f"{subject} captures a value that is being differentiated", users_line(), hint
        )
