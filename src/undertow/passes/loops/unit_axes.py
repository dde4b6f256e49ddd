"""Drops the axes of parallel loops that have one iteration, so that their indices are constants."""

from undertow.ir.builder import Values
from undertow.ir.nodes import ONE, ZERO, Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def drop_unit_axes(function: Function) -> Function:
    return _Dropper().function(function) if any(map(_has_one, function.body.walk())) else function


def _has_one(op: Op) -> bool:
    return op.code == "parallel" and ONE in op.args and any(n is not ONE for n in op.args)


class _Dropper(Rewriter):
    def visit(self, op: Op) -> Values:
        if not _has_one(op):
            return self.copy(op)

        def body(kept: Values) -> None:
            rest = iter(kept)
            self.inline(op.body, [ZERO if n is ONE else next(rest) for n in op.args])

        self.b.parallel([self[n] for n in op.args if n is not ONE], body)
        return ()
