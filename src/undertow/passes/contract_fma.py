"""Contracts products and sums into `fma`s, and fixes that choice.

Reverse mode replays a kernel, and must take the branches that the kernel took. So rounding is
settled here, before differentiation, and not by LLVM, whose choice depends on what else uses a
product. The remaining products are marked, so that a second run leaves them alone.
"""

from collections import Counter

from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass
from undertow.passes.dead_code import remove_dead_code


@compiler_pass
def contract_fma(function: Function) -> Function:
    function = _Contractor(function).function(function)
    remove_dead_code(function.body)
    return function


class _Contractor(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.uses = Counter(function.body.yields)
        for op in function.body.walk():
            self.uses.update(op.args)
            for block in op.blocks:
                self.uses.update(block.yields)

    def factors(self, value: Value) -> list[Value] | None:
        op = value.op
        if op and op.code == "mul" and not op.attr and self.uses[value] == 1:
            return self.all(op.args)
        return None

    def visit(self, op: Op) -> Values:
        b = self.b
        if op.code not in ("add", "sub", "mul") or not op.result.dtype.is_float:
            return self.copy(op)
        first, second = self.all(op.args)
        if op.code == "mul":
            return (b("mul", first, second, attr=True),)
        if op.result.dtype.is_half:
            return self.copy(op)
        if pair := self.factors(op.args[1]):
            return (b("fma", pair[0] if op.code == "add" else b("neg", pair[0]), pair[1], first),)
        if pair := self.factors(op.args[0]):
            return (b("fma", *pair, second if op.code == "add" else b("neg", second)),)
        return self.copy(op)
