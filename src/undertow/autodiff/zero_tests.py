"""Omits or keeps the tests that make a zero adjoint times an infinite partial zero.

See Note [Strong zeros]. Without them a reverse derivative is faster, and is wrong only where it
gives NaN.
"""

from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, is_separate_call, per_function
from undertow.ir.rewrite import Rewriter
from undertow.passes.contract_fma import contract_fma
from undertow.passes.inline import map_separate_callees


@per_function
def without_zero_tests(derivative: Function) -> Function:
    """Returns the function itself if it has none to omit, so that its compiled code is shared."""
    if not any(map(_has_optional_test, derivative.body.walk())):
        return derivative
    return contract_fma(map_separate_callees(_Omitter().function(derivative), without_zero_tests))


def _has_optional_test(op: Op) -> bool:
    if is_separate_call(op):
        return without_zero_tests(op.attr.function) is not op.attr.function
    return op.code == "mul0" and bool(op.attr)


class _Omitter(Rewriter):
    def visit(self, op: Op) -> Values:
        if op.code == "mul0" and op.attr:
            return (self.b("mul", *self.all(op.args)),)
        return self.copy(op)


class KeepingZeroTests(Rewriter):
    """Copies a derivative that a kernel takes itself, and in which a NaN could decide a branch."""

    def visit(self, op: Op) -> Values:
        return (self.b("mul0", *self.all(op.args)),) if op.code == "mul0" else self.copy(op)
