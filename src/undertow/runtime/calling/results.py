"""Allocates the outputs of a launch, and builds from them what the kernel returns."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from undertow.errors import located, users_line
from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.frontend.definitions.vector import Vector
from undertow.frontend.functions.signature import (
    ArrayOutputs,
    Group,
    MaybeNone,
    Output,
    Returned,
    ReturnedView,
)
from undertow.ir.types import I64
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import deliver, wrap
from undertow.runtime.launch.dispatch import execute, is_recording, running
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, dense, numpy_at, strided
from undertow.runtime.memory.storage import Span, ValueNeeded, allocate, registry, split_complex

_MOST_ELEMENTS = 2**48


def value_layouts(returned: Returned) -> Iterator[Layout]:
    """Yields the layout of the output for each returned number, vector or matrix."""
    if isinstance(returned, Output):
        kind = "weak" if returned.weak else "value" if returned.shape else "array"
        yield dense(returned.dtype, returned.shape, kind)
    elif isinstance(returned, Group):
        for item in returned.items:
            yield from value_layouts(item)


def allocate_arrays(
    program: Program, arrays: ArrayOutputs, slots: list[Any], device: str
) -> list[Span]:
    """Returns the outputs that have the `array_layouts`. `slots` are all that come before them."""
    measured = _measure(program, arrays, slots, device) if arrays.needs_two_runs else ()
    return [allocate(layout, device) for layout in array_layouts(arrays, slots, measured)]


def _refuse_if_recording() -> None:
    if is_recording():
        raise ValueNeeded(
            located(
                "the size of an array that this kernel returns may depend on data, so it cannot "
                "be recorded",
                users_line(),
                "have the @ut.kernel reduce it, or fill an array that you pass",
            )
        )


def _measure(program: Program, arrays: ArrayOutputs, slots: list[Any], device: str) -> list[int]:
    """Returns the sizes that depend on data, from a run that changes none of the `slots`."""
    _refuse_if_recording()
    outputs = [allocate(layout, device) for layout in array_layouts(arrays, slots)]
    copies = [copying.snapshot(x) if k in program.writes else x for k, x in enumerate(slots)]
    only_sizes = program.without_prints.assuming((), program.writes[:-1])
    execute(only_sizes, split_complex(copies + outputs))
    sizes: list[int] = host_memory.peek(outputs[-1]).tolist()
    return sizes


def array_layouts(
    arrays: ArrayOutputs | None, slots: Sequence[Any], measured: Sequence[int] = ()
) -> list[Layout]:
    """Returns the layouts of the outputs that follow the `value_layouts`."""
    if arrays is None:
        return []
    sizes = [*arrays.sizes.evaluate(slots), *(measured or [0] * arrays.measured)]
    for _, extents in arrays.new_arrays:
        if (size := math.prod(max(sizes[k], 1) for k in extents)) > _MOST_ELEMENTS:
            raise MemoryError(f"a returned array of {size} elements is too large")
    # The kernel itself raises the error for a negative extent.
    layouts = [
        dense(dtype, tuple([max(sizes[k], 0) for k in extents]))
        for dtype, extents in arrays.new_arrays
    ]
    return layouts + [dense(I64, (arrays.measured,))] * bool(arrays.measured)


class ReturnedArrays:
    """The arrays that one launch returns. `outputs` have the `array_layouts`."""

    def __init__(self, arrays: ArrayOutputs, slots: Sequence[Any], outputs: Sequence[Span]) -> None:
        self._spans, self._slot_count = [*slots, *outputs], len(slots)
        self._sizes = arrays.sizes.evaluate(slots)
        if arrays.measured:
            _refuse_if_recording()
            self._sizes = self._sizes + host_memory.peek(outputs[-1]).tolist()
            for (_, extents), output in zip(arrays.new_arrays, outputs, strict=False):
                if any(self._sizes[k] > n for k, n in zip(extents, output.shape, strict=True)):
                    raise ValueError("the size of a returned array differs from run to run")

    def span(self, view: ReturnedView) -> Span:
        whole: Span = self._spans[self._sizes[view.array]]
        span = whole if view.origin is None else self._part(whole, view)
        return span if view.part is None else span.part(view.part)

    def deliver(self, view: ReturnedView) -> Any:
        if view.is_list:
            return list(self.deliver(view._replace(is_list=False)))
        position = self._sizes[view.array]
        whole, span = self._spans[position], self.span(view)
        layout = span.layout
        is_vector = layout.shape == view.vector_shape
        if span.source is not None:
            array = span.source if span is whole else _numpy_view(span)
            return array.view(Vector) if is_vector else array
        if is_vector:
            as_value = strided(layout.dtype, layout.shape, layout.strides, "value")
            return deliver(span.seen_as(as_value), foreign.NUMPY)
        if position < self._slot_count and span.storage is whole.storage:
            return wrap(span)
        is_plain = running.transform is None and span.storage.device == "cpu"
        return deliver(span, foreign.NUMPY if is_plain else None)

    def _part(self, span: Span, view: ReturnedView) -> Span:
        if view.is_flat and not span.layout.dense:  # NumPy would copy it too.
            span = copying.copy(span)
        sizes, strides = self._sizes, (1,) if view.is_flat else span.layout.strides
        shape = tuple([sizes[extent] for extent, _, _ in view.axes])
        steps = tuple([0 if k is None else strides[k] * sizes[step] for _, k, step in view.axes])
        shift = sum(sizes[k] * stride for k, stride in zip(view.origin or (), strides, strict=True))
        return span.seen_as(strided(span.layout.dtype, shape, steps), 0 if 0 in shape else shift)


def _numpy_view(span: Span) -> np.ndarray:
    """Returns the part of the NumPy array `span.source` that the span shows."""
    address, shown = span.address, host_memory.address_of(span.source)
    if type(decoy := registry.find(shown, shown + 1)) is foreign.Decoy:
        address += decoy.start - decoy.real.start
    array = numpy_at(address, span.layout, span.source)
    array.flags.writeable = span.writeable
    return array


def build(returned: Returned, values: Iterator[Span], arrays: ReturnedArrays | None) -> Any:
    """Returns the kernel's result. `values` are the outputs that have the `value_layouts`."""
    if isinstance(returned, Output):
        return deliver(next(values), foreign.NUMPY)
    if not isinstance(returned, Group):
        return returned and arrays and arrays.deliver(returned)
    items = [build(item, values, arrays) for item in returned.items]
    if returned.kind is MaybeNone:
        return items[1] if items[0] else None
    if issubclass(returned.kind, tuple):
        return getattr(returned.kind, "_make", tuple)(items)
    return make_struct(returned.kind, items)


def make_struct(kind: type, values: list[Any]) -> Any:
    """Returns a struct with these fields, without running its initialiser again."""
    instance: Any = object.__new__(kind)
    names = struct_fields(kind) if is_struct(kind) else [f.name for f in dataclasses.fields(kind)]
    for field, value in zip(names, values, strict=True):
        object.__setattr__(instance, field, value)
    return instance
