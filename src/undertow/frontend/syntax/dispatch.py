"""What a call means, for each kind of callable."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.frontend.arrays import vector_builtins
from undertow.frontend.control import sequences
from undertow.frontend.definitions.annotations import ValueOf
from undertow.frontend.definitions.builtin import meaning_of
from undertow.frontend.definitions.func import Func, Helper, Rules, Transformed, without_numba
from undertow.frontend.definitions.routine import CompileTime, Routine
from undertow.frontend.definitions.source import facts
from undertow.frontend.functions import calls, derivatives, routines, rules, separate
from undertow.frontend.syntax import formatting, library, methods, standard_library
from undertow.frontend.syntax.builtins import MEANINGS
from undertow.frontend.syntax.methods import Method
from undertow.frontend.unsupported import Unsupported, dict_refusal, mistyped
from undertow.frontend.values.context import LANGUAGE_SOURCES, Context
from undertow.frontend.values.traced import Callback, LocalList, describe, leaves

_signature = functools.cache(inspect.signature)
# The source of these packages is not in the kernel language, so a refusal names the call instead.
_NEVER_READ = {"numpy", "scipy", "numba", "jax", "torch", "undertow", *sys.stdlib_module_names}
_STRING_METHODS = ("lower", "upper", "strip", "startswith", "endswith")
_OWN_SOURCES = (*LANGUAGE_SOURCES, "undertow.library")  # These packages are, though.
_BY_HAND = "write it as a function of your own, or call it on the host and pass the result"
_INSTEAD = {
    name: hint
    for names, hint in {
        "warn": "use `print` or `raise`, or return a flag and warn on the host",
        "time perf_counter": "time the call of the kernel instead",
        "nditer": "loop over `np.ndindex(a.shape)`",
        "eig eigvals": "a symmetric matrix has `np.linalg.eigh` and `eigvalsh`",
        "lu_factor lu_solve": "use `np.linalg.solve`, or `cho_factor` and `cho_solve`",
        "StencilFunc": "write the stencil with slices, or as a loop",
        "next iter": "write a `for` loop with a `break`",
    }.items()
    for name in names.split()
}


def call(
    context: Context,
    sites: separate.CallSites,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    meaning = meaning_of(function)
    if isinstance(meaning, str):
        if (result := methods.call_builtin(context, meaning, args)) is not NotImplemented:
            return result
        builtin = functools.partial(_call_builtin, context, function, meaning)
        return library.call_builtin(context, function, meaning, builtin, args, kwargs)
    if isinstance(function, CompileTime):
        return library.run_now(context, function, args)
    if isinstance(function, Routine):
        return routines.call(context, function, args, kwargs)
    if on_numbers := _vectorised(function):
        return context.call(standard_library.on_each, (on_numbers, *args), kwargs)
    function = without_numba(meaning or function)
    if isinstance(function, functools._lru_cache_wrapper):
        function = function.__wrapped__
    if _is_helper(function):
        function = _as_func(function, function.__code__)
    if isinstance(function, Func):
        values = calls.bind_func(context, function, args, kwargs)
        if function.is_generator:
            return sequences.Generator(function, values, context.b.loop_depth)
        custom = context.captures.entry(vars(function), "rules")
        if custom != Rules() or (function.outline and context.frames):
            return rules.call(context, function, custom, values)
        return separate.call(context, sites, function, values)
    if isinstance(function, calls.Closure):
        bound = calls.bind(function.signature, "this function", args, kwargs)
        bound.apply_defaults()
        if facts(function.node).yields:
            return sequences.Generator(function, bound.arguments, context.b.loop_depth)
        return calls.inline(context, function, bound.arguments)
    if isinstance(function, Callback):
        return function.function(*args)
    if method := methods.special(context, function, "__call__"):
        return context.call(method, args, kwargs)
    if isinstance(function, Method):
        return context.call(function.function, (function.owner, *args), kwargs)
    if isinstance(function, types.MethodType) and (
        isinstance(function.__func__, Func) or _is_helper(function.__func__)
    ):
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
    if isinstance(function, type) and (
        dataclasses.is_dataclass(function) or _is_helper(function.__init__)  # type: ignore[misc]
    ):
        return calls.construct(context, function, args, kwargs)
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_make"):
        return calls.named_tuple(context, function, args, kwargs)
    if isinstance(getattr(function, "__self__", None), str):
        if function.__name__ == "format":
            return formatting.format_method(context, function.__self__, args, kwargs)
        if not (kwargs or any(leaves(tuple(args)))) and function.__name__ in _STRING_METHODS:
            return function(*args)
    if _is_helper(inspect.getattr_static(type(function), "__call__", None)) and not isinstance(
        function, type
    ):
        return context.call(function.__call__, args, kwargs)
    if (
        _package_of(function) == "numba"
        and (result := _call_numba(context, function, args)) is not None
    ):
        return result
    if library.has_definition(function):
        return library.call(context, function, args, kwargs)
    raise _not_callable(context, function)


def _call_builtin(
    context: Context, function: Any, meaning: str, /, *args: Any, **kwargs: Any
) -> Any:
    name = getattr(function, "__name__", meaning)
    calls.bind(_signature(MEANINGS[meaning]), name, (context, *args), kwargs)
    return MEANINGS[meaning](context, *args, **kwargs)


def _vectorised(function: Any) -> Any:
    """Returns the function of numbers behind one from `np.vectorize` or `numba.vectorize`."""
    if isinstance(function, np.vectorize):
        return (
            None if function.signature or function.excluded or function.otypes else function.pyfunc
        )
    return function.__wrapped__ if type(function).__name__ == "DUFunc" else None


def _call_numba(context: Context, function: Any, args: Sequence[Any]) -> Any:
    """Traces a call of one of Numba's own functions, or returns None."""
    match getattr(function, "__name__", ""), args:
        case "prange", _:
            return sequences.Parallel([context.call(range, args, {})], is_optional=True)
        case "literal_unroll", [items]:
            return items
        case ("List", []) | ("empty_list", [_]):
            return LocalList()
        case "get_num_threads", []:
            return int(function())
    return None


def _package_of(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _is_helper(function: Any) -> bool:
    """Returns whether a function is plain Python whose source a kernel should read."""
    if not isinstance(function, types.FunctionType):
        return False
    module = str(function.__module__)
    return module.startswith(_OWN_SOURCES) or _package_of(function) not in _NEVER_READ


@functools.lru_cache(maxsize=4096)
def _as_func(function: types.FunctionType, code: types.CodeType) -> Func:
    """Wraps a helper once. `code` is part of the key, since reloading may replace it."""
    return Helper(function)


def _not_callable(context: Context, function: Any) -> Unsupported:
    if function is dict:
        return dict_refusal()
    if not callable(function):
        return mistyped(f"{describe(function)} cannot be called like this in a kernel")
    name = calls.written_name(context, function)
    if "random" in str(getattr(function, "__module__", "")) or "random." in name:
        hint = "use `ut.random`, or draw the numbers on the host and pass them"
    else:
        hint = _INSTEAD.get(getattr(function, "__name__", type(function).__name__), _BY_HAND)
    return Unsupported(f"`{name}` is not part of the kernel language", hint)
