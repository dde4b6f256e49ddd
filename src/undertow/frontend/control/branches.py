"""Branches. The tracer follows each arm in turn, and merges their results through an `if`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from undertow.frontend.control import rebinding
from undertow.frontend.control.merging import fill, is_conflict, join_in, snapshot, supply
from undertow.frontend.values.context import Changes, Context
from undertow.frontend.values.traced import DEAD, UNASSIGNED, Cell, Number, Unusable
from undertow.ir.nodes import FALSE, TRUE, Block, Const, Value, const
from undertow.ir.types import BOOL

Arm = Callable[[], Any]
# A chain of more branches than this is not nested, since passes recurse on the nesting of IR.
LONGEST_CHAIN = 24


def branch(
    context: Context, condition: Value, then: Arm, otherwise: Arm, starts_loop: bool = False
) -> Any:
    """Traces both arms, merges what they assign, and returns the merge of what they return.

    If it `starts_loop`, the second arm is a loop that runs no times. What could not be merged is
    then an error only if that happens.
    """
    if isinstance(condition, Const):
        return then() if condition.value else otherwise()
    b, loc = context.b, context.b.loc
    outcome = Cell(None)
    blocks, regions = [], []
    for arm in (then, otherwise):
        with b.block() as block, context.region() as region:
            context.write(outcome, arm())
        blocks.append(block)
        regions.append(region)
        b.loc = loc
    changes = [region.changes for region in regions]
    for own, other in (changes, changes[::-1]):
        _discard_jumped_variables(context, own, other)

    cells = list(changes[0] | changes[1])
    paths = [[snapshot(c.get(cell, cell.value), c) for cell in cells] for c in changes]
    forms = [join_in(c, p, q, regions[0].start) for c, p, q in zip(cells, *paths, strict=True)]
    for k, cell in enumerate(cells if starts_loop else ()):
        if cell in context.frame.variables.values() and is_conflict(
            forms[k], paths[0][k], paths[1][k]
        ):
            cell.needs_an_iteration, paths[1][k] = True, UNASSIGNED
            forms[k] = join_in(cell, paths[0][k], UNASSIGNED, regions[0].start)
    first, second = arrays = [rebinding.sources_of(forms, path) for path in paths]
    rebinding.allocate(context, condition, first, second, blocks)
    rebinding.note_choices(context, condition, first, second, blocks)
    for block, path, sources in zip(blocks, paths, arrays, strict=True):
        rebinding.link(sources, regions[0].start)
        with b.block() as tail:
            rebinding.fill_buffers(context, sources)
            pairs = zip(forms, path, strict=True)
            block.yields = tuple(v for form, part in pairs for v in supply(b, form, part))
        block.ops += tail.ops
    if starts_loop:
        rebinding.note_apart(condition, first)
    merged = iter(_emit(context, condition, *blocks))
    for cell, form in zip(cells, forms, strict=True):
        value = fill(b, form, merged, cell.name)
        if type(value) is Unusable and value is not DEAD:
            value = Unusable(value.reason, value.hint, (*value.unknowns, Number(condition)))
        context.write(cell, value)
    return outcome.value


def switch(context: Context, selector: Value, arms: Sequence[Arm], first: int = 0) -> Any:
    """Traces `arms[selector - first]` as a binary search, so that the nesting stays shallow."""
    if len(arms) == 1:
        return arms[0]()
    half = len(arms) // 2
    return branch(
        context,
        context.b("lt", selector, first + half),
        lambda: switch(context, selector, arms[:half], first),
        lambda: switch(context, selector, arms[half:], first + half),
    )


def first_true(context: Context, tests: Sequence[Callable[[], Value]], arms: Sequence[Arm]) -> Any:
    """Traces an `if` with many `elif`s, whose last arm is the `else`, without nesting them.

    The tests run one after another until one holds, and a `switch` then runs its arm.
    """
    b, reachable = context.b, list[Arm]()
    undecided = const(len(tests))
    selector, outcomes = undecided, list[Value]()

    def attempt(test: Callable[[], Value], arm: Arm) -> Number:
        outcomes.append(holds := test())
        if holds is FALSE:
            return Number(undecided)
        reachable.append(arm)
        return Number(b("select", holds, len(reachable) - 1, undecided))

    for test, arm in zip(tests, arms, strict=False):
        is_open = b("eq", selector, undecided)
        selector = branch(
            context, is_open, partial(attempt, test, arm), partial(Number, selector)
        ).value
        if outcomes[-1] is TRUE:
            return switch(context, selector, reachable)
    return switch(context, selector, [*reachable, arms[-1]])


def _discard_jumped_variables(context: Context, own: Changes, other: Changes) -> None:
    """Drops the variables of an arm that has jumped away, since no later code reads them.

    They would otherwise be merged with the other arm's, and might conflict with those.
    """
    frame, loop = context.frame, context.frame.loop
    if own.get(frame.running, frame.running.value) is not False:
        return
    returned = loop is None or own.get(frame.returned) is True
    for cell in frame.variables.values():
        if cell not in other:
            if returned:
                own.pop(cell, None)
        elif returned:
            own[cell] = DEAD
        elif loop and own.get(cell, cell.value) is loop.unset is not None:
            own[cell] = DEAD
            loop.not_always_assigned.add(cell)


def _emit(context: Context, condition: Value, then: Block, otherwise: Block) -> list[Value]:
    """Emits the `if`. A choice between constant flags becomes a `select`, so that it can fold."""
    b = context.b
    pairs = list(zip(then.yields, otherwise.yields, strict=True))
    flags = [all(isinstance(v, Const) and v.dtype is BOOL for v in pair) for pair in pairs]
    kept = [pair for pair, flag in zip(pairs, flags, strict=True) if not flag]
    then.yields, otherwise.yields = tuple(p for p, _ in kept), tuple(q for _, q in kept)
    results: Any = iter(())
    if kept or then.ops or otherwise.ops:
        types = [v.type for v in then.yields]
        results = iter(b.emit("if", (condition,), types, (then, otherwise)).results)
    return [
        b("select", condition, *pair) if flag else next(results)
        for pair, flag in zip(pairs, flags, strict=True)
    ]
