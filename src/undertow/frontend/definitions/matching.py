"""Rewrites `match` statements as `if` and `elif`, so that the rest of the frontend sees none.

One that takes its subject apart is left as it is, and is refused if the trace reaches it.
"""

import ast

from undertow.frontend.definitions.source import Definition


class _TakesApart(Exception):
    pass


def without_matches(node: Definition) -> Definition:
    """Changes the tree in place."""
    for parent in reversed(list(ast.walk(node))):
        for field in ("body", "orelse"):
            body = getattr(parent, field, None)
            if isinstance(body, list) and any(isinstance(x, ast.Match) for x in body):
                body[:] = [new for old in body for new in _rewritten(old)]
    return node


def _rewritten(node: ast.stmt) -> list[ast.stmt]:
    if not isinstance(node, ast.Match):
        return [node]
    name = f"the subject on line {node.lineno}"
    subject, rest = ast.Name(name, ast.Load()), list[ast.stmt]()
    try:
        for case in reversed(node.cases):
            rest = _case(case, subject, node.subject, rest)
    except _TakesApart:
        return [node]
    return [_located(ast.Assign([ast.Name(name, ast.Store())], node.subject), node), *rest]


def _case(
    case: ast.match_case, subject: ast.expr, written: ast.expr, rest: list[ast.stmt]
) -> list[ast.stmt]:
    """Returns the statements for one case, which run `rest` if it does not match."""
    pattern, first = case.pattern, list[ast.stmt]()
    if isinstance(pattern, ast.MatchAs) and pattern.name:
        first = [ast.Assign([ast.Name(pattern.name, ast.Store())], subject)]
        pattern = pattern.pattern or ast.MatchAs()
    test = _test(pattern, subject, written)
    if first and not isinstance(test, ast.Constant):  # The name is bound only if the test holds.
        first = [ast.If(_test(pattern, subject, written), first, [])]
    test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
    chosen = case.body if isinstance(test, ast.Constant) else [ast.If(test, case.body, rest)]
    return [x if x in case.body else _located(x, case.pattern) for x in (*first, *chosen)]


def _test(pattern: ast.pattern, subject: ast.expr, written: ast.expr | None) -> ast.expr:
    """Returns whether `subject` matches. `written` is the user's expression for it."""
    match pattern, written:
        case ast.MatchValue(value), _:
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(value), _:
            return ast.Compare(subject, [ast.Is()], [ast.Constant(value)])
        case ast.MatchAs(None, None), _:
            return ast.Constant(True)
        case ast.MatchOr(options), _:
            return ast.BoolOp(ast.Or(), [_test(x, subject, written) for x in options])
        case ast.MatchSequence(parts), ast.Tuple(items) if len(parts) == len(items) > 0:
            if not any(isinstance(x, ast.Starred) for x in items):
                keys = map(ast.Constant, range(len(items)))
                picks = [ast.Subscript(subject, key, ast.Load()) for key in keys]
                return ast.BoolOp(ast.And(), [*map(_test, parts, picks, items)])
    raise _TakesApart


def _located(statement: ast.stmt, place: ast.AST) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(statement, place))
