"""Makes the zeroing of scratch arrays and the lengths of tapes explicit, as plain accesses.

    a = zeros(n)                    a = empty(n); for i in parallel(n): a[i] = 0
    reserve(t, length(t) + n)  ->   reserve(t, used + n); used = max(used, used + n)

A tape's length may then live on the device, while its memory is managed by the host.
"""

from itertools import product
from math import prod

from undertow.backends.expand import inline_calls
from undertow.ir.builder import Values
from undertow.ir.nodes import ZERO, Function, Op, Value, const
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import I64
from undertow.ir.verify import compiler_pass

_MOST_UNROLLED = 32
_ARITHMETIC = {*SCALAR, "if", "for", "while"}


@compiler_pass
def make_explicit(function: Function) -> Function:
    """Rewrites scratch arrays and tapes, and inlines every helper that has an effect."""
    return _ScratchRewriter().function(function)


def _only_computes(function: Function) -> bool:
    return all(
        _only_computes(op.attr.function) if op.code == "call" else op.code in _ARITHMETIC
        for op in function.body.walk()
    )


class _ScratchRewriter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[Value, Value] = {}

    def visit(self, op: Op) -> Values:
        b, args = self.b, self.all(op.args)
        if op.code == "call" and not op.attr.separate and not _only_computes(op.attr.function):
            return self.inline(inline_calls(op.attr.function).body, args)
        if op.code == "alloc" and op.attr:
            return (self.zeros(b.alloc(op.result.dtype, args, zeroed=False), args),)
        if op.code == "length":
            return (b.load(self.lengths[op.args[0]]),)
        if op.code == "tape":
            self.lengths[op.result] = b.alloc(I64, zeroed=False)
            b.store(self.lengths[op.result], ZERO)
        elif op.code == "reserve":
            used = self.lengths[op.args[0]]
            b.store(used, b("max", b.load(used), args[1]))
        return self.copy(op)

    def zeros(self, array: Value, shape: Values) -> Value:
        b, zero = self.b, const(0, array.dtype)
        static = [n for n in array.shape if n is not None]
        if len(static) == len(shape) and prod(static) <= _MOST_UNROLLED:
            # With constant indices, LLVM can use registers.
            for index in product(*map(range, static)):
                b.store(array, zero, [const(i) for i in index])
        else:
            b.parallel(shape, lambda index: b.store(array, zero, index))
        return array
