"""Removes the wrapping and testing of indices that are provably in range."""

from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.passes.nest import Nest
from undertow.passes.ranges import Oracle, Ranges


def remove_bounds_checks(function: Function, oracle: Oracle) -> Function:
    return _Remover(Ranges(Nest(function.body), oracle)).function(function)


class _Remover(Rewriter):
    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self.ranges = ranges

    def visit(self, op: Op) -> Values:
        if op.code != "index":
            return self.copy(op)
        raw, extent = self.all(op.args[:2])
        index, size = self.ranges[op.args[0]], self.ranges[op.args[1]]
        if self.ranges.nonnegative(index, op):
            if op.attr.failure is None or self.ranges.nonnegative(size - index - 1, op):
                return (raw,)
        elif (index.constant or 0) < 0 and self.ranges.nonnegative(size + index):
            return (self.b("add", extent, raw),)
        return self.copy(op)
