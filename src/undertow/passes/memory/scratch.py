"""Makes scratch arrays cheaper. Reverse mode clones freely and leaves the rest to this pass.

- A clone is replaced by its source if neither changes while the other is in use.
- A clone or zeroed array whose every element is stored before it is read starts undefined.
- An array of which each iteration of one parallel loop uses only its own row becomes that row,
  private to the iteration, where it stays in cache.
"""

from undertow.analysis.coverage import is_covered
from undertow.analysis.dependence import Dependence
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def shrink_scratch(function: Function) -> Function | None:
    """Applies each rewrite once, and returns None if none applies."""
    if not any(op.code == "clone" or op.code == "alloc" for op in function.body.walk()):
        return None
    shrinker = _Shrinker(Dependence(function.body))
    return shrinker.function(function) if shrinker.plan() else None


class _Shrinker(Rewriter):
    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence = dependence
        self.elided: set[Op] = set()
        self.undefined: set[Op] = set()
        # Each allocation has its loop, and the axes that the loop's counters index.
        self.rows: dict[Op, tuple[Op, list[int]]] = {}

    def plan(self) -> bool:
        # An array changes once in each round, or the analysis would be out of date.
        merged: set[Value] = set()
        for op in self.dependence.nest.order:
            if op.code not in ("alloc", "clone") or merged & {op.result, *op.args}:
                continue
            if op.code == "clone" and self.is_redundant(op):
                self.elided.add(op)
                merged.update((op.result, op.args[0]))
            elif (op.code == "clone" or op.attr) and self.is_filled_first(op.result):
                self.undefined.add(op)
                merged.add(op.result)
            elif owner := self.row_owner(op):
                self.rows[op] = owner
                merged.update(v for v in (op.result, *op.args) if v.is_array)
        return bool(merged)

    def is_redundant(self, clone: Op) -> bool:
        dependence, source = self.dependence, clone.args[0]
        if not any(clone.result in op.writes for op in dependence.nest.uses[clone.result]):
            if not dependence.is_overwritten(clone, source):
                return True
        is_scratch = source.op is not None and source.op in dependence.nest.order
        last = dependence.nest.uses[source][-1] is clone
        return is_scratch and last and not dependence.nest.loops(clone, source)

    def is_filled_first(self, array: Value) -> bool:
        """Whether every element is stored before it is read."""
        reads = (op for op in self.dependence.nest.uses[array] if array in op.reads)
        return all(is_covered(self.dependence.ranges, op) for op in reads)

    def row_owner(self, allocation: Op) -> tuple[Op, list[int]] | None:
        """Returns the parallel loop whose iterations each use only their own row, and its axes."""
        nest, ranges, array = self.dependence.nest, self.dependence.ranges, allocation.result
        uses = nest.uses[array]
        depth = len(nest.path[allocation])
        if not uses or len(nest.path[uses[0]]) == depth:
            return None
        loop = nest.path[uses[0]][depth][0]
        if loop.code != "parallel" or not all(
            op.code in ACCESSES and nest.is_inside(op, loop) for op in uses
        ):
            return None
        axes = []
        for counter in loop.body.params:
            for axis in range(len(array.shape)):
                if all(ranges[op.indices[axis]] == ranges[counter] for op in uses):
                    axes.append(axis)
                    break
            else:
                return None
        if allocation.code == "clone":  # Copying a row of any length would cost as much as before.
            has_fixed_size = all(n for axis, n in enumerate(array.shape) if axis not in axes)
            if not has_fixed_size or self.dependence.is_overwritten(allocation, allocation.args[0]):
                return None
        return loop, axes

    def visit(self, op: Op) -> Values:
        b = self.b
        if op in self.elided:
            return (self[op.args[0]],)
        if op in self.undefined:
            return (b.alloc(op.result.dtype, self.shape(op), zeroed=False),)
        if op in self.rows:
            return (op.result,)  # Each iteration binds it to its own row.
        if op.code in ACCESSES and op.args[0].op in self.rows:
            _, owned = self.rows[op.args[0].op]
            index = [i for axis, i in enumerate(op.indices) if axis not in owned]
            return self.copy(op, self.all([*op.args[: len(op.args) - len(op.indices)], *index]))
        return self.copy(op)

    def shape(self, allocation: Op) -> list[Value]:
        args = self.all(allocation.args)
        return self.b.dims(args[0]) if allocation.code == "clone" else args

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        for allocation, (loop, axes) in self.rows.items():
            if loop.body is block:
                self.env[allocation.result] = self.row(
                    allocation, dict(zip(axes, args, strict=True))
                )
        return super().inline(block, args)

    def row(self, allocation: Op, owned: dict[int, Value]) -> Value:
        b, shape = self.b, self.shape(allocation)
        rest = [n for axis, n in enumerate(shape) if axis not in owned]
        row = b.alloc(allocation.result.dtype, rest, zeroed=bool(allocation.attr))
        if allocation.code == "alloc":
            return row

        def copy(index: Values) -> None:
            inner = iter(index)
            whole = [owned.get(axis) or next(inner) for axis in range(len(shape))]
            b.store(row, b.load(self[allocation.args[0]], whole), index)

        # The loop may run past the end of the array, so the row is copied only if it exists.
        inside = [b("lt", i, shape[axis]) for axis, i in owned.items()]
        for test in inside[1:]:
            inside[0] = b("and", inside[0], test)
        b.branch(inside[0], lambda: b.parallel(rest, copy))
        return row
