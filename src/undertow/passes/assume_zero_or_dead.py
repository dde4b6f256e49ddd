"""Specialises a kernel on arrays that start as zeros or end unread, to save passes over memory."""

from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass
from undertow.passes.dead_code import remove_dead_code
from undertow.passes.simplify import simplify


@compiler_pass
def assume(function: Function, zeroed: frozenset[int], discarded: frozenset[int]) -> Function:
    """Specialises a kernel on what is known of the array parameters at these positions.

    One in `zeroed` stands for zeros, whatever its memory holds. The kernel clears it, and backends
    move the clearing into the loop that first uses it. One in `discarded` is never read after the
    launch.
    """
    front = Rewriter()
    b, params = front.b, function.params
    for array in (params[k] for k in sorted(zeroed)):
        zero = const(0, array.dtype)
        b.parallel(b.dims(array), lambda i, a=array, z=zero: b.store(a, z, i))  # type: ignore[misc]
    # A discarded array is replaced by a clone, so that simplification removes the dead writes to
    # it.
    spare = {params[k] for k in discarded}
    args = [b.clone(p) if p in spare else p for p in params]
    b.root.params = params
    front.inline(function.body, args)
    function = _InPlace(spare).function(simplify(Function(function.name, b.root)))
    remove_dead_code(function.body)
    return function


class _InPlace(Rewriter):
    """Replaces a clone with its discarded source, where the clone is the source's only use."""

    def __init__(self, spare: set[Value]) -> None:
        super().__init__()
        self.spare = spare

    def function(self, function: Function) -> Function:
        uses = [op for op in function.body.walk() if op.code != "dim"]
        self.clones = {
            op
            for op in function.body.ops
            if op.code == "clone"
            and op.args[0] in self.spare
            and all(other is op or op.args[0] not in other.args for other in uses)
        }
        return super().function(function)

    def visit(self, op: Op) -> Values:
        return op.args if op in self.clones else self.copy(op)
