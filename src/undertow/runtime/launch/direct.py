"""Launches on the CPU backend that take their arguments straight from Python's objects.

A signature holds all that decides how arguments are bound: their types, the layouts and flags of
the arrays, and the options. Launches with one signature differ only in addresses and numbers. So
the argument block of one is kept, and `backends/native/cpython/direct.ll` fills in those words.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from undertow.backends.locks import compiler_lock
from undertow.ir.types import F32
from undertow.runtime.launch.program import Program, Slots
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import Options

_MOST_SIGNATURES = 256

# The native code reads these by position.
_TYPES = Span, np.ndarray, float, np.floating, int, np.integer, tuple, type(None)
_ATTRIBUTES = (
    "_span",
    "layout",
    "address",
    "writeable",
    "storage",
    "watchers",
    "is_traced",
    "device",
)
_BIND = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)


class DirectLaunches:
    """The known signatures of one kernel. An instance of `wrapper` stands for its `_span`.

    `launch(args, options)` returns True if it ran the kernel. Otherwise it returns a signature to
    `add`, or None if these arguments cannot go this way.
    """

    def __init__(self, wrapper: type | None = None) -> None:
        with compiler_lock:  # The import is late because the Python backend never loads LLVM.
            from undertow.backends.native.library import address

        self._known: dict[bytes, tuple[Any, ...]] = {}
        state = self._known, wrapper, *_TYPES, *_ATTRIBUTES, "dtype"
        self.launch: Callable[..., Any] = _BIND(address("ut_bind_direct"))(state)

    def add(
        self,
        signature: bytes,
        program: Program,
        slots: Slots,
        options: Options,
        args: Sequence[Any] | None = None,
        is_valid: Callable[[], bool] | None = None,
    ) -> None:
        """Keeps a launch that has run.

        If the signature is that of the user's `args`, a later launch needs `is_valid` to return
        True, and its arrays to lie apart.
        """
        from undertow.backends.llvm.arguments import packer, word_positions

        params = program.function.params
        if any(param.dtype.is_half and not param.is_array for param in params):
            return
        executable: Any = program.executable(
            options, [slots[k].layout.contiguity for k in program.arrays]
        )
        block = packer(params)([x.view if type(x) is Span else x for x in slots], options.threads)
        rows: list[int] = []
        for param, position, slot in zip(params, word_positions(params), slots, strict=True):
            if param.is_array:
                rows += position, False, *((slot.layout.low, slot.layout.high) if args else (0, 0))
            elif param.dtype.is_float == (type(slot) is float):
                rows += position, param.dtype is F32, 0, 0
            else:
                return
        if len(self._known) >= _MOST_SIGNATURES:
            self._known.clear()
        named = [slots[k].layout for k in program.arrays], [*_identities(args or ())]
        packed = struct.pack(f"{len(rows)}q", *rows)
        self._known[signature] = is_valid, executable.entries, block, packed, named


def _identities(args: Sequence[Any]) -> Iterator[object]:
    """Yields the types and dtypes that a signature names by address, which must stay alive."""
    for x in args:
        yield x.dtype if type(x) is np.ndarray else type(x)
        if isinstance(x, tuple):
            yield from _identities(x)
