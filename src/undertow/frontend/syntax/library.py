"""Sends calls of NumPy's functions to their definitions in `language/numpy`.

Some of those functions are builtins too. A builtin keeps vectors and matrices in registers, so it
is used where its operands are small and no option needs the full definition.
"""

import functools
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, whole_arrays
from undertow.frontend.control.branches import branch
from undertow.frontend.definitions.routine import CompileTime
from undertow.frontend.functions import calls
from undertow.frontend.hooks import hooks
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    Scalar,
    Tensor,
    View,
    known,
    leaves,
    map_leaves,
    mutables,
)

Keywords = dict[str, Any]

_REDUCTIONS = ("sum", "mean", "amin", "amax")
# This maps the name of a builtin to the function that generalises it.
_GENERAL_FORMS: dict[str, Any] = {
    **{name: getattr(np, name) for name in (*_REDUCTIONS, "any", "all", "round", "eye")},
    **{name: getattr(np, name) for name in ("matmul", "dot", "outer", "trace", "cross")},
    "clamp": np.clip,
    "norm": np.linalg.norm,
    "normalize": None,  # NumPy has no such function.
    "where": np.where,
}
_MAY_BE_CUT = (*_REDUCTIONS, "matmul", "dot", "outer", "norm", "any", "all", "trace")
_MOST_UNROLLED_PRODUCTS = 512  # A product of matrices that needs more becomes loops.
_MOST_EYE_ROWS = {"eye": 32, "numpy_eye": 12}  # `ut.eye` is weak, which an array cannot be.

_signature = functools.cache(inspect.signature)


def call_builtin(
    context: Context,
    function: Any,
    meaning: str,
    builtin: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Keywords,
) -> Any:
    """Traces a call of `function`, by `builtin` if that suits the arguments."""
    name = meaning.removeprefix("numpy_")
    if isinstance(function, np.ufunc) and name != "matmul":
        if kwargs or len(args) > function.nin:
            return call(context, function, args, kwargs)
    elif name in _GENERAL_FORMS:
        general = _GENERAL_FORMS[name]
        if name in _REDUCTIONS and len(args) == 1 and not kwargs and _may_be_cut_short(args[0]):
            whole = partial(builtin, access.assume_uncut(context.b, args[0]))
            cut = partial(call, context, general, args, kwargs)
            return branch(context, access.is_uncut(context.b, args[0]), whole, cut)
        if not _suits_builtin(meaning, args, kwargs):
            general = function if has_definition(function) else general
            return call(context, general, args, kwargs, function)
        if name in _MAY_BE_CUT and whole_arrays.may_be_cut(context, args, anywhere=False):
            return _call_on_cut_slices(context, partial(builtin, **kwargs), general, args, kwargs)
    return builtin(*args, **kwargs)


def _call_on_cut_slices(
    context: Context,
    builtin: Callable[..., Any],
    general: Any,
    args: Sequence[Any],
    kwargs: Keywords,
) -> Any:
    """Calls the general form, and lets its result serve as the builtin's would if none is cut."""
    b = context.b
    with b.block():  # This code is dropped.
        like = builtin(*(access.assume_uncut(b, x) if _may_be_cut_short(x) else x for x in args))
    cut = [access.assume_cut(b, x) if _may_be_cut_short(x) else x for x in args]
    result = context.call(general, cut, kwargs)
    is_array = isinstance(result, View) and isinstance(like, Tensor)
    return whole_arrays.as_short_slice(b, result, like.shape) if is_array else result


def _may_be_cut_short(value: Any) -> bool:
    return isinstance(value, View) and value.may_be_cut_short


def _suits_builtin(meaning: str, args: Sequence[Any], kwargs: Keywords) -> bool:
    name = meaning.removeprefix("numpy_")
    is_long = any(map(whole_arrays.is_long, leaves(tuple(args))))
    if name in _REDUCTIONS:
        axes = (*args[1:], *kwargs.values())
        is_plain = kwargs.keys() <= {"axis"} and len(axes) <= 1
        return is_plain and not is_long and not any(isinstance(x, tuple) for x in axes)
    if name == "eye":
        has_one_size = kwargs.keys() <= {"dtype"} and not list(leaves(tuple(args[1:])))
        return bool(args) and has_one_size and 0 < (known(args[0]) or 0) <= _MOST_EYE_ROWS[meaning]
    if kwargs or any(x is None for x in args):
        return False
    if name in ("matmul", "dot"):
        return len(args) == 2 and _is_small_product(*args)
    if name == "cross":
        return all(len(_shape(x)) <= 1 for x in args)
    if name == "outer":
        return len(args) == 2 and not is_long
    if name in ("clamp", "where"):
        return len(args) == 3
    return len(args) == 1 and (name in ("norm", "normalize", "round") or not is_long)


def _shape(value: Any) -> tuple[int | None, ...]:
    if isinstance(value, View):
        return value.small_shape or value.extents
    return value.shape if isinstance(value, Tensor) else ()


def _is_small_product(x: Any, y: Any) -> bool:
    """A vector of run-time size counts as small if the other operand fixes its length."""
    shapes = _shape(x), _shape(y)
    if any(len(shape) > 2 for shape in shapes):
        return False
    for value, other in ((x, y), (y, x)):
        if whole_arrays.is_long(value) and not (isinstance(other, Tensor) and value.rank == 1):
            return False
    sizes = (*shapes[0], *shapes[1][1:])
    return math.prod(n or 1 for n in sizes) <= _MOST_UNROLLED_PRODUCTS


def has_definition(function: Any) -> bool:
    return hooks.find_definition(function) is not None


def call(
    context: Context, function: Any, args: Sequence[Any], kwargs: Keywords, written: Any = None
) -> Any:
    """Traces the definition of `function`, which the user may have reached by `written`."""
    definition, first = hooks.find_definition(function)
    name, signature = calls.written_name(context, written or function), _signature(definition)
    for keyword in kwargs.keys() - signature.parameters.keys():
        raise mistyped(f"`{name}` does not take `{keyword}` in a kernel", "leave it out")
    calls.bind(signature, name, (*first, *args), kwargs)
    result = context.call(definition, (*first, *args), kwargs)
    return _in_registers(context, result) if _are_in_registers(args) else result


def call_by_name(context: Context, definition: Any, arguments: Sequence[tuple[str, Any]]) -> Any:
    """Traces a definition on the value of each parameter, whatever its kind."""
    bound = inspect.BoundArguments(_signature(definition), OrderedDict(arguments))
    return context.call(definition, bound.args, bound.kwargs)


def _are_in_registers(args: Sequence[Any]) -> bool:
    """Returns whether the arguments hold a vector or matrix, and no array."""
    has_array = any(isinstance(x, View) for x in leaves(tuple(args)))
    return not has_array and any(mutables(tuple(args)))


def _in_registers(context: Context, result: Any) -> Any:
    """Loads a result that is small, so that a function of vectors gives a vector."""
    if isinstance(result, View) and result.small_shape and not result.memory.partners:
        return access.load(context.b, result)
    return result


def run_now(context: Context, helper: CompileTime, args: Sequence[Any]) -> Any:
    """Runs a helper on constants, and gives an error that it raises the line being traced."""

    def constant(name: str, x: Scalar | View) -> Any:
        if known(x) is None:
            hint = "write it out, or compute it only from the kernel's integers and shapes"
            raise mistyped(f"`{name}` must be known when compiling", hint, (x,))
        return known(x)

    names = _signature(helper.function).parameters
    values = [map_leaves(x, partial(constant, name)) for name, x in zip(names, args, strict=True)]
    try:
        return context.captures.constant(helper.function(*values), "a constant")
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error), error=type(error)) from None
