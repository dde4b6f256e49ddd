"""What a device must provide, and how NVIDIA's driver provides it.

A launch uses only C functions of the CUDA driver API, and calls them by address, either from
compiled code or through ctypes. The simulator has functions with the same signatures.
"""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any, Protocol

_ADDRESS = c_uint64  # This is a CUdeviceptr.
_HANDLE = c_void_p
# These are the place for the result, the graph, the dependencies, their number, and the parameters.
_NEW_NODE = c_void_p, _HANDLE, c_void_p, c_size_t, c_void_p
SIGNATURES = {
    name: ctypes.CFUNCTYPE(ctypes.c_int, *params)  # type: ignore[misc]
    for name, params in {
        "cuCtxPushCurrent": [_HANDLE],
        "cuCtxPopCurrent": [c_void_p],
        "cuCtxSynchronize": [],
        "cuGraphAddKernelNode": [*_NEW_NODE],
        "cuGraphAddMemcpyNode": [*_NEW_NODE, _HANDLE],
        "cuGraphAddMemsetNode": [*_NEW_NODE, _HANDLE],
        "cuGraphCreate": [c_void_p, c_uint],
        "cuGraphDestroy": [_HANDLE],
        "cuGraphExecDestroy": [_HANDLE],
        "cuGraphInstantiateWithFlags": [c_void_p, _HANDLE, c_uint64],
        "cuGraphLaunch": [_HANDLE, _HANDLE],
        "cuLaunchKernel": [_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p],
        "cuMemAllocFromPoolAsync": [c_void_p, c_size_t, _HANDLE, _HANDLE],
        "cuMemFreeAsync": [_ADDRESS, _HANDLE],
        "cuMemcpyDtoDAsync": [_ADDRESS, _ADDRESS, c_size_t, _HANDLE],
        "cuMemcpyHtoDAsync": [_ADDRESS, c_void_p, c_size_t, _HANDLE],
        "cuMemcpyDtoHAsync": [c_void_p, _ADDRESS, c_size_t, _HANDLE],
        "cuMemsetD8Async": [_ADDRESS, c_ubyte, c_size_t, _HANDLE],
        "cuModuleGetFunction": [c_void_p, _HANDLE, c_char_p],
        "cuModuleLoadDataEx": [c_void_p, c_char_p, c_uint, c_void_p, c_void_p],
        "cuStreamIsCapturing": [_HANDLE, c_void_p],
        "cuStreamSynchronize": [_HANDLE],
        "cuEventRecord": [_HANDLE, _HANDLE],
        "cuStreamWaitEvent": [_HANDLE, _HANDLE, c_uint],
    }.items()
}
# These are the layouts of CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D_v2 and CUDA_MEMSET_NODE_PARAMS.
# The fields that we leave at zero are padding here.
KERNEL_NODE = struct.Struct("=Q6I8xQ24x")  # kernel, grid, block, parameters
COPY_NODE = struct.Struct("=32xI12xQ32x32xI12xQ32x3Q")  # source's kind, address; target's; extents
CLEAR_NODE = struct.Struct("=Q12xI2Q")  # address, size of an element, width, height
DEVICE_MEMORY = 2  # This is the kind CU_MEMORYTYPE_DEVICE.
OUT_OF_MEMORY = 2
_API_VERSION = 12010  # The signatures are this version's, and it is the first to load our PTX.
_LEAST_ARCHITECTURE = 75
_ERROR_LOG_OPTIONS = (5, 6)  # These are CU_JIT_ERROR_LOG_BUFFER, and the option for its size.
_ERROR_LOG_BYTES = 16 << 10


class Driver(Protocol):
    architecture: int | None  # It is 90 for sm_90, and None for the simulator.
    multiprocessors: int
    context: int
    pool: int
    event: int
    functions: dict[str, int]  # This gives the address of each function in `SIGNATURES`.

    def load(self, image: bytes, names: Sequence[str]) -> list[int]:
        """Loads a module for good, and returns the handles of the named kernels."""

    def map_host_memory(self, nbytes: int) -> tuple[int, int]:
        """Allocates memory that both sides can use. Returns its host and device addresses."""

    def describe(self, status: int) -> str: ...


class Nvidia:
    """The primary context of a GPU, which PyTorch, JAX and CuPy use too."""

    def __init__(self, index: int) -> None:
        self._api = api = _open_driver()
        if index >= (count := self._call(api.cuDeviceGetCount)):
            raise ValueError(f"there is no device 'cuda:{index}': the driver reports {count}")
        self._device = self._call(api.cuDeviceGet, index)
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.architecture: int | None = 10 * major + minor
        has_pools = self._attribute("MEMORY_POOLS_SUPPORTED")
        if 10 * major + minor < _LEAST_ARCHITECTURE or not has_pools:
            raise RuntimeError(
                f"'cuda:{index}' (compute capability {major}.{minor}) is not supported: it takes "
                "7.5 or later, with stream-ordered allocation"
            )
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self._context = self._call(api.cuDevicePrimaryCtxRetain, self._device)
        self.context = int(self._context)
        legacy = api.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
        self.functions = {
            name: int(self._call(api.cuGetProcAddress, name.encode(), _API_VERSION, legacy))
            for name in SIGNATURES
        }
        with self._current():
            self.pool = self._make_pool(index)
            untimed = api.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.event = int(self._call(api.cuEventCreate, untimed))

    def _call(self, function: Any, *args: Any) -> Any:
        status, *results = function(*args)
        if status:
            error = MemoryError if status == OUT_OF_MEMORY else RuntimeError
            raise error(f"{function.__name__} failed: {self.describe(status)}")
        return results[0] if results else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call(self._api.cuDeviceGetAttribute, attribute, self._device))

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call(self._api.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            self._call(self._api.cuCtxPopCurrent)

    def _make_pool(self, index: int) -> int:
        """Returns a pool that keeps freed memory until the driver needs it for something else."""
        api, properties = self._api, self._api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        pool = self._call(api.cuMemPoolCreate, properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call(api.cuMemPoolSetAttribute, pool, threshold, api.cuuint64_t((1 << 64) - 1))
        return int(pool)

    def load(self, image: bytes, names: Sequence[str]) -> list[int]:
        with self._current():
            return load_ptx(self, image, names)

    def map_host_memory(self, nbytes: int) -> tuple[int, int]:
        api = self._api
        with self._current():
            address = self._call(api.cuMemHostAlloc, nbytes, api.CU_MEMHOSTALLOC_DEVICEMAP)
            return int(address), int(self._call(api.cuMemHostGetDevicePointer, address, 0))

    def describe(self, status: int) -> str:
        result = self._api.CUresult(status)
        return f"{result.name} ({(self._api.cuGetErrorString(result)[1] or b'').decode()})"


def addresses_of(callbacks: dict[str, Any]) -> dict[str, int]:
    """Returns the address of each ctypes function, which the caller must keep alive."""
    return {name: c_size_t.from_buffer(function).value for name, function in callbacks.items()}


def load_ptx(driver: Driver, ptx: bytes, names: Sequence[str]) -> list[int]:
    """Has the driver compile PTX, and returns the kernels' handles. The context must be current."""
    log, module = ctypes.create_string_buffer(_ERROR_LOG_BYTES), c_void_p()

    def call(name: str, *args: Any) -> None:
        if status := SIGNATURES[name](driver.functions[name])(*args):
            error = MemoryError if status == OUT_OF_MEMORY else RuntimeError
            details = log.value.decode(errors="replace")
            raise error(f"{name} failed: {driver.describe(status)}\n{details}".rstrip())

    options = (ctypes.c_int * 2)(*_ERROR_LOG_OPTIONS)
    values = (c_size_t * 2)(ctypes.addressof(log), _ERROR_LOG_BYTES - 1)
    call("cuModuleLoadDataEx", ctypes.byref(module), ptx, len(options), options, values)
    kernels = [c_size_t() for _ in names]
    for name, kernel in zip(names, kernels, strict=True):
        call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
    return [kernel.value for kernel in kernels]


def _open_driver() -> Any:
    instead = 'ut.config(backend="cuda-sim") runs the GPU code without one'
    try:
        from cuda.bindings import driver
    except ImportError:
        raise RuntimeError(
            f'a GPU needs NVIDIA\'s driver and `pip install "undertow[cuda]"`; {instead}'
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # The driver's library is missing.
        raise RuntimeError(f"no CUDA driver is installed, so there is no GPU; {instead}") from None
    if status:
        raise RuntimeError(f"the CUDA driver has no GPU to offer ({status.name}); {instead}")
    if driver.cuDriverGetVersion()[1] < _API_VERSION:
        raise RuntimeError("the CUDA driver is too old: it takes version 530 (CUDA 12.1) or later")
    return driver
