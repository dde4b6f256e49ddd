"""Compiles a kernel for the values of some of its arguments, where it would otherwise be refused.

In `def total(a, axis): return a.sum(axis)`, the rank of the result depends on `axis`. The refusal
names the number that it needed, and that is followed back to integer arguments and extents. The
launch then asks for a trace in which those are constants. If a loop's counter goes into the number,
the loop is unrolled. A refusal may also ask outright that a loop be unrolled or peeled.
"""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from undertow.frontend.functions.signature import Input, Signature
from undertow.frontend.unsupported import TraceAgain, Unsupported
from undertow.frontend.values.context import Context, Request
from undertow.frontend.values.traced import Number, leaves
from undertow.ir.nodes import Const, Value
from undertow.ir.scalar import SCALAR
from undertow.ir.types import ArrayType, Type


class NeedsValues(Exception):
    """The kernel must be traced again, with these inputs among the signature's `fixed` ones."""

    def __init__(self, inputs: tuple[Input, ...]) -> None:
        self.inputs = inputs


def slot_types(signature: Signature) -> list[Type]:
    """Returns the types of the slots, with the fixed extents static."""
    types = list(signature.slots)
    for (slot, axis), n in signature.fixed:
        if axis is not None and isinstance(old := types[slot], ArrayType):
            types[slot] = replace(old, shape=(*old.shape[:axis], n, *old.shape[axis + 1 :]))
    return types


@contextmanager
def asking_for_values(context: Context) -> Iterator[None]:
    """Turns a refusal into a new trace, if that can make one of its unknowns a constant."""
    try:
        yield
    except Unsupported as refusal:
        for request in refusal.unknowns:
            if isinstance(request, Request) and request.loop not in request.loops:
                request.loops.add(request.loop)
                raise TraceAgain from None
        for unknown in [x for x in leaves(refusal.unknowns) if isinstance(x, Number)]:
            inputs, loops = _sources(context, unknown.value)
            if inputs:
                raise NeedsValues(tuple(inputs)) from None
            if not loops <= context.lessons.unrolled:
                context.lessons.unrolled |= loops
                raise TraceAgain from None
        raise


def _sources(context: Context, value: Value) -> tuple[list[Input], set[ast.AST]]:
    """Returns the inputs and the loops that decide `value`, or none if anything else does."""
    params, inputs, loops = context.b.root.params, list[Input](), set[ast.AST]()
    seen, pending = set[Value](), [value]
    while pending:
        if isinstance(value := pending.pop(), Const) or value in seen:
            continue
        seen.add(value)
        op = value.op
        if value in params and not value.dtype.is_inexact:
            inputs.append((params.index(value), None))
        elif op and op.code == "dim" and op.args[0] in params:
            inputs.append((params.index(op.args[0]), op.attr))
        elif op and op.code in SCALAR:
            pending += op.args
        elif value in context.counters:
            loop, count = context.counters[value]
            loops.add(loop)
            pending.append(count)
        else:
            return [], set()
    return list(dict.fromkeys(inputs)), loops
