"""A function's syntax tree, and what can be told from syntax alone."""

import ast
import functools
import inspect
import os
import time
import types
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from undertow.frontend.unsupported import Unsupported

Definition = ast.FunctionDef | ast.Lambda
_LOADED = time.time()
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp)


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # importing the file gave them already
        try:
            return ast.parse(text)
        except SyntaxError:
            return ast.Module([], [])


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk` without the expressions, which are most of the nodes."""
    yield node
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield from _statements(child)


def _first_line(node: Definition) -> int:
    return (*getattr(node, "decorator_list", ()), node)[0].lineno


def find_definition(code: types.CodeType, lines: Sequence[str]) -> Definition:
    """The definition of `code` among the `lines` of its file."""
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unsupported(f"`{code.co_name}` is a generator or a coroutine", "return a tuple")
    tree = _parse("".join(lines))
    if lines and _was_edited(code, tree):
        raise Unsupported(
            f"the file that defines `{code.co_name}` has changed since Python loaded it",
            "restart Python, or reload the module",
        )
    candidates = [
        node
        for node in (ast.walk if code.co_name == "<lambda>" else _statements)(tree)
        if isinstance(node, Definition)
        and _first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
        and _encloses(node, code)
    ]
    if not candidates:
        raise Unsupported(
            f"the source of `{code.co_name}` is not available",
            "define it with `def` in a file or a notebook cell, not by `exec` or at the prompt",
        )
    return max(candidates, key=lambda node: node.col_offset)


def _was_edited(code: types.CodeType, tree: ast.Module) -> bool:
    """Whether the file has been saved while this process ran, and no longer compiles to `code`."""
    path = Path(code.co_filename)
    if not os.path.isfile(path) or path.stat().st_mtime < _LOADED:
        return False
    if not all(map(str.isidentifier, code.co_names)):  # rewritten on import, as pytest does
        return False
    with warnings.catch_warnings(action="ignore"):
        found = [compile(tree, path, "exec", dont_inherit=True)]
    for outer in found:
        found += [inner for inner in outer.co_consts if isinstance(inner, types.CodeType)]
    return _essence(code) not in map(_essence, found)


def _essence(code: types.CodeType) -> object:
    constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
    return code.co_firstlineno, code.co_code, code.co_names, repr(constants)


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


@functools.lru_cache(maxsize=4096)
def repeated_reads(loop: ast.For | ast.While) -> Counter[str]:
    """The loop's reads, without those of the parts that run once."""
    once = [*loop.orelse, *([ast.Expr(loop.iter)] if isinstance(loop, ast.For) else [])]
    return facts(loop).reads - Facts(ast.Module(once, [])).reads


def jumps(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The `break`s and `continue`s of the loop that has this body."""
    for statement in body:
        if isinstance(statement, ast.Break | ast.Continue):
            yield statement
        elif isinstance(statement, ast.If):
            yield from jumps(statement.body + statement.orelse)
        elif isinstance(statement, ast.For | ast.While):
            yield from jumps(statement.orelse)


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
