"""A stand-in for NVIDIA's driver, which records its calls and rejects illegal ones.

It takes real PTX but runs none, so it shows calls, grids and the order between streams, and not
results. Its memory is the simulator's.
"""

import ctypes
import re
import threading
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from undertow.backends.cuda.driver import OUT_OF_MEMORY, SIGNATURES, addresses_of, load_ptx
from undertow.backends.cuda.simulator.driver import Simulator

INVALID_VALUE, INVALID_PTX, NOT_FOUND = 1, 218, 500
SYNCS = ("cuCtxSynchronize", "cuStreamSynchronize")


class Illegal(Exception):
    pass


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    stream: int


def _require(condition, message):
    if not condition:
        raise Illegal(message)


class StandIn(Simulator):
    """Streams other than 0 are non-blocking, like PyTorch's.

    Each stream has a vector clock, which says how much of every stream's work precedes its next
    operation. Two uses of a block of memory are a race unless one precedes the other. A launch is
    taken to write every block whose address it is given.
    """

    multiprocessors = 132

    def __init__(self, architecture=90):
        super().__init__()
        self.architecture = architecture
        self.calls, self.launches, self.modules, self.faults = [], [], [], []
        self.capacity, self.compile_error = 1 << 40, None
        self.capturing = set()  # Another library is capturing a graph on these streams.
        self._sizes, self._last_uses, self._kernels = {}, defaultdict(dict), []
        self._clocks, self._finished, self._event_clock = {0: {}}, {}, None
        self._streams = iter(range(0x100, 1 << 30, 0x100))
        self._local = threading.local()
        self._callbacks = {name: type(self._checked(name)) for name, type in SIGNATURES.items()}
        self.functions = addresses_of(self._callbacks)

    def _checked(self, name):
        def call(*args):
            self.calls.append(name)
            try:
                has_context = getattr(self._local, "depth", 0) or name == "cuCtxPushCurrent"
                _require(has_context, "no context is current")
                return getattr(self, name)(*[arg or 0 for arg in args]) or 0
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                return INVALID_VALUE

        return call

    # These are for tests, which play the part of another library.

    def create_stream(self):
        self._clocks[handle := next(self._streams)] = {}
        return handle

    def destroy_stream(self, handle):
        self._clocks[handle, "destroyed"] = self._clocks.pop(handle)

    def use(self, address, stream):
        """Queues work on the block that holds `address`."""
        clock = self._clock(stream)
        clock[stream] = clock.get(stream, 0) + 1
        uses = self._last_uses[self._block(address)]
        for other, time in uses.items():
            is_ordered = time <= max(clock.get(other, 0), self._finished.get(other, 0))
            _require(is_ordered, f"stream {stream:#x} races with stream {other:#x}")
        uses[stream] = clock[stream]

    def syncs(self):
        return sum(name in SYNCS for name in self.calls)

    def used(self):
        return sum(self._sizes.values())

    def _clock(self, stream):
        _require(stream in self._clocks, f"{stream:#x} is not a stream")
        _require(stream not in self.capturing, "the stream is being captured")
        return self._clocks[stream]

    def _block(self, address):
        return next((a for a, size in self._sizes.items() if a <= address < a + size), None)

    def _use_range(self, address, nbytes, stream):
        start = self._block(address)
        _require(start and address + nbytes <= start + self._sizes[start], "outside any block")
        self.use(address, stream)

    # The rest is the driver's interface.

    def load(self, image, names):
        self.cuCtxPushCurrent(self.context)
        try:
            return load_ptx(self, image, names)
        finally:
            self.cuCtxPopCurrent(0)

    def describe(self, status):
        return f"status {status} {self.faults}"

    def cuCtxPushCurrent(self, context):
        _require(context == self.context, "not a context")
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def cuCtxPopCurrent(self, result):
        self._local.depth -= 1

    def cuCtxSynchronize(self):
        for clock in self._clocks.values():
            _merge(self._finished, clock)

    def cuStreamSynchronize(self, stream):
        _merge(self._finished, self._clock(stream))

    def cuStreamIsCapturing(self, stream, result):
        _require(stream in self._clocks, "not a stream")
        ctypes.c_int.from_address(result).value = stream in self.capturing

    def cuGraphLaunch(self, graph, stream):
        self._clock(stream)
        return super().cuGraphLaunch(graph, stream)

    def cuEventRecord(self, event, stream):
        _require(event == self.event, "not an event")
        self._event_clock = dict(self._clock(stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        _require(event == self.event and self._event_clock is not None, "not a recorded event")
        _merge(self._clock(stream), self._event_clock)

    def cuMemAllocFromPoolAsync(self, result, nbytes, pool, stream):
        _require(pool == self.pool and nbytes, "not a pool, or no size")
        if self.used() + nbytes > self.capacity:
            return OUT_OF_MEMORY
        address = ctypes.c_uint64.from_address(result).value = self._allocate(nbytes)
        self._sizes[address] = nbytes
        self.use(address, stream)

    def cuMemFreeAsync(self, address, stream):
        _require(address in self._sizes, "not the start of a block")
        self.use(address, stream)
        del self._sizes[address], self._last_uses[address]
        return super().cuMemFreeAsync(address, stream)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._use_range(source, nbytes, stream)
        self._use_range(target, nbytes, stream)
        return super().cuMemcpyDtoDAsync(target, source, nbytes, stream)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._use_range(target, nbytes, stream)
        return super().cuMemcpyHtoDAsync(target, source, nbytes, stream)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._use_range(source, nbytes, stream)
        return super().cuMemcpyDtoHAsync(target, source, nbytes, stream)

    def cuMemsetD8Async(self, target, byte, nbytes, stream):
        self._use_range(target, nbytes, stream)
        return super().cuMemsetD8Async(target, byte, nbytes, stream)

    def cuModuleLoadDataEx(self, result, image, count, options, values):
        options = (ctypes.c_int * count).from_address(options)
        given = dict(zip(options, (ctypes.c_size_t * count).from_address(values), strict=True))
        if self.compile_error:
            log = self.compile_error.encode()[: given[6]]
            ctypes.memmove(given[5], log, len(log))
            return INVALID_PTX
        ptx = image.decode()
        _require(int(re.search(r"\.target sm_(\d+)", ptx)[1]) <= self.architecture, "too new")
        self.modules.append(ptx)
        ctypes.c_size_t.from_address(result).value = len(self.modules)

    def cuModuleGetFunction(self, result, module, name):
        name = name.decode()
        entry = re.search(rf"\.entry {name}\(([^)]*)\)([^{{]*)", self.modules[module - 1])
        if not entry:
            return NOT_FOUND
        limit = re.search(r"\.maxntid (\d+)", entry[2])
        is_pointer = [".ptr" in param for param in entry[1].split(".param")[1:]]
        self._kernels.append((name, is_pointer, int(limit[1]) if limit else 1024))
        self._param_counts[len(self._kernels)] = len(is_pointer)
        ctypes.c_size_t.from_address(result).value = len(self._kernels)

    def cuLaunchKernel(self, kernel, blocks, *rest):
        rows, layers, threads, height, depth, shared_bytes, stream, params, extra = rest
        name, is_pointer, most_threads = self._kernels[kernel - 1]
        _require(0 < blocks < 2**31 and 0 < threads <= most_threads, "an impossible grid")
        _require((rows, layers, height, depth, shared_bytes, extra) == (1, 1, 1, 1, 0, 0), "extras")
        self._clock(stream)
        for k in (k for k, flag in enumerate(is_pointer) if flag):
            place = ctypes.c_size_t.from_address(params + 8 * k).value
            address = ctypes.c_uint64.from_address(place).value
            if self._block(address):
                self.use(address, stream)
            else:  # An empty array has no address, and the failure record is host memory.
                _require(not address or address in self._memory, "a pointer outside any block")
        self.launches.append(Launch(name, blocks, threads, stream))


def _merge(clock, other):
    for stream, time in other.items():
        clock[stream] = max(time, clock.get(stream, 0))


class Libraries:
    """Stand-ins for the little of PyTorch and CuPy that says which stream is current."""

    def __init__(self):
        self.torch_stream = self.cupy_stream = 0
        self.torch = SimpleNamespace(
            cuda=SimpleNamespace(is_initialized=lambda: True),
            _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda index: self.torch_stream),
        )
        self.cupy = SimpleNamespace(cuda=SimpleNamespace(get_current_stream=self._cupy_stream))

    def _cupy_stream(self, index):
        return SimpleNamespace(ptr=self.cupy_stream)
