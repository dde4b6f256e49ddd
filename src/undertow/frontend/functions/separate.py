"""Traces once, as a separate callee, a kernel or func with loops that is called at many places.

A call is inlined until its function has been met at more than `MOST_INLINED` places. The trace then
starts again, and makes every call of that function a `call`. One that would not mean exactly what
inlining does, such as one that changes a vector in place, is still inlined.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from undertow.errors import CompileError, Location
from undertow.frontend.arrays import access
from undertow.frontend.definitions.annotations import ConstOf
from undertow.frontend.definitions.func import Func
from undertow.frontend.functions import calls, flattening
from undertow.frontend.unsupported import TraceAgain, Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Memory,
    Number,
    Scalar,
    View,
    freeze,
    leaves,
    map_leaves,
    mutables,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import (
    MOST_INLINED,
    Callee,
    Chosen,
    Const,
    Function,
    Op,
    Value,
    is_separate_call,
)
from undertow.ir.operations import LOOPS
from undertow.ir.scalar import SCALAR
from undertow.ir.types import I64

Arguments = dict[str, Any]
Leaf = tuple[str, int]  # a parameter's name, and the position of a number or array in its value

# These cannot make a small integer overflow.
_BOUNDED = frozenset({"add", "sub", "sub_saturated", "neg", "min", "max"})


class _Repeated(NamedTuple):
    varying: frozenset[Leaf]  # These constants differ between calls, so the callee is given them.
    is_parallel: bool


class _Traced(NamedTuple):
    callee: Callee
    result: Any


@dataclass
class CallSites:
    """What the traces of one kernel have learned about its calls."""

    repeated: dict[Func, _Repeated] = field(default_factory=dict)
    # The rest holds for the present trace only.
    inlined: dict[Func, dict[Hashable, dict[Leaf, str]]] = field(default_factory=dict)
    traced: dict[Hashable, _Traced | None] = field(default_factory=dict)
    builders: dict[Builder, Func | None] = field(default_factory=dict)  # the kernel's and callees'


def call(context: Context, sites: CallSites, func: Func, values: Arguments) -> Any:
    """Calls a func that has no custom rule, and returns its result."""
    b = context.b
    if context.in_parallel or b not in sites.builders or not context.frames:
        return calls.inline(context, func, values)
    if repeated := sites.repeated.get(func):
        # A serial loop that is inlined in another may let the outer one use SIMD lanes.
        if (repeated.is_parallel or not b.is_in_loop) and func not in sites.builders.values():
            for varying in dict.fromkeys((repeated.varying, frozenset[Leaf]())):
                if found := _find_callee(context, sites, func, values, varying):
                    return _emit_call(context, *found)
        return calls.inline(context, func, values)
    block, constants = b.open_block, dict(_constants(func, values))
    start = len(block.ops)
    result = calls.inline(context, func, values)
    _count(context, sites, func, constants, block.ops[start:])
    return result


def _constants(func: Func, values: Arguments) -> Iterator[tuple[Leaf, str]]:
    """Yields the Python numbers among the arguments that a callee could be given instead."""
    for name, value in values.items():
        if not isinstance(func.annotations.get(name), ConstOf):
            items = value if isinstance(value, tuple) else (value,)
            yield from (((name, k), repr(x)) for k, x in enumerate(items) if _can_be_passed(x))


def _can_be_passed(x: Any) -> bool:
    """A larger integer might overflow at run time, where a Python constant never does."""
    return type(x) is float or (type(x) is int and abs(x) < 2**31)


def _count(
    context: Context, sites: CallSites, func: Func, constants: dict[Leaf, str], ops: list[Op]
) -> None:
    """Records that `ops` were inlined for a call, and starts again if that was one too many."""
    loops = [x for op in ops for x in op.walk() if x.code in LOOPS or is_separate_call(x)]
    is_parallel = any(op.code in ("parallel", "call") for op in loops)
    is_long = not all(op.code == "for" and isinstance(op.args[0], Const) for op in loops)
    is_ours = (func.py_func.__module__ or "").startswith("undertow.")
    if is_ours or not (is_parallel or (is_long and not context.b.is_in_loop)):
        return
    places = sites.inlined.setdefault(func, {})
    places[context.b, context.path] = constants
    if len(places) > MOST_INLINED:
        seen = [item for each in places.values() for item in each.items()]
        varying = frozenset(leaf for leaf, value in seen if seen.count((leaf, value)) < len(places))
        sites.repeated[func] = _Repeated(varying, is_parallel)
        raise TraceAgain


def _find_callee(
    context: Context, sites: CallSites, func: Func, values: Arguments, varying: frozenset[Leaf]
) -> tuple[_Traced, list[Value]] | None:
    """Returns a callee and its operands, or None if the call must be inlined."""
    try:
        passed = {name: _pass(context.b, name, value, varying) for name, value in values.items()}
        arguments = tuple(passed.values())
        # A vector that was read from an array may be a view, which would see the callee's writes.
        if any(isinstance(root, Memory) for part in mutables(arguments) for root in part.roots):
            return None
        arrays = [x.array for x in leaves(arguments) if isinstance(x, View)]
        if any(isinstance(array, Chosen) for array in arrays):  # It may be one of the others.
            return None
        key = (
            func,
            context.checked,
            flattening.structure(arguments),
            tuple(map(arrays.index, arrays)),
        )
        if key not in sites.traced:
            sites.traced[key] = None
            sites.traced[key] = _trace(context, sites, func, passed)
    except (Unsupported, CompileError):  # Inlining will raise it again, if it is a real fault.
        return None
    traced = sites.traced[key]
    return traced and (traced, _operands(arguments))


def _pass(b: Builder, name: str, value: Any, varying: frozenset[Leaf]) -> Any:
    def run_time(position: int, x: Any) -> Any:
        is_passed = (name, position) in varying and _can_be_passed(x)
        return Number(numbers.value_of(b, x), weak=True) if is_passed else x

    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)([run_time(*pair) for pair in enumerate(value)])
    return run_time(0, value)


def _operands(arguments: Any) -> list[Value]:
    """An array is passed once, however many of the arguments are views of it."""
    found: list[Value] = []
    for value in (v for leaf in leaves(arguments) for v in flattening.passed(leaf)):
        if not (value.is_array and value in found):
            found.append(value)
    return found


def _trace(caller: Context, sites: CallSites, func: Func, arguments: Arguments) -> _Traced | None:
    code = func.py_func.__code__
    b = Builder((), Location(code.co_filename, code.co_firstlineno))
    context = caller.spawn(b, None, caller.checked)
    arrays: dict[Value, Value] = {}
    constants: list[Value] = []

    def add(like: Value, name: str) -> Value:
        b.root.params += (Value(like.type, name),)
        return b.root.params[-1]

    def parameter(name: str, leaf: Scalar | View) -> Any:
        if isinstance(leaf, View):
            if leaf.array not in arrays:
                arrays[leaf.array] = add(leaf.array, name)
            view = context.view(arrays[leaf.array], name, leaf.element)
            return replace(view, prefix=tuple(add(k, "row") for k in leaf.prefix))
        if not isinstance(leaf, Number):
            return leaf
        param = add(leaf.value, name)
        if isinstance(leaf.value, Const):
            constants.append(param)
        return Number(param, leaf.weak)

    values = {name: map_leaves(x, partial(parameter, name)) for name, x in arguments.items()}
    freeze(tuple(values.values()), "is passed by value")
    sites.builders[b] = func
    try:
        result = calls.inline(context, func, values)
    finally:
        del sites.builders[b]
    if not _is_numbers(result):
        return None
    b.root.yields = tuple(x.value for x in leaves(result) if isinstance(x, Number))
    if _must_stay_constant(b, constants):
        return None
    name = func.__name__ if func.__name__.isidentifier() else "kernel"
    return _Traced(Callee(Function(name, b.root), separate=True), result)


def _is_numbers(result: Any) -> bool:
    """Any other result has an identity, which a separate callee could not give it."""
    if isinstance(result, tuple):
        return all(map(_is_numbers, result))
    return result is None or isinstance(result, Scalar)


def _must_stay_constant(b: Builder, params: list[Value]) -> bool:
    """Whether what is computed from `params` alone would mean something else at run time.

    Constants choose a branch and its types, never overflow, may be a negative exponent, and may
    index a tuple in the caller.
    """
    known = set(params)
    for op in b.root.walk():
        is_constant = all(v in known or isinstance(v, Const) for v in op.args)
        if op.code in SCALAR and is_constant and not known.isdisjoint(op.args):
            if not (op.result.dtype.is_inexact or (op.result.dtype is I64 and op.code in _BOUNDED)):
                return True
            known.add(op.result)
    return not known.isdisjoint(b.root.yields)


def _emit_call(context: Context, traced: _Traced, operands: list[Value]) -> Any:
    results = iter(context.b.call(traced.callee, operands))
    for array in context.b.last.writes:
        access.note_write(context, context.view(array, array.name))
    return map_leaves(
        traced.result, lambda x: number(next(results), x.weak) if isinstance(x, Number) else x
    )
