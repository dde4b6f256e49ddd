"""Builds native shortcuts that take a Python call of a kernel straight to its compiled code.

They read a NumPy array through NumPy's C ABI.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.backends.native.library import Code
from undertow.backends.native.shortcut import Register
from undertow.frontend.definitions.annotations import is_struct, struct_fields
from undertow.frontend.values.captures import MISSING, Captures
from undertow.runtime.array.host_array import Array
from undertow.runtime.launch.dispatch import Call, live
from undertow.runtime.launch.program import Program
from undertow.runtime.launch.shortcuts import BYTES, HEADER, TUPLE_ITEMS, SlotBuilder
from undertow.runtime.memory.layout import MOST_STATIC
from undertow.runtime.memory.storage import Span, watcher_tokens

_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (HEADER + 8 * k for k in (0, 1, 2, 5, 6))
_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400


def for_call(call: Call) -> tuple[Any, ...] | None:
    """Returns a shortcut for calls like this one, which applies while no transform is running."""
    builder = CallBuilder(call.program, call.slots, len(call.args))
    builder.out.require_length(builder.out.constant(live), 0)
    builder.arguments(call)
    return builder.out.finish() if builder.launch() else None


class CallBuilder(SlotBuilder):
    """A `SlotBuilder` that also makes the tests of a `Binding`."""

    def __init__(self, program: Program, slots: Sequence[Any], arity: int) -> None:
        super().__init__(program, slots, arity)
        # Each of these registers has the start of an array, and the next has its end.
        self._bounds: list[Register] = []

    def arguments(self, call: Call) -> None:
        for k, x in enumerate(call.args):
            if k in call.constants:
                self.out.require_is(self.out.argument(k), x)
            else:
                self.argument(self.out.argument(k), x)
        self._require_current(call.captures)

    def argument(self, value: Register, like: Any) -> None:
        out, kind = self.out, type(like)
        if isinstance(like, int | float | np.number):
            self.slot(value, like)
        elif kind is np.ndarray:
            self._require_type(value, like)
            self._plain(value, like)
        elif kind is Array:
            self._require_type(value, like)
            self.slot(self._field(value, like, "_span"), like._span)
        elif is_struct(kind):
            self._require_type(value, like)
            for field in struct_fields(kind):
                self.argument(out.attribute(value, field), getattr(like, field))
        elif isinstance(like, tuple):
            self._require_type(value, like)
            out.require_length(value, len(like))
            for n, item in enumerate(like):
                self.argument(out.emit(Code.LOAD, value, TUPLE_ITEMS + 8 * n), item)
        else:
            out.require_is(value, like)

    def _span(self, span: Register, like: Span, position: int) -> tuple[Register, Register]:
        out, address = self.out, self._word
        storage, words = super()._span(span, like, position)
        if position in self._program.writes:
            out.require_is(self._field(span, like, "writeable"), True)
            out.require_length(self._field(storage, like.storage, "watchers"), 0)
        self._place(position, address, *(out.emit(Code.LOAD, words, BYTES + n) for n in (0, 8)))
        return storage, words

    def _plain(self, array: Register, like: np.ndarray) -> None:
        """Adds a NumPy array, which must be contiguous."""
        out, (position, _) = self.out, next(self._params)
        self._is_possible &= like.flags.c_contiguous
        flags = _CONTIGUOUS_AND_ALIGNED
        if position in self._program.writes:
            flags |= _WRITEABLE
            out.require_length(out.constant(watcher_tokens), 0)
        out.require(out.emit(Code.MASK, out.emit(Code.LOAD, array, _FLAGS), flags), flags)
        out.require(out.emit(Code.MASK, out.emit(Code.LOAD, array, _RANK), 0xFFFFFFFF), like.ndim)
        out.require_is(out.emit(Code.LOAD, array, _DTYPE), like.dtype)
        address, shape = self._put(Code.LOAD, array, _DATA), out.emit(Code.LOAD, array, _SHAPE)
        size = out.emit(Code.CONSTANT, 0, like.itemsize)
        for axis, n in enumerate(like.shape):
            extent = self._put(Code.LOAD, shape, 8 * axis)
            out.require(out.emit(Code.CLIP, extent, MOST_STATIC + 1), min(n, MOST_STATIC + 1))
            size = out.emit(Code.MULTIPLY, size, extent)
        self._word += like.ndim  # A dense array's strides are not read.
        self._place(position, address, out.emit(Code.CONSTANT), size)

    def _place(self, position: int, address: Register, low: Register, high: Register) -> None:
        """Tests the extents that the kernel was compiled for, and that no two arrays overlap."""
        out = self.out
        for axis, n in enumerate(self._program.function.params[position].shape):
            if n is not None:
                out.require(address + 1 + axis, n)
        first, _ = out.emit(Code.ADD, address, low), out.emit(Code.ADD, address, high)
        for other in self._bounds:
            out.emit(Code.APART, other, to=first)
        self._bounds.append(first)

    def _require_current(self, captures: Captures) -> None:
        """Tests that the values which the kernel captured have not been rebound."""
        out = self.out
        for namespace, name, value in captures.entries:
            found = out.emit(Code.ITEM, out.constant(namespace), out.address(name))
            out.require(found, 0 if value is MISSING else out.address(value))
        for owner, name, value in captures.attributes:
            out.require_is(out.attribute(out.constant(owner), name), value)
        for test in captures.tests:
            out.require_is(out.emit(Code.CALL, out.constant(test)), True)
