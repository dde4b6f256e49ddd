"""A function's syntax tree, and what can be told from syntax alone."""

import ast
import functools
import types
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from undertow.frontend.refusal import Refusal

Definition = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp)


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """The functions in a file, by the line on which Python says that each begins."""
    with warnings.catch_warnings(action="ignore"):  # importing the file gave them already
        tree = ast.parse(text)
    found = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = (*getattr(node, "decorator_list", ()), node)[0]
            found[first.lineno].append(node)
    return found


def find_definition(code: types.CodeType, lines: Sequence[str]) -> Definition:
    """The definition of `code` among the `lines` of its file."""
    candidates = [
        node
        for node in _definitions("".join(lines)).get(code.co_firstlineno, ())
        if getattr(node, "name", "<lambda>") == code.co_name and _encloses(node, code)
    ]
    if not candidates:
        raise Refusal(
            f"the source of `{code.co_name}` is not available",
            "define it with `def` in a file or a notebook cell, not by `exec` or at the prompt",
        )
    return max(candidates, key=lambda node: node.col_offset)


def _encloses(node: Definition, code: types.CodeType) -> bool:
    """Tells apart lambdas that share a line."""
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column or 0) and (last or 0, stop) <= end
        for line, last, column, stop in code.co_positions()
        if line and stop
    )


def body_of(node: Definition) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return node.body


def root_name(node: ast.expr) -> str | None:
    """The `a` of `a[i].x`."""
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Starred):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def names_in(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}


class Facts:
    """What a function, a loop or a statement does with names and with control."""

    def __init__(self, node: ast.AST) -> None:
        self.reads: Counter[str] = Counter()
        self.bound: dict[str, None] = {}  # by `a = ...`; ordered, so that IR is reproducible
        self.updated: dict[str, None] = {}  # by `a += ...`
        self.changed: dict[str, None] = {}  # by `a[k] = ...` or `a.x += ...`
        self.indexed: defaultdict[str, set[str | None]] = defaultdict(set)  # k: {a}, for `a[k]`
        self.returns: list[ast.stmt] = []
        self.loops: list[ast.AST] = []
        for child in ast.iter_child_nodes(node):
            self._visit(child, own=True)

    def _visit(self, node: ast.AST, own: bool) -> None:
        """`own` is false inside a nested scope."""
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Store):
                self.reads[node.id] += 1
            elif own:
                self.bound[node.id] = None
            return
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and own:
            self.reads[node.target.id] += 1
            self.updated[node.target.id] = None
            return self._visit(node.value, own)
        if isinstance(node, ast.Subscript | ast.Attribute):
            root = root_name(node)
            if root and isinstance(node.ctx, ast.Store):
                self.changed[root] = None
            for name in names_in(node.slice) if isinstance(node, ast.Subscript) else ():
                self.indexed[name].add(root)
        elif isinstance(node, ast.For | ast.While):
            self.loops.append(node)
        elif isinstance(node, ast.Return) and own:
            self.returns.append(node)
        elif isinstance(node, ast.FunctionDef) and own:
            self.bound[node.name] = None
        own = own and not isinstance(node, _SCOPES)
        for child in ast.iter_child_nodes(node):
            self._visit(child, own)


@functools.lru_cache(maxsize=4096)
def facts(node: ast.AST) -> Facts:
    return Facts(node)


def jumps(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The `break`s and `continue`s of the loop that has this body."""
    for statement in body:
        if isinstance(statement, ast.Break | ast.Continue):
            yield statement
        elif isinstance(statement, ast.If):
            yield from jumps(statement.body + statement.orelse)


def breaks(loop: ast.For | ast.While) -> bool:
    return any(isinstance(jump, ast.Break) for jump in jumps(loop.body))


def always_exits(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_exits(last.body) and always_exits(last.orelse)
    return isinstance(last, ast.Break | ast.Continue | ast.Return)


def assigned_first(loop: ast.For | ast.While) -> set[str]:
    """Names that every iteration assigns before it can read them or exit."""
    assigned = names_in(loop.target) if isinstance(loop, ast.For) else set()
    read: set[str] = set()
    for statement in loop.body:
        known = facts(statement)
        if isinstance(statement, ast.Return) or known.returns or any(jumps([statement])):
            break
        read |= names_in(statement) if isinstance(statement, ast.AugAssign) else set(known.reads)
        if isinstance(statement, ast.Assign):
            assigned |= known.bound.keys() - read
    return assigned
