"""Recycles host memory, so that a repeated call takes no page faults."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from undertow.system import physical_memory

ALIGNMENT = 64
_PAGE = 4096
_MOST_IDLE = min(physical_memory() // 8, 4 << 30)
_ALWAYS_KEPT = 16 << 20


@dataclass(slots=True)
class _Block:
    address: int
    size: int
    memory: Any


class Pool:
    """Idle blocks, by size.

    It takes no lock, because each operation on a list is atomic and the counts may be slightly off.
    Idle blocks of other sizes are freed before the total would pass 5/4 of the most ever in use.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, list[_Block]] = {}
        self.idle = self.total = self.peak = self.made = 0

    def take(self, size: int) -> _Block:
        try:
            block = self.blocks[size].pop()
        except (KeyError, IndexError):
            return self._make(size)
        self.idle -= size
        return block

    def give(self, block: _Block) -> None:
        size = block.size
        if self.idle + size > _MOST_IDLE:
            self.total -= size
        else:
            self.idle += size
            self.blocks.setdefault(size, []).append(block)

    def _make(self, size: int) -> _Block:
        peak = max(self.peak, self.total - self.idle + size)
        self._shrink_to(max(peak + peak // 4, _ALWAYS_KEPT) - size)
        # Large blocks start at staggered places in a page, or they would share cache sets.
        stagger = self.made * 5 * ALIGNMENT % _PAGE if size >= 16 * _PAGE else 0
        try:
            memory = np.empty(size + stagger + ALIGNMENT, np.uint8)
        except MemoryError:  # The process has a limit, and idle blocks count towards it.
            self._shrink_to(0)
            memory = np.empty(size + stagger + ALIGNMENT, np.uint8)
        start = memory.__array_interface__["data"][0] + stagger
        self.peak, self.total, self.made = peak, self.total + size, self.made + 1
        return _Block(start + -start % ALIGNMENT, size, memory)

    def _shrink_to(self, total: int) -> None:
        if self.total <= total:
            return
        for size in sorted(self.blocks, reverse=True):
            blocks = self.blocks[size]
            while self.total > total and blocks:
                del blocks[-1:]
                self.total -= size
                self.idle -= size


pool = Pool()


class Lease:
    """At least `nbytes` of uninitialised memory, which the pool gets back when this dies."""

    __slots__ = ("address", "block")

    def __init__(self, nbytes: int) -> None:
        # Each power of two has eight sizes.
        step = ALIGNMENT if nbytes < 1024 else 1 << nbytes.bit_length() - 4
        self.block = block = pool.take(nbytes + -nbytes % step or step)
        self.address = block.address

    def __del__(self, pool: Pool = pool) -> None:  # Globals are gone when Python exits.
        try:
            pool.give(self.block)
        except AttributeError:  # `__init__` raised.
            pass
