"""Has a kernel sum what it writes to some arrays, so that a NaN there shows without a search.

for i in parallel(n):               for i in parallel(n):
    a[i] += v               ->          total += v
                                        a[i] += v
"""

from collections.abc import Sequence

from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import ArrayType
from undertow.ir.verify import compiler_pass


@compiler_pass
def sum_writes(function: Function, positions: Sequence[int]) -> Function:
    """Adds a parameter of rank 0 for each of these arrays, which no call may write."""
    arrays = [function.params[k] for k in positions]
    totals = {array: Value(ArrayType(array.dtype, ()), "total") for array in arrays}

    class Summing(Rewriter):
        def visit(self, op: Op) -> Values:
            if op.code in ("store", "accumulate") and op.args[0] in totals:
                self.b.accumulate(totals[op.args[0]], self[op.args[1]])
            return self.copy(op)

    function = Summing().function(function)
    function.body.params += tuple(totals.values())
    return function
