"""Makes a kernel save values for its reverse derivative, and that derivative read them.

    def f(x, w, out, totals):                   def f_vjp(x, w, out, totals, *adjoints):
        for i in parallel(n):                       for i in parallel(n):
            total = dot(x[i], w)                        total = totals[i]
            totals[i] = total                           total_adj = out_adj[i] * cos(total)
            out[i] = sin(total)                         ...

Both are ordinary kernels, so derivatives of higher order pass through the saved arrays.
"""

from collections.abc import Sequence

from undertow.analysis.dependence import Dependence
from undertow.autodiff.saving_plan import Saved, Saving
from undertow.ir.builder import Values
from undertow.ir.nodes import Block, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import ArrayType
from undertow.ir.verify import compiler_pass


def _parameter(saved: Saved) -> Value:
    value = saved.value
    is_whole = value.is_array and not saved.before
    kind = value.type if is_whole else ArrayType(value.dtype, (None,) * len(saved.shape))
    return Value(kind, f"{value.name or 'value'}_saved")


@compiler_pass
def write_saved(function: Function, saving: Saving) -> Function:
    """Adds an output for each item of `saving` that is not a parameter already."""
    return _Saver([s for s in saving if not s.is_argument], False).function(function)


@compiler_pass
def mark_saved(function: Function, saving: Saving) -> Function:
    """Adds a parameter for each item of `saving`, and an operation that says what it holds."""
    return _Saver(saving, True).function(function)


class _Saver(Rewriter):
    def __init__(self, saving: Sequence[Saved], only_marks: bool) -> None:
        super().__init__()
        self.only_marks, self.added = only_marks, tuple(map(_parameter, saving))
        self.places: dict[Value, tuple[Value, Values]] = {}  # Each has its array and its index.
        self.snapshots: dict[Op, list[tuple[Saved, Value]]] = {}
        for each, array in zip(saving, self.added, strict=True):
            if not each.before:
                self.places[each.value] = array, each.counters
            elif only_marks:
                for load in each.loads:
                    self.places.setdefault(load.result, (array, (*each.counters, *load.indices)))
            else:
                self.snapshots.setdefault(each.before, []).append((each, array))

    def function(self, function: Function) -> Function:
        function = super().function(function)
        function.body.params += self.added
        return function

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        self.env.update(zip(block.params, args, strict=True))
        self.save(block.params, args)
        return super().inline(block, args)

    def visit(self, op: Op) -> Values:
        b = self.b
        for each, array in self.snapshots.get(op, ()):
            self.copy_array(self[each.value], array, self.all(each.counters))
        if op.code == "alloc" and op.result in self.places and not self.only_marks:
            array, _ = self.places[op.result]
            if op.attr:
                b.parallel(b.dims(array), lambda i: b.store(array, const(0, array.dtype), i))
            return (array,)
        results = self.copy(op)
        self.save(op.results, results)
        return results

    def copy_array(self, source: Value, target: Value, leading: Values) -> None:
        b = self.b
        b.parallel(b.dims(source), lambda i: b.store(target, b.load(source, i), [*leading, *i]))

    def save(self, olds: Values, news: Values) -> None:
        for old, new in zip(olds, news, strict=True):
            if old in self.places:
                array, counters = self.places[old]
                code = "saved" if self.only_marks else "store"
                self.b.emit(code, (array, new, *self.all(counters)))


@compiler_pass
def read_saved(function: Function) -> Function:
    """Reads what `mark_saved` has marked, in a function that has since been linearized."""
    return _Reader(Dependence(function.body)).function(function)


class _Reader(Rewriter):
    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.dependence, nest = dependence, dependence.nest
        self.marks = {
            op.args[1]: op
            for op, path in nest.path.items()
            if op.code == "saved" and nest.home(op.args[1]) == path
        }

    def inline(self, block: Block, args: Values = ()) -> list[Value]:
        self.env.update(zip(block.params, args, strict=True))
        return super().inline(block, self.loaded(block.params, args))

    def visit(self, op: Op) -> Values:
        if op.code == "saved":
            return ()
        args = [self.marks[v].args[0] if self.sees_final(op, v) else self[v] for v in op.args]
        return self.loaded(op.results, self.copy(op, args))

    def sees_final(self, op: Op, array: Value) -> bool:
        if not (array.is_array and array in self.marks) or array not in op.reads:
            return False
        return array not in op.writes and not self.dependence.is_overwritten(op, array)

    def loaded(self, olds: Values, news: Values) -> Values:
        marks = [None if old.is_array else self.marks.get(old) for old in olds]
        return [
            self.b.load(mark.args[0], self.all(mark.args[2:])) if mark else new
            for mark, new in zip(marks, news, strict=True)
        ]
