"""Derivatives of whole kernels. Each is again a kernel, so it can be differentiated in turn."""

from dataclasses import replace
from typing import NamedTuple

from undertow.analysis.effects import effects, is_observable
from undertow.analysis.nest import Nest
from undertow.autodiff.activity import active_values
from undertow.autodiff.in_kernel import resolve
from undertow.autodiff.linearize import Mode, linearize
from undertow.autodiff.transpose import transpose_function
from undertow.ir.attributes import While
from undertow.ir.builder import Values
from undertow.ir.nodes import WRITES, Function, Loop, Op, Value
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import verify
from undertow.passes.contract_fma import contract_fma
from undertow.passes.loops.serialise import serialise
from undertow.passes.memory.versions import keep_versions
from undertow.passes.simplify import simplify


class Derivative(NamedTuple):
    """A kernel whose parameters are the original's, then one shadow array for each of `shadows`.

    A shadow has the shape and dtype of its array. `shadows` lists, in rising order, the positions
    that were active on entry and those that the kernel writes an active value to.
    """

    function: Function
    shadows: tuple[int, ...]


def prepare(function: Function) -> Function:
    """A traced kernel, ready to run or differentiate: inner transforms resolved, and simplified."""
    return verify(contract_fma(resolve(function)), "preparing")


def activity(function: Function, active: frozenset[int]) -> tuple[int, ...]:
    """The `shadows` of either derivative, without building it."""
    values = active_values(function.body, [function.params[k] for k in active])
    return tuple(k for k, param in enumerate(function.params) if param in values)


def forward(function: Function, active: frozenset[int], zero_tests: bool = True) -> Derivative:
    """The kernel itself, which also updates each shadow as the tangent of its array."""
    shadows = activity(function, active)
    linear = linearize(function, shadows, Mode.FORWARD if zero_tests else Mode.FAST_FORWARD)
    return Derivative(_finished(linear, f"{function.name}_jvp"), shadows)


def reverse(function: Function, active: frozenset[int], zero_tests: bool = True) -> Derivative:
    """Turns each shadow from the adjoint of its array after the launch to the one before it.

    It takes the arrays as they were before the launch, and writes none of them. Without
    `zero_tests` it is faster, and differs only by giving NaN where a zero meets NaN or infinity.
    """
    shadows, primals = activity(function, active), len(function.params)
    plain = keep_versions(_without_inner_snapshots(with_serial_atomics(function)))
    linear = linearize(plain, shadows, Mode.REVERSE if zero_tests else Mode.FAST_REVERSE)
    for shadow in linear.params[primals:]:
        shadow.name = shadow.name.removesuffix("_tan") + "_adj"
    replay = _Replay()
    for position in sorted(effects(linear).writes):
        if position < primals:
            replay.copies[linear.params[position]] = replay.b.clone(linear.params[position])
    adjoint = transpose_function(replay.function(linear), primals)
    return Derivative(_finished(adjoint, f"{function.name}_vjp"), shadows)


def _without_inner_snapshots(function: Function) -> Function:
    """Makes serial, and so taped, an inner parallel loop that reads what the outer one writes.

    Its replay would need a snapshot of the whole array for each iteration of the outer loop.
    """
    nest = Nest(function.body)

    def needs_snapshot(inner: Op) -> bool:
        ops = list(inner.body.walk())
        if any(op.code == "accumulate" and op.attr != "add" for op in ops):  # ties must stay shared
            return False
        return any(
            use.code in WRITES
            for outer in nest.loops(inner)
            for array in {op.args[0] for op in ops if op.code == "load"}
            if outer.code == "parallel" and not nest.is_defined_in(array, outer)
            for use in nest.uses_in(array, outer)
        )

    return serialise(function, needs_snapshot, Loop())


def with_serial_atomics(function: Function) -> Function:
    """What to run in place of a kernel that `reverse` will replay, so both take the same path.

    That is the kernel itself, unless it uses the result of an atomic.
    """

    def draws_tickets(loop: Op) -> bool:
        return any(op.code == "accumulate" and op.results for op in loop.body.walk())

    return serialise(function, draws_tickets, Loop())


def without_prints(function: Function) -> Function:
    """What to run in place of a kernel that has run already on the same arguments."""
    return _Replay().function(function)


def _finished(function: Function, name: str) -> Function:
    return verify(Function(name, contract_fma(simplify(function)).body), f"deriving {name}")


class _Replay(Rewriter):
    """A second run leaves no trace: it writes `copies`, prints nothing, and is known to end."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[Value, Value] = {}

    def visit(self, op: Op) -> Values:
        if op.code in ("check", "print"):
            return ()
        args = [self.copies.get(v, v) for v in self.all(op.args)]
        if op.code == "index":
            return (self.b.index(args[0], args[1], args[2:], op.attr._replace(required=False)),)
        if op.code == "call" and any(map(is_observable, op.attr.function.body.walk())):
            quiet = replace(op.attr, function=_Replay().function(op.attr.function))
            return self.b.emit("call", args, [r.type for r in op.results], attr=quiet).results
        return self.copy(op, args, While(terminates=True) if op.code == "while" else None)
