"""Cuts a failing program down, by edits to its syntax tree that cannot bring in a race.

Each try costs several compilations. These edits need dozens of tries, where shrinking the draws
behind a program needs thousands.
"""

import ast

_PLAINEST = {"order": 1, "deterministic": False, "grain": None, "threads": 1, "lanes": 1}
_PLAINEST |= {"memory": None, "debug_reverse": False}


def shrink(text, still_fails):
    tree = ast.parse(text)

    def keeps(holder, key, replacement):
        """Makes the edit, and takes it back unless the program still fails."""
        original, holder[key] = holder[key], replacement
        if still_fails(ast.unparse(tree)):
            return True
        holder[key] = original
        return False

    trial = tree.body[0].value
    for position, key in enumerate(trial.keys):
        if trial.values[position] and key.value in _PLAINEST:
            keeps(trial.values, position, ast.Constant(_PLAINEST[key.value]))
    functions = [node for node in tree.body[1:] if node.name not in ("inputs", "_")]
    for function in reversed(functions):
        _shrink_block(vars(function), "body", keeps)
    for function in functions:
        if function.name not in ("run", "blend"):
            _shrink_values(function, keeps)
            _shrink_block(vars(function), "body", keeps)
    return ast.unparse(tree) + "\n"


def _is_essential(statement):
    """Without it, a loop would not end or the host would get no result."""
    is_step = isinstance(statement, ast.AugAssign) and ast.unparse(statement).startswith("turn")
    is_step |= isinstance(statement, ast.If) and ast.unparse(statement).startswith("if turns")
    return is_step or isinstance(statement, ast.Return | ast.Pass)


def _shrink_block(fields, name, keeps):
    for position in reversed(range(len(fields[name]))):
        block = fields[name]
        statement, before, after = block[position], block[:position], block[position + 1 :]
        if _is_essential(statement):
            continue
        empty = [] if name == "orelse" else [ast.Pass()]
        if keeps(fields, name, before + after or empty):
            continue
        for part in ("body", "orelse"):
            if getattr(statement, part, None):
                _shrink_block(vars(statement), part, keeps)
        if isinstance(statement, ast.If):
            keeps(fields, name, before + statement.body + after)


def _operands(node):
    match node:
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
            return [left, right]
        case ast.Call(_, args) if "atomic" not in ast.unparse(node.func):
            return args[:3]
    return []


def _shrink_values(function, keeps):
    """Replaces what is assigned by a part of it. Indices and loop headers stay as they are."""

    def simplify(holder, key):
        while any(keeps(holder, key, operand) for operand in _operands(holder[key])):
            pass
        node = holder[key]
        if isinstance(node, ast.BinOp):
            simplify(vars(node), "left")
            simplify(vars(node), "right")
        elif isinstance(node, ast.Call) and node.args:
            simplify(node.args, -1)

    for node in list(ast.walk(function)):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr) and node.value:
            simplify(vars(node), "value")
