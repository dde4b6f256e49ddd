"""Turns parallel loops into nests of `for`, which run in one fixed order."""

from collections.abc import Callable

from undertow.analysis.nest import Nest
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import Function, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def serialise(function: Function, chosen: Callable[[Op], bool], attr: Loop) -> Function:
    """Makes the `chosen` parallel loops serial. If there are none, it returns `function` itself."""
    loops = {op for op in function.body.walk() if op.code == "parallel" and chosen(op)}
    return _Serialiser(loops, attr).function(function) if loops else function


@compiler_pass
def serialise_nested(function: Function) -> Function:
    """Makes serial every parallel loop that is inside another, as backends require."""
    nest = Nest(function.body)
    return serialise(function, lambda op: any(r.code == "parallel" for r in nest.loops(op)), Loop())


class _Serialiser(Rewriter):
    def __init__(self, loops: set[Op], attr: Loop) -> None:
        super().__init__()
        self.loops, self.attr = loops, attr

    def visit(self, op: Op) -> Values:
        if op not in self.loops:
            return self.copy(op)

        def nest(index: list[Value]) -> None:
            if len(index) == len(op.args):
                self.inline(op.body, index)
            else:
                self.b.loop(self[op.args[len(index)]], (), lambda k: nest([*index, k]), self.attr)

        nest([])
        return ()
