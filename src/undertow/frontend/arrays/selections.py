"""Indexing by masks and integer arrays, which reads a copy and writes scattered elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from undertow.frontend.arrays import access, broadcasting, slices, tensors, views, whole_arrays
from undertow.frontend.arrays.whole_arrays import Index
from undertow.frontend.definitions.builtin import define
from undertow.frontend.unsupported import Unsupported, mistyped
from undertow.frontend.values import numbers
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import Scalar, Tensor, View, describe
from undertow.frontend.values.windows import Axis
from undertow.ir.builder import Builder
from undertow.ir.nodes import ONE, ZERO, Value
from undertow.ir.types import BOOL, I64


def is_array_key(key: Any) -> bool:
    return isinstance(key, Tensor | tuple) or (isinstance(key, View) and bool(key.extents))


@dataclass
class Selection:
    """The place `array[keys]`, where some keys are arrays. It has not been read yet."""

    view: View  # The other keys have been applied, and the axes that `keys` index come first.
    keys: list[View]
    position: int  # The axes of the keys come after this many others in the result.

    @property
    def is_one_mask(self) -> bool:
        return len(self.keys) == 1 and self.keys[0].dtype is BOOL


def select(context: Context, view: View, keys: Sequence[Any]) -> Selection:
    keys = [_as_key(context, key) if is_array_key(key) else key for key in keys]
    # As in NumPy, integers count as arrays in deciding where the axes of the keys go.
    advanced = [
        k for k, x in enumerate(keys) if not (x is None or x is ... or isinstance(x, slice))
    ]
    whole = slice(None)
    groups = [[whole] * _axes_used(key) if is_array_key(key) else [key] for key in keys]
    basic = [key for group in groups for key in group]
    part = slices.subscript(context, view, basic)
    skipped = len(view.extents) - sum(key is not None and key is not ... for key in basic)
    starts, axis = [], 0  # The axes of `part` that each key gives start here.
    for key, group in zip(keys, groups, strict=True):
        starts.append(axis)
        axis += skipped if key is ... else sum(x is None or isinstance(x, slice) for x in group)
    arrays = [k for k, key in enumerate(keys) if is_array_key(key)]
    indexed = [starts[k] + offset for k in arrays for offset in range(len(groups[k]))]
    if max(indexed) >= part.rank:
        part = replace(part, element=0)
    order = [*indexed, *(k for k in range(len(part.extents)) if k not in indexed)]
    are_adjacent = advanced[-1] - advanced[0] < len(advanced)
    part = views.transpose(context.b, part, order)
    return Selection(part, [keys[k] for k in arrays], indexed[0] if are_adjacent else 0)


def _as_key(context: Context, key: Any) -> View:
    array = whole_arrays.as_array(context, key)
    if array.dtype.is_inexact:
        raise mistyped(
            f"an array of indices must hold integers or bools, but this is {describe(array)}",
            "convert it with `.astype(int)`",
        )
    return array


def _axes_used(key: View) -> int:
    return len(key.extents) if key.dtype is BOOL else 1


def require_mask_shape(b: Builder, mask: View, extents: Sequence[Value]) -> None:
    rank = len(extents)
    message = (
        f"a mask of shape {access.shape_template(0, rank)} cannot index axes "
        f"of shape {access.shape_template(rank, rank)}"
    )
    for n, m in zip(extents, access.dims(b, mask), strict=True):
        numbers.check(b, b("eq", n, m), IndexError, message, *access.dims(b, mask), *extents)


def _true_positions(context: Context, mask: View) -> list[View]:
    """Returns, for each axis of the mask, the indices at which it is true."""
    b, size = context.b, ONE
    extents = access.dims(b, mask)
    for n in extents:
        size = b("mul", size, n)
    found = [b.alloc(I64, [size], zeroed=False) for _ in extents]

    def scan(index: Index, count: Value) -> Sequence[Value]:
        if len(index) < len(extents):
            return b.loop(extents[len(index)], [count], lambda k, n: scan((*index, k), n))

        def note() -> Sequence[Value]:
            for array, k in zip(found, index, strict=True):
                b.store(array, k, [count])
            return [b("add", count, 1)]

        return b.branch(access.read(b, mask, index).value, note, lambda: [count])

    # The `min` changes nothing, but tells the host how much room a returned selection may need.
    count = b("min", scan((), ZERO)[0], size)
    columns = (context.view(array, "") for array in found)
    return [views.with_axes(b, column, [Axis(count, 0)]) for column in columns]


def _shared_positions(context: Context, mask: View) -> list[View]:
    """Returns the `_true_positions`, which a block lists once while the mask is unchanged."""
    key = context.b.open_block, mask.memory, mask.memory.writes, mask.prefix, mask.window
    if key not in context.mask_positions:
        context.mask_positions[key] = _true_positions(context, mask)
    return context.mask_positions[key]


def _resolve(context: Context, selection: Selection) -> tuple[list[Value], Callable[[Index], View]]:
    """Returns the shape of a selection, and a function that gives its element at an index."""
    b, view, first = context.b, selection.view, selection.position
    own, columns = access.dims(b, view), list[View]()
    for key in selection.keys:
        if key.dtype is BOOL:
            require_mask_shape(b, key, own[len(columns) :][: len(key.extents)])
            columns += _shared_positions(context, key)
        else:
            columns.append(
                whole_arrays.copy(context, key) if key.memory.overlaps(view.memory) else key
            )
    shapes = [access.dims(b, column) for column in columns]
    picked = broadcasting.common_extents(context, shapes, IndexError)
    columns = [broadcasting.stretch(context, column, picked) for column in columns]
    others, last = own[len(columns) :], first + len(picked)

    def element(index: Index) -> View:
        keys = [access.read(b, column, index[first:last]) for column in columns]
        if selection.is_one_mask:  # Its positions are in bounds.
            row = access.at(b, view, [key.value for key in keys])
        else:
            row = access.index(context, view, keys)
        return access.at(b, row, (*index[:first], *index[last:]))

    return [*others[:first], *picked, *others[first:]], element


def read(context: Context, selection: Selection) -> View:
    return _gather(context, selection, *_resolve(context, selection))


def _gather(
    context: Context, selection: Selection, extents: list[Value], element: Callable[[Index], View]
) -> View:
    made = whole_arrays.generate(context, extents, lambda k: access.read(context.b, element(k), ()))
    return replace(made, element=selection.view.element)


def write(context: Context, selection: Selection, value: Any, code: str | None) -> None:
    """Traces `selection = value`, or `selection op= value`."""
    b = context.b
    if selection.is_one_mask and isinstance(value, Scalar):
        return _write_where(context, selection, value, code)
    extents, element = _resolve(context, selection)
    if code and not selection.is_one_mask:  # An index that repeats is still updated only once.
        if context.in_parallel:
            raise Unsupported(
                "an update through an array of indices cannot be inside a parallel loop",
                "loop over the indices, and update one element at a time",
            )
        old = _gather(context, selection, extents, element)
        value, code = whole_arrays.binary(context, code, old, value), None
    source = value if isinstance(value, Scalar) else whole_arrays.as_array(context, value)
    if isinstance(source, View):
        if source.memory.overlaps(selection.view.memory):
            source = whole_arrays.copy(context, source)
        source = broadcasting.broadcast_to(context, source, extents)

    def assign(index: Index) -> None:
        item = access.read(b, source, index) if isinstance(source, View) else source
        access.write(context, element(index), item, code)

    # Where an index repeats, the last value stays, so only a mask's elements have no order.
    if selection.is_one_mask:
        whole_arrays.for_each_index(context, extents, assign)
    else:
        access.nest_loops(b, extents, assign)


def _write_where(context: Context, selection: Selection, value: Scalar, code: str | None) -> None:
    """Writes one number wherever a mask is true, with no list of the positions."""
    b, view, (mask,) = context.b, selection.view, selection.keys
    extents, rank = access.dims(b, view), len(mask.extents)
    require_mask_shape(b, mask, extents[:rank])
    mask = whole_arrays.copy(context, mask) if mask.memory.overlaps(view.memory) else mask

    def assign(index: Index) -> None:
        def store() -> None:
            access.write(context, access.at(b, view, index), value, code)

        b.branch(access.read(b, mask, index[:rank]).value, store)

    whole_arrays.for_each_index(context, extents, assign)


def _open_mesh(context: Context, *sequences: Any) -> tuple[View, ...]:
    """Traces `np.ix_`."""
    mesh = []
    for axis, sequence in enumerate(sequences):
        key = _as_key(context, sequence)
        if len(key.extents) != 1:
            raise mistyped(f"`np.ix_` takes arrays of rank 1, not {describe(key)}")
        key = _true_positions(context, key)[0] if key.dtype is BOOL else key
        for other in range(len(sequences)):
            key = key if other == axis else views.insert_axis(context.b, key, other)
        mesh.append(key)
    return tuple(mesh)


def _make_slice(context: Context, *bounds: Any) -> slice:
    if not 1 <= len(bounds) <= 3:
        raise mistyped(f"`slice` takes 1 to 3 arguments, not {len(bounds)}")
    return slice(*(x if x is None else tensors.scalar(context.b, x, "a bound") for x in bounds))


MEANINGS: dict[str, Callable[..., Any]] = {"numpy_ix_": _open_mesh, "python_slice": _make_slice}
define(slice, "python_slice")
define(np.ix_, "numpy_ix_")
