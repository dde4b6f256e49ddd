"""Indexing by integers, slices, `None` and `...`, which gives a view."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from undertow.frontend.arrays import access, tensors, views
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import MOST_ITEMS, View
from undertow.frontend.values.windows import Axis
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, ZERO, Const, Value, const

_FARTHEST = 2**61  # No axis is this long, and sums of two such bounds do not overflow.


def subscript(context: Context, view: View, keys: Sequence[Any]) -> View:
    """Returns `view[keys]`, with nothing loaded."""
    keys = access.without_trailing_slices(view, keys)
    if not any(key is None or isinstance(key, slice) for key in keys):
        return access.index(context, view, keys)
    b = context.b
    window = views.window_of(b, view)
    origin, axes, used = window.origin, list[Axis](), 0
    for key in keys:
        if key is None:
            axes.append(Axis(ONE))
            continue
        axis = window.axes[used]
        if isinstance(key, slice):
            start, sliced = _slice_axis(context, axis, key)
            axes.append(sliced)
        else:
            start = access.position(context, view, used, key)
        origin, used = views.moved(b, origin, axis, start), used + 1
    window = replace(window, origin=origin, axes=(*axes, *window.axes[used:]))
    numbers_only = replace(views.with_window(view, window), element=0)
    if used > view.rank or (len(window.axes) <= 2 and numbers_only.small_shape):
        return numbers_only
    return views.with_window(view, window)


def _slice_axis(context: Context, axis: Axis, key: slice) -> tuple[Value, Axis]:
    """Returns the first index that `key` picks along `axis`, and the axis of the result."""
    if key == slice(None):
        return ZERO, axis
    b = context.b
    start, stop, step = (_bound(b, x) for x in (key.start, key.stop, key.step))
    step = step or ONE
    numbers.check(b, b("ne", step, 0), ValueError, "the step of a slice must not be zero")
    if isinstance(step, Const):
        first, distance = (_forwards if step.value > 0 else _backwards)(b, axis.extent, start, stop)
    else:
        step = b("min", b("max", step, -_FARTHEST), _FARTHEST)
        both = (f(b, axis.extent, start, stop) for f in (_forwards, _backwards))
        first, distance = (b("select", b("lt", 0, step), *pair) for pair in zip(*both, strict=True))
    stride = b("max", b("abs", step), 1)
    extent = b("floordiv", b("add", b("max", distance, 0), b("sub", stride, 1)), stride)
    full_extent = None
    if not isinstance(extent, Const):
        length = _constant_length(start, stop) if step is ONE else None
        if length == 1:
            context.unit_extents.of_slices.add(extent)
        full_extent = _part_of_short_slice(axis, start, stop, step) or length
    return first, Axis(extent, axis.source, b("mul", axis.step, step), full_extent)


def _bound(b: Builder, x: Any) -> Value | None:
    if x is None:
        return None
    if not isinstance(x, int):
        x = numbers.as_index(b, tensors.scalar(b, x, "a bound of a slice"), "a bound of a slice")
        if not isinstance(x, Const):
            return x  # type: ignore[no-any-return]
        x = x.value
    return const(min(max(x, -_FARTHEST), _FARTHEST))


def _forwards(b: Builder, n: Value, start: Value | None, stop: Value | None) -> tuple[Value, Value]:
    """Returns the first index, and the distance to the end, which may be negative.

    A bound is clipped only where that matters to a slice that has elements. So `2:`, `1:-1` and
    `:-2` have constant starts and the very same extent, and their loops fuse with no checks.
    """
    first = ZERO if start is None else _by_sign(b, start, b("max", b("add", start, n), 0), start)
    end = n if stop is None else _by_sign(b, stop, _from_end(b, n, stop), b("min", stop, n))
    return first, b("sub", end, first)


def _backwards(
    b: Builder, n: Value, start: Value | None, stop: Value | None
) -> tuple[Value, Value]:
    """Does what `_forwards` does, for a negative step."""
    first, end = b("sub", n, 1), const(-1)
    if start is not None:
        first = _by_sign(b, start, _from_end(b, n, start), b("min", start, first))
    if stop is not None:
        end = _by_sign(b, stop, b("max", b("add", stop, n), -1), stop)
    return first, b("sub", first, end)


def _from_end(b: Builder, n: Value, bound: Value) -> Value:
    """Returns `n + bound`, but not so far below 0 that a distance from it could overflow."""
    return b("add", n, bound) if isinstance(bound, Const) else b("max", b("add", n, bound), -1)


def _by_sign(b: Builder, bound: Value, if_negative: Value, otherwise: Value) -> Value:
    return b("select", b("lt", bound, 0), if_negative, otherwise)


def _part_of_short_slice(axis: Axis, *bounds: Value | None) -> int:
    """Returns the extent of a constant slice of a short slice that is whole, or else 0."""
    if not all(x is None or isinstance(x, Const) for x in bounds):
        return 0
    return len(range(axis.full_extent or 0)[slice(*(getattr(x, "value", None) for x in bounds))])


def _constant_length(start: Value | None, stop: Value | None) -> int | None:
    """Returns `stop - start` if that is a small constant."""
    if isinstance(start, Const) and isinstance(stop, Const) and start.value < 0 <= stop.value:
        return None  # One bound counts from each end.
    difference = access.linear_terms(stop or ZERO)
    difference.subtract(access.linear_terms(start or ZERO))
    count = difference.pop(ONE, 0)
    return count if 0 < count <= MOST_ITEMS and not any(difference.values()) else None
