"""Moves memory traffic out of loops, for elements whose index does not change.

    for j in range(n):              if n > 0:
        y[i] += x[i] * w[j]   ->        a, total = x[i], 0
                                        for j in range(n):
                                            total += a * w[j]
                                        y[i] += total

The element moves to a scratch cell, which `use_registers` then turns into a carried variable.
"""

from collections import defaultdict

from undertow.analysis.aliasing import may_alias
from undertow.analysis.nest import Nest
from undertow.analysis.ranges import Ranges, ShapeFacts
from undertow.ir.builder import Builder
from undertow.ir.nodes import TRUE, Block, Function, Op, Value, carried, const
from undertow.ir.operations import ACCESSES, WRITES
from undertow.ir.scalar import SCALAR, identity
from undertow.ir.verify import compiler_pass
from undertow.passes.equal_extents import is_equality_check
from undertow.passes.memory.registers import use_registers
from undertow.passes.simplify import simplify


@compiler_pass
def hoist(function: Function, shape_facts: ShapeFacts) -> Function:
    function = simplify(function)
    _hoist_in(function.body, Ranges(Nest(function.body), shape_facts))
    return simplify(use_registers(function))


def _hoist_in(block: Block, ranges: Ranges) -> None:
    ops: list[Op] = []
    for op in block.ops:
        for nested in op.blocks:
            _hoist_in(nested, ranges)
        ops += _Loop(op).hoisted(ranges) if op.code in ("for", "while") else [op]
    block.ops = ops


class _Loop:
    """One serial loop, with the code that is being moved before and after it."""

    def __init__(self, loop: Op) -> None:
        self.loop = loop
        self.before, self.after = Builder(loc=loop.loc), Builder(loc=loop.loc)
        self.changing = set(loop.body.params)
        self.uses: dict[Value, list[Op]] = defaultdict(list)
        for op in loop.body.walk():
            self.changing.update(op.results, *(block.params for block in op.blocks))
            for arg in op.args:
                if arg.is_array and op.code != "dim":
                    self.uses[arg].append(op)

    def hoisted(self, ranges: Ranges) -> list[Op]:
        loop, body = self.loop, self.loop.body
        # After a check that two integers are equal, an index may be in bounds only because of it.
        is_checked = False
        for op in list(body.ops):
            is_checked |= is_equality_check(op)
            if is_checked and op.code in ("index", "load"):
                continue
            if self.changing.isdisjoint(op.args) and self.is_pure(op):
                body.ops.remove(op)
                self.before.root.ops.append(op)
                self.changing.difference_update(op.results)
        for array, uses in self.uses.items():
            if array not in self.changing and not is_checked:
                fixed = (op for op in uses if op.code in WRITES and self.is_fixed(op))
                for op in {op.indices: op for op in fixed}.values():
                    self.promote(array, op.indices, self.touching(op))
        if not self.before.root.ops:
            return [loop]
        ops = [*self.before.root.ops, loop, *self.after.root.ops]
        if loop.args[0] is TRUE or (
            loop.code == "for" and ranges.nonnegative(ranges[loop.args[0]] - 1)
        ):
            return ops
        return self.only_if_entered(ops)

    def is_fixed(self, access: Op) -> bool:
        return self.changing.isdisjoint(access.indices)

    def is_pure(self, op: Op) -> bool:
        if op.code == "load":
            return not any(op.args[0] in other.writes for other in self.touching(op))
        return op.code in SCALAR or op.code in ("index", "dim")

    def touching(self, access: Op) -> list[Op]:
        """Returns the uses of the array that may touch the element of an invariant `access`."""
        array = access.args[0]
        return [
            op
            for op in self.uses[array]
            if op.code not in ACCESSES
            or (op.args[0] is array and may_alias((array, access.indices), (array, op.indices)))
        ]

    def promote(self, array: Value, index: tuple[Value, ...], group: list[Op]) -> None:
        """Keeps an element in a scratch cell while the loop runs, if all its uses allow that."""
        before, after, kind = self.before, self.after, group[0].attr
        reduces = all(
            op.code == "accumulate" and op.attr == kind and not op.results for op in group
        )
        if reduces:  # Accumulates of one kind commute, so the others may touch the element too.
            group = [op for op in group if op.indices == index]
        elif any(op.code not in ACCESSES or op.indices != index for op in group):
            return
        certain = [op for op in group if op in self.loop.body.ops]
        is_vector = self.loop.code == "for" and self.loop.attr.lanes
        if reduces and array.dtype.is_half:
            return
        if not reduces and (is_vector or not any(op.code == "store" for op in certain)):
            return
        cell = before.alloc(array.dtype, zeroed=False)
        total = after.load(cell)
        if reduces:
            neutral = const(identity(kind, array.dtype), array.dtype)
            before.store(cell, neutral)
            # If nothing was accumulated, the index may be out of bounds, and must not be used.
            changed = TRUE if certain else after("ne", total, neutral)
            after.branch(changed, lambda: after.accumulate(array, total, index, kind))
        else:
            before.store(cell, before.load(array, index))
            after.store(array, total, index)
        for op in group:
            op.args = (cell, *op.args[1 : len(op.args) - len(index)])

    def only_if_entered(self, ops: list[Op]) -> list[Op]:
        """Wraps `ops`, which include the loop, in a test that the loop runs at least once."""
        loop, b = self.loop, Builder(loc=self.loop.loc)
        entered = b("lt", 0, loop.args[0]) if loop.code == "for" else loop.args[0]
        skipped = [const(0)] * (loop.code == "while") + [column[0] for column in carried(loop)]
        outer, loop.results = loop.results, tuple(Value(r.type, r.name, loop) for r in loop.results)
        arms = Block((), ops, loop.results), Block((), [], tuple(skipped))
        branch = b.emit("if", (entered,), (), arms)
        branch.results = outer
        for result in outer:
            result.op = branch
        return b.root.ops
