"""Splits each complex number into two floats, and gives each complex array a last axis of 2.

    z = a[i] * w            ->      x, y = a[i, 0], a[i, 1]
                                    z_re, z_im = x * w_re - y * w_im, x * w_im + y * w_re

No later stage sees a complex number. So the adjoint of one is dL/dx + i dL/dy, and every function
of complex numbers has a derivative, whether or not it is holomorphic.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from undertow import frontend
from undertow.analysis.dependence import Dependence
from undertow.frontend.definitions.func import Func
from undertow.frontend.hooks import hooks
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import (
    ONE,
    ZERO,
    Block,
    Callee,
    Const,
    Differentiate,
    Function,
    Op,
    Value,
    const,
    per_function,
)
from undertow.ir.operations import ACCESSES
from undertow.ir.rewrite import Rewriter
from undertow.ir.scalar import SCALAR
from undertow.ir.types import ArrayType, DType, Type
from undertow.passes.serialise import serialise

_PART_BY_PART = ("add", "sub", "neg", "round", "detach", "graft")


def split_kernel(function: Function) -> Function:
    """Splits a kernel. Its parameters keep their positions, and the imaginary parts come last."""
    split = split_function(function)
    if split is function:
        return function
    rest = iter(split.params)
    groups = [[next(rest) for _ in _split_types(param.type)] for param in function.params]
    split.body.params = (*(group[0] for group in groups), *(v for g in groups for v in g[1:]))
    return split


def split_function(function: Function) -> Function:
    """Splits a function, which then takes and yields two floats in place of a complex number."""
    if not _has_complex(function):
        return function
    splitter = _Splitter(function)
    root = splitter.b.root
    root.params = splitter.parameters(function.params)
    splitter.run(function.body.ops)
    root.yields = splitter.flat(function.body.yields)
    return serialise(Function(function.name, root), splitter.serial_loops.__contains__, Loop())


def _has_complex(function: Function) -> bool:
    return (
        any(param.dtype.is_complex for param in function.params)
        or any(
            any(v.dtype.is_complex for v in op.results)
            or (
                isinstance(op.attr, Callee | Differentiate)
                and _callee_has_complex(op.attr.function)
            )
            for op in function.body.walk()
        )
        or any(v.dtype.is_complex for v in function.body.yields)
    )


@per_function
def _callee_has_complex(function: Function) -> bool:
    return _has_complex(function)


@per_function
def _split_callee(function: Function, callee: Callee) -> Callee:
    def later(make: Callable[[], Function] | None) -> Callable[[], Function] | None:
        return functools.cache(lambda: split_function(make())) if make else None

    jvp, vjp, portable = map(later, (callee.jvp, callee.vjp, callee.portable))
    return replace(callee, function=split_function(function), jvp=jvp, vjp=vjp, portable=portable)


def _split_transform(transform: Differentiate) -> Differentiate:
    params = transform.function.params
    origins = [k for k, param in enumerate(params) for _ in _split_types(param.type)]
    wrt = tuple(n for n, k in enumerate(origins) if k in transform.wrt)
    return Differentiate(split_function(transform.function), wrt)


def _split_types(type: Type) -> list[Type]:
    if isinstance(type, DType):
        return [type.part] * 2 if type.is_complex else [type]
    return [ArrayType(type.dtype.part, (*type.shape, 2)) if type.dtype.is_complex else type]


@functools.cache
def _definition(code: str, dtype: DType) -> Block:
    formula = getattr(importlib.import_module("undertow.language.math.complex"), code)
    body = frontend.trace_scalars(Func(formula), [dtype] * 2 * SCALAR[code].arity).body
    for op in body.walk():  # Each use has the line of the operation that it replaces.
        op.loc = None
    return body


class _Splitter(Rewriter):
    """`parts` has the new values for each old one: two for a complex number, and otherwise one."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.parts: dict[Value, Values] = {}
        self.serial_loops: set[Op] = set()
        self.shared_products = _loops_with_shared_products(function)

    def flat(self, olds: Iterable[Value]) -> tuple[Value, ...]:
        def new(old: Value) -> Values:
            if isinstance(old, Const):
                return self.b.parts(old) if old.dtype.is_complex else (old,)
            return self.parts[old]

        return tuple(v for old in olds for v in new(old))

    def bind(self, olds: Values, news: Values) -> None:
        rest = iter(news)
        for old in olds:
            self.parts[old] = parts = [next(rest) for _ in _split_types(old.type)]
            for new, suffix in zip(parts, ("_re", "_im") if parts[1:] else ("",), strict=True):
                if old.name and not new.name and not isinstance(new, Const):
                    new.name = old.name + suffix

    def parameters(self, olds: Values) -> tuple[Value, ...]:
        news = tuple(Value(type) for old in olds for type in _split_types(old.type))
        self.bind(olds, news)
        return news

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.b.loc = op.loc or self.b.loc
            self.bind(op.results, self.visit(op))

    def visit(self, op: Op) -> Values:
        b, args = self.b, self.flat(op.args)
        types = [type for v in op.results for type in _split_types(v.type)]
        is_complex = any(v.dtype.is_complex for v in (*op.args, *op.results))
        if op.code in ("complex", "parts"):
            return args
        if op.code in SCALAR and is_complex:
            return self.elementwise(op, args)
        if op.code in ACCESSES and is_complex and len(op.indices) == len(op.args[0].shape):
            return self.access(op, args)
        if op.code == "alloc" and is_complex:
            return (b.alloc(op.result.dtype.part, (*args, const(2)), op.attr),)
        if op.code in ("call", "jvp", "vjp"):
            attr = op.attr
            if _callee_has_complex(attr.function):
                is_call = op.code == "call"
                attr = _split_callee(attr.function, attr) if is_call else _split_transform(attr)
            return b.emit(op.code, args, types, attr=attr).results
        return self.region(op, args, types) if op.blocks else self.copy(op, args)

    def region(self, op: Op, args: Values, types: list[Type]) -> Values:
        b, loc, blocks = self.b, self.b.loc, []
        for old in op.blocks:
            with b.block(self.parameters(old.params), is_loop=op.code != "if") as block:
                self.run(old.ops)
                block.yields = self.flat(old.yields)
            blocks.append(block)
        b.loc = loc
        new = b.emit(op.code, args, types, blocks, op.attr)
        if op in self.shared_products:
            self.serial_loops.add(new)
        return new.results

    def elementwise(self, op: Op, args: Values) -> Values:
        b, code = self.b, op.code
        if code == "cast":
            parts = [b.cast(x, op.result.dtype.part) for x in args]
            return [*parts, const(0, parts[0].dtype)][: 1 + op.result.dtype.is_complex]
        if code == "select":
            return [b("select", args[0], *args[k::2]) for k in (1, 2)]
        if code in ("eq", "ne"):
            return [b("and" if code == "eq" else "or", b(code, *args[::2]), b(code, *args[1::2]))]
        if code in _PART_BY_PART:
            return [b(code, *args[k::2]) for k in (0, 1)]
        return self.apply(code, args)

    def apply(self, code: str, args: Values) -> Values:
        """Inlines a formula. A real operand needs it too, since branch cuts see a zero's sign."""
        return Rewriter(self.b).inline(_definition(code, args[0].dtype), args)

    def access(self, op: Op, args: Values) -> Values:
        b, array, index = self.b, args[0], self.flat(op.indices)
        places = [(*index, k) for k in (ZERO, ONE)]
        if op.code == "load":
            return [b.load(array, place) for place in places]
        values = args[1:3]
        if op.attr == "mul":
            values = self.apply("mul", [*(b.load(array, place) for place in places), *values])
        for value, place in zip(values, places, strict=True):
            if op.attr == "add":
                b.accumulate(array, value, place)
            else:
                b.store(array, value, place)
        return ()


def _loops_with_shared_products(function: Function) -> set[Op]:
    """Returns the parallel loops in which several iterations may multiply one complex element.

    They run serially, because such a product cannot be taken part by part.
    """
    updates = (op for op in function.body.walk() if op.code == "accumulate" and op.attr == "mul")
    products = [op for op in updates if op.args[1].dtype.is_complex]
    if not products:
        return set()
    dependence = Dependence(function.body)
    return {
        loop
        for op in products
        for loop in dependence.nest.loops(op, op.args[0])
        if loop.code == "parallel" and dependence.collide(op, op, loop)
    }


hooks.split_complex = split_function
