"""The methods that rearrange an array, vector or matrix: `reshape`, `transpose` and their kin."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, broadcasting, selections, tensors, views, whole_arrays
from undertow.frontend.definitions.builtin import as_dtype, define
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Scalar, Tensor, View, describe, kind_of, known
from undertow.frontend.values.windows import Axis, Window
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, TRUE, ZERO, Const, Value, const
from undertow.ir.types import F64


def transpose(context: Context, a: Any, *axes: Any) -> Any:
    a = a if isinstance(a, View) else tensors.operand(context.b, a)
    rank = a.rank if isinstance(a, View) else len(tensors.shape_of(a))
    given = [known(k) for k in _listed(axes)] if axes not in ((), (None,)) else range(rank)[::-1]
    order = [k % rank for k in given if isinstance(k, int) and -rank <= k < rank]
    if len(given) != rank or sorted(order) != list(range(rank)):
        raise mistyped(
            f"the axes of `transpose` must be constants that order those of {describe(a)}",
            unknowns=axes,
        )
    if isinstance(a, View):
        return views.transpose(context.b, a, order)
    return tensors.transpose(a, order) if isinstance(a, Tensor) else a


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the numbers that were passed either one by one or as a tuple."""
    if len(arguments) == 1 and isinstance(arguments[0], Tensor):
        return arguments[0].items
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments


def _is_by_columns(order: Any) -> bool:
    if order not in ("C", "F"):
        raise mistyped('`order` must be "C" or "F" in a kernel')
    return bool(order == "F")


def reshape(context: Context, a: Any, *shape: Any, order: Any = "C") -> Any:
    """Returns a view if NumPy's result is certain to be one, and otherwise a copy."""
    b, shape = context.b, _listed(shape)
    if _is_by_columns(order):
        return transpose(context, reshape(context, transpose(context, a), shape[::-1]))
    if not isinstance(a, View):
        return _reshape_tensor(tensors.operand(b, a), shape)
    if a.element:
        raise Unsupported(
            f"{a.label} is an array of vectors or matrices, which cannot be reshaped",
            "leave out its annotation",
        )
    if a.may_be_cut_short and all(known(n) is not None for n in shape):
        a = access.require_uncut(b, a)
    extents = _new_extents(b, access.dims(b, a), shape)
    window = _reshaped_window(b, a, extents)
    if window and not (window.is_flat and a.array in context.strided_arrays):
        return views.with_window(a, window)
    return reshape(context, _copy_in_doubt(context, a), shape)


def _copy_in_doubt(context: Context, view: View) -> View:
    """Returns a copy where NumPy might, for some sizes and strides, return a view."""
    copy = whole_arrays.copy(context, view)
    for other in view.memory.and_partners():
        copy.memory.may_stand_for(other)
    return copy


def _reshape_tensor(a: Scalar | Tensor, shape: tuple[Any, ...]) -> Scalar | Tensor:
    items, extents = tensors.items_of(a), [known(n) for n in shape]
    if not all(isinstance(n, int) for n in extents):
        raise mistyped(f"the new shape of {describe(a)} must be constant", unknowns=shape)
    if extents.count(-1) == 1 and 0 not in extents:
        extents[extents.index(-1)] = len(items) // -math.prod(extents)
    if math.prod(extents) != len(items) or min(extents, default=1) < 1:
        raise mistyped(f"cannot reshape {describe(a)} into shape {tuple(map(known, shape))}")
    sources = [a] if isinstance(a, Tensor) else []
    return Tensor(tuple(extents), items, sources) if extents else items[0]


def _product(b: Builder, factors: Sequence[Value], one: Value = ONE) -> Value:
    return functools.reduce(functools.partial(b, "mul"), factors, one)


def _new_extents(b: Builder, old: list[Value], shape: tuple[Any, ...]) -> list[Value]:
    """Returns `shape` with its -1 worked out, and checks that it keeps the size."""
    given = [numbers.as_index(b, tensors.scalar(b, n, "an extent"), "an extent") for n in shape]
    if given.count(const(-1)) > 1:
        raise mistyped("only one extent of a new shape can be -1")
    fixed = [n for n in given if n is not const(-1)]
    old_rest, new_rest = list(old), list[Value]()
    for n in fixed:  # Extents that both shapes have cancel.
        if n in old_rest:
            old_rest.remove(n)
        else:
            new_rest.append(n)
    missing = b("floordiv", _product(b, old_rest), b("max", _product(b, new_rest), 1))
    extents = [missing if n is const(-1) else n for n in given]
    # Sizes are multiplied in f64, so that they cannot wrap.
    sizes = [_product(b, [b.cast(n, F64) for n in each], const(1, F64)) for each in (old, extents)]
    tests = [b("eq", *sizes), *(b("le", 0, n) for n in fixed)]
    message = (
        f"cannot reshape an array of shape {access.shape_template(0, len(old))} "
        f"into shape {access.shape_template(len(old), len(given))}"
    )
    if [n for n in old if n is not ONE] != [n for n in extents if n is not ONE]:
        valid = functools.reduce(functools.partial(b, "and"), tests, TRUE)
        numbers.check(b, valid, ValueError, message, *old, *given)
    return [ZERO if isinstance(n, Const) and n.value < 0 else n for n in extents]


def _reshaped_window(b: Builder, view: View, extents: list[Value]) -> Window | None:
    """Returns a window of these extents on the same elements, if one is known to exist."""
    window = views.window_of(b, view)
    old = [k for k, axis in enumerate(window.axes) if axis.extent is not ONE]
    new = [k for k, n in enumerate(extents) if n is not ONE]
    kept: dict[int, int] = {}  # For a new axis, this is the old one that it repeats.
    for end in (0, -1):
        while old and new and window.axes[old[end]].extent is extents[new[end]]:
            kept[new.pop(end)] = old.pop(end)
    if len({window.axes[k].source for k in old}) > 1:
        window = flattened(b, view.array, window)
    merged = [window.axes[k] for k in old] or [Axis(ONE)]
    for outer, inner in itertools.pairwise(merged):
        if outer.source != inner.source or outer.step is not b("mul", inner.step, inner.extent):
            return None
    axes, step = [Axis(n) for n in extents], merged[-1].step
    for k in reversed(new):
        axes[k], step = Axis(extents[k], merged[-1].source, step), b("mul", step, extents[k])
    for k, same in kept.items():
        axes[k] = window.axes[same]
    return replace(window, axes=tuple(axes))


def flattened(b: Builder, array: Value, window: Window) -> Window:
    """Returns the same window, on the array seen as one axis."""
    if window.is_flat:
        return window
    extents = b.dims(array)
    strides = [_product(b, extents[:k:-1]) for k in range(len(extents))]
    offsets = map(functools.partial(b, "mul"), window.origin, strides)
    axes = tuple(
        x if x.source is None else replace(x, source=0, step=b("mul", x.step, strides[x.source]))
        for x in window.axes
    )
    origin = (functools.reduce(functools.partial(b, "add"), offsets),)
    return replace(window, origin=origin, axes=axes, is_flat=True)


def ravel(context: Context, a: Any, order: Any = "C") -> Any:
    """Returns a view if the elements are certain to be consecutive, and otherwise a copy."""
    flat = reshape(context, a, -1, order=order)
    if isinstance(flat, View) and flat.window and flat.memory is a.memory:
        (axis,), last = flat.window.axes, len(flat.window.origin) - 1
        is_consecutive = axis.step is ONE and axis.source == last and flat.part is None
        if axis.extent is not ONE and (not is_consecutive or a.array in context.strided_arrays):
            return _copy_in_doubt(context, flat)
    return flat


def flatten(context: Context, a: Any, order: Any = "C") -> Any:
    a = transpose(context, a) if _is_by_columns(order) else a
    if isinstance(a, View):
        return reshape(context, whole_arrays.copy(context, a), -1)
    items = tensors.items_of(tensors.operand(context.b, a))
    return Tensor((len(items),), items)


def _numpy_transpose(context: Context, a: Any, axes: Any = None) -> Any:
    return transpose(context, a, axes)


def _broadcast_to(context: Context, array: Any, shape: Any) -> View:
    b, view = context.b, whole_arrays.as_alias(context, array)
    extents = [numbers.as_index(b, n, "an extent") for n in _listed((shape,))]
    if len(extents) < len(view.extents):
        raise mistyped(f"cannot broadcast {describe(view)} to {len(extents)} axes")
    for n in extents:
        numbers.check(b, b("le", 0, n), ValueError, "an array cannot have the extent {}", n)
    view = broadcasting.broadcast_to(context, replace(view, element=0), extents)
    return views.with_window(view, replace(views.window_of(b, view), is_read_only=True))


def _asarray(context: Context, a: Any, dtype: Any = None, order: Any = None) -> Any:
    if order is not None and not _is_by_columns(order) and isinstance(a, View) and a.extents:
        return context.call(np.ascontiguousarray, (a, dtype), {})
    if order == "F":
        raise mistyped("the arrays of a kernel are C-ordered", "leave out `order`")
    if isinstance(a, View) and (dtype is None or as_dtype(dtype) is a.dtype):
        return a
    made = context.call(np.array, (a, dtype), {})
    if isinstance(a, Tensor) and isinstance(made, Tensor):
        before, after = kind_of(a.items[0]), kind_of(made.items[0])
        if before.dtype is after.dtype:  # NumPy does not copy then.
            return a if before == after else Tensor(made.shape, made.items, [a])
    return made


METHODS: dict[str, Callable[..., Any]] = {
    "transpose": transpose,
    "reshape": reshape,
    "ravel": ravel,
    "flatten": flatten,
}
MEANINGS: dict[str, Callable[..., Any]] = {
    **METHODS,
    **selections.MEANINGS,
    "numpy_transpose": _numpy_transpose,
    "numpy_reshape": lambda context, a, shape, order="C": reshape(context, a, shape, order=order),
    "numpy_broadcast_to": _broadcast_to,
    "numpy_asarray": _asarray,
}

for _name in ("transpose", "reshape", "broadcast_to", "asarray"):
    define(getattr(np, _name), f"numpy_{_name}")
define(np.asanyarray, "numpy_asarray")
