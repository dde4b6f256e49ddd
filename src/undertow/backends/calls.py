"""What the compiling backends share about calls of separately compiled functions.

A separate callee runs like a launch: it takes a block of arguments, and picks or compiles the
variant that suits their sizes. So it must return nothing, and gets an array for each result.
"""

from typing import Any

from undertow.backends.interface import Contiguity, Target
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import (
    Callee,
    Function,
    Op,
    Value,
    is_separate_call,
    per_function,
)
from undertow.ir.operations import LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import ArrayType
from undertow.ir.verify import compiler_pass
from undertow.passes.outline import outline_loops


@per_function
def lower_calls(function: Function, keeps_clones: bool = False) -> Function:
    """Returns `function` as backends take it. One with no separate calls is unchanged.

    With `keeps_clones`, the backend itself copies the clones that are passed to callees.
    """
    if not any(map(is_separate_call, function.body.walk())):
        return function
    function = _expand_clones(function, passed_to_callees(function) if keeps_clones else set())
    return _pass_results_in_arrays(outline_loops(function))


def separate_callees(function: Function) -> list[Function]:
    """Compiled code refers to its callees by their place in this list."""
    calls = filter(is_separate_call, function.body.walk())
    return list(dict.fromkeys(op.attr.function for op in calls))


def passed_to_callees(function: Function) -> set[Value]:
    return {v for op in filter(is_separate_call, function.body.walk()) for v in op.args}


def only_calls(function: Function) -> bool:
    """Whether callees do all the work: the function has calls, and no loop without one."""
    bodies = [function.body, *(op.body for op in function.body.walk() if op.code in LOOPS)]
    return all(any(map(is_separate_call, body.walk())) for body in bodies)


def contiguities_of(call: Op, contiguities: dict[Value, Contiguity]) -> list[Contiguity | None]:
    """Gives one for each array operand. Only parameters can be anything but dense."""
    return [contiguities.get(v, "dense") if v.is_array else None for v in call.args]


def callee_target(caller: Target, contiguities: Any) -> Target:
    return caller._replace(contiguities=tuple(contiguities))


@compiler_pass
def _expand_clones(function: Function, kept: set[Value]) -> Function:
    """Turns clones into loops, which outlining can then share."""

    class Expander(Rewriter):
        def visit(self, op: Op) -> Values:
            if op.code != "clone" or op.result in kept:
                return self.copy(op)
            b, source = self.b, self[op.args[0]]
            b.copy(copy := b.alloc(source.dtype, b.dims(source), zeroed=False), source)
            return (copy,)

    return Expander().function(function)


@compiler_pass
def _pass_results_in_arrays(function: Function) -> Function:
    class Lowerer(Rewriter):
        def visit(self, op: Op) -> Values:
            if not is_separate_call(op):
                return self.copy(op)
            b = self.b
            cells = [b.alloc(result.dtype, zeroed=False) for result in op.results]
            b.call(_as_kernel(op.attr.function), [*self.all(op.args), *cells])
            return [b.load(cell) for cell in cells]

    return Lowerer().function(function)


@per_function
def _as_kernel(function: Function) -> Callee:
    if results := function.body.yields:
        cells = [Value(ArrayType(v.dtype, ()), "result") for v in results]
        b = Builder([*function.params, *cells])
        for cell, value in zip(
            cells, Rewriter(b).inline(function.body, function.params), strict=True
        ):
            b.store(cell, value)
        function = Function(function.name, b.root)
    return Callee(function, separate=True)
