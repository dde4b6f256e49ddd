"""Builds native shortcuts, which launch a program on its slots without running any Python.

A shortcut tests that a launch is like an earlier one, and reads the kernel's arguments from the
fields of Python objects. The offset of a field is found by looking at an instance of its class.
"""

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from undertow.backends.native.library import Code
from undertow.backends.native.shortcut import Register, Shortcut
from undertow.ir.nodes import Value
from undertow.runtime import profiling
from undertow.runtime.launch.program import Program, compiler
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings

HEADER = object.__basicsize__
_TYPE, TUPLE_ITEMS, BYTES = HEADER - 8, tuple.__basicsize__, bytes.__basicsize__ - 1


def for_slots(program: Program, slots: Sequence[Any]) -> tuple[Any, ...] | None:
    """Returns a shortcut for launches on slots like these, whose watchers have been told."""
    builder = SlotBuilder(program, slots, len(slots))
    for k, slot in enumerate(slots):
        builder.slot(builder.out.argument(k), slot)
    return builder.out.finish() if builder.launch() else None


@functools.cache
def _offset(kind: Any, name: str) -> int:
    """Returns where an instance of the class keeps this slot, in bytes."""
    probe, marker = object.__new__(kind), object()
    setattr(probe, name, marker)
    words = (ctypes.c_size_t * (kind.__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(id(marker))


class SlotBuilder:
    """Fills the argument block that `backends.llvm.arguments` describes, a parameter at a time."""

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
        """Ends the block, and runs the kernel on it. Returns False if no shortcut is possible.

        `copies` maps the positions of inputs to addresses, to which the kernel itself copies them.
        """
        options = settings.options
        contiguities = [self._slots[k].layout.contiguity for k in self._program.arrays]
        executable: Any = self._program.executable(options, contiguities)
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
        """Emits an instruction whose result is the next word of the block."""
        self._word += 1
        return self.out.emit(code, source, constant, to=self._word - 1)

    def _field(self, owner: Register, like: Any, name: str) -> Register:
        return self.out.emit(Code.LOAD, owner, _offset(like.__class__, name))

    def _require_type(self, value: Register, like: object) -> None:
        self.out.require_is(self.out.emit(Code.LOAD, value, _TYPE), type(like))

    def slot(self, value: Register, like: Any) -> None:
        """Adds the next parameter, whose argument is in `value` and must resemble `like`."""
        position, param = next(self._params)
        self._require_type(value, like)
        if param.is_array:
            self._span(value, like, position)
        else:
            self._put(Code.FLOAT if param.dtype.is_float else Code.INTEGER, value, param.dtype.size)

    def _span(self, span: Register, like: Span, position: int) -> tuple[Register, Register]:
        """Adds an array. Returns the registers of its storage and of its layout's `words`."""
        out = self.out
        storage, layout = (self._field(span, like, name) for name in ("storage", "layout"))
        out.require_is(self._field(layout, like.layout, "kind"), like.layout.kind)
        out.require_is(self._field(storage, like.storage, "device"), "cpu")
        out.require_is(self._field(storage, like.storage, "is_traced"), False)
        out.require_is(self._field(storage, like.storage, "pending_launch"), None)
        self._put(Code.INTEGER, out.emit(Code.LOAD, self._field(span, like, "view"), TUPLE_ITEMS))
        words = self._field(layout, like.layout, "words")
        for n in range(2 * len(like.shape)):
            self._put(Code.LOAD, words, BYTES + 16 + 8 * n)
        return storage, words
