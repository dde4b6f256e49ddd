"""Device memory, and when a freed block may be used again.

Our own work is in order, so a block that only we have used can be reused at once. A block that was
lent to another library may still be in use on that library's stream. If that stream is known to
exist, our stream waits for it, which does not stall the host. Otherwise the block is set aside, and
one wait for the whole device later clears all such blocks.

Memory that we have borrowed from another library is set aside too, until our stream has finished.
"""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from undertow.backends.cuda.driver import OUT_OF_MEMORY
from undertow.backends.cuda.streams import Stream

_MOST_IDLE = 512 << 20  # This many freed bytes stay in lists, which are faster than the driver.
_MOST_SET_ASIDE = 256 << 20  # More bytes than this are worth a wait for the whole device.
_LEAST_BORROWED = 64 << 10  # A smaller loan counts as this many bytes, which limits their number.


class _Device(Protocol):
    api: Any
    context: Any
    lock: Any

    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
    def call(self, function: Any, *args: Any) -> int: ...
    def drain(self) -> None: ...
    def order(self, first: int, then: int) -> None: ...
    def require(self, status: int) -> None: ...


class _Block(NamedTuple):
    address: int
    nbytes: int


class Allocator:
    def __init__(self, device: _Device) -> None:
        self._device = device
        self._idle: dict[int, list[int]] = {}  # These are the addresses of free blocks, by size.
        self._idle_bytes = 0
        # A borrower is None if its stream may have been destroyed.
        self._borrowers: dict[int, dict[int, Stream | None]] = {}
        self._returned: list[tuple[_Block, dict[int, Stream | None]]] = []
        self._set_aside: list[_Block] = []
        self._set_aside_bytes = 0
        self._borrowed: list[Callable[[], None]] = []  # Each gives a block back to its library.
        self._borrowed_bytes = 0

    def allocate(self, nbytes: int) -> int:
        device = self._device
        if self._returned:
            with device:
                self._reclaim()
        if blocks := self._idle.get(nbytes):
            try:
                address = blocks.pop()
            except IndexError:  # Another thread took the last block.
                return self.allocate(nbytes)
            self._idle_bytes -= nbytes
            return address
        with device:
            result, context = ctypes.c_uint64(), device.context
            args = ctypes.byref(result), nbytes, context.pool, context.stream
            if self._idle_bytes > _MOST_IDLE // 2:  # Their sizes are no longer asked for.
                self._release_idle()
            status = device.api.cuMemAllocFromPoolAsync(*args)
            if status == OUT_OF_MEMORY:
                self.release_unused()
                status, context.asked = device.api.cuMemAllocFromPoolAsync(*args), nbytes
            device.require(status)
            return result.value

    def record_loan(self, address: int, handle: int, stream: Stream | None) -> None:
        borrowers = self._borrowers.setdefault(address, {})
        borrowers[handle] = stream or borrowers.get(handle)

    def free(self, address: int, nbytes: int) -> None:
        """Takes a block back. A finaliser may call this at any moment, so it never waits."""
        device = self._device
        if borrowers := self._borrowers.pop(address, None):
            self._returned.append((_Block(address, nbytes), borrowers))
        elif self._idle_bytes + nbytes > _MOST_IDLE and device.lock.acquire(blocking=False):
            device.call(device.api.cuMemFreeAsync, address, device.context.stream)
            device.lock.release()
        else:
            self._idle_bytes += nbytes
            self._idle.setdefault(nbytes, []).append(address)

    def return_later(self, give_back: Callable[[], None], nbytes: int) -> None:
        """Calls `give_back` once all that has been launched has finished."""
        self._borrowed.append(give_back)
        self._borrowed_bytes += max(nbytes, _LEAST_BORROWED)
        if self._borrowed_bytes > _MOST_SET_ASIDE:
            self._device.drain()

    def take_borrowed(self) -> list[Callable[[], None]]:
        """Returns the functions to call after the wait that is about to begin."""
        self._borrowed_bytes, taken = 0, []
        with contextlib.suppress(IndexError):
            while True:
                taken.append(self._borrowed.pop())
        return taken

    def release_unused(self) -> None:
        """Gives every free block back to the driver. The device's lock must be held."""
        self._reclaim()
        self._reclaim_set_aside()
        self._release_idle()
        self._device.drain()

    def _reclaim(self) -> None:
        """Frees the blocks that other libraries have returned."""
        device = self._device
        while self._returned:
            block, borrowers = self._returned.pop()
            if None in borrowers.values():
                self._set_aside.append(block)
                self._set_aside_bytes += block.nbytes
                continue
            for handle in borrowers:
                device.order(first=handle, then=device.context.stream)
            self.free(*block)
        if self._set_aside_bytes > _MOST_SET_ASIDE:
            self._reclaim_set_aside()

    def _reclaim_set_aside(self) -> None:
        device, blocks = self._device, self._set_aside
        if blocks:
            self._set_aside, self._set_aside_bytes = [], 0
            device.require(device.call(device.api.cuCtxSynchronize))
            for block in blocks:
                self.free(*block)

    def _release_idle(self) -> None:
        device, self._idle_bytes = self._device, 0
        for blocks in list(self._idle.values()):
            while blocks:
                device.call(device.api.cuMemFreeAsync, blocks.pop(), device.context.stream)
