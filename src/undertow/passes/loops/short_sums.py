"""Adds up in float32 the inner sums that are no longer than one block.

A sum of float32 numbers is combined in float64, so that its error does not grow with its length. A
short one, such as a row's `@`, gains little by that and has half as many lanes.
"""

from math import prod

from undertow.analysis.nest import Nest, extents
from undertow.analysis.polynomial import Polynomial
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.attributes import Blocked
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import F32, F64
from undertow.ir.verify import compiler_pass

_BLOCK = 512
_LEAST_TERMS = 1 << 16  # With fewer in all runs of a sum, its speed does not matter.


@compiler_pass
def narrow_short_sums(function: Function, shape_facts: ShapeFacts) -> Function:
    sums = [op for op in function.body.walk() if isinstance(op.attr, Blocked)]
    ranges = Ranges(Nest(function.body), shape_facts) if sums else None
    cells = {op.args[0] for op in sums if ranges and _is_short(ranges, op)}
    return _Narrower(cells).function(function) if cells else function


def _is_short(ranges: Ranges, addition: Op) -> bool:
    nest, cell = ranges.nest, addition.args[0]
    inner, every = nest.loops(addition, cell), nest.loops(addition)
    if cell.op is None or cell.op.code != "alloc" or len(inner) == len(every):
        return False
    others = [op for op in nest.uses[cell] if op is not addition]
    if any(op.code not in ("load", "store") for op in others) or any(
        x.code == "while" for x in every
    ):
        return False

    def trips(loops: list[Op]) -> Polynomial:
        return prod((ranges[n] for loop in loops for n in extents(loop)), start=Polynomial.of(1))

    is_hot = ranges.nonnegative(trips(every) - _LEAST_TERMS)
    return is_hot and ranges.nonnegative(-trips(inner) + _BLOCK)


class _Narrower(Rewriter):
    def __init__(self, cells: set[Value]) -> None:
        super().__init__()
        self.cells = cells

    def visit(self, op: Op) -> Values:
        b, args = self.b, self.all(op.args)
        if op.code == "alloc" and op.result in self.cells:
            return (b.alloc(F32, args, op.attr),)
        if op.code not in ACCESSES or op.args[0] not in self.cells:
            return self.copy(op)
        if op.code == "load":
            return (b.cast(b.load(args[0], args[1:]), F64),)
        return self.copy(op, [args[0], b.cast(args[1], F32), *args[2:]])
