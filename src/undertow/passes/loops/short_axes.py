"""Unrolls the short constant axes of parallel loops, so that their indices are constants.

    for i, k in parallel(n, 3):                 for i in parallel(n):
        v[i, k] += x[i, k] / r[i]       ->          v[i, 0] += x[i, 0] / r[i]
                                                    ...

Lanes then run along the long axis and move whole rows, and the loop can fuse with one over rows.
"""

from itertools import product

from undertow.analysis.nest import counters
from undertow.ir.builder import Values
from undertow.ir.nodes import Const, Function, Op, Value, const, free_values
from undertow.ir.operations import ACCESSES, LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

LONGEST_AXIS, _MOST_COPIES = 4, 16
_MOST_OPS = 600  # This counts the operations in all copies of a body.


@compiler_pass
def unroll_short_axes(function: Function) -> Function:
    loops = (op for op in function.body.walk() if op.code == "parallel")
    chosen = {loop: axes for loop in loops if (axes := _short_axes(loop))}
    return _Unroller(chosen).function(function) if chosen else function


def _short_axes(loop: Op) -> dict[Value, int]:
    """Returns the counters to unroll, each with its count. Another axis always remains."""
    counts = {
        k: n.value for k, n in zip(counters(loop), loop.args, strict=True) if type(n) is Const
    }
    if all(counts.get(k, _MOST_COPIES) <= LONGEST_AXIS for k in counters(loop)):
        return {}
    chosen = {k: 1 for k, n in counts.items() if n == 1}
    copies, size = 1, sum(1 for _ in loop.walk()) if counts else 0
    for counter, count in reversed(counts.items()):
        fits = copies * count <= _MOST_COPIES and copies * count * size <= _MOST_OPS
        later = counters(loop)[counters(loop).index(counter) + 1 :]
        if sum(counts.get(k, _MOST_COPIES) > LONGEST_AXIS for k in later) > 1:
            # It counts whole matrices. Copies of their products would only be slow to compile.
            fits &= not any(op.code in LOOPS for op in loop.body.walk())
        if 1 < count <= LONGEST_AXIS and fits and _cannot_race(loop, counter):
            chosen[counter], copies = count, copies * count
    return chosen


def _cannot_race(loop: Op, counter: Value) -> bool:
    """Whether the iterations along an axis plainly have no race, which unrolling would hide."""
    ops = [op for op in loop.body.walk() if op.code != "dim"]
    for array in set(free_values(loop)).intersection(x for op in ops for x in op.writes):
        uses = [op for op in ops if array in op.args]
        if any(op.code not in ACCESSES for op in uses):
            return False
        is_sum = all((op.code, op.attr) == ("accumulate", "add") for op in uses)
        columns = zip(*(op.indices for op in uses), strict=True)
        if not (is_sum or any(set(column) == {counter} for column in columns)):
            return False
    return True


class _Unroller(Rewriter):
    def __init__(self, chosen: dict[Op, dict[Value, int]]) -> None:
        super().__init__()
        self.chosen = chosen

    def visit(self, op: Op) -> Values:
        if not (short := self.chosen.get(op)):
            return self.copy(op)
        kept = {k: self[n] for k, n in zip(counters(op), op.args, strict=True) if k not in short}
        unrolled = [k for k in counters(op) if k in short]

        def body(index: Values) -> None:
            for numbers in product(*(range(short[k]) for k in unrolled)):
                values = dict(zip([*kept, *unrolled], [*index, *map(const, numbers)], strict=True))
                self.inline(op.body, [values[k] for k in counters(op)])

        self.b.parallel(list(kept.values()), body)
        return ()
