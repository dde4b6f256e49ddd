"""Native shortcuts for calls that repeat: what must hold for one, and where its words are read.

Fields are read at their offsets, which for our own classes are found by looking at an instance.
Those of an ndarray are part of NumPy's C ABI.
"""

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from undertow.backends.cpu.native.library import Code
from undertow.backends.cpu.native.shortcut import Register, Shortcut
from undertow.frontend.annotations import is_struct, struct_fields
from undertow.frontend.captures import MISSING, Captures
from undertow.ir.nodes import Value
from undertow.runtime import profiling
from undertow.runtime.array import Array
from undertow.runtime.geometry import MOST_STATIC
from undertow.runtime.launch import Call, live
from undertow.runtime.options import settings
from undertow.runtime.program import Program, compiler
from undertow.runtime.storage import Span, reliant

_HEADER = object.__basicsize__
_TYPE, _TUPLE_ITEMS, _BYTES = _HEADER - 8, tuple.__basicsize__, bytes.__basicsize__ - 1
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (_HEADER + 8 * k for k in (0, 1, 2, 5, 6))
_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400


def for_slots(program: Program, slots: Sequence[Any]) -> tuple[Any, ...] | None:
    """For running `program` on slots like these, once their watchers have been told."""
    builder = _Builder(program, slots, len(slots))
    for k, slot in enumerate(slots):
        builder.slot(builder.out.argument(k), slot)
    return builder.out.finish() if builder.launch() else None


def for_call(call: Call) -> tuple[Any, ...] | None:
    """For a call like this one, while no transform is running."""
    builder = CallBuilder(call.program, call.slots, len(call.args))
    builder.out.require_length(builder.out.constant(live), 0)
    builder.arguments(call)
    return builder.out.finish() if builder.launch() else None


@functools.cache
def _offset(kind: Any, name: str) -> int:
    probe, marker = object.__new__(kind), object()
    setattr(probe, name, marker)
    words = (ctypes.c_size_t * (kind.__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(id(marker))


class _Builder:
    """Fills the block that `backends.llvm.arguments` describes, a parameter at a time."""

    def __init__(self, program: Program, slots: Sequence[Any], arity: int) -> None:
        self._program, self._slots = program, slots
        params = program.function.params
        self.out = out = Shortcut(arity, sum(2 + 2 * len(param.shape) for param in params))
        self._params: Iterator[tuple[int, Value]] = enumerate(params)
        self._word = 0
        self._is_possible = not any(p.dtype.is_half and not p.is_array for p in params)
        out.require_is(out.attribute(out.constant(settings), "options"), settings.options)
        out.require_length(out.constant(profiling.active), 0)

    def launch(self, copies: Mapping[int, Register] | None = None) -> bool:
        """Ends the block, and runs the kernel on it. False if there can be no such shortcut.

        The kernel itself makes `copies`, of the inputs at some positions to these addresses.
        """
        options = settings.options
        layouts = [self._slots[k].geometry.layout for k in self._program.arrays]
        executable: Any = self._program.executable(options, layouts)
        self._put(Code.CONSTANT, 0, options.threads)
        entries = executable.entries
        if copies and self._is_possible:
            with compiler.lock:
                entries = executable.saving(self._slots, options.threads, tuple(copies))
            for address in copies.values():
                self._put(Code.MASK, address, -1)
        self.out.run(0, entries, options.threads)
        return self._is_possible

    def _put(self, code: Code, source: Register, constant: int = 0) -> Register:
        self._word += 1
        return self.out.emit(code, source, constant, to=self._word - 1)

    def _field(self, owner: Register, like: Any, name: str) -> Register:
        return self.out.emit(Code.LOAD, owner, _offset(like.__class__, name))

    def _require_type(self, value: Register, like: object) -> None:
        self.out.require_is(self.out.emit(Code.LOAD, value, _TYPE), type(like))

    def slot(self, value: Register, like: Any) -> None:
        position, param = next(self._params)
        self._require_type(value, like)
        if param.is_array:
            self._span(value, like, position)
        else:
            self._put(Code.FLOAT if param.dtype.is_float else Code.INTEGER, value, param.dtype.size)

    def _span(self, span: Register, like: Span, position: int) -> tuple[Register, Register]:
        """Returns its storage, and the `words` of its geometry."""
        out, form = self.out, like.geometry
        storage, geometry = (self._field(span, like, name) for name in ("storage", "geometry"))
        out.require_is(self._field(geometry, form, "kind"), form.kind)
        out.require_is(self._field(storage, like.storage, "device"), "cpu")
        out.require_is(self._field(storage, like.storage, "unknown"), False)
        out.require_is(self._field(storage, like.storage, "owed"), None)
        self._put(Code.INTEGER, out.emit(Code.LOAD, self._field(span, like, "view"), _TUPLE_ITEMS))
        words = self._field(geometry, form, "words")
        for n in range(2 * len(form.shape)):
            self._put(Code.LOAD, words, _BYTES + 16 + 8 * n)
        return storage, words


class CallBuilder(_Builder):
    """Also makes the tests that binding the arguments would."""

    def __init__(self, program: Program, slots: Sequence[Any], arity: int) -> None:
        super().__init__(program, slots, arity)
        self._bounds: list[Register] = []  # each array's lowest byte; the next register has its end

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
                self.argument(out.emit(Code.LOAD, value, _TUPLE_ITEMS + 8 * n), item)
        else:
            out.require_is(value, like)

    def _span(self, span: Register, like: Span, position: int) -> tuple[Register, Register]:
        out, address = self.out, self._word
        storage, words = super()._span(span, like, position)
        if position in self._program.writes:
            out.require_is(self._field(span, like, "writeable"), True)
            out.require_length(self._field(storage, like.storage, "watchers"), 0)
        self._place(position, address, *(out.emit(Code.LOAD, words, _BYTES + n) for n in (0, 8)))
        return storage, words

    def _plain(self, array: Register, like: np.ndarray) -> None:
        out, (position, _) = self.out, next(self._params)
        self._is_possible &= like.flags.c_contiguous
        flags = _CONTIGUOUS_AND_ALIGNED
        if position in self._program.writes:
            flags |= _WRITEABLE
            out.require_length(out.constant(reliant), 0)
        out.require(out.emit(Code.MASK, out.emit(Code.LOAD, array, _FLAGS), flags), flags)
        out.require(out.emit(Code.MASK, out.emit(Code.LOAD, array, _RANK), 0xFFFFFFFF), like.ndim)
        out.require_is(out.emit(Code.LOAD, array, _DTYPE), like.dtype)
        address, shape = self._put(Code.LOAD, array, _DATA), out.emit(Code.LOAD, array, _SHAPE)
        size = out.emit(Code.CONSTANT, 0, like.itemsize)
        for axis, n in enumerate(like.shape):
            extent = self._put(Code.LOAD, shape, 8 * axis)
            out.require(out.emit(Code.CLIP, extent, MOST_STATIC + 1), min(n, MOST_STATIC + 1))
            size = out.emit(Code.MULTIPLY, size, extent)
        self._word += like.ndim  # a dense array's strides are not read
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
        out = self.out
        for namespace, name, value in captures.entries:
            found = out.emit(Code.ITEM, out.constant(namespace), out.address(name))
            out.require(found, 0 if value is MISSING else out.address(value))
        for owner, name, value in captures.attributes:
            out.require_is(out.attribute(out.constant(owner), name), value)
        for test in captures.tests:
            out.require_is(out.emit(Code.CALL, out.constant(test)), True)
