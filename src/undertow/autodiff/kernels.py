"""Derivatives of whole kernels. Each is again a kernel, so it can be differentiated in turn."""

from typing import NamedTuple

from undertow.analysis.nest import Nest
from undertow.autodiff.activity import active_parameters, active_values
from undertow.autodiff.in_kernel import resolve
from undertow.autodiff.linearize import Mode, linearize
from undertow.autodiff.replay import replay
from undertow.autodiff.saving import mark_saved, read_saved, write_saved
from undertow.autodiff.saving_plan import Saving, SavingPlanner
from undertow.autodiff.transpose import transpose_function
from undertow.autodiff.wanted import wanted_values
from undertow.autodiff.winners import isolate_winners
from undertow.autodiff.zero_tests import without_zero_tests
from undertow.ir.attributes import Loop
from undertow.ir.builder import Builder
from undertow.ir.limits import depth_limit
from undertow.ir.nodes import Callee, Function, Op, Value, per_function
from undertow.ir.verify import verify
from undertow.passes.bounds import remove_bounds_checks
from undertow.passes.contract_fma import contract_fma
from undertow.passes.equal_extents import unify_extents
from undertow.passes.inline import choose_calls, map_separate_callees
from undertow.passes.loops.fuse import fuse_loops, has_temporary
from undertow.passes.loops.induction import replace_induction_variables
from undertow.passes.loops.parallelise import parallelise_nests
from undertow.passes.loops.short_axes import unroll_short_axes
from undertow.passes.memory.rereads import copy_reread_elements
from undertow.passes.memory.versions import keep_versions
from undertow.passes.serialise import serialise
from undertow.passes.simplify import simplify


class Derivative(NamedTuple):
    """A kernel whose parameters are the original's, then one shadow array for each of `shadows`.

    A shadow has the shape and dtype of its array. `shadows` lists, in rising order, the positions
    that were active on entry and those that the kernel writes an active value to.
    """

    function: Function
    shadows: tuple[int, ...]


def prepare(function: Function) -> Function:
    """Makes a traced kernel ready to run or to differentiate."""
    with depth_limit(function):
        return _prepare(function)


def _prepare(function: Function) -> Function:
    function = replace_induction_variables(resolve(choose_calls(function)))
    function = unify_extents(map_separate_callees(function, _prepare_callee))
    if has_temporary(function):
        # Rounding is settled first, so that `a * a - b * b` on arrays still cancels exactly.
        function = remove_bounds_checks(contract_fma(function), lambda _: False)
        function = unroll_short_axes(function)
        fuse_loops(function)
        function = simplify(function)
    return verify(contract_fma(function), "preparing")


_prepare_callee = per_function(_prepare)


def activity(function: Function, active: frozenset[int]) -> tuple[int, ...]:
    """Returns the `shadows` of either derivative, without building it."""
    return active_parameters(function, active)


def forward(function: Function, active: frozenset[int], zero_tests: bool = True) -> Derivative:
    """Returns the kernel itself, made to update each shadow as the tangent of its array."""
    shadows = activity(function, active)
    mode = Mode.FORWARD if zero_tests else Mode.FAST_FORWARD
    with depth_limit(function):
        return Derivative(_derive(function, shadows, mode), shadows)


def reverse(
    function: Function, active: frozenset[int], zero_tests: bool = True, saving: Saving = ()
) -> Derivative:
    """Returns a kernel that turns each shadow from the adjoint after a launch to that before it.

    It takes the arrays as they were before the launch, and writes none of them. Without
    `zero_tests` it is faster, and differs only by giving NaN where a zero meets NaN or infinity.
    Ahead of the shadows, it takes an array for each item of `saving`, as the launch left that.
    """
    shadows = activity(function, active)
    with depth_limit(function):
        careful = _reverse(function, shadows, saving)
        return Derivative(careful if zero_tests else without_zero_tests(careful), shadows)


@per_function
def _reverse(function: Function, shadows: tuple[int, ...], saving: Saving) -> Function:
    return _derive(function, shadows, Mode.REVERSE, saving)


def saving_planner(function: Function, shadows: tuple[int, ...]) -> SavingPlanner:
    with depth_limit(function):
        return SavingPlanner(_for_reverse(function, shadows), shadows)


def with_saving(function: Function, shadows: tuple[int, ...], saving: Saving) -> Function:
    """Returns what to run in place of the kernel. It takes the arrays that `saving` adds last."""
    if all(each.is_argument for each in saving):
        return with_serial_atomics(function)
    with depth_limit(function):
        return verify(simplify(write_saved(_for_reverse(function, shadows), saving)), "saving")


@per_function
def _for_reverse(function: Function, shadows: tuple[int, ...]) -> Function:
    """Returns an equivalent kernel, of which reverse mode needs to save less."""
    function = parallelise_nests(with_serial_atomics(function))
    inputs = [function.params[k] for k in shadows]
    function = isolate_winners(function, active_values(function.body, inputs))
    function = _without_inner_snapshots(function)
    function = copy_reread_elements(function, active_values(function.body, inputs))
    active = active_values(function.body, inputs)
    return keep_versions(function, wanted_values(Nest(function.body), active))


def _derive(
    function: Function, shadows: tuple[int, ...], mode: Mode, saving: Saving = ()
) -> Function:
    if mode.is_forward:
        return _finish(linearize(function, shadows, mode, _make_rule), f"{function.name}_jvp")
    plain = _for_reverse(function, shadows)
    plain = mark_saved(plain, saving) if saving else plain
    primals, linear = len(plain.params), linearize(plain, shadows, mode, _make_rule)
    linear = read_saved(linear) if saving else linear
    linear.body.yields = linear.body.yields[len(function.body.yields) :]
    for shadow in linear.params[primals:]:
        shadow.name = shadow.name.removesuffix("_tan") + "_adj"
    written = [linear.params[k] for k in sorted(linear.effects().writes) if k < primals]
    return _finish(transpose_function(replay(linear, written), primals), f"{function.name}_vjp")


def _finish(function: Function, name: str) -> Function:
    return verify(Function(name, contract_fma(simplify(function)).body), f"deriving {name}")


@per_function
def _make_rule(function: Function, shadows: tuple[int, ...], mode: Mode) -> Function:
    """Returns a rule for a separate callee, which is one call of its separate derivative."""
    derivative = _derive(function, shadows, mode)
    b = Builder([Value(param.type, param.name) for param in derivative.params])
    callee = Callee(derivative, separate=True, is_replay=not mode.is_forward)
    b.root.yields = tuple(b.call(callee, b.root.params))
    return Function(derivative.name, b.root)


def _without_inner_snapshots(function: Function) -> Function:
    """Makes serial each inner parallel loop that reads what the outer one writes.

    Its values are then taped. A replay would need a snapshot of the whole array for each iteration
    of the outer loop.
    """
    nest = Nest(function.body)

    def needs_snapshot(inner: Op) -> bool:
        ops = list(inner.body.walk())
        # A serial loop would not share the derivative of a min or max equally among ties.
        if any(op.code == "accumulate" and op.attr != "add" for op in ops):
            return False
        return any(
            array in use.writes
            for outer in nest.loops(inner)
            for array in {op.args[0] for op in ops if op.code == "load"}
            if outer.code == "parallel" and not nest.is_defined_in(array, outer)
            for use in nest.uses_in(array, outer)
        )

    return serialise(function, needs_snapshot, Loop())


def with_serial_atomics(function: Function) -> Function:
    """Returns what to run in place of a kernel that `reverse` will replay.

    Both runs must take the same path, so loops that use the result of an atomic become serial. Any
    other kernel is returned itself.
    """

    def uses_atomic_result(loop: Op) -> bool:
        return any(op.code == "accumulate" and op.results for op in loop.body.walk())

    return serialise(function, uses_atomic_result, Loop())


def without_prints(function: Function) -> Function:
    """Returns what to run in place of a kernel that has run already on the same arguments."""
    return replay(function, ())
