"""Short slices of arrays, such as `a[i, 3 * k : 3 * k + 3]`, which act as vectors and matrices."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undertow.frontend.arrays import access, tensors
from undertow.frontend.unsupported import Unsupported
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Number, Tensor, View, known
from undertow.ir.nodes import ONE, Value, const

_MOST_ITEMS = 64


@dataclass
class ArraySlice:
    """The numbers that a slice picks, in row-major order, not yet read."""

    shape: tuple[int, ...]
    items: list[View]

    def read(self, context: Context) -> Tensor:
        items = tuple(access.load(context.b, item) for item in self.items)
        return Tensor(self.shape, items, [self.items[0].memory])

    def write(self, context: Context, value: Any, code: str | None) -> None:
        values = tensors.broadcast(tensors.operand(context.b, value, self.shape), self.shape)
        for item, x in zip(self.items, values, strict=True):
            access.write(context, item, x, code)


def subscript(context: Context, view: View, keys: Sequence[Any]) -> View | ArraySlice:
    """Returns `view[keys]`, with nothing loaded."""
    keys = access.without_trailing_slices(view, keys)
    if not any(isinstance(key, slice) for key in keys):
        return access.index(context, view, keys)
    keys += [slice(None)] * (len(view.extents) - len(keys))
    shape, axes = [], []
    for axis, key in enumerate(keys, len(view.prefix)):
        if isinstance(key, slice):
            axes.append(_positions(context, view, axis, key))
            shape.append(len(axes[-1]))
        else:
            axes.append([access.position(context, view, axis, key)])
    if len(shape) > 2 or math.prod(shape) > _MOST_ITEMS:
        raise _size_refusal(view)
    return ArraySlice(tuple(shape), [access.at(view, at) for at in itertools.product(*axes)])


def _size_refusal(view: View) -> Unsupported:
    return Unsupported(
        f"a slice of {view.label} must have a constant size, from 1 to {_MOST_ITEMS} numbers",
        "give both bounds, as in `a[k : k + 3]`, or loop over a `range` of indices",
    )


def _positions(context: Context, view: View, axis: int, key: slice) -> list[Value]:
    """Returns the tested indices that a slice picks along one axis."""
    b, extent = context.b, view.array.shape[axis]
    parts = key.start, key.stop, key.step
    if extent is not None and all(x is None or known(x) is not None for x in parts):
        chosen = range(extent)[tensors.static_slice(key)]
        if not 0 < len(chosen) <= _MOST_ITEMS:
            raise _size_refusal(view)
        return [const(k) for k in chosen]
    start, stop = (
        numbers.as_index(b, 0 if x is None else x, "a bound of a slice") for x in parts[:2]
    )
    difference = access.linear_terms(stop)
    difference.subtract(access.linear_terms(start))
    count = difference.pop(ONE, 0)
    if key.step is not None or any(difference.values()) or not 0 < count <= _MOST_ITEMS:
        raise _size_refusal(view)
    n = b.dim(view.array, axis)
    first, end = (b("select", b("lt", k, 0), b("add", k, n), k) for k in (start, stop))
    end = n if key.stop is None else end
    if context.checked:  # Python would shorten the slice, but a vector's size is fixed.
        inside = b("and", b("le", 0, first), b("le", end, n))
        message = (
            f"a slice of {count} from index {{}} is out of bounds for axis {axis} of "
            f"{access.escape(view.label)}, whose extent is {{}}"
        )
        whole = b("eq", b("sub", end, first), count)
        numbers.check(b, b("and", inside, whole), IndexError, message, start, n)
    # Each index is tested again, which keeps it in bounds for passes that move accesses.
    return [
        access.position(context, view, axis, Number(b("add", start, k), weak=True))
        for k in range(count)
    ]
