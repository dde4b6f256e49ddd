"""Funcs that stay calls in the IR: those with custom rules, and outlined ones."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from undertow.errors import Location
from undertow.frontend.definitions.func import Func, Rules
from undertow.frontend.functions import calls
from undertow.frontend.functions.flattening import (
    by_value,
    is_inexact,
    matched,
    passed,
    refuse_writes,
    result_values,
    structure,
    with_values,
)
from undertow.frontend.hooks import hooks
from undertow.frontend.unsupported import located_errors, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Kind,
    Number,
    Scalar,
    Unusable,
    View,
    describe,
    freeze,
    kind_of,
    leaves,
    map_leaves,
)
from undertow.ir.builder import Builder
from undertow.ir.nodes import Callee, Function, Value, const
from undertow.ir.types import F64

_READ_ONLY = "is an argument of a function with a custom rule, which may not write its arguments"


def call(context: Context, func: Func, rules: Rules, values: dict[str, Any]) -> Any:
    b = context.b
    arguments = by_value(b, tuple(values.values()))
    # A float is always passed, since it has a tangent. A weak one takes the precision of the rest.
    kinds = [kind_of(x) for x in leaves(arguments) if isinstance(x, Scalar) and is_inexact(x)]
    common = numbers.promote([Kind(F64, True), *(Kind(each.part, weak) for each, weak in kinds)])

    def fix(x: Any) -> Any:
        if isinstance(x, Scalar) and is_inexact(x) and kind_of(x).weak:
            dtype = numbers.promote((common, kind_of(x))).dtype
            return Number(numbers.convert(b, x, dtype), common.weak)
        return x

    arguments = map_leaves(arguments, fix)
    key = (func, context.checked, structure(arguments))
    if key not in context.callees:
        context.callees[key] = _Outlined(context, func, rules, arguments)
    outlined: _Outlined = context.callees[key]
    inputs = [v for x in leaves(arguments) for v in passed(x)]
    return with_values(outlined.result, iter(b.call(outlined.callee, inputs)))


def _on_demand(trace: Callable[[], Function]) -> Callable[[], Function]:
    """A rule is traced after its kernel has been split, and may alone use complex numbers."""
    return functools.cache(lambda: hooks.split_complex(trace()))


class _Outlined:
    """A func traced by itself for one structure of arguments, with its rules traced on demand."""

    def __init__(self, caller: Context, func: Func, rules: Rules, arguments: Any) -> None:
        self.caller, self.func, self.rules, self.template = caller, func, rules, arguments
        self.site, self.checked = caller.b.loc, caller.checked
        context, values = self._open(func.py_func)
        # The caller's frames are kept, so that recursion is noticed.
        context.frames, context.b.loc = list(caller.frames), self.site
        with located_errors(context.b):
            result = calls.inline(context, func, values)
            self.result, yields = result_values(context.b, result, func.__name__)
            self.callee = Callee(
                self._close(context, func.__name__, yields),
                _on_demand(self._trace_jvp) if rules.jvp else None,
                _on_demand(self._trace_vjp) if rules.vjp else None,
                func.outline,
            )

    def _open(self, function: Any) -> tuple[Context, dict[str, Any]]:
        """Returns a context whose IR function has the parameters of the call, and their values."""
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
    """Returns a tangent or cotangent for each value: a new parameter, or zero for an integer."""

    def shadow(leaf: Scalar | View) -> Any:
        if not is_inexact(leaf):
            return None if isinstance(leaf, View) else 0.0
        if isinstance(leaf, View):
            name = f"{leaf.name}_tan"
            view = context.view(_add_parameter(context, leaf.array, name), name, leaf.element)
            return replace(view, prefix=leaf.prefix)
        return _scalar_parameter(context, "d", leaf)

    return [
        map_leaves(value, shadow) if any(True for _ in leaves(value)) else None for value in values
    ]
