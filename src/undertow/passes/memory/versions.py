"""Gives each iteration of a loop its own version of a scratch array, ahead of reverse mode.

    v = zeros(d)                            v = zeros((k, d))
    for c in range(k):                      for c in range(k):
        for i in range(d): v[i] = ...  ->       for i in range(d): v[c, i] = ...
        for i, j in ...: use(v[j])              for i, j in ...: use(v[c, j])

Nothing is overwritten then, so the backward sweep reads the array again where it would have put
every load on a tape. That pays when elements are read more often than they are written.
"""

from undertow.analysis.coverage import is_covered
from undertow.analysis.dependence import Dependence
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def keep_versions(function: Function, wanted: set[Value]) -> Function:
    """Only an array that holds a value in `wanted`, which the backward sweep reads, can gain."""
    read = {value.op.args[0] for value in wanted if value.op and value.op.code == "load"}
    allocations = [
        op for op in function.body.walk() if op.code == "alloc" and op.args and op.result in read
    ]
    if not allocations:
        return function
    dependence = Dependence(function.body)
    loops = {op: found for op in allocations if (found := _renewing_loops(dependence, op))}
    return _Versioner(loops).function(function) if loops else function


def _renewing_loops(dependence: Dependence, allocation: Op) -> list[Op]:
    """Returns the serial loops, outermost first, whose iterations each fill the array anew."""
    nest, uses = dependence.nest, dependence.nest.uses[allocation.result]
    if not allocation.result.dtype.is_float or any(op.code not in ACCESSES for op in uses):
        return []
    reads = [len(nest.loops(op)) for op in uses if op.code == "load"]
    writes = [len(nest.loops(op)) for op in uses if op.code != "load"]
    if not writes or max(reads) <= max(writes):
        return []
    around = [op for op in nest.loops(uses[0]) if all(nest.is_inside(u, op) for u in uses)]
    if any(op.code == "parallel" for op in around[len(nest.loops(allocation)) :]):
        return []
    loops = nest.loops(allocation)
    if all(is_covered(dependence.ranges, op) for op in uses if op.code != "store"):
        loops = around
    while any(op.code == "parallel" for op in loops):
        loops.pop(0)
    sizes = [*allocation.args, *(op.args[0] for op in loops)]
    is_box = all(op.code == "for" and nest.is_unconditional(op, loops[0]) for op in loops)
    is_box = is_box and not any(nest.is_defined_in(n, loop) for n in sizes for loop in loops[:1])
    return loops if is_box else []


class _Versioner(Rewriter):
    def __init__(self, loops: dict[Op, list[Op]]) -> None:
        super().__init__()
        self.loops = loops
        self.versions: dict[Value, Value] = {}

    def visit(self, op: Op) -> Values:
        b = self.b
        for allocation, loops in self.loops.items():
            if op is loops[0]:
                counts = [b("max", self[loop.args[0]], 0) for loop in loops]
                shape, old = [*counts, *self.all(allocation.args)], allocation.result
                self.versions[old] = b.alloc(old.dtype, shape, allocation.attr)
                self.versions[old].name = old.name
        if op.code in ACCESSES and (array := op.args[0]).op in self.loops:
            counters = [loop.body.params[0] for loop in self.loops[array.op]]
            operands = [*op.args[1 : len(op.args) - len(op.indices)], *counters, *op.indices]
            return self.copy(op, [self.versions[array], *self.all(operands)])
        return self.copy(op)
