"""Assignments that update a reduction variable, such as `s = s + x[i]` or `m = max(m, x[i])`."""

import ast
from functools import partial

from undertow.frontend.control.branches import branch
from undertow.frontend.control.parallel import Shared
from undertow.frontend.definitions.builtin import meaning_of
from undertow.frontend.definitions.source import root_name
from undertow.frontend.syntax import expressions, subscripts
from undertow.frontend.syntax.updates import update
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import mutables

Update = tuple[str, ast.expr]  # an operator, and its other operand

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_EXTREMES = {prefix + code: code for code in ("min", "max") for prefix in ("", "python_", "numpy_")}


def trace_reduction(context: Context, target: ast.expr, value: ast.expr) -> bool:
    """Traces `target = value` as updates if it is a reduction, and returns whether it is one."""
    if not _is_shared(context, target) or _updates(context, target, value) is None:
        return False
    _trace(context, target, value)
    return True


def _is_shared(context: Context, target: ast.expr) -> bool:
    """Returns whether `target` is a reduction variable, or a part of one."""
    variable = context.frame.variables.get(root_name(target) or "")
    if variable is None or not context.in_parallel:
        return False
    if isinstance(target, ast.Name):
        return isinstance(variable.value, Shared)
    cells = (cell for part in mutables(variable.value) for cell in part.cells)
    has_effects = any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(target))
    if has_effects or not any(isinstance(cell.value, Shared) for cell in cells):
        return False
    place = subscripts.locate(context, target)
    if isinstance(place, subscripts.TensorPart):
        return isinstance(place.tensor.cells[0].value, Shared)
    return isinstance(place, subscripts.Field) and isinstance(place.cell.value, Shared)


def _trace(context: Context, target: ast.expr, value: ast.expr) -> None:
    if isinstance(value, ast.IfExp):
        branch(
            context,
            expressions.condition(context, value.test),
            lambda: _trace(context, target, value.body),
            lambda: _trace(context, target, value.orelse),
        )
        return
    for code, operand in _updates(context, target, value) or ():
        update(context, target, code, partial(context.evaluate, operand))


def _updates(context: Context, target: ast.expr, value: ast.expr) -> list[Update] | None:
    """Returns the updates that turn `target` into `value`, or None if there are no such updates."""
    if isinstance(value, ast.IfExp):
        arms = [_updates(context, target, arm) for arm in (value.body, value.orelse)]
        return None if None in arms else []
    updates: list[Update] = []
    mentioning = _nodes_that_mention(value, target)
    while not _is_same(value, target):
        code, operands = _operation(context, value)
        holders = [x for x in operands if x in mentioning]
        if not code or len(holders) != 1 or (code == "sub" and holders[0] is not operands[0]):
            return None
        updates[:0] = [(code, x) for x in operands if x is not holders[0]]
        value = holders[0]
    kinds = {"add" if code == "sub" else code for code, _ in updates}
    return updates if len(kinds) <= 1 else None


def _operation(context: Context, node: ast.expr) -> tuple[str | None, list[ast.expr]]:
    match node:
        case ast.BinOp(left, operator, right):
            return _OPERATORS.get(type(operator)), [left, right]
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function, args, []) if (
            len(args) > 1
        ):
            return _EXTREMES.get(str(meaning_of(context.evaluate(function)))), args
    return None, []


def _is_same(node: ast.AST, target: ast.expr) -> bool:
    return type(node) is type(target) and ast.unparse(node) == ast.unparse(target)


def _nodes_that_mention(value: ast.expr, target: ast.expr) -> set[ast.AST]:
    found: set[ast.AST] = set()
    for node in reversed(list(ast.walk(value))):  # Children come before their parents.
        if _is_same(node, target) or not found.isdisjoint(ast.iter_child_nodes(node)):
            found.add(node)
    return found
