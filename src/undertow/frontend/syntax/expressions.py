"""Expressions. `evaluate` returns one of the values that `values/traced.py` describes."""

import ast
import difflib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, tensors, whole_arrays
from undertow.frontend.control import lists
from undertow.frontend.control.branches import LONGEST_CHAIN, Arm, branch, first_true
from undertow.frontend.control.sequences import (
    Generator,
    has_constant_length,
    is_map_of_tuples,
    unpack,
)
from undertow.frontend.definitions.builtin import meaning_of
from undertow.frontend.definitions.source import names_in, root_name
from undertow.frontend.functions.calls import Closure
from undertow.frontend.syntax import (
    comprehensions,
    formatting,
    generators,
    methods,
    operators,
    standard_library,
    subscripts,
)
from undertow.frontend.unsupported import Unsupported, dict_refusal, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.captures import MISSING
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Dict,
    GrowingList,
    Kind,
    List,
    LocalList,
    MaybeAssigned,
    Optional,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    Unusable,
    View,
    describe,
    kind_of,
    number,
)
from undertow.ir.nodes import Value
from undertow.ir.types import BOOL

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "shr",
}
_UNARY: dict[type, str] = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_COMPARISONS: dict[type, str] = {ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
_MIRRORED: dict[type, type] = {ast.Gt: ast.Lt, ast.GtE: ast.LtE}
_TRACED = Scalar | Tensor | View | Struct | Scoped


def evaluate(context: Context, node: ast.expr) -> Any:
    handler = _HANDLERS.get(type(node))
    if handler is None:
        context.move_to(node.lineno)
        if isinstance(node, ast.Dict | ast.DictComp):
            raise dict_refusal()
        raise Unsupported(
            f"`{ast.unparse(node)}` is not part of the kernel language",
            "use numbers, tuples, vectors, structs and arrays",
        )
    loc = context.b.loc
    if loc and loc.line != node.lineno:
        context.move_to(node.lineno)
    value = handler(context, node)
    context.b.loc = loc
    return value


def _constant(context: Context, node: ast.Constant) -> Any:
    if isinstance(node.value, bytes):
        raise Unsupported("kernels have no bytes values")
    return node.value


def _name(context: Context, node: ast.Name) -> Any:
    if cell := context.frame.find(node.id):
        return subscripts.read_variable(context, cell)
    function = context.frame.func.py_func
    value = context.captures.variable(function, node.id)
    if value is MISSING:
        close = difflib.get_close_matches(
            node.id, [*context.frame.variables, *function.__globals__]
        )
        raise Unsupported(
            f"`{node.id}` is not defined", f"did you mean `{close[0]}`?" if close else None
        )
    return context.captures.constant(value, node.id)


def _place(context: Context, node: ast.Attribute | ast.Subscript) -> Any:
    value = subscripts.read(context, subscripts.locate(context, node), node)
    is_flat_slice = getattr(node.value, "attr", None) == "flat" and isinstance(node, ast.Subscript)
    return whole_arrays.copy(context, value) if is_flat_slice and isinstance(value, View) else value


def _slice(context: Context, node: ast.Slice) -> slice:
    return slice(*(x and context.evaluate(x) for x in (node.lower, node.upper, node.step)))


def _items(context: Context, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += unpack(context, context.evaluate(node.value))
        else:
            items.append(context.evaluate(node))
    return tuple(items)


def _binary(context: Context, node: ast.BinOp) -> Any:
    """Evaluates a tree of binary operators with a stack, since it may be too deep for recursion."""
    values: list[Any] = []
    pending: list[tuple[ast.expr, bool]] = [(node, False)]
    while pending:
        part, has_operands = pending.pop()
        if not isinstance(part, ast.BinOp):
            values.append(context.evaluate(part))
        elif has_operands:
            context.move_to(part.lineno)
            values[-2:] = [operators.combine(context, OPERATORS[type(part.op)], *values[-2:])]
        else:
            pending += [(part, True), (part.right, False), (part.left, False)]
    return values[0]


def _unary(context: Context, node: ast.UnaryOp) -> Any:
    b = context.b
    if isinstance(node.op, ast.Not):
        return number(b("not", condition(context, node.operand)), weak=True)
    value, code = context.evaluate(node.operand), _UNARY[type(node.op)]
    if method := methods.special(context, value, f"__{code}__"):
        return methods.result(context, method)
    return whole_arrays.each(context, partial(numbers.unary, b, code), value)


def condition(context: Context, node: ast.expr) -> Value:
    """Returns `bool(node)` as an IR value. The operands of `and` and `or` may differ in type."""
    if not isinstance(node, ast.BoolOp):
        return methods.truth(context, context.evaluate(node))

    def test(operand: ast.expr) -> Scalar:
        return number(condition(context, operand), weak=True)

    operands = [partial(test, operand) for operand in node.values]
    return numbers.truth(context.b, _short_circuit(context, isinstance(node.op, ast.And), operands))


def _usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        raise value.error("this expression")
    return value


def _short_circuit(
    context: Context, is_and: bool, operands: Sequence[Arm], may_regroup: bool = True
) -> Any:
    """Evaluates a chain of `and` or `or`. A long one is regrouped, to keep the nesting shallow."""
    if len(operands) > LONGEST_CHAIN and may_regroup:
        halves = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        operands = [partial(_short_circuit, context, is_and, half) for half in halves]
    first = operands[0]()
    if len(operands) == 1:
        return first
    test = methods.truth(context, first)
    if getattr(first, "value", None) is test:  # Each arm knows the value of a bool.
        first = number(numbers.truth(context.b, not is_and), first.weak)
    arms = partial(_short_circuit, context, is_and, operands[1:], may_regroup), lambda: first
    return _usable(branch(context, test, *(arms if is_and else arms[::-1])))


def _boolean(context: Context, node: ast.BoolOp) -> Any:
    operands = [partial(context.evaluate, operand) for operand in node.values]
    return _short_circuit(context, isinstance(node.op, ast.And), operands)


def _conditional(context: Context, node: ast.IfExp) -> Any:
    chain = [node]
    while isinstance(chain[-1].orelse, ast.IfExp):
        chain.append(chain[-1].orelse)
    if len(chain) > LONGEST_CHAIN:
        tests = [partial(condition, context, link.test) for link in chain]
        values = [*(link.body for link in chain), chain[-1].orelse]
        return _usable(first_true(context, tests, [partial(context.evaluate, x) for x in values]))
    then, otherwise = (partial(context.evaluate, arm) for arm in (node.body, node.orelse))
    return _usable(branch(context, condition(context, node.test), then, otherwise))


def optional_value(context: Context, node: ast.expr) -> Any:
    """Evaluates `node`, but gives a `MaybeAssigned` for a variable or a call that may be None."""
    cell = context.frame.find(node.id) if isinstance(node, ast.Name) else None
    if cell and cell.may_be_none and isinstance(cell.value, MaybeAssigned):
        context.maybe_unassigned.add(cell)
        return cell.value
    if not isinstance(node, ast.Call):
        return context.evaluate(node)
    loc = context.b.loc
    context.move_to(node.lineno)
    result = call(context, node)
    if isinstance(result, Optional):
        result = MaybeAssigned(result.is_present, result.value)
    result, context.b.loc = _usable_result(context, node, result), loc
    return result


def _comparison(context: Context, node: ast.Compare) -> Any:
    match node:
        case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            value = optional_value(context, left)
            if isinstance(value, MaybeAssigned):
                return numbers.compare(context.b, "eq", value.assigned, isinstance(op, ast.IsNot))
            return _compare(context, type(op), value, None)
        case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.Set(items)]):
            return _compare(context, type(op), context.evaluate(left), _items(context, items))
    values = [context.evaluate(node.left)]

    def link(op: ast.cmpop, right: ast.expr) -> Any:
        values.append(context.evaluate(right))
        return _compare(context, type(op), *values[-2:])

    pairs = zip(node.ops, node.comparators, strict=True)
    # Each link uses an operand of the one before, so it must be nested inside that one.
    return _short_circuit(context, True, [partial(link, *p) for p in pairs], may_regroup=False)


def _compare(context: Context, op: type, x: Any, y: Any) -> Any:
    b = context.b
    if (result := methods.compare(context, op, x, y)) is not NotImplemented:
        return result
    if op in _MIRRORED:
        op, x, y = _MIRRORED[op], y, x
    if op in (ast.Is, ast.IsNot):
        if all(isinstance(z, Scalar) and kind_of(z) == Kind(BOOL, weak=True) for z in (x, y)):
            return numbers.compare(b, "eq" if op is ast.Is else "ne", x, y)
        if isinstance(x, _TRACED) and isinstance(y, _TRACED):
            raise Unsupported("`is` cannot compare numbers, vectors or arrays", "use `==`")
        return (x is y) == (op is ast.Is)
    if op in (ast.In, ast.NotIn):
        both_text = isinstance(x, str) and isinstance(y, str)
        if both_text:
            found = x in y
        elif isinstance(y, View) or not has_constant_length(context, y):
            found = context.call(standard_library.contains, (y, x), {})
        else:
            found = _any_equal(context, x, unpack(context, y))
        return found if op is ast.In else numbers.compare(b, "eq", found, False)
    if any(isinstance(z, Tensor | View) for z in (x, y)) or all(
        isinstance(z, Scalar) for z in (x, y)
    ):
        return whole_arrays.each(context, partial(numbers.compare, b, _COMPARISONS[op]), x, y)
    if op not in (ast.Eq, ast.NotEq) or any(isinstance(z, Struct | Scoped) for z in (x, y)):
        raise mistyped(f"cannot compare {describe(x)} with {describe(y)}")
    same: Scalar = not isinstance(x, tuple) and bool(x == y)
    if isinstance(x, tuple) and isinstance(y, tuple) and len(x) == len(y):
        if isinstance(x, List) != isinstance(y, List):
            return op is ast.NotEq
        tests = [_equal(context, p, q) for p, q in zip(x, y, strict=True)]
        same = tensors.combine(b, "and", [True, *tests])
    return same if op is ast.Eq else numbers.compare(b, "eq", same, False)


def _equal(context: Context, x: Any, y: Any) -> Scalar:
    return number(tensors.truth(context.b, _compare(context, ast.Eq, x, y)), weak=True)


def _any_equal(context: Context, x: Any, items: Sequence[Any]) -> Any:
    return tensors.combine(context.b, "or", [False, *(_equal(context, x, y) for y in items)])


def _call(context: Context, node: ast.Call) -> Any:
    return _usable_result(context, node, call(context, node))


def _usable_result(context: Context, node: ast.Call, result: Any) -> Any:
    if isinstance(result, Optional):
        message = f"the result of `{access.escape(ast.unparse(node.func))}` is None here"
        numbers.check(context.b, numbers.truth(context.b, result.is_present), TypeError, message)
        return result.value
    if not isinstance(result, Unusable):
        return result
    return context.usable(result, f"the result of `{ast.unparse(node.func)}`")


def call(context: Context, node: ast.Call) -> Any:
    """Returns the result of a call, which may be `Unusable`."""
    if (name := lists.appended_name(node)) and (cell := context.frame.find(name)):
        if isinstance(cell.value, List | GrowingList):
            return lists.append(context, name, context.evaluate(node.args[0]))
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), method), given, []) if method in lists.METHODS:
            if (cell := context.frame.find(name)) and isinstance(cell.value, List | GrowingList):
                return lists.change(context, cell, method, *_items(context, given))
    function, given = context.evaluate(node.func), node.args
    if generators.is_reduction(meaning := meaning_of(function), node):
        function, given = (
            Closure.define(context, generators.as_function(meaning, given[0])),
            given[1:],
        )
    match given:
        case [ast.Starred(ast.Name() as rows)] if function is zip and not node.keywords:
            if isinstance(items := context.evaluate(rows), GrowingList):
                return tuple(context.call(standard_library.columns, (items,), {}))
    args, kwargs = _items(context, given), dict[str, Any]()
    for keyword in node.keywords:
        if keyword.arg is None:
            if not isinstance(named := context.evaluate(keyword.value), Dict):
                raise mistyped(f"`**` takes a dict, not {describe(named)}", "name each argument")
            given_by_name = {str(key): x for key, x in named.entries.items()}
        else:
            given_by_name = {keyword.arg: context.evaluate(keyword.value)}
        for name in kwargs.keys() & given_by_name.keys():
            raise mistyped(f"the argument `{name}` is given twice")
        kwargs |= given_by_name
    if (
        args
        and isinstance(args[0], Generator | GrowingList)
        and not (function is list and is_map_of_tuples(args[0]))
    ):
        function, args, kwargs = _over_loop(context, node, function, args, kwargs)
    if isinstance(function, np.ufunc) or str(getattr(function, "__module__", "")).startswith(
        "numpy"
    ):
        args = tuple(lists.arrays_for_sequences(context, args))
    passed = (node.func, *node.args, *(keyword.value for keyword in node.keywords))
    names = {*map(root_name, passed)}
    if "super" in names_in(node.func):  # It passes `self`.
        names.update(arg.arg for arg in context.frame.node.args.args[:1])
    context.frame.passed_names = frozenset(names)
    with context.within(node):
        return context.call(function, args, kwargs)


def _over_loop(
    context: Context, node: ast.Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Returns what a call means whose first argument is a generator or a list that grows."""
    items, *rest = args
    meaning = meaning_of(function)
    if len(rest) <= (meaning == "python_sum") and not kwargs:
        if reduction := generators.of_items(meaning, node):
            return Closure.define(context, reduction), tuple(rest), {"__items": items}
    is_numbered = isinstance(items, Generator) and function is enumerate
    return standard_library.numbered if is_numbered else function, args, kwargs


def _walrus(context: Context, node: ast.NamedExpr) -> Any:
    value = context.evaluate(node.value)
    context.assign(node.target, value)
    return value


_HANDLERS: dict[type, Callable[[Context, Any], Any]] = {
    ast.Constant: _constant,
    ast.Name: _name,
    ast.Attribute: _place,
    ast.Subscript: _place,
    ast.Slice: _slice,
    ast.Tuple: lambda context, node: _items(context, node.elts),
    ast.List: lambda context, node: LocalList(_items(context, node.elts)),
    ast.ListComp: comprehensions.evaluate,
    ast.GeneratorExp: comprehensions.evaluate,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
    ast.Compare: _comparison,
    ast.Call: _call,
    ast.NamedExpr: _walrus,
    ast.Lambda: Closure.define,
    ast.JoinedStr: formatting.formatted,
}
