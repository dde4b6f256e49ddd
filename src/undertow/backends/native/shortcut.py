"""Calls from Python that go straight to a kernel, with no Python code run on the way.

A shortcut is a list of instructions for a small machine in `shortcut.ll`. They test that a call is
like one that was seen before, and gather the kernel's argument block in the first registers.
"""

import ctypes
import itertools
from array import array
from collections.abc import Callable
from typing import Any

from undertow.backends.native import library as runtime
from undertow.backends.native.library import INPUTS, STATUS, Code

_BIND = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
_MOST_SHORTCUTS = 16

Register = int


class Shortcut:
    """Builds the instructions for a call with `arity` arguments, and a block of `words`."""

    def __init__(self, arity: int, words: int) -> None:
        self._instructions: list[tuple[int, ...]] = [(Code.EQUAL, 0, INPUTS + 1, arity)]
        self._objects: list[object] = []
        self._free = itertools.count(words + 1)

    def emit(self, code: Code, b: Register = 0, c: int = 0, to: Register | None = None) -> Register:
        to = next(self._free) if to is None else to
        self._instructions.append((code, to, b, c))
        return to

    def argument(self, position: int) -> Register:
        return self.emit(Code.LOAD, INPUTS, 8 * position)

    def address(self, value: object) -> int:
        self._objects.append(value)
        return id(value)

    def constant(self, value: object) -> Register:
        return self.emit(Code.CONSTANT, 0, self.address(value))

    def attribute(self, owner: Register, name: str) -> Register:
        return self.emit(Code.ATTRIBUTE, owner, self.address(name))

    def require(self, word: Register, value: int) -> None:
        self.emit(Code.EQUAL, word, value, to=0)

    def require_is(self, word: Register, value: object) -> None:
        self.require(word, self.address(value))

    def require_length(self, container: Register, length: int) -> None:
        self.require(self.emit(Code.LENGTH, container), length)

    def buffer(self, memory: Any) -> Register:
        """The address of a ctypes object."""
        self._objects.append(memory)
        return self.emit(Code.CONSTANT, 0, ctypes.addressof(memory))

    def plus(self, word: Register, number: int) -> Register:
        return self.emit(Code.ADD, word, self.emit(Code.CONSTANT, 0, number))

    def run(self, block: Register, entries: list[Any], threads: int) -> None:
        """Nothing that follows may call Python, since an exception may be pending."""
        self._instructions.append((Code.RUN, block, self.constant(entries), threads))

    def finish(self) -> tuple[Any, ...] | None:
        """None if there are too few registers."""
        if self.emit(Code.END) >= STATUS:
            return None
        words = itertools.chain.from_iterable(self._instructions)
        return array("q", words).tobytes(), self._objects


class Shortcuts:
    """`call` tries each shortcut, newest first, and then `fallback`."""

    def __init__(self, fallback: Callable[..., Any]) -> None:
        self._table: list[tuple[Any, ...]] = []
        bind = _BIND(runtime.address("ut_bind_shortcuts"))
        self.call: Callable[..., Any] = bind((self._table, fallback))

    def add(self, shortcut: tuple[Any, ...]) -> None:
        others = [each for each in self._table if each[0] != shortcut[0]]
        self._table[:] = [shortcut, *others[: _MOST_SHORTCUTS - 1]]

    def remove(self, shortcut: object) -> None:
        self._table[:] = [each for each in self._table if each is not shortcut]
