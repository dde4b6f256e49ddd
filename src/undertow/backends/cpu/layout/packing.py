"""Gathers a row once for each lane, where an inner loop would gather it again and again.

    for i in range(n):  # 8 lanes           for i in range(n):  # 8 lanes
        for c in range(k):                      for j in range(d):
            for j in range(d):          ->          row[j] = x[i, j]
                use(x[i, j], c)                 for c in range(k):
                                                    for j in range(d):
                                                        use(row[j], c)

A scratch array keeps the lanes side by side, so each later read is one vector load.
"""

from typing import NamedTuple

from undertow.analysis.nest import Nest
from undertow.backends.cpu.lanes import varying_values
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.operations import WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


class Packing(NamedTuple):
    inner_loop: Op  # This loop's counter is the load's last index.
    repeats: list[Op]  # The load ignores these enclosing loops. The outermost comes first.


def packing(nest: Nest, load: Op, vector: Op, varying: set[Value]) -> Packing | None:
    """Returns how to pack the row that `load` reads in a vector loop, or None if it cannot be."""
    if load.code != "load" or len(load.indices) < 2 or nest.is_defined_in(load.args[0], vector):
        return None
    *leading, last = load.indices
    inner_loop = nest.owner.get(last)
    if (
        not inner_loop
        or inner_loop.code != "for"
        or last is not inner_loop.body.params[0]
        or last in varying
    ):
        return None
    if varying.isdisjoint(leading) or inner_loop.args[0] in varying:
        return None
    repeats: list[Op] = []
    for region, _ in reversed(nest.path[inner_loop][len(nest.path[vector]) + 1 :]):
        needed = [*leading, inner_loop.args[0], *(loop.args[0] for loop in repeats)]
        if region.code != "for" or any(nest.is_defined_in(v, region) for v in needed):
            break
        repeats.insert(0, region)
    if not repeats or load not in inner_loop.body.ops:
        return None
    is_written = any(op.code in WRITES for op in nest.uses_in(load.args[0], repeats[0]))
    return None if is_written else Packing(inner_loop, repeats)


@compiler_pass
def pack_rows(function: Function) -> Function:
    """Packs the rows in a function that has been scheduled."""
    nest = Nest(function.body)
    packings: dict[Op, Packing] = {}
    for vector in nest.order:
        if vector.code == "for" and vector.attr.lanes:
            varying = varying_values(vector.body, vector.body.params)
            found = {op: packing(nest, op, vector, varying) for op in vector.body.walk()}
            packings |= {op: plan for op, plan in found.items() if plan}
    return _Packer(packings).function(function) if packings else function


class _Packer(Rewriter):
    def __init__(self, packings: dict[Op, Packing]) -> None:
        super().__init__()
        self.packings = packings
        self.rows: dict[Op, Value] = {}

    def visit(self, op: Op) -> Values:
        if op in self.packings:
            return (self.b.load(self.rows[op], [self[op.indices[-1]]]),)
        for load, plan in self.packings.items():
            if op is plan.repeats[0]:
                self.rows[load] = self.pack(load, plan)
        return self.copy(op)

    def pack(self, load: Op, plan: Packing) -> Value:
        b, (array, *leading, _) = self.b, self.all(load.args)
        count = self[plan.inner_loop.args[0]]
        row = b.alloc(array.dtype, [count], zeroed=False)
        runs = b("lt", 0, count)
        for loop in plan.repeats:
            runs = b("and", runs, b("lt", 0, self[loop.args[0]]))

        def copy(j: Value) -> None:
            b.store(row, b.load(array, [*leading, j]), [j])

        b.branch(runs, lambda: b.loop(count, (), copy))
        return row
