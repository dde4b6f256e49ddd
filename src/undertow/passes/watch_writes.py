"""Has a kernel keep the greatest value that it writes to an array, which shows any NaN there.

for i in parallel(n):               for i in parallel(n):
    a[i] += v               ->          peak = max(peak, v)
                                        a[i] += v
"""

from collections.abc import Sequence

from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import ArrayType
from undertow.ir.verify import compiler_pass


@compiler_pass
def watch_writes(function: Function, positions: Sequence[int]) -> Function:
    """Adds a parameter of rank 0 for each of these arrays, which no call may write."""
    arrays = [function.params[k] for k in positions]
    peaks = {array: Value(ArrayType(array.dtype, ()), "peak") for array in arrays}

    class Watching(Rewriter):
        def visit(self, op: Op) -> Values:
            if op.code in ("store", "accumulate") and op.args[0] in peaks:
                self.b.accumulate(peaks[op.args[0]], self[op.args[1]], (), "max")
            return self.copy(op)

    function = Watching().function(function)
    function.body.params += tuple(peaks.values())
    return function
