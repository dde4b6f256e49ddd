"""Rewrites the operations that LLVM lacks in terms of those that it has.

Calls are inlined, and transcendental functions become their definitions in `language`. A 16-bit
float remains only as a storage format: its arithmetic is done in f32 and rounded back.
"""

from collections.abc import Collection
from functools import cache

from undertow.analysis.nest import outside_loops
from undertow.backends.calls import passed_to_callees
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import Callee, Function, Op, Value, per_function
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR, TRANSCENDENTAL
from undertow.ir.types import F32, F64, U16, DType
from undertow.ir.verify import compiler_pass
from undertow.language.math import expansion, narrowing, scaling, widening
from undertow.passes.dead_code import remove_dead_code

_MOST_INLINED_OUTSIDE_LOOPS = 32  # This counts transcendental functions.
_FOR_AUTODIFF = ("detach", "graft", "singular")  # Each has the value of its first operand.


@compiler_pass
def inline_calls(function: Function, portable: bool = False) -> Function:
    """Removes what only differentiation needs: custom rules, `detach`, `graft` and clones.

    With `portable`, a callee that has a form without external calls is inlined in that form.
    """
    return (_PortableInliner if portable else _Inliner)().function(function)


@compiler_pass
def expand(function: Function, keeps_ldexp: bool = False) -> Function:
    """Expands every operation. Separate calls remain, and so do calls of expanded helpers."""
    function = (_ExceptLdexp if keeps_ldexp else _Expander)().function(function)
    remove_dead_code(function.body)
    return function


@compiler_pass
def outline_transcendentals(function: Function) -> Function:
    """Turns the transcendental functions outside loops into calls, if there are many.

    Each runs only once, so inlining them all would cost far more time to compile than it saves.
    """
    chosen = {
        op
        for op in outside_loops(function.body)
        if op.code in TRANSCENDENTAL and not op.result.dtype.is_half
    }

    class Outliner(Rewriter):
        def visit(self, op: Op) -> Values:
            if op not in chosen:
                return self.copy(op)
            return self.b.call(_helper(op.code, op.result.dtype), self.all(op.args))

    return Outliner().function(function) if len(chosen) > _MOST_INLINED_OUTSIDE_LOOPS else function


@cache
def _helper(code: str, dtype: DType) -> Callee:
    return Callee(expansion(code, dtype), outline=True)


@cache
def combiner(kind: str, dtype: DType) -> Function:
    """Returns the expanded function (old value, operand) -> new value of an accumulate."""
    b = Builder([Value(dtype), Value(dtype)])
    b.root.yields = (b(kind, *b.root.params),)
    return expand(Function(f"{kind}_{dtype}", b.root))


class _Inliner(Rewriter):
    kept: Collection[Value] = ()  # These clones are left for the backend to copy.

    def function(self, function: Function) -> Function:
        self.kept = passed_to_callees(function)
        return super().function(function)

    def visit(self, op: Op) -> Values:
        b, args = self.b, self.all(op.args)
        if op.code in _FOR_AUTODIFF:
            return args[:1]
        if op.code == "call" and not (op.attr.outline or op.attr.separate):
            return _Inliner(b).inline(op.attr.function.body, args)
        if op.code == "clone" and op.result not in self.kept:
            b.copy(copy := b.alloc(op.result.dtype, b.dims(args[0]), zeroed=False), args[0])
            return (copy,)
        return self.copy(op)


class _PortableInliner(_Inliner):
    def visit(self, op: Op) -> Values:
        if op.code != "call" or op.attr.outline or op.attr.separate:
            return super().visit(op)
        function = op.attr.portable() if op.attr.portable else op.attr.function
        return _PortableInliner(self.b).inline(function.body, self.all(op.args))


@per_function
def _outlined(function: Function) -> Callee:
    return Callee(expand(function), outline=True)


class _Expander(_Inliner):
    def visit(self, op: Op) -> Values:
        args = self.all(op.args)
        if op.code == "call" and not op.attr.separate:
            if not op.attr.outline:
                return self.apply(op.attr.function, args)
            return self.b.call(_outlined(op.attr.function), args)
        if op.code == "provable":
            return args
        if op.code not in SCALAR or op.code in ("select", "bitcast", *_FOR_AUTODIFF):
            return super().visit(op)
        wide = [self.widen(arg) for arg in args]
        dtype = op.result.dtype
        if op.code == "cast":
            return (self.narrow(wide[0], dtype) if dtype.is_half else self.b.cast(wide[0], dtype),)
        result = self.compute(op, wide)
        return (self.narrow(result, dtype) if dtype.is_half else result,)

    def apply(self, function: Function, args: Values) -> Values:
        return type(self)(self.b).inline(function.body, args)

    def compute(self, op: Op, args: Values) -> Value:
        b = self.b
        if op.code in TRANSCENDENTAL:
            return self.apply(expansion(op.code, args[0].dtype), args)[0]
        if op.code == "ldexp" and not isinstance(self, _ExceptLdexp):
            return self.apply(scaling(args[0].dtype), args)[0]
        if op.code == "mul0":
            neither = b("and", b("ne", args[0], 0), b("ne", args[1], 0))
            return b("select", neither, b("mul", *args), 0)
        if op.code == "rsqrt":
            return b("div", 1, b("sqrt", args[0]))
        return b(op.code, *args, attr=None if op.code == "mul" else op.attr)

    def widen(self, value: Value) -> Value:
        if not value.dtype.is_half:
            return value
        return self.apply(widening(value.dtype), [self.b("bitcast", value, attr=U16)])[0]

    def narrow(self, value: Value, dtype: DType) -> Value:
        value = value if value.dtype is F32 else self.b.cast(value, F64)
        return self.b("bitcast", self.apply(narrowing(value.dtype, dtype), [value])[0], attr=dtype)


class _ExceptLdexp(_Expander):
    """Keeps `ldexp`, for a processor that multiplies by a power of two in one instruction."""
