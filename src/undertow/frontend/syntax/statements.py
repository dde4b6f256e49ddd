"""Statements. `break`, `continue` and `return` clear flags, and the code after them tests those."""

import ast
import importlib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, whole_arrays
from undertow.frontend.control import list_loops, loops, serial_loop
from undertow.frontend.control.branches import LONGEST_CHAIN, branch, first_true
from undertow.frontend.control.merging import give_name
from undertow.frontend.control.parallel import trace_parallel
from undertow.frontend.control.sequences import Generator, Items, Parallel, items_of, unpack
from undertow.frontend.definitions.annotations import ArrayOf
from undertow.frontend.definitions.builtin import meaning_of
from undertow.frontend.definitions.source import (
    LOOP_BODY,
    always_exits,
    changed_under_another_name,
    facts,
    imported_name,
    jumps,
    only_raises,
    root_name,
)
from undertow.frontend.functions.calls import Closure, conform
from undertow.frontend.syntax import (
    comprehensions,
    expressions,
    formatting,
    masked,
    methods,
    subscripts,
    updates,
    yields,
)
from undertow.frontend.syntax.reductions import trace_reduction
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.captures import MISSING
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    UNASSIGNED,
    Cell,
    GrowingList,
    List,
    MaybeAssigned,
    Number,
    Scalar,
    Struct,
    Tensor,
    Unassigned,
    View,
    describe,
    leaves,
)
from undertow.ir.nodes import FALSE, TRUE, Const, Value

_HINTS: dict[type, str] = {
    ast.Try: "test the condition with `if`",
    ast.Global: "pass an array, and write to that",
    ast.Nonlocal: "pass an array, and write to that",
}


def run(context: Context, body: Sequence[ast.stmt]) -> None:
    frame = context.frame
    if len(body) > LONGEST_CHAIN and len(exits := _possible_exits(body)) > LONGEST_CHAIN:
        # What follows a jump is traced inside a branch, so halving keeps the nesting shallow.
        middle = exits[len(exits) // 2]
        run(context, body[:middle])
        return unless_jumped(context, partial(run, context, body[middle:]))
    for k, node in enumerate(body):
        context.move_to(node.lineno)
        if isinstance(node, ast.If):
            if _trace_if(context, node, body[k + 1 :]):
                return
        elif type(node) in _HANDLERS:
            _HANDLERS[type(node)](context, node)
        else:
            keyword = ast.unparse(node).split()[0].rstrip(":")
            hint = _HINTS.get(type(node), "do this outside the kernel")
            raise Unsupported(f"`{keyword}` is not part of the kernel language", hint)
        if frame.running.value is not True:
            return unless_jumped(context, partial(run, context, body[k + 1 :]), k + 1 < len(body))


def _possible_exits(body: Sequence[ast.stmt]) -> list[int]:
    """Returns the positions of the statements that may jump out of `body`."""
    return [k for k, node in enumerate(body) if facts(node).returns or any(jumps([node]))]


def unless_jumped(context: Context, rest: Callable[[], None], needed: bool = True) -> None:
    """Traces `rest` for the paths that are still running."""

    def resumed() -> None:
        serial_loop.resume(context)
        rest()

    if needed:
        running = context.frame.running
        test = numbers.truth(context.b, running.value)
        branch(context, test, resumed, lambda: context.write(running, False))


def _trace_if(context: Context, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
    """Traces an `if`, and returns whether it traced the `rest` of the block too.

    If one arm always jumps, the rest moves into the other arm, and so needs no flag.
    """
    chain = [node]
    while len(chain[-1].orelse) == 1 and isinstance(following := chain[-1].orelse[0], ast.If):
        chain.append(following)
    if len(chain) > LONGEST_CHAIN:
        _trace_chain(context, chain)
        return False
    test = expressions.condition(context, node.test)
    then, otherwise = node.body, node.orelse
    if not isinstance(test, Const) and (only_raises(then) or only_raises(otherwise)):
        if not only_raises(then):
            test, then, otherwise = context.b("not", test), otherwise, then
        context.b.branch(test, partial(_run_and_discard, context, then))
        run(context, otherwise)
        return False
    if always_exits(then):
        otherwise = [*otherwise, *rest]
    elif always_exits(otherwise):
        then = [*then, *rest]
    branch(context, test, partial(run, context, then), partial(run, context, otherwise))
    return then is not node.body or otherwise is not node.orelse


def _run_and_discard(context: Context, body: Sequence[ast.stmt]) -> None:
    """Traces an arm that raises. No later code sees what it assigns."""
    with context.region():
        run(context, body)


def _trace_chain(context: Context, chain: Sequence[ast.If]) -> None:
    def test(link: ast.If) -> Value:
        context.move_to(link.lineno)
        return expressions.condition(context, link.test)

    bodies = [*(link.body for link in chain), chain[-1].orelse]
    tests = [partial(test, link) for link in chain]
    first_true(context, tests, [partial(run, context, body) for body in bodies])


def assign(context: Context, target: ast.expr, value: Any) -> None:
    if isinstance(target, ast.Tuple | ast.List):
        for inner, item in zip(target.elts, _split(context, target.elts, value), strict=True):
            assign(context, inner.value if isinstance(inner, ast.Starred) else inner, item)
    elif isinstance(target, ast.Subscript | ast.Attribute):
        updates.store(context, target, value)
    elif isinstance(target, ast.Name):
        _assign_variable(context, target.id, value)


def _assign_variable(context: Context, name: str, value: Any) -> None:
    frame = context.frame
    if isinstance(value, Number):
        give_name(value.value, name)
    elif isinstance(value, Tensor | Struct):
        value.is_element = False
        if isinstance(value, Tensor) and not frame.is_library:
            value.cells[0].name = name
    elif isinstance(value, View):
        give_name(value.array, name)
        if not (value.name or frame.is_library):
            value = replace(value, name=name)
            value.memory.name = value.memory.name or name
        if name in frame.declared:
            value = conform(context, value, frame.declared[name], f"`{name}`")
    elif isinstance(value, GrowingList):
        value.name = value.name if value.name.isidentifier() else name
    elif isinstance(value, Items) and value.is_iterator:
        raise _iterator_refusal(name)
    context.write(frame.variables[name], value)


def _iterator_refusal(name: str) -> Unsupported:
    return Unsupported(
        f"`{name}` would hold an iterator, which Python uses up and a kernel does not",
        "write it where it is used, or make a `tuple(...)` of it",
    )


def _split(context: Context, targets: Sequence[ast.expr], value: Any) -> Sequence[Any]:
    """Returns the part of `value` that each target of an unpacking receives."""
    stars = [k for k, target in enumerate(targets) if isinstance(target, ast.Starred)]
    is_long = isinstance(value, View) and value.extents[:1] == (None,)
    if is_long and len(value.extents) == 1 and not stars:
        value = access.load(context.b, value, (len(targets),))
    elif (is_long or isinstance(value, GrowingList)) and not stars:
        rows, b = items_of(context, value), context.b
        count, message = numbers.value_of(b, rows.count), "cannot unpack {} rows into {} values"
        wanted = numbers.value_of(b, len(targets))
        numbers.check(b, b("eq", count, wanted), ValueError, message, count, wanted)
        value = tuple(map(rows.item, range(len(targets))))
    items = () if isinstance(value, Scalar) else unpack(context, value)
    extra = len(items) - len(targets) + 1
    if stars and extra >= 0:
        k = stars[0]
        return (*items[:k], List(items[k : k + extra]), *items[k + extra :])
    if len(items) != len(targets):
        raise mistyped(f"cannot unpack {describe(value)} into {len(targets)} values")
    return items


def _assignment(context: Context, node: ast.Assign) -> None:
    if isinstance(node.value, ast.GeneratorExp) and isinstance(node.targets[0], ast.Name):
        raise _iterator_refusal(node.targets[0].id)
    special = (
        trace(context, node.targets[0], node.value) for trace in (trace_reduction, masked.trace)
    )
    if len(node.targets) > 1 or not (any(special) or _assign_optional(context, node)):
        value = _assigned_value(context, node.targets[0], node.value)
        for target in node.targets:
            assign(context, target, value)


def _assigned_value(context: Context, target: ast.expr, source: ast.expr) -> Any:
    """`v = x[..., k]` is a view even of one element, which matters if either is changed later.

    A variable that is also assigned elsewhere takes the number, since its paths must have one type.
    """
    match target, source:
        case ast.Tuple(names), ast.Tuple(parts) if len(names) == len(parts):
            if not any(isinstance(x, ast.Starred) for x in (*names, *parts)):
                return tuple(map(partial(_assigned_value, context), names, parts))
        case ast.Name(name), ast.Subscript(_, ast.Tuple(keys)):
            known = facts(context.frame.node)
            is_changed = {name, root_name(source)} & {*known.changed, *known.updated}
            has_ellipsis = any(getattr(key, "value", None) is Ellipsis for key in keys)
            if is_changed and has_ellipsis and known.bound[name] == 1:
                place = subscripts.locate(context, source)
                is_element = isinstance(place, View) and not (place.extents or place.element)
                return place if is_element else subscripts.read(context, place, source)
    return context.evaluate(source)


def _assign_optional(context: Context, node: ast.Assign) -> bool:
    """Traces `a = b` and `a = f(...)`, whose value alone may be None. Returns whether it is one."""
    match node:
        case ast.Assign([ast.Name(name)], ast.Name() | ast.Call() as source):
            value = expressions.optional_value(context, source)
            context.frame.variables[name].may_be_none |= isinstance(value, MaybeAssigned)
            if isinstance(value, Scalar) and _makes_array(context, name, source):
                value = whole_arrays.as_array(context, value)
            _assign_variable(context, name, value)
            return True
    return False


def _makes_array(context: Context, name: str, source: ast.expr) -> bool:
    """Whether `name = np.array(number)` needs an array of rank 0, which other names can change.

    A variable that is also assigned elsewhere takes the number, since its paths must have one type.
    """
    frame = context.frame
    is_first = isinstance(frame.variables[name].value, Unassigned)
    match source:
        case ast.Call(ast.Name() | ast.Attribute(ast.Name(), "array" | "asarray") as function):
            is_only = is_first and facts(frame.node).bound[name] == 1
            if is_only and not frame.is_library and name in changed_under_another_name(frame.node):
                return meaning_of(context.evaluate(function)) in ("array", "numpy_asarray")
    return False


def _delete(context: Context, node: ast.Delete) -> None:
    for target in node.targets:
        if not isinstance(target, ast.Name):
            raise Unsupported("`del` in a kernel takes only variables")
        context.evaluate(ast.copy_location(ast.Name(target.id, ast.Load()), target))
        context.write(context.frame.variables[target.id], UNASSIGNED)


def _with(context: Context, node: ast.With) -> None:
    """Traces the blocks that silence warnings, of which kernels give none."""
    for item in node.items:
        call = item.context_expr
        is_plain = isinstance(call, ast.Call) and not item.optional_vars
        manager = context.evaluate(call.func) if is_plain else None  # type: ignore[attr-defined]
        modes = [context.evaluate(each.value) for each in getattr(call, "keywords", ())]
        if manager is not np.errstate or not all(mode in ("ignore", "warn") for mode in modes):
            raise Unsupported(
                "`with` is not part of the kernel language, but for an `np.errstate` that ignores",
                "do this outside the kernel",
            )
    run(context, node.body)


def _annotated(context: Context, node: ast.AnnAssign) -> None:
    """Python ignores local annotations, and so do kernels, unless one gives an array elements."""
    if isinstance(node.target, ast.Name) and (declared := _array_type(context, node.annotation)):
        context.frame.declared[node.target.id] = declared
    if node.value and not trace_reduction(context, node.target, node.value):
        assign(context, node.target, context.evaluate(node.value))


def _array_type(context: Context, note: ast.expr) -> ArrayOf | None:
    """Returns the meaning of an annotation that is an array of vectors or matrices."""
    try:
        if isinstance(note, ast.Constant) and isinstance(note.value, str):
            parsed = ast.parse(note.value.strip(), mode="eval").body
            note = ast.increment_lineno(parsed, note.lineno - 1)
        is_type = isinstance(note, ast.Name | ast.Attribute | ast.Subscript)
        meaning = context.evaluate(note) if is_type else None
    except (Unsupported, SyntaxError, TypeError) as error:
        if re.search(r"\bArray\[", text := ast.unparse(note)):
            cause = getattr(error, "message", error)
            raise mistyped(f"cannot read the annotation `{text}`: {cause}") from None
        return None
    return meaning if isinstance(meaning, ArrayOf) and meaning.element else None


def _augmented(context: Context, node: ast.AugAssign) -> None:
    code = expressions.OPERATORS[type(node.op)]
    if not masked.trace(context, node.target, node.value, code):
        updates.update(context, node.target, code, partial(context.evaluate, node.value))


def _expression(context: Context, node: ast.Expr) -> None:
    if isinstance(node.value, ast.Call):
        expressions.call(context, node.value)
    else:
        context.evaluate(node.value)


def _assertion(context: Context, node: ast.Assert) -> None:
    b, ok = context.b, expressions.condition(context, node.test)
    if ok is TRUE:
        return

    def fail(ok: Any = FALSE) -> None:
        message = context.evaluate(node.msg) if node.msg else f"assert {ast.unparse(node.test)}"
        shown = formatting.show(context, message)
        numbers.check(b, ok, AssertionError, shown.template, *shown.values)

    if node.msg is None or isinstance(node.msg, ast.Constant):
        fail(ok)
    else:  # The message is evaluated only if the assertion fails.
        branch(context, ok, lambda: None, fail)


def _raise(context: Context, node: ast.Raise) -> None:
    hint = 'write `raise ValueError(f"...")`'
    if node.exc is None or node.cause:
        raise Unsupported("`raise` in a kernel needs an exception, and takes no `from`", hint)
    call = node.exc if isinstance(node.exc, ast.Call) else ast.Call(node.exc, [], [])
    error = context.evaluate(call.func)
    if not (isinstance(error, type) and issubclass(error, Exception)):
        raise mistyped(f"`{ast.unparse(call.func)}` is not a class of exceptions", hint)
    if len(call.args) > 1 or call.keywords or inspect.isfunction(error.__init__):
        raise Unsupported("an exception in a kernel is made from one message alone", hint)
    shown = formatting.show(context, context.evaluate(call.args[0]) if call.args else "")
    numbers.check(context.b, FALSE, error, shown.template, *shown.values)
    context.write(context.frame.running, False)


def _import(context: Context, node: ast.Import | ast.ImportFrom) -> None:
    """Imports while compiling, so the name is a constant."""
    namespace = context.frame.func.py_func.__globals__
    for alias in node.names:
        try:
            if isinstance(node, ast.ImportFrom):
                module = __import__(node.module or "", namespace, None, [alias.name], node.level)
                value = context.captures.attribute(module, alias.name)
                if value is MISSING:
                    raise ImportError(f"cannot import `{alias.name}` from `{module.__name__}`")
            else:
                value = (importlib.import_module if alias.asname else __import__)(alias.name)
        except ImportError as error:
            raise Unsupported(str(error), error=type(error)) from None
        name = imported_name(alias)
        _assign_variable(context, name, context.captures.constant(value, name))


def _loop(context: Context, node: ast.For | ast.While) -> None:
    frame, outer = context.frame, context.frame.no_break
    no_break = frame.no_break = Cell(True) if node.orelse else None
    _loop_without_else(context, node)
    frame.no_break = outer

    def otherwise(flag: Cell) -> None:
        test = numbers.truth(context.b, flag.value)
        branch(context, test, partial(run, context, node.orelse), lambda: None)

    if no_break:
        unless_jumped(context, partial(otherwise, no_break))


def _loop_without_else(context: Context, node: ast.For | ast.While) -> None:
    if isinstance(node, ast.While):
        test = partial(expressions.condition, context, node.test)
        trace = partial(loops.trace_while, context, node, test)
        if node in context.lessons.unrolled:
            return trace()
        return list_loops.trace_changing(context, node, None, trace)
    sequence = comprehensions.sequence_of(context, node)
    if iterate := methods.special(context, sequence, "__iter__"):
        sequence = context.call(iterate, (), {})
    if isinstance(sequence, Generator):
        trace = partial(yields.trace_loop, context, node, sequence)
        return list_loops.trace_changing(context, node, None, trace)
    if not isinstance(sequence, Parallel):
        return loops.trace_for(context, node, items_of(context, sequence))
    if LOOP_BODY in facts(node).reads:
        raise Unsupported("a parallel loop cannot `yield`", "loop over a `range`")
    if node.orelse:
        raise Unsupported("a parallel loop cannot have an `else`", "put that code after the loop")
    exits = [x for x in jumps(node.body) if isinstance(x, ast.Break)] + facts(node).returns
    if exits and sequence.is_optional:
        return loops.trace_for(context, node, *sequence.axes)
    if exits:
        context.move_to(exits[0].lineno)
        raise Unsupported(
            f"`{type(exits[0]).__name__.lower()}` cannot leave a parallel loop, "
            "whose iterations have no order",
            "loop over a `range`; `continue` is allowed, but ends only one iteration",
        )
    trace_parallel(context, node, sequence)


def _match(context: Context, node: ast.Match) -> None:
    """Refuses the statements that `matching.py` has not rewritten."""
    raise Unsupported(
        "`match` in a kernel compares with values, and cannot take its subject apart",
        "use `if` and `elif`",
    )


def _jump(context: Context, node: ast.Break | ast.Continue | ast.Return) -> None:
    frame = context.frame
    if isinstance(node, ast.Return):
        context.write(frame.result, _result(context, node.value) if node.value else None)
        context.write(frame.returned, True)
    if frame.no_break and isinstance(node, ast.Break):
        context.write(frame.no_break, False)
    if frame.loop and not isinstance(node, ast.Continue):
        context.write(frame.loop.continues, False)
    context.write(frame.running, False)


def _result(context: Context, node: ast.expr) -> Any:
    """Evaluates a returned value. All of it is read now, so that an error names this line."""
    value = expressions.optional_value(context, node)
    context.frame.result.may_be_none |= isinstance(value, MaybeAssigned)
    list(leaves(value))
    return value


def _definition(context: Context, node: ast.FunctionDef) -> None:
    if node.decorator_list:
        raise Unsupported("a function inside a kernel takes no decorator", "define it outside")
    context.write(context.frame.variables[node.name], Closure.define(context, node))


_HANDLERS: dict[type, Callable[[Context, Any], None]] = {
    ast.Assign: _assignment,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Expr: _expression,
    ast.Assert: _assertion,
    ast.Raise: _raise,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.For: _loop,
    ast.While: _loop,
    ast.Break: _jump,
    ast.Continue: _jump,
    ast.Return: _jump,
    ast.FunctionDef: _definition,
    ast.Delete: _delete,
    ast.With: _with,
    ast.Match: _match,
    ast.Pass: lambda context, node: None,
}
