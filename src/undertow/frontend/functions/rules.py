"""Funcs that stay calls in the IR: those with custom rules, and outlined ones."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from undertow.errors import Location
from undertow.frontend.arrays import tensors
from undertow.frontend.definitions.func import Func, Rules
from undertow.frontend.functions import calls
from undertow.frontend.unsupported import Unsupported, located_errors, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    Number,
    Scalar,
    Scoped,
    Struct,
    Tensor,
    Unusable,
    View,
    describe,
    freeze,
    kind_of,
    leaves,
    map_leaves,
    map_parts,
    number,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Callee, Function, Value, const
from undertow.ir.types import F64

_READ_ONLY = "is an argument of a function with a custom rule, which may not write its arguments"


def is_float(leaf: Scalar | View) -> bool:
    return (leaf.array.dtype if isinstance(leaf, View) else kind_of(leaf).dtype).is_float


def by_value(b: Builder, value: Any) -> Any:
    """`value` with its small arrays read, as numbers, vectors and matrices."""

    def read(x: Any) -> Any:
        return tensors.operand(b, x) if isinstance(x, View) and x.small_shape is not None else x

    return map_parts(value, read)


def result_values(b: Builder, result: Any, name: str) -> tuple[Any, list[Value]]:
    """What a function that is not inlined returns, and the IR values that it yields."""
    if isinstance(result, Unusable):
        raise result.error(f"the result of `{name}`")

    def plain(x: Any) -> None:
        if not (x is None or isinstance(x, Scalar | Tensor)):
            raise mistyped(
                f"`{name}` cannot return {describe(x)}",
                "return numbers, vectors, matrices, structs or tuples; write arrays in place",
            )

    result = by_value(b, result)
    map_parts(result, plain)
    return result, [numbers.value_of(b, x) for x in leaves(result)]  # type: ignore[arg-type]


def with_values(template: Any, values: Iterator[Value]) -> Any:
    """A copy of `template` that holds the next of `values` in place of each number."""
    return map_leaves(template, lambda x: number(next(values), kind_of(x).weak))


def matched(b: Builder, template: Any, value: Any, subject: str) -> list[Value]:
    """An IR value for each float in `template`, from `value`, which has its structure.

    None stands for zeros.
    """
    floats = [x for x in leaves(template) if isinstance(x, Scalar) and is_float(x)]
    if value is None:
        return [const(0, kind_of(x).dtype) for x in floats]
    if isinstance(template, View) and is_float(template):
        raise mistyped(f"{subject} must be None: in a kernel, an array cannot be given one")
    parts = None
    if isinstance(template, Struct) and isinstance(value, Struct) and value.kind is template.kind:
        parts = [(p.read(), q.read()) for p, q in zip(template.cells, value.cells, strict=True)]
    elif isinstance(template, tuple) and isinstance(value, tuple) and len(value) == len(template):
        parts = list(zip(template, value, strict=True))
    elif not floats and not isinstance(template, tuple | Struct):
        return []
    elif isinstance(template, Scalar | Tensor) and isinstance(value, Scalar | Tensor | View):
        value = tensors.operand(b, value, tensors.shape_of(template))
        items = tensors.items_of(value)
        dtype, weak = kind_of(items[0])
        numeric = dtype.is_float or (weak and dtype.is_integer)
        if numeric and tensors.shape_of(value) == tensors.shape_of(template):
            return [numbers.convert(b, x, kind_of(floats[0]).dtype) for x in items]
    if parts is None:
        raise mistyped(f"{subject} must be {describe(template)}, not {describe(value)}")
    return [v for p, q in parts for v in matched(b, p, q, subject)]


def refuse_writes(context: Context, function: Function, why: str) -> None:
    for op in function.body.walk():
        for array in (array for array in op.writes if array in function.params):
            context.b.loc = op.loc
            raise Unsupported(f"cannot write `{array.name}`: it {why}", "return the values")


def call(context: Context, func: Func, rules: Rules, values: dict[str, Any]) -> Any:
    b = context.b
    arguments = by_value(b, tuple(values.values()))
    # Floats are never baked in, since each has a tangent; weak ones take the precision of the rest.
    kinds = [kind_of(x) for x in leaves(arguments) if isinstance(x, Scalar) and is_float(x)]
    common = numbers.promote([Kind(F64, weak=True), *kinds])

    def fix(x: Any) -> Any:
        if isinstance(x, Scalar) and is_float(x) and kind_of(x).weak:
            return Number(numbers.convert(b, x, common.dtype), common.weak)
        return x

    arguments = map_leaves(arguments, fix)
    key = (func, context.checked, structure(arguments))
    if key not in context.callees:
        context.callees[key] = _Outlined(context, func, rules, arguments)
    outlined: _Outlined = context.callees[key]
    inputs = [v for x in leaves(arguments) for v in passed(x)]
    return with_values(outlined.result, iter(b.call(outlined.callee, inputs)))


def passed(leaf: Scalar | View) -> Sequence[Value]:
    if isinstance(leaf, View):
        return (leaf.array, *leaf.prefix)
    return (leaf.value,) if isinstance(leaf, Number) else ()


def structure(value: Any) -> Any:
    """Equal for arguments that give the same code."""
    if isinstance(value, tuple):
        return (tuple, *map(structure, value))
    if isinstance(value, Tensor):
        return value.shape, structure(value.items)
    if isinstance(value, Struct):
        return (value.kind, *(structure(cell.read()) for cell in value.cells))
    if isinstance(value, View):
        return value.array.type, value.element, len(value.prefix)
    if isinstance(value, Scoped):
        raise Unsupported(
            f"a func with a custom rule cannot be given {value.description} made here"
        )
    if isinstance(value, Number):
        return kind_of(value)
    return type(value), (value.hex() if isinstance(value, float) else value)  # -0.0 is not 0.0


class _Outlined:
    """A func traced by itself for one structure of arguments, with its rules traced on demand."""

    def __init__(self, caller: Context, func: Func, rules: Rules, arguments: Any) -> None:
        self.caller, self.func, self.rules, self.template = caller, func, rules, arguments
        self.site, self.checked = caller.b.loc, caller.checked
        context, values = self._open(func.py_func)
        context.frames, context.b.loc = list(caller.frames), self.site  # so that recursion is seen
        with located_errors(context.b):
            result = calls.inline(context, func, values)
            self.result, yields = result_values(context.b, result, func.__name__)
            self.callee = Callee(
                self._close(context, func.__name__, yields),
                functools.cache(self._trace_jvp) if rules.jvp else None,
                functools.cache(self._trace_vjp) if rules.vjp else None,
                func.outline,
            )

    def _open(self, function: Any) -> tuple[Context, dict[str, Any]]:
        """A context whose IR function has the parameters of the call, and their values."""
        code = getattr(getattr(function, "py_func", function), "__code__", None)
        loc = Location(code.co_filename, code.co_firstlineno, self.site) if code else self.site
        context = self.caller.spawn(Builder((), loc), self.site, self.checked)
        values = {
            name: map_leaves(argument, functools.partial(_parameter, context, name))
            for name, argument in zip(self.func.signature.parameters, self.template, strict=True)
        }
        return context, {name: freeze(value, _READ_ONLY) for name, value in values.items()}

    def _close(self, context: Context, name: str, yields: Sequence[Value]) -> Function:
        context.b.root.yields = tuple(yields)
        function = Function(name if name.isidentifier() else "function", context.b.root)
        refuse_writes(context, function, _READ_ONLY)
        return function

    def _positional(self, values: dict[str, Any]) -> list[Any]:
        parameters = self.func.signature.parameters
        spread = (
            value if parameters[name].kind is calls.Parameter.VAR_POSITIONAL else (value,)
            for name, value in values.items()
        )
        return [x for group in spread for x in group]

    def _apply(self, context: Context, func: Any, args: list[Any], layout: str) -> Any:
        if isinstance(func, Func):
            try:
                func.signature.bind(*args)
            except TypeError:
                raise mistyped(
                    f"this rule for `{self.func.__name__}` must take {len(args)} arguments: "
                    + layout
                ) from None
        result = context.call(func, args, {})
        if isinstance(result, Unusable):
            raise result.error("the result of this rule")
        return result

    def _trace_jvp(self) -> Function:
        context, values = self._open(self.rules.jvp)
        b, name, args = context.b, self.func.__name__, self._positional(values)
        with located_errors(b):
            layout = "those of the func, then a tangent for each"
            pair = self._apply(context, self.rules.jvp, args + _shadows(context, args), layout)
            if not (isinstance(pair, tuple) and len(pair) == 2):
                raise mistyped(
                    f"the jvp rule for `{name}` must return (value, tangent), not {describe(pair)}"
                )
            matched(b, self.result, pair[0], f"the value from the jvp rule for `{name}`")
            _, found = result_values(b, pair[0], name)
            wanted = self.callee.function.body.yields
            if len(found) != len(wanted):
                raise mistyped(f"the jvp rule for `{name}` must return {describe(self.result)}")
            results = [b.cast(v, w.dtype) for v, w in zip(found, wanted, strict=True)]
            subject = f"the tangent from the jvp rule for `{name}`"
            tangents = matched(b, self.result, pair[1], subject)
            return self._close(context, f"{name}_jvp", results + tangents)

    def _trace_vjp(self) -> Function:
        context, values = self._open(self.rules.vjp)
        b, name, args = context.b, self.func.__name__, self._positional(values)
        with located_errors(b):
            output = map_leaves(self.result, functools.partial(_scalar_parameter, context, "out"))
            extra = [output] * self.rules.vjp_takes_output + _shadows(context, [output])
            layout = f"those of the func, {'its value, ' * (len(extra) - 1)}then a cotangent"
            found = self._apply(context, self.rules.vjp, args + extra, layout)
            if len(args) == 1 and not isinstance(found, tuple):
                found = (found,)
            if not (isinstance(found, tuple) and len(found) == len(args)):
                raise mistyped(
                    f"the vjp rule for `{name}` must return a tuple of {len(args)}, one cotangent "
                    f"or None for each argument, not {describe(found)}"
                )
            cotangents = [
                v
                for k, (arg, value) in enumerate(zip(args, found, strict=True))
                for v in matched(b, arg, value, f"cotangent {k} from the vjp rule for `{name}`")
            ]
            return self._close(context, f"{name}_vjp", cotangents)


def _add_parameter(context: Context, like: Value, name: str) -> Value:
    param = Value(like.type, name)
    context.b.root.params += (param,)
    return param


def _scalar_parameter(context: Context, name: str, like: Scalar) -> Number:
    dtype, weak = kind_of(like)
    return Number(_add_parameter(context, const(0, dtype), name), weak)


def _parameter(context: Context, name: str, leaf: Scalar | View) -> Any:
    if isinstance(leaf, View):
        view = context.view(_add_parameter(context, leaf.array, name), name, leaf.element)
        return replace(view, prefix=tuple(_add_parameter(context, k, "i") for k in leaf.prefix))
    return _scalar_parameter(context, name, leaf) if isinstance(leaf, Number) else leaf


def _shadows(context: Context, values: list[Any]) -> list[Any]:
    """A tangent or cotangent for each value: new parameters for floats, zero for integers."""

    def shadow(leaf: Scalar | View) -> Any:
        if not is_float(leaf):
            return None if isinstance(leaf, View) else 0.0
        if isinstance(leaf, View):
            name = f"{leaf.name}_tan"
            view = context.view(_add_parameter(context, leaf.array, name), name, leaf.element)
            return replace(view, prefix=leaf.prefix)
        return _scalar_parameter(context, "d", leaf)

    return [
        map_leaves(value, shadow) if any(True for _ in leaves(value)) else None for value in values
    ]
