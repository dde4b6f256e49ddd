"""Replaces calls with the bodies of their callees, where that pays.

A call that stays costs one compilation of its callee, however many places make it. An inlined one
can be fused with its neighbours, and reverse mode saves only the elements that it needs.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from undertow.analysis.dependence import Dependence, is_read
from undertow.analysis.effects import codes_in, codes_run
from undertow.analysis.nest import Nest
from undertow.analysis.touches import parameter_touches, unwrapped
from undertow.errors import Location
from undertow.ir.attributes import Loop
from undertow.ir.builder import Values
from undertow.ir.nodes import MOST_INLINED, Callee, Function, Op, is_separate_call, per_function
from undertow.ir.operations import ACCESSES, LOOPS
from undertow.ir.rewrite import Rewriter
from undertow.ir.verify import compiler_pass
from undertow.passes.relocate import Relocator
from undertow.passes.serialise import serialise


@compiler_pass
def inline(function: Function, chosen: Callable[[Op], bool]) -> Function:
    """Inlines the `chosen` calls, and those that this exposes. With none, returns `function`."""
    while calls := {op for op in function.body.walk() if op.code == "call" and chosen(op)}:
        function = _Inliner(calls).function(function)
    return function


@compiler_pass
def choose_calls(function: Function) -> Function:
    """Afterwards, every separate or external call is made outside parallel loops."""
    while calls := _better_inlined(function):
        function = inline(function, calls.__contains__)
    if any(op.code in ("call", "external") for op in function.body.walk()):
        return serialise(function, lambda loop: "external" in codes_in(loop), Loop())
    return function


def map_separate_callees(function: Function, change: Callable[[Function], Function]) -> Function:
    """Changes `function`, which must be a fresh copy, to call what `change` makes of each."""
    changed: dict[Callee, Callee] = {}
    for op in filter(is_separate_call, function.body.walk()):
        if op.attr not in changed:
            changed[op.attr] = replace(op.attr, function=change(op.attr.function))
        op.attr = changed[op.attr]
    return function


def _better_inlined(function: Function) -> set[Op]:
    calls = [op for op in function.body.walk() if op.code == "call" and not op.attr.has_rules]
    calls = [op for op in calls if op.attr.separate or op.writes]
    if not calls:
        return set()
    nest, places = Nest(function.body), Counter(op.attr.function for op in calls)
    return {
        op
        for op in calls
        if not op.attr.separate
        or places[op.attr.function] <= MOST_INLINED
        or any(loop.code == "parallel" for loop in nest.loops(op))
        or not _can_stand_apart(op.attr.function)
    }


@per_function
def _can_stand_apart(function: Function) -> bool:
    """Whether a call costs about as much as the inlined body would, in derivatives too."""
    ops = list(function.body.walk())
    # A replay must get the same results from atomics, which takes a serial copy of the callee.
    if codes_run(function).isdisjoint(LOOPS) or any(
        op.code == "accumulate" and op.results for op in ops
    ):
        return False
    if any(
        op.code == "call" and op.attr.separate and not _can_stand_apart(op.attr.function)
        for op in ops
    ):
        return False
    dependence = Dependence(function.body)
    arrays = (k for k, param in enumerate(function.params) if param.is_array)
    return not any(_would_be_saved_whole(function, k, dependence) for k in arrays)


def _would_be_saved_whole(function: Function, position: int, dependence: Dependence) -> bool:
    """Whether the function uses a part of an array, of which reverse mode might save all."""
    array, numbers = function.params[position], set(function.params)
    uses = dependence.nest.uses[array]
    for index in (i for op in uses if op.code in ACCESSES for i in op.indices):
        atoms = set(unwrapped(dependence.ranges, index).atoms())
        if atoms & numbers and atoms - numbers:  # Callers cannot tell which part `a[t * n + i]` is.
            return True
    indices = (p for touch in parameter_touches(function, position) for p in touch.axes)
    if all(p is None or p.constant is not None for p in indices):
        return False
    nest, writes = dependence.nest, [op for op in uses if array in op.writes]
    for read in (op for op in uses if is_read(op, array)):
        # The derivative would clone the array to replay these writes.
        if any(dependence.may_precede(write, read, array) for write in writes):
            return True
        # Inlined, serial code would tape just the elements that it overwrites.
        is_serial = all(loop.code != "parallel" for loop in nest.loops(read))
        if is_serial and dependence.is_overwritten(read, array):
            return True
    return False


def called_from(loc: Location | None, site: Location | None) -> Location | None:
    """The place `loc` in a callee, as it is reached by the call at `site`."""
    return loc._replace(caller=called_from(loc.caller, site)) if loc else site


class _Inliner(Rewriter):
    def __init__(self, calls: set[Op]) -> None:
        super().__init__()
        self.calls = calls

    def visit(self, op: Op) -> Values:
        if op not in self.calls:
            return self.copy(op)
        # Only a separate callee is traced without the place of its call.
        move = partial(called_from, site=op.loc)
        copier = Relocator(self.b, move) if is_separate_call(op) else Rewriter(self.b)
        return copier.inline(op.attr.function.body, self.all(op.args))
