"""Makes a kernel that runs another once for each sample of a batch.

    def f(x, w, y):                 def f(x, w, y):  # x and y are batched
        y[0] = x[0] * w[0]    ->        for s in parallel(x.shape[0]):
                                            y[s, 0] = x[s, 0] * w[0]

Each sample keeps its own loops and branches, and the backends put samples in lanes and threads.
"""

from collections.abc import Collection

from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import ArrayType
from undertow.ir.verify import compiler_pass
from undertow.passes.inline import inline


@compiler_pass
def batch(function: Function, positions: Collection[int], fills: Collection[int]) -> Function:
    """Gives the arrays at `positions`, which include all that are written, a first axis of samples.

    The kernel overwrites those at `fills` entirely, and never reads them.
    """
    function = inline(function, _takes_arrays_plainly)
    olds, writes = function.params, function.effects().writes
    params = [
        Value(ArrayType(p.dtype, (None, *p.shape)) if k in positions else p.type, p.name)
        for k, p in enumerate(olds)
    ]
    # The IR has no views, so an operation on a whole array is given a copy of the sample's part.
    whole = {
        array
        for op in function.body.walk()
        if op.code not in ACCESSES and op.code != "dim"
        for array in op.args
    }
    copied = [k for k in positions if olds[k] in whole]
    b = Builder(params)

    def run_sample(index: Values) -> None:
        (sample,) = index
        args = list(params)
        for k in copied:
            args[k] = b.alloc(params[k].dtype, b.dims(params[k])[1:], zeroed=False)
            if k not in fills:
                _copy_sample(b, params[k], sample, args[k], is_back=False)
        indexed = {olds[k] for k in positions if k not in copied}
        _Sampler(b, indexed, sample).inline(function.body, args)
        for k in copied:
            if k in writes:
                _copy_sample(b, params[k], sample, args[k], is_back=True)

    b.parallel([b.dim(params[min(positions)], 0)], run_sample)
    _collapse(b.last)
    return Function(function.name, b.root)


def _collapse(loop: Op) -> None:
    """Joins the loop over samples with a sample's only loop, so that threads can share a sample."""
    *before, inner = loop.body.ops or [loop]
    is_pure = all(op.code in SCALAR or op.code in ("load", "dim") for op in before)
    if inner is loop or inner.code != "parallel" or not is_pure:
        return
    written = {array for op in inner.walk() for array in op.writes}
    defined = {*loop.body.params, *(op.result for op in before)}
    if defined.isdisjoint(inner.args) and not any(written.intersection(op.reads) for op in before):
        loop.args += inner.args
        loop.body.params += inner.body.params
        loop.body.ops = before + inner.body.ops


def _takes_arrays_plainly(call: Op) -> bool:
    return not call.attr.has_rules and any(arg.is_array for arg in call.args)


def _copy_sample(b: Builder, batched: Value, sample: Value, part: Value, is_back: bool) -> None:
    def move(index: Values) -> None:
        if is_back:
            b.store(batched, b.load(part, index), [sample, *index])
        else:
            b.store(part, b.load(batched, [sample, *index]), index)

    b.parallel(b.dims(part), move)


class _Sampler(Rewriter):
    def __init__(self, builder: Builder, indexed: set[Value], sample: Value) -> None:
        super().__init__(builder)
        self.indexed, self.sample = indexed, sample

    def visit(self, op: Op) -> Values:
        if not op.args or op.args[0] not in self.indexed:
            return self.copy(op)
        if op.code == "dim":
            return self.copy(op, attr=op.attr + 1)
        args = self.all(op.args)
        args.insert(len(args) - len(op.indices), self.sample)
        return self.copy(op, args)
