"""Makes a function fit to run a second time on the same arguments, without being noticed."""

from dataclasses import replace

from undertow.analysis.dependence import Dependence
from undertow.analysis.effects import codes_run, may_stop_or_print
from undertow.ir.attributes import While
from undertow.ir.builder import Values
from undertow.ir.nodes import Callee, Function, Op, per_function
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass


@compiler_pass
def replay(function: Function, copied: Values) -> Function:
    """The result prints nothing, cannot fail, is known to end, and writes clones of `copied`."""
    dependence = Dependence(function.body)
    loads = (op for array in copied for op in dependence.nest.uses[array] if op.code == "load")
    initial = {op for op in loads if not dependence.sees_writes(op, op.args[0])}
    return _Replay(copied, initial).function(function)


@per_function
def _replay_callee(function: Function) -> Function:
    return replay(function, ())


class _Replay(Rewriter):
    def __init__(self, copied: Values, initial: set[Op]) -> None:
        super().__init__()
        self.initial = initial  # These loads read the original, which nothing overwrites.
        self.copies = {array: self.b.clone(array) for array in copied}
        self.callees: dict[Callee, Callee] = {}

    def visit(self, op: Op) -> Values:
        if op.code in ("check", "print"):
            return ()
        if op in self.initial:
            return self.copy(op)
        args = [self.copies.get(v, v) for v in self.all(op.args)]
        if op.code == "index":
            return self.copy(op, args, op.attr._replace(required=False))
        if op.code == "while":
            return self.copy(op, args, While(terminates=True))
        if op.code == "call" and may_stop_or_print(op):
            return self.copy(op, args, self.callee(op.attr))
        return self.copy(op, args)

    def callee(self, callee: Callee) -> Callee:
        if callee not in self.callees:
            function = callee.function
            # The code that the first run compiled for a separate callee serves again, if it can.
            if not callee.separate or "print" in codes_run(function):
                function = _replay_callee(function)
            self.callees[callee] = replace(callee, function=function, is_replay=True)
        return self.callees[callee]
