"""Assignments whose two sides are indexed by one mask. Each becomes a single loop.

    z[m] = z[m] ** 2 + c[m]      ->      for k in parallel(*m.shape):
                                             if m[k]:
                                                 z[k] = z[k] ** 2 + c[k]

Each subscript would otherwise list the mask's positions, in order, and make a copy.
"""

import ast
import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, selections, views, whole_arrays
from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.definitions.source import root_name
from undertow.frontend.syntax import updates
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Scalar, View
from undertow.ir.types import BOOL


def trace(context: Context, target: ast.expr, value: ast.expr, code: str | None = None) -> bool:
    """Traces `target = value`, or `target op= value`, if it has that form. Returns whether so."""
    if not (isinstance(target, ast.Subscript) and _may_be_mask(context, target.slice)):
        return False
    key, reads = ast.dump(target.slice), list[ast.Subscript]()

    def is_operand(node: ast.expr) -> bool:
        if isinstance(node, ast.Subscript) and ast.dump(node.slice) == key:
            reads.append(node)
            return isinstance(_peek(context, node.value), View)
        return isinstance(_peek(context, node), Scalar)

    if not (is_operand(target) and _is_elementwise(context, value, is_operand) and reads[1:]):
        return False
    b, mask = context.b, context.evaluate(target.slice)
    written, *_ = arrays = [context.evaluate(node.value) for node in reads]
    if not (isinstance(mask, View) and mask.dtype is BOOL and mask.extents):
        return False
    if any(len(x.extents) != len(mask.extents) for x in arrays):
        return False
    for x in (mask, *arrays):
        is_same = x.memory is written.memory and views.window_of(b, x) == views.window_of(
            b, written
        )
        if x.memory.overlaps(written.memory) and not is_same:
            return False
    for x in arrays:
        selections.require_mask_shape(b, mask, access.dims(b, x))

    def assign(index: whole_arrays.Index) -> None:
        def store() -> None:
            pairs = zip(reads[1:], arrays[1:], strict=True)
            items: dict[int, Any] = {id(node): access.read(b, x, index) for node, x in pairs}
            # `deepcopy` puts each constant in place of the node whose `id` it is listed under.
            nodes = {k: ast.copy_location(ast.Constant(x), value) for k, x in items.items()}
            item = context.evaluate(copy.deepcopy(value, nodes))
            if code:
                updates.refuse_truncation(written, code, item)
            access.write(context, access.at(b, written, index), item, code)

        b.branch(access.read(b, mask, index).value, store)

    whole_arrays.for_each_index(context, access.dims(b, mask), assign)
    return True


def _peek(context: Context, node: ast.expr) -> Any:
    """Returns the value of a constant, a name or a dotted name, and None for anything else."""
    inner = node
    while isinstance(inner, ast.Attribute):
        inner = inner.value
    if not isinstance(inner, ast.Name | ast.Constant):
        return None
    if inner is not node and context.frame.find(root_name(node) or ""):
        return None  # It may be a property, which must not run once more.
    return context.evaluate(node)


def _may_be_mask(context: Context, node: ast.expr) -> bool:
    if isinstance(node, ast.Name):
        held = getattr(context.frame.find(node.id), "value", None)
        return isinstance(held, View) and held.dtype is BOOL
    is_logical = isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
    return (is_logical or isinstance(node, ast.Compare)) and _is_elementwise(
        context, node, lambda operand: isinstance(_peek(context, operand), Scalar | View)
    )


def _is_elementwise(
    context: Context, node: ast.expr, is_operand: Callable[[ast.expr], bool]
) -> bool:
    """Returns whether an expression only applies operators and ufuncs to suitable operands."""
    pending = [node]
    for part in pending:
        match part:
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                pending += left, right
            case ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Invert(), operand):
                pending.append(operand)
            case ast.Compare(
                left,
                [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq() | ast.NotEq()],
                [right],
            ):
                pending += left, right
            case ast.Call(function, args, []) if _is_ufunc(_peek(context, function), len(args)):
                pending += args
            case _ if not is_operand(part):
                return False
    return True


def _is_ufunc(function: Any, count: int) -> bool:
    if isinstance(function, np.ufunc):
        return function.signature is None and (function.nin, function.nout) == (count, 1)
    return function is abs or (isinstance(function, Builtin) and function.elementwise)
