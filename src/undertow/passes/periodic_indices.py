"""Replaces the remainders and negative indices of periodic boundaries with `wrap`.

    u[(i + 1) % n] + u[i - 1]       ->      u[wrap(i + 1, n)] + u[wrap(i - 1, n)]

A `wrap` adds or subtracts the period at most once, so it needs no division and no test.
"""

from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass


@compiler_pass
def wrap_periodic_indices(function: Function, shape_facts: ShapeFacts) -> Function:
    if not any(op.code in ("mod", "index") for op in function.body.walk()):
        return function
    ranges = Ranges(Nest(function.body), shape_facts)
    chosen = {op for op in ranges.nest.order if _wraps_once(ranges, op)}

    class Wrapper(Rewriter):
        def visit(self, op: Op) -> Values:
            return (self.b("wrap", *self.all(op.args[:2])),) if op in chosen else self.copy(op)

    return Wrapper().function(function) if chosen else function


def _wraps_once(ranges: Ranges, op: Op) -> bool:
    if op.code not in ("mod", "index") or op.result.dtype is not I64:
        return False
    x, n = ranges[op.args[0]], ranges[op.args[1]]
    if not any(atom in ranges.nest.owner for atom in x.atoms()):  # It has no loop counter.
        return False
    limit = n * 2 if op.code == "mod" else n
    return ranges.nonnegative(x + n) and ranges.nonnegative(limit - x - 1)
