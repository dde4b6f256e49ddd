"""Turns the checks that two extents are equal into facts, by using one value for both.

    t = 2 * x                           check(n == m)
    check(n == m)               ->      for i in parallel(n): t[i] = 2 * x[i]
    for i in parallel(m): ...           for i in parallel(n): ...

A check first moves up past whatever cannot be noticed from outside, such as the loops that fill
temporaries. All loops of one array expression then have the same extents, and nothing between them.
"""

from undertow.analysis.effects import is_observable
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Const, Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass


@compiler_pass
def unify_extents(function: Function) -> Function:
    """`function` must be a fresh copy, and is returned itself if it has no such check."""
    if not any(map(is_equality_check, function.body.walk())):
        return function
    for block in [function.body, *(block for op in function.body.walk() for block in op.blocks)]:
        _move_checks_up(block)
    return _Unifier().function(function)


def is_equality_check(op: Op) -> bool:
    test = op.args[0].op if op.code == "check" else None
    return test is not None and test.code == "eq" and test.args[0].dtype is I64


def _move_checks_up(block: Block) -> None:
    placed: list[Op] = []
    passable: list[Op] = []
    for op in block.ops:
        if is_equality_check(op):
            needed = _needed_by(op, passable)
            if all(each.code in SCALAR or each.code == "dim" for each in needed):
                passable = [each for each in passable if each not in needed]
                placed += [*needed, op]
                continue
        passable.append(op)
        if any(map(is_observable, op.walk())):
            placed += passable
            passable = []
    block.ops = placed + passable


def _needed_by(user: Op, ops: list[Op]) -> list[Op]:
    """Returns those of `ops` that compute the operands of `user`, in their order."""
    values, needed = set(user.args), []
    for op in reversed(ops):
        if not values.isdisjoint(op.results):
            values.update(op.args)
            needed.append(op)
    return needed[::-1]


class _Unifier(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.replacements: dict[Value, Value] = {}  # These hold to the end of the open block.
        self.ages: dict[Value, int] = {}  # The extent that was met first stands for the others.
        self.arithmetic: dict[Op, None] = {}  # These compute integers at the top level.

    def __getitem__(self, old: Value) -> Value:
        return self.replaced(super().__getitem__(old))

    def replaced(self, value: Value) -> Value:
        while value in self.replacements:
            value = self.replacements[value]
        return value

    def all(self, olds: Values) -> list[Value]:
        return [self[old] for old in olds]

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        outer, self.replacements = self.replacements, dict(self.replacements)
        results = super().inline(block, args)
        self.replacements = outer
        return results

    def visit(self, op: Op) -> Values:
        if op.code in ("for", "parallel"):
            for extent in self.all(op.args):
                self.age(extent)
        if not is_equality_check(op):
            results = self.copy(op)
            made = results[0].op if op.code in SCALAR else None
            if made and made.code in SCALAR and made.result.dtype is I64:
                if not self.b.depth_of(made.result):
                    self.arithmetic[made] = None
            return results
        assert op.args[0].op
        kept, dropped = sorted(self.all(op.args[0].op.args), key=self.age)
        if kept is not dropped:
            self.copy(op)
            if not isinstance(dropped, Const):
                self.replacements[dropped] = kept
                self.recompute()
        return ()

    def recompute(self) -> None:
        """Replaces what was computed from a replaced extent, such as the length of a slice."""
        for op in list(self.arithmetic):
            if op.result not in self.replacements and not self.replacements.keys().isdisjoint(
                op.args
            ):
                new = self.b(op.code, *map(self.replaced, op.args), attr=op.attr)
                if (new := self.replaced(new)) is not op.result:
                    self.replacements[op.result] = new

    def age(self, value: Value) -> int:
        return -1 if isinstance(value, Const) else self.ages.setdefault(value, len(self.ages))
