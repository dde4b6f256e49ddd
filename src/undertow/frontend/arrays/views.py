"""Makes views of views. Nothing here reads or writes an array."""

from collections.abc import Sequence
from dataclasses import replace

from undertow.frontend.values.traced import View
from undertow.frontend.values.windows import Axis, Window
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, ZERO, Value


def window_of(b: Builder, view: View) -> Window:
    """Returns the window of any view, including a plain one."""
    if view.window:
        return view.window
    free = range(len(view.prefix), len(view.array.shape))
    axes = tuple(Axis(b.dim(view.array, source), source) for source in free)
    return Window(view.prefix + (ZERO,) * len(axes), axes)


def with_window(view: View, window: Window) -> View:
    return replace(view, prefix=(), window=window)


def with_axes(b: Builder, view: View, axes: Sequence[Axis]) -> View:
    """Returns a view with the same first element, and other axes."""
    return with_window(view, replace(window_of(b, view), axes=tuple(axes)))


def moved(b: Builder, origin: tuple[Value, ...], axis: Axis, steps: Value) -> tuple[Value, ...]:
    """Returns the index in the array that lies `steps` along `axis` from `origin`."""
    if (k := axis.source) is None:
        return origin
    return (*origin[:k], b("add", origin[k], b("mul", steps, axis.step)), *origin[k + 1 :])


def transpose(b: Builder, view: View, order: Sequence[int]) -> View:
    """Returns the view with its first axes in this order. Any others stay where they are."""
    if list(order) == sorted(order):
        return view
    axes = window_of(b, view).axes
    return with_axes(b, view, [*(axes[k] for k in order), *axes[len(order) :]])


def part_of(b: Builder, view: View, part: int) -> View:
    """Returns the real (0) or the imaginary (1) parts of a complex view."""
    return with_window(view, replace(window_of(b, view), part=part))


def insert_axis(b: Builder, view: View, position: int) -> View:
    """Returns the view with a new axis of extent 1."""
    axes = window_of(b, view).axes
    return with_axes(b, view, [*axes[:position], Axis(ONE), *axes[position:]])
