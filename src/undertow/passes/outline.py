"""Moves loops out of a kernel that makes many calls, into separate callees of their own.

A loop that stands at many places, as the copy of a snapshot does, is then compiled once. And if
there are few different loops, all are moved: what is left only calls, and needs no optimising,
which would take longer than anything else.
"""

from collections import defaultdict
from collections.abc import Iterator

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
)
from undertow.ir.operations import LOOPS
from undertow.ir.printer import show
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass

_CALLS_PER_LOOP = 6  # Optimising this many calls takes as long as compiling a loop apart does.
_REPORTS = frozenset({"index", "check", "print", "call"})  # These may show their line.


@compiler_pass
def outline_loops(function: Function) -> Function:
    groups: dict[str, list[tuple[Op, Function]]] = defaultdict(list)
    for loop in filter(_can_leave, _loops_without_calls(function.body)):
        alone = _alone(loop)
        groups[show(alone, exact=True)].append((loop, alone))
    calls = sum(map(is_separate_call, function.body.walk()))
    least = 1 if calls >= _CALLS_PER_LOOP * len(groups) else MOST_INLINED + 1
    callees: dict[Op, Callee] = {}
    for group in groups.values():
        if len(group) >= least:
            callee = Callee(group[0][1], separate=True)
            callees.update((loop, callee) for loop, _ in group)

    class Outliner(Rewriter):
        def visit(self, op: Op) -> Values:
            if op not in callees:
                return self.copy(op)
            self.b.loc = None  # An error shows no call that the user did not write.
            return self.b.call(callees[op], self.all(_inputs(op)))

    return Outliner().function(function) if callees else function


def _loops_without_calls(block: Block) -> Iterator[Op]:
    """Yields the outermost of them."""
    for op in block.ops:
        if op.code in LOOPS and not any(map(is_separate_call, op.walk())):
            yield op
        else:
            yield from (loop for inner in op.blocks for loop in _loops_without_calls(inner))


def _can_leave(loop: Op) -> bool:
    """Whether a callee can do what the loop does. It cannot resize a tape that it is given."""
    tapes = {op.args[0] for op in loop.walk() if op.code in ("reserve", "length")}
    return tapes.isdisjoint(free_values(loop))


def _inputs(loop: Op) -> list[Value]:
    return [v for v in dict.fromkeys((*loop.args, *free_values(loop))) if not isinstance(v, Const)]


def _alone(loop: Op) -> Function:
    """Returns a function that runs only `loop`, without the names and lines that never show."""
    inputs = _inputs(loop)
    copier = Rewriter(Builder([Value(v.type) for v in inputs]))
    root = copier.b.root
    root.yields = tuple(copier.inline(Block(tuple(inputs), [loop], loop.results), root.params))
    for op in root.walk():
        op.loc = op.loc if op.code in _REPORTS else None
        for value in (*op.results, *(param for block in op.blocks for param in block.params)):
            value.name = ""
    return Function("loop", root)
