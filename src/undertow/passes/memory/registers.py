"""Keeps small scratch arrays in SSA values, if all their indices are constants."""

from itertools import product
from math import prod

from undertow.analysis.nest import Nest
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Const, Function, Op, Value, const
from undertow.ir.operations import ACCESSES, SWAPS, WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

Cell = tuple[Value, tuple[Value, ...]]

_MOST_CELLS = 32


@compiler_pass
def use_registers(function: Function) -> Function:
    """Runs only after differentiation, since it loses how a min or max shares among ties."""
    nest = Nest(function.body)
    arrays = {op.result for op in nest.order if op.code == "alloc" and _fits(nest, op.result)}
    return _Promoter(nest, arrays).function(function) if arrays else function


def _fits(nest: Nest, array: Value) -> bool:
    small = None not in array.shape and prod(n or 0 for n in array.shape) <= _MOST_CELLS
    return small and all(
        op.code in ACCESSES
        and op.attr not in SWAPS
        and all(
            isinstance(i, Const) and 0 <= i.value < (n or 0)
            for i, n in zip(op.indices, array.shape, strict=True)
        )
        and (op.code == "load" or all(r.code != "parallel" for r in nest.loops(op, array)))
        for op in nest.uses[array]
    )


class _Promoter(Rewriter):
    def __init__(self, nest: Nest, arrays: set[Value]) -> None:
        super().__init__()
        self.nest, self.arrays = nest, arrays
        self.state: dict[Cell, Value] = {}

    def visit(self, op: Op) -> Values:
        if op.code == "alloc" and op.result in self.arrays:
            for index in product(*(map(const, range(n or 0)) for n in op.result.shape)):
                self.state[op.result, index] = const(0, op.result.dtype)
            return op.results
        if op.code in ACCESSES and op.args[0] in self.arrays:
            cell = (op.args[0], op.indices)
            old = self.state[cell]
            if op.code != "load":
                new = self[op.args[1]]
                self.state[cell] = self.b(str(op.attr), old, new) if op.attr else new
            return [old] * len(op.results)
        if op.code not in ("if", "for", "while") or not (cells := self.changed_in(op)):
            return self.copy(op)
        before = [self.state[cell] for cell in cells]
        results = (
            self.branch(op, cells, before) if op.code == "if" else self.loop(op, cells, before)
        )
        self.state.update(zip(cells, results[len(op.results) :], strict=True))
        return results[: len(op.results)]

    def changed_in(self, region: Op) -> list[Cell]:
        writes = (op for block in region.blocks for op in block.walk() if op.code in WRITES)
        cells = dict.fromkeys((op.args[0], op.indices) for op in writes)
        return [
            c for c in cells if c[0] in self.arrays and not self.nest.is_defined_in(c[0], region)
        ]

    def threaded(self, block: Block, args: Values, cells: list[Cell], values: Values) -> Values:
        self.state.update(zip(cells, values, strict=True))
        return self.inline(block, args) + [self.state[cell] for cell in cells]

    def branch(self, op: Op, cells: list[Cell], before: Values) -> Values:
        return self.b.branch(
            self[op.args[0]],
            lambda: self.threaded(op.blocks[0], (), cells, before),
            lambda: self.threaded(op.blocks[1], (), cells, before),
        )

    def loop(self, op: Op, cells: list[Cell], before: Values) -> Values:
        params, extra = (
            [Value(p.type, p.name) for p in op.body.params],
            [Value(v.type) for v in before],
        )
        with self.b.block([*params, *extra], is_loop=True) as body:
            body.yields = tuple(self.threaded(op.body, params, cells, extra))
        types = [v.type for v in (*op.results, *before)]
        return self.b.emit(op.code, [*self.all(op.args), *before], types, (body,), op.attr).results
