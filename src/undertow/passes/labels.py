"""Turns a linear kernel into one that tells which of its inputs reach each output.

    y_tan[i] += c * x_tan[j]    ->      y_label[i] = max(y_label[i], x_label[j])

Each linear value becomes a positive integer, the greatest label among the inputs that it is made
from, or 0 if it is made from none. The kernel takes the same branches as before, and nothing can
cancel. Its arithmetic is dropped, unless a branch or an index needs it.
"""

from collections.abc import Collection
from functools import partial, reduce

from undertow.analysis.directions import wide_values
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import TRUE, Callee, Const, Function, Op, Value, const, free_values
from undertow.ir.operations import WRITES
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import BOOL, I32, DType
from undertow.passes.inline import inline
from undertow.passes.widen import Direction

_NONE = const(0, I32)


class Labels(Direction):
    """Pass this to `widen` as the kind of direction."""

    @staticmethod
    def dtype(old: DType) -> DType:
        return I32

    @staticmethod
    def opened(function: Function, positions: Collection[int]) -> Function:
        while True:
            function = _Portable().function(function)
            wide = wide_values(function.body, [function.params[k] for k in positions])
            if not (calls := {op for op in wide.opaque if op.code == "call"}):
                return function
            function = inline(function, calls.__contains__)

    def operand(self, old: Value) -> Value:
        return self[old] if old in self.widener.wide else _NONE

    def greatest(self, labels: Values) -> Value:
        found = [label for label in labels if label is not _NONE]
        return reduce(partial(self.b, "max"), found) if found else _NONE

    def visit(self, op: Op) -> Values:
        b, wide, args = self.b, self.widener.wide, op.args
        if op in self.widener.opaque:
            return [self.mix(op)] * len(op.results)
        if op.code == "load" or op.code in WRITES:
            array, index = self[args[0]], self.index(args[0], self.all(op.indices))
            results = [b.load(array, index) for _ in op.results]
            if op.code == "store":
                b.store(array, self.operand(args[1]), index)
            elif op.code == "accumulate":
                b.accumulate(array, self.operand(args[1]), index, "max")
            return results
        labels = [self.operand(arg) for arg in args]
        if op.code == "select" and args[0] not in wide:
            return (b("select", self[args[0]], *labels[1:]),)
        if op.code in ("mul", "mul0", "fma"):
            for k in (k for k in range(2) if args[k] not in wide):
                labels[1 - k] = b("select", _is_let_through(b, self[args[k]]), labels[1 - k], 0)
        return [self.greatest(labels)] * len(op.results)

    def mix(self, op: Op) -> Value:
        """Lets all that goes into an opaque operation reach all that comes out of it."""
        b, widener = self.b, self.widener
        given = [v for v in dict.fromkeys([*op.args, *free_values(op)]) if v in widener.wide]
        total = b.alloc(I32)
        b.store(total, self.greatest([self[v] for v in given if not v.is_array]))

        def sweep(old: Value, is_written: bool) -> None:
            def visit(index: Values) -> None:
                if is_written:
                    b.accumulate(self[old], label, self.index(old, index), "max")
                else:
                    b.accumulate(total, b.load(self[old], self.index(old, index)), (), "max")

            if old.op and old.op.code == "tape":
                b.parallel([b("floordiv", b.length(self[old]), widener.count)], visit)
            else:
                b.parallel(b.dims(self[old])[:-1], visit)

        for old in (v for v in given if any(v in each.reads for each in op.walk())):
            sweep(old, is_written=False)
        label = b.load(total)
        for old in (v for v in given if any(v in each.writes for each in op.walk())):
            sweep(old, is_written=True)
        return label


def _is_let_through(b: Builder, factor: Value) -> Value:
    """Returns False where a comparison has made `factor` 0, as for the loser of a `max`."""
    op = factor.op
    if isinstance(factor, Const):
        return const(factor.value != 0, BOOL)
    if op and op.code == "select":
        return b("select", op.args[0], *(_is_let_through(b, arm) for arm in op.args[1:]))
    if op and op.code in ("cast", "singular", "neg"):
        return op.args[0] if op.args[0].dtype is BOOL else _is_let_through(b, op.args[0])
    return TRUE


class _Portable(Rewriter):
    """Calls plain loops in place of BLAS, whose structure cannot be read."""

    def visit(self, op: Op) -> Values:
        if op.code == "call" and op.attr.portable:
            return self.copy(op, attr=Callee(op.attr.portable()))
        return self.copy(op)
