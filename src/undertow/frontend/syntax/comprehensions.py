"""List comprehensions and generator expressions, which are unrolled or become loops."""

import ast
from collections.abc import Sequence
from typing import Any

from undertow.frontend.arrays import tensors
from undertow.frontend.control import lists
from undertow.frontend.control.sequences import has_constant_length, unpack
from undertow.frontend.definitions.source import names_in
from undertow.frontend.functions.calls import Closure
from undertow.frontend.syntax import generators
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import UNASSIGNED, Cell, LocalList, Number
from undertow.ir.nodes import Const


def sequence_of(context: Context, loop: ast.For) -> Any:
    """Evaluates what a loop runs over. A generator expression sees what the body has changed."""
    if not isinstance(node := loop.iter, ast.GeneratorExp):
        return context.evaluate(node)
    sequence = context.evaluate(node.generators[0].iter)
    if has_constant_length(context, sequence) and any(map(lists.appended_name, ast.walk(loop))):
        return _unrolled(context, node, sequence)  # The lists then keep constant lengths.
    return _as_loop(context, "generator", node, sequence)


def evaluate(context: Context, node: generators.Comprehension) -> Any:
    sequence = context.evaluate(node.generators[0].iter)
    if has_constant_length(context, sequence):
        return _unrolled(context, node, sequence)
    return _as_loop(context, "python_list", node, sequence)


def _as_loop(context: Context, meaning: str, node: generators.Comprehension, sequence: Any) -> Any:
    loop = Closure.define(context, generators.as_function(meaning, node, True))
    with context.within(node):
        return context.usable(context.call(loop, (sequence,), {}), "this list")


def _unrolled(context: Context, node: generators.Comprehension, sequence: Any) -> LocalList:
    """Returns the items of a comprehension whose first `sequence` has a constant length."""
    generators.refuse_assignments(node)
    frame, items, first = context.frame, list[Any](), node.generators[0]

    def generate(clauses: Sequence[ast.comprehension]) -> None:
        if not clauses:
            with context.within(len(items)):
                return items.append(context.evaluate(node.elt))
        clause, outer = clauses[0], frame.variables
        values = unpack(context, sequence if clause is first else context.evaluate(clause.iter))
        frame.variables = outer | {name: Cell(UNASSIGNED, name) for name in names_in(clause.target)}
        for value in values:
            context.assign(clause.target, value)
            if all(map(passes, clause.ifs)):
                generate(clauses[1:])
        frame.variables = outer

    def passes(test: ast.expr) -> bool:
        condition = tensors.truth(context.b, context.evaluate(test))
        if not isinstance(condition, Const):
            raise Unsupported(
                "the `if` of a comprehension must be constant",
                "write a `for` statement",
                unknowns=(Number(condition),),
            )
        return bool(condition.value)

    generate(node.generators)
    return LocalList(items)
