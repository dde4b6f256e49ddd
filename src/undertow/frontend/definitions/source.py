"""Answers questions about a function from its syntax tree alone.

A long `elif` chain or sum is a deep tree, so nothing here recurses along one.
"""

import ast
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

Definition = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp)
# In a generator, this variable holds the body of the loop that runs over it. See `yields.py`.
LOOP_BODY = "the body of the loop"


def body_of(node: Definition) -> list[ast.stmt]:
    if isinstance(node, ast.Lambda):
        return [ast.copy_location(ast.Return(node.body), node.body)]
    return node.body


def root_name(node: ast.expr) -> str | None:
    """Returns the name that an expression selects from, such as `a` for `a[i].x`."""
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Starred):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def imported_name(alias: ast.alias) -> str:
    """Returns the name that an import binds, such as `scipy` for `import scipy.linalg`."""
    return alias.asname or alias.name.partition(".")[0]


def names_in(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}


class Facts:
    """The names that a function, loop or statement reads and assigns, and its loops and returns.

    Dictionaries serve as ordered sets here, so that the IR is the same on every run.
    """

    def __init__(self, root: ast.AST) -> None:
        self.reads: Counter[str] = Counter()
        self.bound: Counter[str] = Counter()  # `a = ...` binds `a`
        self.updated: dict[str, None] = {}  # `a += ...` updates `a`
        self.changed: dict[str, None] = {}  # `a[k] = ...` and `a.x += ...` change `a`
        self.indexed: defaultdict[str, set[str | None]] = defaultdict(set)  # `a[k]` maps k to {a}
        self.returns: list[ast.stmt] = []
        self.loops: list[ast.AST] = []
        self.yields = False
        pending = [(child, False) for child in reversed(list(ast.iter_child_nodes(root)))]
        while pending:
            node, in_nested_scope = pending.pop()
            children = self._record(node, in_nested_scope)
            in_nested_scope = in_nested_scope or isinstance(node, _SCOPES)
            pending += [(child, in_nested_scope) for child in reversed(children)]

    def _record(self, node: ast.AST, in_nested_scope: bool) -> list[ast.AST]:
        """Records what `node` itself does, and returns the children that remain to be visited."""
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            self.reads[node.id] += 1
            if isinstance(node.ctx, ast.Del) and not in_nested_scope:
                self.bound[node.id] += 1
        elif isinstance(node, ast.Subscript | ast.Attribute):
            root = root_name(node)
            if root and isinstance(node.ctx, ast.Store):
                self.changed[root] = None
            for name in names_in(node.slice) if isinstance(node, ast.Subscript) else ():
                self.indexed[name].add(root)
        elif isinstance(node, ast.For | ast.While):
            self.loops.append(node)
        elif in_nested_scope:
            pass  # what follows concerns only the scope that the facts are about
        elif isinstance(node, ast.Name):
            self.bound[node.id] += 1
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self.reads[node.target.id] += 1
            self.updated[node.target.id] = None
            return [node.value]
        elif isinstance(node, ast.Return):
            self.returns.append(node)
        elif isinstance(node, ast.Yield | ast.YieldFrom):
            self.yields = True
        elif isinstance(node, ast.FunctionDef):
            self.bound[node.name] += 1
        elif isinstance(node, ast.alias):
            self.bound[imported_name(node)] += 1
        return list(ast.iter_child_nodes(node))


@functools.lru_cache(maxsize=4096)
def facts(node: ast.AST) -> Facts:
    return Facts(node)


@functools.lru_cache(maxsize=4096)
def sums(node: Definition) -> set[str]:
    """Returns the variables that start as a literal 0, and are then only updated by arithmetic."""
    started, others = (
        set[str](),
        Counter(
            part.id
            for part in ast.walk(node)
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
        ),
    )
    for part in ast.walk(node):
        for name in _set_to_zero(part):
            started.add(name)
            others[name] -= 1
        match part:
            case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
                others[name] -= 1
            case ast.Assign([ast.Name(name)], ast.BinOp() as value) if name in names_in(value):
                others[name] -= 1
    return {name for name in started if not others[name]}


@functools.lru_cache(maxsize=4096)
def changed_under_another_name(node: Definition) -> set[str]:
    """Returns the variables whose value may be changed in place, other than by `name += ...` alone.

    Each is subscripted, shared with an updated variable, or passed to a call made for its effect.
    """
    known = facts(node)
    found = set(known.changed)
    for part in ast.walk(node):
        match part:
            case ast.Assign([ast.Name(other)], ast.Name(name)):
                if {name, other} & {*known.updated, *known.changed}:
                    found.add(name)
            case ast.Expr(ast.Call(ast.Name(function), args)) if function != "print":
                found.update(x.id for x in args if isinstance(x, ast.Name))
    return found


def _set_to_zero(node: ast.AST) -> list[str]:
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pairs = [*zip(targets, values, strict=False)]
        case ast.Assign(targets, value):
            pairs = [(target, value) for target in targets]
        case _:
            return []
    zeros = (x for x, value in pairs if isinstance(value, ast.Constant) and value.value == 0)
    return [x.id for x in zeros if isinstance(x, ast.Name)]


@functools.lru_cache(maxsize=4096)
def repeated_reads(loop: ast.For | ast.While) -> Counter[str]:
    """Returns the loop's reads, without those in the parts that run only once."""
    once = [*loop.orelse, *([ast.Expr(loop.iter)] if isinstance(loop, ast.For) else [])]
    return facts(loop).reads - Facts(ast.Module(once, [])).reads


def jumps(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields each `break` and `continue` of the loop that has this body."""
    pending = list(reversed(body))
    while pending:
        statement = pending.pop()
        if isinstance(statement, ast.Break | ast.Continue):
            yield statement
        elif isinstance(statement, ast.If):
            pending += reversed(statement.body + statement.orelse)
        elif isinstance(statement, ast.For | ast.While):
            pending += reversed(statement.orelse)
        elif isinstance(statement, ast.With):
            pending += reversed(statement.body)


def breaks(loop: ast.For | ast.While) -> bool:
    return any(isinstance(jump, ast.Break) for jump in jumps(loop.body))


def always_exits(body: Sequence[ast.stmt]) -> bool:
    """Returns whether every path through `body` ends in `break`, `continue` or `return`."""
    arms = [body]
    for arm in arms:
        last = arm[-1] if arm else None
        if isinstance(last, ast.If):
            arms += last.body, last.orelse
        elif not isinstance(last, ast.Break | ast.Continue | ast.Return):
            return False
    return True


def returns_none(node: Definition) -> bool:
    """Returns whether a function has `return None` written out, or ends in a loop that returns."""
    last = body_of(node)[-1]
    if isinstance(last, ast.For | ast.While) and facts(last).returns:
        return True
    values = (getattr(statement, "value", None) for statement in facts(node).returns)
    return any(isinstance(x, ast.Constant) and x.value is None for x in values)


def only_raises(body: Sequence[ast.stmt]) -> bool:
    """Returns whether `body` ends in `raise`, and has no other way out."""
    if not (body and isinstance(body[-1], ast.Raise)):
        return False
    has_return = any(isinstance(node, ast.Return) or facts(node).returns for node in body)
    return not has_return and not any(jumps(body))


def assigned_first(loop: ast.For | ast.While) -> set[str]:
    """Returns the names that every iteration assigns before it can read them or exit."""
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
