"""Loops over generators. The generator is inlined, and each `yield` runs the body of the loop.

    def odd(n):                         def odd(n):
        for j in range(n):                  for j in range(n):
            if j % 2:           ->              if j % 2:
                yield j                             if body(j):  # true after `break` or `return`
                                                        return outcome()

So a jump out of the loop is a `return` from the generator, whose result says which jump it was.
"""

import ast
import copy
import functools
from dataclasses import replace
from typing import Any, NamedTuple

from undertow.frontend.control import serial_loop
from undertow.frontend.control.retracing import is_read_outside
from undertow.frontend.control.sequences import Generator
from undertow.frontend.definitions.func import Func
from undertow.frontend.definitions.source import (
    LOOP_BODY,
    Definition,
    assigned_first,
    body_of,
    breaks,
    facts,
)
from undertow.frontend.functions import calls
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context, OpenLoop
from undertow.frontend.values.traced import DEAD, UNASSIGNED, Callback, Cell

_OUTCOME, _ITEM = "the outcome of the loop", "an item of `yield from`"


class _Outcome(NamedTuple):
    """What the loop leaves in the cells of these names in its frame."""

    no_break: Any = True
    returned: Any = False
    result: Any = DEAD


def trace_loop(context: Context, node: ast.For, generator: Generator) -> None:
    frame, key = context.frame, (context.path, node)
    if generator.consumer not in (None, key) or generator.loop_depth != context.b.loop_depth:
        raise Unsupported(
            "this generator may have been used up by an earlier loop", "call its function again"
        )
    generator.consumer = key
    for name in assigned_first(node):
        if not is_read_outside(frame, node, name):  # Its old value need not be carried.
            context.write(frame.variables[name], UNASSIGNED)
    body, function = _Body(context, node), generator.function
    may_stop = breaks(node) or bool(facts(node).returns)
    source = function.definition if isinstance(function, Func) else function.node
    callbacks = {LOOP_BODY: Callback(body.run), _OUTCOME: Callback(lambda: body.outcome)}
    with context.within(node):
        outcome = calls.inline(
            context, function, generator.values | callbacks, _rewritten(source, may_stop), node
        )
    if may_stop and outcome is not None:
        no_break, returned, result = context.usable(outcome, "the result of this loop")
        if frame.no_break:
            context.write(frame.no_break, no_break)
        context.write(frame.returned, returned)
        context.write(frame.result, result)
        serial_loop.after_loop(context)


class _Body:
    """The body of a loop over a generator, which is traced in the loop's own frame."""

    def __init__(self, context: Context, node: ast.For) -> None:
        self.context, self.node, self.frame = context, node, context.frame
        self.position = len(context.frames) - 1
        self.loc, self.checked = context.b.loc, context.checked
        self.outcome = _Outcome()  # of the latest `run`

    def run(self, item: Any) -> Any:
        """Traces one iteration, and returns whether it left the loop."""
        context, b = self.context, self.context.b
        loop, (no_break, returned, result) = OpenLoop(), map(Cell, _Outcome())
        frame = replace(
            self.frame,
            running=Cell(True),
            loop=loop,
            no_break=no_break,
            returned=returned,
            result=result,
        )
        outer = frames, _, _ = context.frames, b.loc, context.checked
        # The body may run over the same generator again, which is no recursion.
        suspended = [replace(each, identity=None) for each in frames[self.position + 1 :]]
        context.frames = [*frames[: self.position], *suspended, frame]
        b.loc, context.checked = self.loc, self.checked
        context.assign(self.node.target, item)
        context.run(self.node.body)
        context.frames, b.loc, context.checked = outer
        self.outcome = _Outcome(no_break.value, returned.value, result.value)
        return numbers.compare(b, "eq", loop.continues.value, False)


@functools.lru_cache(maxsize=1024)
def _rewritten(node: Definition, may_stop: bool) -> ast.FunctionDef:
    body = [*body_of(node), ast.Return(None, lineno=node.end_lineno or node.lineno)]
    function = ast.copy_location(ast.FunctionDef("generator", node.args, body, []), node)
    function = copy.deepcopy(function)
    _Rewrite(may_stop).generic_visit(function)
    return ast.fix_missing_locations(function)


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class _Rewrite(ast.NodeTransformer):
    def __init__(self, may_stop: bool) -> None:
        self.may_stop = may_stop

    def visit(self, node: ast.AST) -> Any:
        new: ast.stmt
        match node:
            case ast.FunctionDef() | ast.expr():
                return node
            case ast.Expr(ast.Yield(item)):
                new = self._yield(item or ast.Constant(None))
            case ast.Expr(ast.YieldFrom(items)):
                body = [self._yield(ast.Name(_ITEM, ast.Load()))]
                new = ast.For(ast.Name(_ITEM, ast.Store()), items, body, [])
            case ast.Return(None):
                outcome: Any = _Outcome()
                new = ast.Return(ast.Constant(outcome))
            case ast.Return(ast.expr() as value):  # No `for` sees what a generator returns.
                return [ast.copy_location(ast.Expr(value), node), self.visit(_bare_return(node))]
            case _:
                return self.generic_visit(node)
        return ast.copy_location(new, node)

    def _yield(self, item: ast.expr) -> ast.stmt:
        if not self.may_stop:
            return ast.Expr(_call(LOOP_BODY, item))
        return ast.If(_call(LOOP_BODY, item), [ast.Return(_call(_OUTCOME))], [])


def _bare_return(like: ast.AST) -> ast.Return:
    return ast.copy_location(ast.Return(None), like)
