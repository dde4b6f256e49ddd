"""What the compiling backends share about calls of separately compiled functions.

A separate callee runs like a launch: it takes a block of arguments, and picks or compiles the
variant that suits their sizes. So it must return nothing, and gets an array for each result.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from undertow.analysis.effects import codes_in
from undertow.backends.interface import Contiguity, Target
from undertow.ir.builder import Builder, Values
from undertow.ir.nodes import (
    MOST_INLINED,
    Block,
    Callee,
    Const,
    Function,
    Op,
    Value,
    free_values,
    is_separate_call,
    per_function,
)
from undertow.ir.operations import LOOPS
from undertow.ir.printer import show
from undertow.ir.rewrite import Rewriter
from undertow.ir.types import ArrayType
from undertow.ir.verify import compiler_pass

# A loop with any of these can tell which line it stands on, or cannot leave its function.
_TIED_TO_THEIR_PLACE = frozenset(
    {"index", "check", "print", "call", "singular", "reserve", "length"}
)


@per_function
def lower_calls(function: Function, keeps_clones: bool = False) -> Function:
    """Returns `function` as backends take it. One with no separate calls is unchanged.

    With `keeps_clones`, the backend itself copies the clones that are passed to callees.
    """
    if not any(map(is_separate_call, function.body.walk())):
        return function
    return _share_repeated_loops(_pass_results_in_arrays(function, keeps_clones))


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
    return caller._replace(contiguities=tuple(contiguities), saves=())


@compiler_pass
def _pass_results_in_arrays(function: Function, keeps_clones: bool) -> Function:
    """Also turns clones into loops, which can then be shared."""
    kept = passed_to_callees(function) if keeps_clones else set()

    class Lowerer(Rewriter):
        def visit(self, op: Op) -> Values:
            b, args = self.b, self.all(op.args)
            if op.code == "clone" and op.result not in kept:
                b.copy(copy := b.alloc(op.result.dtype, b.dims(args[0]), zeroed=False), args[0])
                return (copy,)
            if not is_separate_call(op):
                return self.copy(op)
            cells = [b.alloc(result.dtype, zeroed=False) for result in op.results]
            b.call(_as_kernel(op.attr.function), [*args, *cells])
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


@compiler_pass
def _share_repeated_loops(function: Function) -> Function:
    """Compiles once a parallel loop that stands at many places, as copies of snapshots do."""
    groups: dict[str, list[tuple[Op, Function]]] = defaultdict(list)
    for loop in _outermost_parallel_loops(function.body):
        is_long = not all(isinstance(n, Const) for n in loop.args)
        if is_long and _TIED_TO_THEIR_PLACE.isdisjoint(codes_in(loop)):
            alone = _alone(loop)
            groups[show(alone, exact=True)].append((loop, alone))
    callees: dict[Op, Callee] = {}
    for group in groups.values():
        if len(group) > MOST_INLINED:
            callee = Callee(group[0][1], separate=True)
            callees.update((loop, callee) for loop, _ in group)

    class Outliner(Rewriter):
        def visit(self, op: Op) -> Values:
            return (
                self.b.call(callees[op], self.all(_inputs(op))) if op in callees else self.copy(op)
            )

    return Outliner().function(function) if callees else function


def _outermost_parallel_loops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        if op.code == "parallel":
            yield op
        else:
            yield from (loop for inner in op.blocks for loop in _outermost_parallel_loops(inner))


def _inputs(loop: Op) -> list[Value]:
    return [v for v in dict.fromkeys((*loop.args, *free_values(loop))) if not isinstance(v, Const)]


def _alone(loop: Op) -> Function:
    """Returns a function that runs only `loop`, and that has neither names nor lines."""
    inputs = _inputs(loop)
    copier = Rewriter(Builder([Value(v.type) for v in inputs]))
    copier.inline(Block(tuple(inputs), [loop]), copier.b.root.params)
    for op in copier.b.root.walk():
        op.loc = None
        for value in (*op.results, *(param for block in op.blocks for param in block.params)):
            value.name = ""
    return Function("loop", copier.b.root)
