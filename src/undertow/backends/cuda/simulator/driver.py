"""The simulator's driver functions, written in Python. Blocks run on real threads."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.resources import files

import numpy as np

from undertow.backends.cuda.driver import (
    CLEAR_NODE,
    COPY_NODE,
    KERNEL_NODE,
    OUT_OF_MEMORY,
    SIGNATURES,
    addresses_of,
)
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
        self._param_counts: dict[int, int] = {}
        self._graphs: dict[int, list[Callable[[int], int]]] = {}  # Each node takes the stream.
        self._handles = itertools.count(1)
        self._run_block = _RUN_BLOCK(_runtime()["sim_run_block"])
        size = ctypes.c_int64.from_address(_runtime()["sim_block_size"]).value
        self._states = [ctypes.create_string_buffer(size) for _ in range(_MULTIPROCESSORS)]
        self._callbacks = {
            name: signature(getattr(self, name, lambda *_: 0))
            for name, signature in SIGNATURES.items()
        }
        self.functions = addresses_of(self._callbacks)

    def load(self, image: bytes, names: Sequence[str]) -> list[int]:
        counts = [f"{name}_params" for name in names]
        library = jit.link(image, [*names, *counts], {n: _runtime()[n] for n in _FOR_THREADS})
        self._libraries.append(library)
        for name, count in zip(names, counts, strict=True):
            self._param_counts[library[name]] = ctypes.c_int64.from_address(library[count]).value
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

    def cuGraphCreate(self, result: int, flags: int) -> int:
        self._graphs[self._new_handle(result)] = []
        return 0

    def cuGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> int:
        self._graphs[self._new_handle(result)] = list(self._graphs[graph])
        return 0

    def cuGraphDestroy(self, graph: int) -> int:
        del self._graphs[graph]
        return 0

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphAddKernelNode(self, result: int, graph: int, *rest: int) -> int:
        kernel, *geometry, params = _unpack(KERNEL_NODE, rest[2])
        places = (ctypes.c_size_t * self._param_counts[kernel]).from_address(params)
        words = [ctypes.create_string_buffer(ctypes.string_at(place, 8)) for place in places]

        def launch(stream: int) -> int:
            own = (ctypes.c_size_t * len(words))(*map(ctypes.addressof, words))
            return self.cuLaunchKernel(kernel, *geometry, 0, stream, ctypes.addressof(own), 0)

        return self._add_node(result, graph, launch, *rest[:2])

    def cuGraphAddMemcpyNode(self, result: int, graph: int, *rest: int) -> int:
        _, source, _, target, nbytes, _, _ = _unpack(COPY_NODE, rest[2])
        copy = partial(self.cuMemcpyDtoDAsync, target, source, nbytes)
        return self._add_node(result, graph, copy, *rest[:2])

    def cuGraphAddMemsetNode(self, result: int, graph: int, *rest: int) -> int:
        address, _, nbytes, _ = _unpack(CLEAR_NODE, rest[2])
        clear = partial(self.cuMemsetD8Async, address, 0, nbytes)
        return self._add_node(result, graph, clear, *rest[:2])

    def _add_node(
        self, result: int, graph: int, node: Callable[[int], int], after: int, count: int
    ) -> int:
        """Appends a node, which must depend on just the one before it."""
        nodes = self._graphs[graph]
        dependencies = [ctypes.c_size_t.from_address(after + 8 * k).value for k in range(count)]
        if dependencies != [len(nodes)] * bool(nodes):
            return _INVALID_VALUE
        nodes.append(node)
        ctypes.c_size_t.from_address(result).value = len(nodes)
        return 0

    def cuGraphLaunch(self, graph: int, stream: int) -> int:
        return next(filter(None, (node(stream) for node in self._graphs[graph])), 0)

    def _new_handle(self, result: int) -> int:
        handle = ctypes.c_size_t.from_address(result).value = next(self._handles)
        return handle


def _unpack(layout: struct.Struct, address: int) -> tuple[int, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))


def _move(target: int, source: int, nbytes: int) -> int:
    if not (0 < target < DEVICE_OFFSET and 0 < source < DEVICE_OFFSET):
        return _INVALID_VALUE
    ctypes.memmove(target, source, nbytes)
    return 0
