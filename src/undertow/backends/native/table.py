"""A table of launches, which native code runs with no Python between them.

A row is a header, an argument block, and relocations. Each relocation names a word of the block
and one of the base addresses that a run is given, which is added to that word. So one table serves
any memory.
"""

import array
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from undertow.backends.llvm import cache as disk
from undertow.backends.llvm import jit
from undertow.backends.llvm.sites import Sites
from undertow.backends.native import copy, library
from undertow.backends.native.call import CallTable, _Variant, failure
from undertow.backends.native.entry import Entry

Address = tuple[int, int]  # These are the number of a base address, and an offset from it.

_pack_arguments = struct.Struct("4Q").pack
_exported: set[CallTable] = set()


class Table:
    def __init__(self, threads: int) -> None:
        self._threads, self.count = threads, 0
        self._words = array.array("q")
        self._callees: set[CallTable] = set()

    def add(self, callee: CallTable, block: bytes, relocations: Sequence[int]) -> None:
        """Appends a launch. `relocations` has pairs of a word's position and a base's number."""
        self._words.extend((callee.address, len(block) // 8, len(relocations) // 2))
        self._words.frombytes(block)
        self._words.extend(relocations)
        self._callees.add(callee)
        self.count += 1

    def add_copy(self, target: Address, source: Address | None, nbytes: int, threads: int) -> None:
        """Appends a copy of at least one byte, on this many threads. None stands for zeros."""
        offset = source[1] if source else 0
        block = struct.pack("6q", target[1], offset, nbytes, copy.share(nbytes, threads), 0, 0)
        self.add(_copier(), block, (0, target[0], 1, source[0]) if source else (0, target[0]))

    def export(self) -> np.ndarray:
        """Returns, for native callers, the words that follow, and then the rows.

        They are the entry and the kernel that run a table, the number of threads, and the number
        of rows. No one can tell when the last caller has gone, so the kernels stay loaded for good.
        """
        _exported.update(self._callees)
        fields = _entry().fields
        return np.array([id(fields), fields[0], self._threads, self.count, *self._words], np.int64)

    def run(self, bases: "array.array[int]", times: int = 0) -> None:
        rows = self._words.buffer_info()[0]
        block = _pack_arguments(rows, self.count, bases.buffer_info()[0], times)
        _entry().call(block, self._threads)

    def run_timed(self, bases: "array.array[int]") -> np.ndarray:
        """Runs the table, and returns the seconds that each row took."""
        times = np.zeros(self.count + 1, np.int64)
        self.run(bases, times.ctypes.data)
        return np.diff(times) * 1e-9


@cache
def _entry() -> Entry:
    source = Path(__file__).with_name("table.ll").read_text(encoding="utf-8")
    machine = jit.host()
    key = disk.key(source, *machine)
    if stored := disk.variants(key):
        _, code = stored[0]
    else:
        code = jit.compile_object(source, machine, is_handwritten=True)
        disk.add(key, None, code)
    imports = {name: library.address(name) for name in ("ut_call", "ut_now")}
    linked = jit.link(code, ["run_table"], imports)
    return Entry(linked["run_table"], linked, _failure, Sites().print)


def _failure(_: int, words: Sequence[int]) -> Exception:
    """Returns the error of the launch that failed. `ut_call` has appended its site and variant."""
    *values, site, variant = words
    return failure(_Variant.from_address(variant).sites, site, values)


@cache
def _copier() -> CallTable:
    never_needed: Any = None  # The one variant accepts every block.
    callee = CallTable(never_needed, words=6)
    callee.append(copy._entry(), Sites())
    return callee
