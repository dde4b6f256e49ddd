"""A GPU as this process uses it: its stream, its memory, and failures that are yet to be raised.

All work goes on the caller's current stream. When that changes, the new stream first waits for the
old one. So everything that undertow does on a device happens in the order of the calls.
"""

import atexit
import ctypes
import enum
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from undertow.backends.cuda import streams
from undertow.backends.cuda.allocator import Allocator
from undertow.backends.cuda.driver import OUT_OF_MEMORY, SIGNATURES, Driver, Nvidia, addresses_of
from undertow.backends.cuda.guesses import OutOfRoom
from undertow.backends.llvm.sites import Sites
from undertow.backends.locks import ResetOnFork

_WORKSPACE = 32 << 20  # This many bytes serve as scratch for one kernel after another.
_RECORD_WORDS = 8192
_MOST_SITES = 1 << 24  # A module has at most this many sites.
_SMALL_UPLOAD = 64 << 10
# A kernel that adds its launches to a graph calls `graphs.Builder` for these.
_FOR_GRAPHS = ("cuLaunchKernel", "cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemcpyDtoDAsync")
_UNSPECIFIED_STREAM = -1  # With this, a DLPack consumer takes care of the order itself.


class Status(enum.IntEnum):
    """The statuses that compiled host code returns in addition to CUDA's own."""

    DECLINED = -1  # The code was specialised for other sizes.
    RAISED = -2  # A callback raised the exception in `Device.raised`.


class Context(ctypes.Structure):
    """What compiled host code knows of a device. `host.ll` describes the fields."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in "cuda stream pool workspace workspace_size used asked claim record".split()
    )


class Device(ResetOnFork):
    """`with device:` takes the lock and makes the context current, for driver calls from Python."""

    def __init__(self, name: str, index: int, driver: Driver) -> None:
        self.name, self.index, self.driver = name, index, driver
        self._is_ready = False
        super().__init__()
        self.may_fail = False  # A launch that can fail has not been waited for.
        # These are the storages that were written whole since the first such launch.
        self.suspects: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_run_out = False  # A kernel in a graph has failed with `OutOfRoom`.
        self.graph_builder: Any = None
        self.raised: BaseException | None = None
        self.context = context = Context(cuda=driver.context, pool=driver.pool)
        self.api = SimpleNamespace(**{n: SIGNATURES[n](f) for n, f in driver.functions.items()})
        self._popped = ctypes.byref(ctypes.c_void_p())
        self.allocator = Allocator(self)
        self._modules: list[tuple[Sites, Any]] = []
        # These run the calls at each site, given a block's address.
        self.calls: dict[int, Callable[[int], None]] = {}
        self._stream = streams.Stream()
        self._caller = threading.current_thread()
        self._unreported: dict[threading.Thread, Exception] = {}
        record, context.record = driver.map_host_memory(8 * _RECORD_WORDS)
        self._record = (ctypes.c_int64 * _RECORD_WORDS).from_address(record)
        self._record[0] = 0
        context.workspace, context.workspace_size = self.allocate(_WORKSPACE), _WORKSPACE
        context.claim = self.allocate(256)
        self.clear(context.claim, 4)
        self._callbacks = _callbacks(self), _graph_callbacks(self)
        self.imports = driver.functions | addresses_of(self._callbacks[0])
        self.graph_imports = self.imports | addresses_of(self._callbacks[1])
        self._is_ready = True
        atexit.register(self.settle)

    def reset_in_child(self) -> None:
        """Forgets what other threads were doing at the fork. CUDA itself cannot be used then."""
        super().reset_in_child()
        survivor = threading.current_thread()
        if not self._is_ready or self.driver.architecture:
            return
        self._unreported = {t: error for t, error in self._unreported.items() if t is survivor}
        if self._caller is not survivor:
            self._caller, self.may_fail, self.raised, self.context.used = survivor, False, None, 0
            self._clear_failure()

    def begin(self) -> None:
        """Moves to the caller's stream, and raises any known failure. The lock must be held."""
        if self.driver.architecture:
            stream = streams.current_stream(self.index)
            if stream.handle != streams.DEFAULT:
                self._require_not_capturing(stream.handle)
            self.order(first=self.context.stream, then=stream.handle)
            self.context.stream, self._stream = stream.handle, stream
            if stream.follows_default:
                self.order(first=streams.DEFAULT, then=stream.handle)
        caller = threading.current_thread()
        if caller is not self._caller:
            if self.may_fail and (failure := self._take_failure()):
                self._unreported[self._caller] = failure
            self._caller = caller
        if self._unreported:
            for thread in list(self._unreported):
                if thread is caller or not thread.is_alive():
                    raise self._unreported.pop(thread)
        if self._record[0]:
            self.wait()

    def _require_not_capturing(self, stream: int) -> None:
        status = ctypes.c_int()
        self.require(self.call(self.api.cuStreamIsCapturing, stream, ctypes.byref(status)))
        if status.value:
            raise RuntimeError(
                "undertow cannot run while another library captures a CUDA graph, which would keep "
                "the addresses of memory that undertow reuses; ut.jit makes graphs of its own"
            )

    def end(self) -> None:
        """Follows the work that came after `begin`. The lock must still be held."""
        if self._stream.follows_default:
            self.order(first=self._stream.handle, then=streams.DEFAULT)

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            self.begin()
            self.require(self.api.cuCtxPushCurrent(self.context.cuda))
        except BaseException:
            self.lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            self.api.cuCtxPopCurrent(self._popped)
            self.end()
        finally:
            self.lock.release()

    def call(self, function: Callable[..., int], *args: Any) -> int:
        """Calls a driver function with the context current, and returns its status."""
        self.api.cuCtxPushCurrent(self.context.cuda)
        status = function(*args)
        self.api.cuCtxPopCurrent(self._popped)
        return status

    def require(self, status: int) -> None:
        if status == Status.RAISED and self.raised:
            error, self.raised = self.raised, None
            raise error
        if status == OUT_OF_MEMORY:
            self.allocator.release_unused()
            size = self.context.asked
            amount = f"{size:,} bytes" if size < 1 << 48 else "an array of that size"
            raise MemoryError(f"{self.name} is out of memory: it could not allocate {amount}")
        if status:
            raise RuntimeError(f"{self.name} failed: {self.driver.describe(status)}")

    def order(self, first: int, then: int) -> None:
        """Makes the later work of one stream wait for another's. The lock must be held."""
        if first != then:
            self.require(self.call(self.api.cuEventRecord, self.driver.event, first))
            self.require(self.call(self.api.cuStreamWaitEvent, then, self.driver.event, 0))

    def drain(self) -> None:
        """Waits for all that has been launched, without raising a kernel's failure."""
        borrowed = self.allocator.take_borrowed()
        self.require(self.call(self.api.cuStreamSynchronize, self.context.stream))
        for give_back in borrowed:
            give_back()

    def _take_failure(self) -> Exception | None:
        self.drain()
        self.may_fail = False
        self.suspects.clear()
        number = self._record[0] - 1
        if number < 0:
            return None
        self._clear_failure()
        sites, site, count = self.site(number)
        error = sites.error(site, self._record[1 : 1 + count])
        if not isinstance(error, OutOfRoom):
            return error
        _, capacity = self._modules[number // _MOST_SITES]
        capacity.value, self.has_run_out = max(capacity.value, 4 * self._record[1]), True
        return None

    def _clear_failure(self) -> None:
        self._record[0] = 0
        self.call(self.api.cuMemsetD8Async, self.context.claim, 0, 4, self.context.stream)

    def wait(self) -> None:
        """Waits for all that has been launched, and raises its failure. The lock must be held."""
        if failure := self._take_failure():
            raise failure

    def synchronize(self) -> None:
        with self:
            self.wait()

    def settle(self) -> None:
        """Waits only if a launch may still turn out to have failed."""
        if self.may_fail or self._unreported:
            self.synchronize()

    def register(self, sites: Sites, capacity: ctypes.c_int64) -> int:
        """Returns the device-wide number of a module's first site.

        `capacity` is the length of the module's tapes in a graph. It grows when they run out.
        """
        self._modules.append((sites, capacity))
        return (len(self._modules) - 1) * _MOST_SITES

    def site(self, number: int) -> tuple[Sites, int, int]:
        """Returns a site's table, its row there, and the number of values that it reports."""
        (sites, _), site = self._modules[number // _MOST_SITES], number % _MOST_SITES
        return sites, site, len(sites.table[site][-1])

    def allocate(self, nbytes: int) -> int:
        return self.allocator.allocate(nbytes)

    def free(self, address: int, nbytes: int) -> None:
        self.allocator.free(address, nbytes)

    def lend(self, address: int | None, stream: int | None) -> None:
        """Prepares for another library to use memory on `stream`, which is named as in DLPack.

        `address` is that of the block if `allocate` gave it, and otherwise None.
        """
        handle = streams.canonical(stream)
        with self:
            if handle != _UNSPECIFIED_STREAM:
                self.order(first=self.context.stream, then=handle)
            if address is not None:
                self.allocator.record_loan(address, handle, streams.lasting(handle, self._stream))

    def clear(self, address: int, nbytes: int) -> None:
        with self:
            self.require(self.api.cuMemsetD8Async(address, 0, nbytes, self.context.stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self:
            self.require(self.api.cuMemcpyDtoDAsync(target, source, nbytes, self.context.stream))

    def upload(self, target: int, source: int, nbytes: int) -> None:
        """Copies to the device. The host's memory may change as soon as this returns."""
        with self:
            # The driver is done with pageable memory when the call returns, but not with pinned.
            data = ctypes.string_at(source, nbytes) if nbytes <= _SMALL_UPLOAD else source
            self.require(self.api.cuMemcpyHtoDAsync(target, data, nbytes, self.context.stream))
            if nbytes > _SMALL_UPLOAD:
                self.drain()

    def start_download(self, target: int, source: int, nbytes: int) -> None:
        """Copies to the host by the end of the next wait. The context must be current."""
        if nbytes:
            self.require(self.api.cuMemcpyDtoHAsync(target, source, nbytes, self.context.stream))

    def download(self, target: int, source: int, nbytes: int, raises: bool = True) -> None:
        self.start_download(target, source, nbytes)
        (self.wait if raises else self.drain)()


def _callbacks(device: Device) -> dict[str, Any]:
    """Returns the Python functions that compiled host code calls."""

    def words_at(address: int, count: int) -> Sequence[int]:
        return (ctypes.c_int64 * count).from_address(address)[:]

    def report(number: int, address: int) -> None:
        device.wait()  # A failure on the device came first.
        sites, site, count = device.site(number)
        if sites.table[site][0]:
            raise sites.error(site, words_at(address, count))
        sites.print(site, words_at(address, count))

    def print_log(first: int, address: int, length: int) -> None:
        log, position = (ctypes.c_int64 * length)(), 0
        device.download(ctypes.addressof(log), address, 8 * length, raises=False)
        while position < length:
            sites, site, count = device.site(first + log[position])
            sites.print(site, log[position + 1 : position + 1 + count])
            position += 1 + count

    def as_c_function(function: Callable[..., None], count: int) -> Any:
        return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * count)(
            partial(_status_of, device, function)
        )

    return {
        "ut_report": as_c_function(report, 2),
        "ut_print_log": as_c_function(print_log, 3),
        "ut_call": as_c_function(lambda site, block: device.calls[site](block), 2),
        "ut_release_unused": as_c_function(device.allocator.release_unused, 0),
        "ut_fetch": as_c_function(device.download, 4),
    }


def _graph_callbacks(device: Device) -> dict[str, Any]:
    def forward(name: str, *args: int) -> None:
        getattr(device.graph_builder, name)(*args)

    return {n: SIGNATURES[n](partial(_status_of, device, forward, n)) for n in _FOR_GRAPHS}


def _status_of(device: Device, function: Callable[..., None], *args: Any) -> int:
    """Calls a function for compiled code, which cannot pass an exception on."""
    try:
        function(*args)
    except BaseException as error:
        device.raised = error
        return Status.RAISED
    return 0


_opening = ResetOnFork()
_opened: dict[str, Device] = {}


def open_device(name: str) -> Device:
    """Returns the device with a name such as "cuda:0". Those named "cuda-sim:N" are simulated."""
    if name not in _opened:
        from undertow.backends.cuda.simulator.driver import Simulator

        kind, _, index = name.partition(":")
        with _opening.lock:
            if name not in _opened:
                driver = Nvidia(int(index)) if kind == "cuda" else Simulator()
                _opened[name] = Device(name, int(index), driver)
    return _opened[name]
