"""What a call means, for each kind of callable."""

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from undertow.frontend.arrays import vector_builtins
from undertow.frontend.definitions.annotations import ValueOf, is_struct
from undertow.frontend.definitions.builtin import meaning_of
from undertow.frontend.definitions.func import Func, Rules, Transformed
from undertow.frontend.functions import calls, derivatives, rules, separate
from undertow.frontend.syntax.builtins import MEANINGS
from undertow.frontend.syntax.subscripts import Method
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    describe,
)

_signature = functools.cache(inspect.signature)


def call(
    context: Context,
    sites: separate.CallSites,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    meaning = meaning_of(function)
    if isinstance(meaning, str):
        name = getattr(function, "__name__", meaning)
        calls.bind(_signature(MEANINGS[meaning]), name, (context, *args), kwargs)
        return MEANINGS[meaning](context, *args, **kwargs)
    function = meaning or function
    if isinstance(function, Func):
        values = calls.bind_func(context, function, args, kwargs)
        custom = context.captures.entry(vars(function), "rules")
        if custom != Rules() or (function.outline and context.frames):
            return rules.call(context, function, custom, values)
        return separate.call(context, sites, function, values)
    if isinstance(function, calls.Closure):
        bound = calls.bind(function.signature, "this function", args, kwargs)
        bound.apply_defaults()
        return calls.inline(context, function, bound.arguments)
    if isinstance(function, Method):
        return context.call(function.function, (function.owner, *args), kwargs)
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Func):
        owner = context.captures.constant(function.__self__, "self")
        return context.call(function.__func__, (owner, *args), kwargs)
    if isinstance(function, functools.partial):
        inner, *first = context.captures.constant((function.func, *function.args), "partial")
        named = {k: context.captures.constant(v, k) for k, v in function.keywords.items()}
        return context.call(inner, (*first, *args), named | kwargs)
    if isinstance(function, Transformed):
        return derivatives.call_transformed(context, function, args, kwargs)
    if isinstance(function, derivatives.Pullback) and len(args) == 1 and not kwargs:
        return function.apply(context, args[0])
    if isinstance(function, ValueOf) and not kwargs:
        return vector_builtins.make_value(context, function.shape, *args)
    if is_struct(function):
        return calls.construct(context, function, args, kwargs)
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_make"):
        return calls.named_tuple(context, function, args, kwargs)
    if isinstance(getattr(function, "__self__", None), str) and not (args or kwargs):
        if function.__name__ in ("lower", "upper"):
            return function()
    raise _not_callable(function)


def _not_callable(function: Any) -> Unsupported:
    name = getattr(function, "__name__", None)
    if name is None or not callable(function):
        return mistyped(f"{describe(function)} cannot be called like this in a kernel")
    if hasattr(function, "py_func") or isinstance(function, types.FunctionType | types.MethodType):
        return Unsupported(
            f"`{name}` is not a func, so a kernel cannot call it", "mark it `@ut.func`"
        )
    return Unsupported(
        f"`{name}` is not part of the kernel language",
        "write it as a `@ut.func`, or call it on the host and pass the result",
    )
