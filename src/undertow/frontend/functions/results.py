"""Stores what a kernel returns in arrays that the launch allocates, and describes it."""

import dataclasses
from functools import partial
from typing import Any

from undertow.frontend.arrays import access, list_items, struct_arrays, tensors, views, whole_arrays
from undertow.frontend.arrays.extents import upper_bound
from undertow.frontend.definitions.annotations import struct_fields
from undertow.frontend.functions import flattening
from undertow.frontend.functions.signature import (
    ArrayOutputs,
    Group,
    MaybeNone,
    NewArray,
    Output,
    Returned,
    ReturnedView,
)
from undertow.frontend.functions.sizes import Sizes
from undertow.frontend.unsupported import mistyped
from undertow.frontend.values.context import Context
from undertow.frontend.values.traced import (
    GrowingList,
    Memory,
    Optional,
    Struct,
    View,
    describe,
    kind_of,
    map_parts,
)
from undertow.ir.nodes import Value, const
from undertow.ir.types import I64, ArrayType


class Results:
    """The results of one kernel. Call `check`, then `store`, and then `finish`."""

    def __init__(self, context: Context, name: str) -> None:
        self.context, self.name = context, name
        self.arguments = context.b.root.params
        self.sizes = Sizes(self.arguments)
        self.new_arrays: dict[Memory, list[Value]] = {}  # Each has the extents of its output.
        self.measured: list[Value] = []
        self.has_arrays = False
        self.lists: set[View] = set()  # These arrays are returned as lists of their rows.

    def check(self, result: Any) -> Any:
        """Returns `result` with small scratch arrays read as vectors, or refuses it."""

        def part(x: Any) -> Any:
            if isinstance(x, GrowingList):
                self.lists.add(rows := list_items.as_array(self.context, x))
                return rows
            if isinstance(x, View) and x.memory.holds_a_list and x.extents:
                x = whole_arrays.copy(self.context, x)  # The list's own array may be a tape.
            if isinstance(x, View) and x.extents:
                if (
                    x.array in self.arguments
                    or x.memory.chosen_param
                    or x.small_shape is None
                    or x.may_be_cut_short
                ):
                    return x
            return flattening.result_values(self.context.b, x, self.name)[0]

        if isinstance(result, Optional):
            result = MaybeNone(result.is_present, result.value)
        return map_parts(struct_arrays.repacked(self.context, result), part)

    def store(self, value: Any) -> Returned:
        if value is None:
            return None
        if isinstance(value, tuple):
            kind = type(value) if hasattr(value, "_fields") else tuple
            return Group(kind, tuple(map(self.store, value)))
        if isinstance(value, Struct):
            is_plain = dataclasses.is_dataclass(value.kind)
            if not (is_plain and [*value.fields] == [*struct_fields(value.kind)]):
                raise mistyped(
                    f"`{self.name}` cannot return {describe(value)}", "return its attributes"
                )
            return Group(value.kind, tuple(self.store(cell.value) for cell in value.cells))
        if isinstance(value, View):
            return self._describe(value)._replace(is_list=value in self.lists)
        (dtype, weak), shape = kind_of(tensors.items_of(value)[0]), tensors.shape_of(value)
        access.write(self.context, self._add_output(ArrayType(dtype, shape)), value)
        return Output(dtype, shape, weak)

    def _add_output(self, type: ArrayType) -> View:
        output = Value(type, "result")
        self.context.b.root.params += (output,)
        return self.context.view(output, "result")

    def _describe(self, view: View) -> ReturnedView:
        self.has_arrays = True
        chosen = view.memory.chosen_param
        if view.window and view.window.is_flat and not (chosen or self._has_known_shape(view)):
            view = whole_arrays.copy(self.context, view)  # Its output would have other strides.
        if view.array in self.arguments:
            array = self._position(const(self.arguments.index(view.array)))
        elif chosen:
            array = self._position(chosen)
        else:
            self.new_arrays[view.memory] = self._output_extents(view)
            array = self._position(
                const(len(self.arguments) + [*self.new_arrays].index(view.memory))
            )
        if view.is_whole and (chosen or self._has_known_shape(view)):
            return ReturnedView(array, view.small_shape)
        window = views.window_of(self.context.b, view)
        origin = tuple(map(self._position, window.origin))
        axes = tuple(
            (self._position(x.extent), x.source, self._position(x.step)) for x in window.axes
        )
        return ReturnedView(array, view.small_shape, origin, axes, window.is_flat, window.part)

    def _has_known_shape(self, view: View) -> bool:
        return all(self.sizes.add(n) is not None for n in self.context.b.dims(view.array))

    def _output_extents(self, view: View) -> list[Value]:
        """Returns for each extent a bound that the host can work out, or else the extent itself."""
        b = self.context.b

        def on_host(value: Value) -> Value | None:
            return None if self.sizes.add(value) is None else value

        return [upper_bound(b, n, on_host) or n for n in b.dims(view.array)]

    def _position(self, value: Value) -> int:
        """Returns where the host finds an integer. See `ReturnedView`."""
        position = self.sizes.add(value)
        if position is None:
            self.measured.append(value)
            return -len(self.measured)
        return position

    def finish(self) -> ArrayOutputs | None:
        """Copies the new arrays to outputs. Fusion usually merges that with the loop before it."""
        if not self.has_arrays:
            return None
        context, b = self.context, self.context.b
        described = []
        for memory, extents in self.new_arrays.items():
            source = context.view(memory.array, memory.name)
            output = self._add_output(ArrayType(source.dtype, source.extents))
            if extents != access.dims(b, source):  # A launch must write all of an output.
                access.write(context, output, 0)
            described.append(NewArray(source.dtype, tuple(map(self._position, extents))))
            copied = access.dims(b, source)
            if min(described[-1].extents) < 0:  # The output has no room until it has been measured.
                copied = list(map(partial(b, "min"), copied, access.dims(b, output)))
            whole_arrays.for_each_index(
                context, copied, partial(self._copy_element, output, source)
            )
        if self.measured:
            output = self._add_output(ArrayType(I64, (len(self.measured),)))
            for k, value in enumerate(reversed(self.measured)):
                b.store(output.array, value, [const(k)])
        return ArrayOutputs(self.sizes, tuple(described), len(self.measured))

    def _copy_element(self, output: View, source: View, index: tuple[Value, ...]) -> None:
        b = self.context.b
        b.store(output.array, access.read(b, source, index).value, index)
