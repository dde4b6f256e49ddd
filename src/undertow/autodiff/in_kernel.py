"""Resolves transforms inside kernels, innermost first, by inlining the derivative."""

from functools import cache

from undertow.autodiff.linearize import Mode, linearize
from undertow.autodiff.transpose import transpose_function
from undertow.ir.builder import Values
from undertow.ir.nodes import Callee, Function, Op
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass
from undertow.passes.simplify import simplify


@compiler_pass
def resolve(function: Function) -> Function:
    """`function` simplified, with no `jvp` or `vjp` left in it or in anything that it calls."""
    if any(op.code in ("call", "jvp", "vjp") for op in function.body.walk()):
        function = _Resolver().function(function)
    return simplify(function)


class _Resolver(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.callees: dict[Callee, Callee] = {}

    def visit(self, op: Op) -> Values:
        if op.code == "call":
            if op.attr not in self.callees:
                self.callees[op.attr] = _resolved(op.attr)
            types = [r.type for r in op.results]
            return self.b.emit("call", self.all(op.args), types, attr=self.callees[op.attr]).results
        if op.code not in ("jvp", "vjp"):
            return self.copy(op)
        function = resolve(op.attr.function)
        if op.code == "jvp":
            derivative = linearize(function, op.attr.wrt, Mode.FORWARD)
        else:
            linear = linearize(function, op.attr.wrt, Mode.REVERSE)
            derivative = transpose_function(linear, len(function.params), len(function.body.yields))
        return Rewriter(self.b).inline(derivative.body, self.all(op.args))


def _resolved(callee: Callee) -> Callee:
    jvp, vjp = callee.jvp, callee.vjp
    return Callee(
        resolve(callee.function),
        jvp and cache(lambda: resolve(jvp())),
        vjp and cache(lambda: resolve(vjp())),
        callee.outline,
    )
