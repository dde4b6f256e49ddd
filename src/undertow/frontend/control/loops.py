"""Serial loops, which are unrolled, peeled, or traced one or several iterations at a time."""

import ast
from collections.abc import Callable
from functools import partial

from undertow.frontend.control import list_loops, lists
from undertow.frontend.control.branches import branch
from undertow.frontend.control.sequences import Items
from undertow.frontend.control.serial_loop import SerialLoop, after_loop, resume
from undertow.frontend.control.unrolling import is_worth_unrolling, unroll, unroll_while
from undertow.frontend.definitions.source import breaks, facts, jumps
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context, OpenLoop
from undertow.frontend.values.traced import Number
from undertow.ir.nodes import FALSE, TRUE, Value


def trace_while(context: Context, node: ast.While, condition: Callable[[], Value]) -> None:
    def test(_: Value | None = None) -> Value:
        context.move_to(node.lineno)
        return condition()

    def trace(starts: Value) -> None:
        if starts is not FALSE:
            SerialLoop(context, node, starts, lambda k: None, test).trace()

    if node in context.lessons.unrolled:
        return unroll_while(context, node, test)
    starts = test()
    if node in context.lessons.peeled:
        _peel(context, node, starts, lambda: None, lambda: trace(test()))
    else:
        trace(starts)
    if isinstance(node.test, ast.Constant) and starts is TRUE and not breaks(node):
        context.write(context.frame.running, False)  # Only a `return` leaves this loop.
        context.write(context.frame.returned, True)
        if context.frame.loop:
            context.write(context.frame.loop.continues, False)


def trace_for(context: Context, node: ast.For, items: Items) -> None:
    with lists.frozen_during_loop(items):
        if items.unrolled or is_worth_unrolling(context, node, items):
            return unroll(context, node, items)
        count = numbers.value_of(context.b, items.count)
        trace_all = _trace_peeled if node in context.lessons.peeled else _trace_counted
        trace = partial(trace_all, context, node, items, count)
        list_loops.trace_changing(context, node, count, trace)


def _peel(
    context: Context,
    node: ast.For | ast.While,
    starts: Value,
    enter: Callable[[], None],
    trace_rest: Callable[[], None],
) -> None:
    """Traces the first iteration by itself, and then a loop for the rest.

    In `for ...: u[0] = 0; u = step(u)`, only the first iteration changes the caller's array.
    In `y = [1, 0]; for ...: y = y + h * f(y)`, only the first one starts from a list of integers.
    """
    frame, outer = context.frame, context.frame.loop

    def others() -> None:
        resume(context)
        trace_rest()

    def all_iterations() -> None:
        loop = frame.loop = OpenLoop()
        enter()
        with context.within("first"):
            context.run(node.body)
        continues = numbers.truth(context.b, loop.continues.value)
        branch(context, continues, others, lambda: None)
        frame.loop = outer
        after_loop(context)

    branch(context, starts, all_iterations, lambda: None, starts_loop=True)


def _trace_peeled(context: Context, node: ast.For, items: Items, count: Value) -> None:
    b = context.b
    rest = Items(0, lambda k: items.item(numbers.binary(b, "add", k, 1)))
    _peel(
        context,
        node,
        b("lt", 0, count),
        lambda: context.assign(node.target, items.item(0)),
        lambda: _trace_counted(context, node, rest, b("sub", count, 1)),
    )


def _trace_counted(context: Context, node: ast.For, items: Items, count: Value) -> None:
    b = context.b

    def enter(k: Value) -> None:
        context.counters[k] = node, count
        context.assign(node.target, items.item(Number(k, weak=True)))

    def test(k: Value) -> Value:
        return b("lt", b("add", k, 1), count)

    stops = breaks(node) or facts(node).returns
    loop = SerialLoop(
        context, node, b("lt", 0, count), enter, test, None if stops else count, count
    )
    if period := loop.trace(finds_swaps=not (stops or any(jumps(node.body)))):
        _trace_in_periods(context, node, count, period, enter)


def _trace_in_periods(
    context: Context, node: ast.For, count: Value, period: int, enter: Callable[[Value], None]
) -> None:
    """Traces a loop that swaps arrays, `period` iterations at a time.

    After that many, each variable has its own array again, so none has to be copied.
    """
    b = context.b
    rounds = b("floordiv", b("max", count, 0), period)

    def iteration(first: Value, offset: int, step: str) -> None:
        enter(b("add", first, offset))
        with context.within((step, offset)):
            context.run(node.body)

    def enter_last(k: Value) -> None:
        for offset in range(period - 1):
            iteration(b("mul", k, period), offset, "period")
        enter(b("add", b("mul", k, period), period - 1))

    def remainder(offset: int) -> None:
        def rest() -> None:
            iteration(done, offset, "remainder")
            remainder(offset + 1)

        if offset < period - 1:
            branch(context, b("lt", b("add", done, offset), count), rest, lambda: None)

    SerialLoop(context, node, b("lt", 0, rounds), enter_last, lambda k: TRUE, rounds).trace()
    done = b("mul", rounds, period)
    remainder(0)
