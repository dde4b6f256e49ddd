"""The builtins in which `language/numpy` is written. Its `primitives.py` describes them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from undertow.frontend.arrays import (
    access,
    broadcasting,
    reshaping,
    scratch,
    tensors,
    views,
    whole_arrays,
)
from undertow.frontend.arrays.whole_arrays import Index
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    List,
    Number,
    Scalar,
    Tensor,
    View,
    known,
    leaves,
    number,
)
from undertow.frontend.values.windows import Axis
from undertow.ir.attributes import Blocked
from undertow.ir.nodes import ZERO, Const, Value, const
from undertow.ir.scalar import identity
from undertow.ir.types import BOOL, F32

_MOST_UNROLLED = 9


def _as_array(context: Context, value: Any) -> View:
    if isinstance(value, tuple):
        has_arrays = any(map(whole_arrays.is_long, leaves(value)))
        value = context.call(np.stack if has_arrays else np.array, (value,), {})
    view = whole_arrays.as_array(context, value)
    if view.may_be_cut_short:
        view = access.assume_cut(context.b, view)
    return replace(view, element=0)


def _indices(context: Context, items: Sequence[Scalar]) -> list[Value]:
    return [numbers.as_index(context.b, x, "an extent or a position") for x in items]


def _apply(context: Context, function: Any, index: Index) -> Any:
    return context.call(function, (tuple(number(k, weak=True) for k in index),), {})


def _few_indices(extents: Sequence[Value]) -> list[Index] | None:
    """Returns every index within `extents`, if there are few enough to need no loop."""
    sizes = [n.value if isinstance(n, Const) else 0 for n in extents]
    if not 0 < math.prod(sizes) <= _MOST_UNROLLED:
        return None
    return list(itertools.product(*([const(k) for k in range(n)] for n in sizes)))


def _generate(context: Context, shape: Sequence[Scalar], element: Any) -> Any:
    extents = _indices(context, shape)
    if (indices := _few_indices(extents)) is None:
        return whole_arrays.generate(context, extents, lambda at: _apply(context, element, at))
    items = [Number(numbers.value_of(context.b, _apply(context, element, at))) for at in indices]
    value = tensors.make(context.b, tuple(k.value + 1 for k in indices[-1]), items)  # type: ignore[attr-defined]
    return whole_arrays.as_array(context, value) if extents else value


def _visit(context: Context, extents: Sequence[Value], visit: Callable[[Index], object]) -> None:
    if indices := _few_indices(extents):
        for index in indices:
            visit(index)
    else:
        whole_arrays.for_each_index(context, extents, visit)


def _for_each(context: Context, shape: Sequence[Scalar], action: Any) -> None:
    extents = _indices(context, shape)
    whole_arrays.for_each_index(context, extents, lambda at: _apply(context, action, at))


def _fold(context: Context, code: str, shape: Sequence[Scalar], term: Any, dtype: Any) -> Number:
    b, wanted = context.b, scratch.dtype_of(dtype)
    wide = wanted
    numbers.require_defined(code, wanted)
    if wanted.is_inexact:
        wide = wanted.widest if code == "add" else F32 if wanted.is_half else wanted
    elif wanted is BOOL:
        code = {"add": "max", "mul": "min"}.get(code, code)
    if not shape:  # A lone term must not tie with the initial value.
        return Number(numbers.cast(context, _apply(context, term, ()), wanted))
    code = Blocked(code) if wanted is F32 and code == "add" else code
    total = b.alloc(wide, zeroed=False)
    b.store(total, const(identity(code, wide), wide))

    def include(index: Index) -> None:
        b.accumulate(total, numbers.cast(context, _apply(context, term, index), wide), (), code)

    _visit(context, _indices(context, shape), include)
    return Number(b.cast(b.load(total), wanted))


def _item(context: Context, a: View, index: Sequence[Scalar]) -> Number:
    return access.read(context.b, a, _indices(context, index))


def _put(context: Context, a: View, index: Sequence[Scalar], x: Scalar, code: Any = None) -> None:
    access.write(context, access.at(context.b, a, _indices(context, index)), x, code)


def _map_elements(context: Context, function: Any, *operands: Any) -> Any:
    return whole_arrays.each(context, lambda *items: context.call(function, items, {}), *operands)


def _broadcast_shapes(context: Context, *shapes: Sequence[Scalar]) -> tuple[Scalar, ...]:
    extents = broadcasting.common_extents(context, [_indices(context, shape) for shape in shapes])
    return tuple(number(n, weak=True) for n in extents)


def _broadcast_to(context: Context, a: View, shape: Sequence[Scalar]) -> View:
    return broadcasting.broadcast_to(context, a, _indices(context, shape))


def _merge_axes(context: Context, view: View, places: tuple[int, ...]) -> View:
    """Moves each axis `k` to `places[k]`. Axes that get the same place become their diagonal."""
    b = context.b
    if len(set(places)) == len(places):
        return views.transpose(b, view, [places.index(k) for k in range(len(places))])
    window, axes = reshaping.flattened(b, view.array, views.window_of(b, view)), []
    for place in range(max(places) + 1):
        merged = [axis for axis, k in zip(window.axes, places, strict=True) if k == place]
        extent = functools.reduce(functools.partial(b, "min"), [axis.extent for axis in merged])
        steps = [axis.step for axis in merged if axis.source is not None]
        axes.append(Axis(extent, 0, functools.reduce(functools.partial(b, "add"), steps, ZERO)))
    return views.with_window(view, replace(window, axes=tuple(axes)))


def _slide(context: Context, view: View, axis: int, width: Scalar) -> View:
    b, (n,) = context.b, _indices(context, [width])
    window = views.window_of(b, view)
    axes, old = list(window.axes), window.axes[axis]
    axes[axis] = Axis(b("max", b("sub", old.extent, b("sub", n, 1)), 0), old.source, old.step)
    axes.append(Axis(b("max", n, 0), old.source, old.step))
    return views.with_window(view, replace(window, axes=tuple(axes), is_read_only=True))


def _whole_array(context: Context, a: View) -> View | None:
    whole = View(a.memory, a.name)
    return whole if views.window_of(context.b, a) == views.window_of(context.b, whole) else None


def _is_small(context: Context, value: Any, most_rows: int) -> bool:
    shape = value.small_shape if isinstance(value, View) else getattr(value, "shape", (1,))
    return shape is not None and all(n <= most_rows for n in shape[:1])


MEANINGS: dict[str, Callable[..., Any]] = {
    "as_array": _as_array,
    "as_view": lambda context, a: _as_array(
        context, whole_arrays.as_alias(context, a) if isinstance(a, Tensor) else a
    ),
    "generate": _generate,
    "for_each": _for_each,
    "fold": _fold,
    "item": _item,
    "put": _put,
    "map_elements": _map_elements,
    "broadcast_shapes": _broadcast_shapes,
    "stretch": _broadcast_to,
    "merge_axes": _merge_axes,
    "slide": _slide,
    "whole_array": _whole_array,
    "share_array": lambda context, a, b: a.memory.overlaps(b.memory),
    "same_array": lambda context, a, b: a.memory is b.memory,
    "is_small": _is_small,
    "is_tuple": lambda context, value: isinstance(value, tuple),
    "is_in_registers": lambda context, value: isinstance(value, Tensor),
    "is_list": lambda context, value: isinstance(value, List),
    "in_parallel": lambda context: context.in_parallel,
    "is_one": lambda context, extent: known(extent) == 1,
}
