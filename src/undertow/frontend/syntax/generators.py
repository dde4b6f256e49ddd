"""`sum`, `min`, `max`, `any`, `all` and `list` of a generator expression, rewritten as loops.

sum(x[i] for i in range(n) if keep[i])    ->    def reduction(result=0):
                                                    for i in range(n):
                                                        if keep[i]:
                                                            result = result + x[i]
                                                    return result
"""

import ast
import functools
from typing import Any

from undertow.frontend.definitions.builtin import Builtin
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values.traced import PARTIAL_SUM

Comprehension = ast.GeneratorExp | ast.ListComp

# The result starts as `False` because a weak bool takes the type of whatever replaces it.
_EXTREME = """
def reduction(__items=FIRST):
    result = seen = False
    for _ in LOOPS:
        item = ITEM
        result = FUNCTION(result, item) if seen else item
        seen = True
    REQUIRE(seen, ERROR, "an empty sequence has no least or greatest item")
    return result
"""
_TEMPLATES = {
    "python_sum": """
def reduction(__start=0, __items=FIRST):
    result = __start
    for _ in LOOPS:
        result = result + ITEM
    return result
""",
    "python_any": """
def reduction(__items=FIRST):
    for _ in LOOPS:
        if ITEM:
            return True
    return False
""",
    "python_all": """
def reduction(__items=FIRST):
    for _ in LOOPS:
        if not ITEM:
            return False
    return True
""",
    "python_list": """
def reduction(__items=FIRST):
    result = []
    for _ in LOOPS:
        result.append(ITEM)
    return result
""",
    "generator": """
def reduction(__items=FIRST):
    for _ in LOOPS:
        yield ITEM
""",
    "python_min": _EXTREME,
    "python_max": _EXTREME,
}


def is_reduction(meaning: object, node: ast.Call) -> bool:
    """Returns whether a call reduces a generator, and so can be rewritten as a loop."""
    if not isinstance(meaning, str) or meaning not in _TEMPLATES or node.keywords or not node.args:
        return False
    if meaning == "python_list":  # A comprehension of constant length is no loop.
        return False
    stops_early = meaning in ("python_any", "python_all")  # A list must still be made in full.
    kinds = ast.GeneratorExp if stops_early else Comprehension
    return isinstance(node.args[0], kinds) and len(node.args) <= 1 + (meaning == "python_sum")


def of_items(meaning: object, node: ast.Call) -> ast.FunctionDef | None:
    """Returns a function that reduces its argument `__items` as `meaning` does, if there is one."""
    if not isinstance(meaning, str) or meaning not in _TEMPLATES:
        return None
    return as_function(meaning, _each_item(node))


@functools.lru_cache(maxsize=1024)
def _each_item(like: ast.Call) -> Any:
    expression = ast.parse("(each for each in None)", mode="eval").body
    for part in ast.walk(expression):
        ast.copy_location(part, like)
    return expression


@functools.lru_cache(maxsize=1024)
def as_function(meaning: str, node: Comprehension, is_given: bool = False) -> ast.FunctionDef:
    """Returns a function that takes the rest of the call's arguments, and gives its result.

    If the first sequence `is_given`, that is the argument `__items`, and is not evaluated again.
    """
    refuse_assignments(node)
    template = ast.parse(_TEMPLATES[meaning]).body[0]
    for part in ast.walk(template):
        ast.copy_location(part, node)
    function: ast.FunctionDef = _Splice(meaning, node).visit(template)
    if is_given:
        function.args.defaults[-1] = ast.copy_location(ast.Constant(None), node)
    return function


def refuse_assignments(node: Comprehension) -> None:
    if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
        raise Unsupported("`:=` cannot be used inside a comprehension", "write a `for` statement")


class _Splice(ast.NodeTransformer):
    """Puts the parts of a comprehension in place of a template's upper-case names."""

    def __init__(self, meaning: str, source: Comprehension) -> None:
        self.source = source
        # These names cannot clash with a user's, and make sense in a message.
        shown = f"{meaning.removeprefix('python_')}(...)"
        self.variables = {
            "result": PARTIAL_SUM if meaning == "python_sum" else shown,
            "item": f"an item of {shown}",
            "seen": f"whether {shown} has items",
        }
        self.names = {
            "FIRST": source.generators[0].iter,  # Python evaluates this in the enclosing scope.
            "ITEM": source.elt,
            "FUNCTION": self._constant(Builtin(meaning, id)),
            "REQUIRE": self._constant(Builtin("require", id)),
            "ERROR": self._constant(ValueError),
        }

    def _constant(self, value: Any) -> ast.expr:
        return ast.copy_location(ast.Constant(value), self.source)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        node.id = self.variables.get(node.id, node.id)
        return self.names.get(node.id, node)

    def visit_For(self, node: ast.For) -> ast.stmt:
        body = [self.visit(statement) for statement in node.body]
        for clause in reversed(self.source.generators):
            for test in reversed(clause.ifs):
                body = [ast.copy_location(ast.If(test, body, []), test)]
            first = ast.copy_location(ast.Name("__items", ast.Load()), clause.iter)
            given = first if clause is self.source.generators[0] else clause.iter
            items = ast.Call(self._constant(Builtin("unroll_if_short", id)), [given], [])
            loop = ast.For(clause.target, ast.copy_location(items, clause.iter), body, [])
            body = [ast.copy_location(loop, clause.iter)]
        statement: ast.stmt = body[0]
        return statement
