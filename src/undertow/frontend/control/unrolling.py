"""Which loops are unrolled, and how."""

import ast
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from undertow.frontend.control.branches import branch
from undertow.frontend.control.sequences import Items, constant_count
from undertow.frontend.control.serial_loop import after_loop, resume
from undertow.frontend.definitions.source import (
    breaks,
    facts,
    jumps,
    names_in,
)
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context, OpenLoop
from undertow.frontend.values.traced import (
    MOST_ITEMS,
    Number,
    Tensor,
    known,
)
from undertow.ir.nodes import FALSE, TRUE, Value

_MOST_UNROLLED_NODES = 2500  # This counts the syntax of a nest, with all its loops unrolled.


def is_worth_unrolling(context: Context, node: ast.For, items: Items) -> bool:
    """Returns whether unrolling makes the indices of vectors constant, or the loop is tiny."""
    count, inside = known(items.count), facts(node)
    if node in context.lessons.unrolled:
        if count is None or count > MOST_ITEMS:
            raise _cannot_unroll(items.count)
        return True
    if count is None or count <= 1:
        return count is not None
    indexed = {root for name in names_in(node.target) for root in inside.indexed.get(name, ())}
    held = [_peek(context, root) for root in indexed if root]
    if count <= 32 and any(isinstance(value, tuple) for value in held):
        return True
    if context.may_keep_nests and _is_large_nest(node, count, context.unrolled):
        changed = (_peek(context, root) for root in inside.changed if root in indexed)
        if not (any(isinstance(x, Tensor) for x in changed) or _carries_integer(context, node)):
            context.has_kept_nest = True
            return False
    copies = count * context.unrolled
    if count <= 16 and copies <= 256 and any(isinstance(value, Tensor) for value in held):
        return True
    if count > 4 or copies > 27 or breaks(node) or inside.returns:
        return False
    return all(_has_literal_range(inner) for inner in inside.loops)


def _peek(context: Context, name: str) -> Any:
    """Returns what `name` is bound to, without the checks that reading it would make."""
    cell = context.frame.find(name)
    return cell.value if cell else context.captures.variable(context.frame.func.py_func, name)


def _carries_integer(context: Context, node: ast.For) -> bool:
    """Whether the nest changes a Python integer, which has no limit on its size if unrolled."""
    inside = facts(node)
    loops = (loop for loop in (node, *inside.loops) if isinstance(loop, ast.For))
    counters = {name for loop in loops for name in names_in(loop.target)}
    assigned = {*inside.bound, *inside.updated} - counters
    return any(type(_peek(context, name)) is int for name in assigned)


def _literal_count(loop: ast.AST) -> int | None:
    match loop:
        case ast.For(iter=ast.Call(func=ast.Name("range"), args=bounds)):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                return len(range(*map(ast.literal_eval, bounds)))
    return None


def _has_literal_range(loop: ast.AST) -> bool:
    match loop:
        case ast.For(iter=ast.Call(func=ast.Name("range"), args=bounds)):
            return not any(map(names_in, bounds))
    return False


def _is_large_nest(node: ast.For, count: int, copies: int) -> bool:
    """Whether to unroll only the loops inside it, which then leaves too little to gain."""

    def size(part: ast.AST) -> int:
        return 1 + (_literal_count(part) or 1) * sum(map(size, ast.iter_child_nodes(part)))

    inner = facts(node).loops
    is_nest = bool(inner) and all(1 < (_literal_count(loop) or 0) <= 16 for loop in inner)
    return is_nest and copies * count * sum(map(size, node.body)) > _MOST_UNROLLED_NODES


def unroll(context: Context, node: ast.For, items: Items) -> None:
    frame, count, copies = context.frame, constant_count(items), context.unrolled
    outer = frame.loop
    loop = OpenLoop()
    if any(jumps(node.body)) or facts(node).returns:
        frame.loop = loop

    def iteration(k: int) -> None:
        resume(context)
        context.move_to(node.lineno)
        context.assign(node.target, items.item(k))
        with context.within(k):
            context.run(node.body)

    context.unrolled *= count
    for k in range(count):
        continues = numbers.truth(context.b, loop.continues.value)
        branch(context, continues, partial(iteration, k), lambda: None)
    context.unrolled, frame.loop = copies, outer
    after_loop(context)


def unroll_while(context: Context, node: ast.While, test: Callable[[], Value]) -> None:
    for k in range(MOST_ITEMS):
        if (goes_on := test()) is FALSE:
            return
        if goes_on is not TRUE or any(jumps(node.body)) or facts(node).returns:
            break
        with context.within(k):
            context.run(node.body)
    raise _cannot_unroll(Number(goes_on))


def _cannot_unroll(unknown: Any) -> Unsupported:
    return Unsupported(
        "shapes or axes change in this loop, but it cannot be unrolled",
        f"let the kernel's integers and shapes alone give it up to {MOST_ITEMS} iterations; "
        "or make an array of the greatest size, and use slices",
        unknowns=(unknown,),
    )
