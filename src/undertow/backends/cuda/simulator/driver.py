"""The simulator's driver functions, written in Python. Blocks run on real threads."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from undertow.backends.cuda.driver import OUT_OF_MEMORY, SIGNATURES
from undertow.backends.cuda.simulator.thread import DEVICE_OFFSET
from undertow.backends.llvm import cache as disk
from undertow.backends.llvm import jit
from undertow.system import physical_memory

_MULTIPROCESSORS = 4
_MEMORY = physical_memory() // 2
_MOST_POISONED = 1 << 20  # This many bytes of a new allocation are set to NaN.
_INVALID_VALUE, _LAUNCH_FAILED = 1, 719
_FOR_THREADS = ("sim_arrive", "sim_must_wait", "sim_exchange", "sim_shared", "sim_suspended")
_RUN_BLOCK = ctypes.CFUNCTYPE(ctypes.c_uint8, *[ctypes.c_void_p] * 3, *[ctypes.c_uint] * 2)


@cache
def _runtime() -> jit.Library:
    text = files(__package__).joinpath("simulator.ll").read_text()
    key = disk.key(text, repr(jit.host()))
    _, code = next(iter(disk.variants(key)), (None, b""))
    if not code:
        disk.add(key, None, code := jit.compile_object(text, jit.host()))
    return jit.link(code, [*_FOR_THREADS, "sim_run_block", "sim_block_size"], {})


class Simulator:
    """A driver whose work is done when a call returns, so streams and events do nothing."""

    architecture: int | None = None
    multiprocessors = _MULTIPROCESSORS
    context = pool = event = 1

    def __init__(self) -> None:
        self._memory: dict[int, np.ndarray] = {}
        self._used = 0
        self._libraries: list[jit.Library] = []
        self._run_block = _RUN_BLOCK(_runtime()["sim_run_block"])
        size = ctypes.c_int64.from_address(_runtime()["sim_block_size"]).value
        self._states = [ctypes.create_string_buffer(size) for _ in range(_MULTIPROCESSORS)]
        self._callbacks = {
            name: signature(getattr(self, name, lambda *_: 0))
            for name, signature in SIGNATURES.items()
        }
        self.functions = {
            name: ctypes.c_size_t.from_buffer(callback).value
            for name, callback in self._callbacks.items()
        }

    def load(self, image: bytes, names: Sequence[str]) -> list[int]:
        library = jit.link(image, names, {name: _runtime()[name] for name in _FOR_THREADS})
        self._libraries.append(library)
        return [library[name] for name in names]

    def map_host_memory(self, nbytes: int) -> tuple[int, int]:
        address = self._allocate(nbytes)
        return address - DEVICE_OFFSET, address

    def describe(self, status: int) -> str:
        if status == _LAUNCH_FAILED:
            return "the threads of a block wait for one another for ever"
        return "out of memory" if status == OUT_OF_MEMORY else "not an address on the device"

    def _allocate(self, nbytes: int) -> int:
        memory = np.empty(nbytes + 256, np.uint8)
        memory[:_MOST_POISONED] = 0xFF
        address = -(-memory.ctypes.data // 256) * 256 + DEVICE_OFFSET
        self._memory[address] = memory
        self._used += memory.size
        return address

    def cuMemAllocFromPoolAsync(self, result: int, nbytes: int, pool: int, stream: int) -> int:
        if self._used + nbytes > _MEMORY:
            return OUT_OF_MEMORY
        ctypes.c_uint64.from_address(result).value = self._allocate(nbytes)
        return 0

    def cuMemFreeAsync(self, address: int, stream: int) -> int:
        if address not in self._memory:
            return _INVALID_VALUE
        self._used -= self._memory.pop(address).size
        return 0

    def cuMemcpyDtoDAsync(self, target: int, source: int, nbytes: int, stream: int) -> int:
        return _move(target - DEVICE_OFFSET, source - DEVICE_OFFSET, nbytes)

    def cuMemcpyHtoDAsync(self, target: int, source: int, nbytes: int, stream: int) -> int:
        return _move(target - DEVICE_OFFSET, source, nbytes)

    def cuMemcpyDtoHAsync(self, target: int, source: int, nbytes: int, stream: int) -> int:
        return _move(target, source - DEVICE_OFFSET, nbytes)

    def cuMemsetD8Async(self, target: int, byte: int, nbytes: int, stream: int) -> int:
        if target < DEVICE_OFFSET:
            return _INVALID_VALUE
        ctypes.memset(target - DEVICE_OFFSET, byte, nbytes)
        return 0

    def cuLaunchKernel(self, kernel: int, blocks: int, *rest: int) -> int:
        _, _, threads, _, _, _, _, params, _ = rest
        numbers, stuck = iter(range(blocks)), []

        def multiprocessor(state: ctypes.Array[ctypes.c_char]) -> None:
            for number in numbers:
                if not self._run_block(kernel, params, state, number, threads) & 1:
                    stuck.append(number)

        workers = [
            threading.Thread(target=multiprocessor, args=[s]) for s in self._states[1:blocks]
        ]
        for worker in workers:
            worker.start()
        multiprocessor(self._states[0])
        for worker in workers:
            worker.join()
        return _LAUNCH_FAILED if stuck else 0 if blocks else _INVALID_VALUE


def _move(target: int, source: int, nbytes: int) -> int:
    if not (0 < target < DEVICE_OFFSET and 0 < source < DEVICE_OFFSET):
        return _INVALID_VALUE
    ctypes.memmove(target, source, nbytes)
    return 0
