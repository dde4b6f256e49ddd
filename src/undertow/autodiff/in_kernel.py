"""Resolves transforms inside kernels, innermost first, by inlining the derivative."""

from dataclasses import replace
from functools import cache

from undertow.autodiff.linearize import Mode, linearize
from undertow.autodiff.transpose import transpose_function
from undertow.autodiff.zero_tests import KeepingZeroTests
from undertow.ir.builder import Values
from undertow.ir.nodes import Callee, Function, Op, is_separate_call
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass
from undertow.passes.inline import inline
from undertow.passes.simplify import simplify


@compiler_pass
def resolve(function: Function) -> Function:
    """Returns `function` simplified, with no `jvp` or `vjp` left in it or its inlined callees."""
    if any(op.code in ("call", "jvp", "vjp") for op in function.body.walk()):
        function = _Resolver().function(function)
    return simplify(function)


class _Resolver(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.callees: dict[Callee, Callee] = {}

    def visit(self, op: Op) -> Values:
        if op.code == "call" and not op.attr.separate:
            if op.attr not in self.callees:
                self.callees[op.attr] = _resolved(op.attr)
            return self.copy(op, attr=self.callees[op.attr])
        if op.code not in ("jvp", "vjp"):
            return self.copy(op)
        function = _resolve_nested(op.attr.function)
        if op.code == "jvp":
            derivative = linearize(function, op.attr.wrt, Mode.FORWARD)
        else:
            linear = linearize(function, op.attr.wrt, Mode.REVERSE)
            derivative = transpose_function(linear, len(function.params), len(function.body.yields))
        return KeepingZeroTests(self.b).inline(derivative.body, self.all(op.args))


def _resolve_nested(function: Function) -> Function:
    """Resolves a function that may end up inside a parallel loop, where no call is separate."""
    return resolve(inline(function, is_separate_call))


def _resolved(callee: Callee) -> Callee:
    jvp, vjp = callee.jvp, callee.vjp
    return replace(
        callee,
        function=_resolve_nested(callee.function),
        jvp=jvp and cache(lambda: _resolve_nested(jvp())),
        vjp=vjp and cache(lambda: _resolve_nested(vjp())),
    )
