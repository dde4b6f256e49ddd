"""Imports and exports device memory through DLPack, and follows its rules for streams."""

import ctypes
import sys
from typing import Any

from undertow.ir.types import ALL_DTYPES, DType
from undertow.runtime.devices import DeviceLease, gpu
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense_strides, strided
from undertow.runtime.memory.storage import Span, Storage, registry

_CPU = 1
_DEVICE_TYPES = {"cuda": 2, "cuda-sim": 12}  # These are kDLCUDA and kDLExtDev.
_KINDS = {2: "cuda", 13: "cuda", 12: "cuda-sim"}  # 13 is kDLCUDAManaged.
_LEGACY_STREAM = 1
_READ_ONLY = 1
# A capsule points at its name without owning it, so these must stay alive.
_USED = {False: b"used_dltensor", True: b"used_dltensor_versioned"}


def _type_code(dtype: DType) -> int:
    return 4 if dtype.name == "bf16" else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.kind]


_DTYPES = {(_type_code(dtype), 8 * dtype.size, 1): dtype for dtype in ALL_DTYPES}
_DELETER = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", _DELETER))
    flags = 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", _DELETER),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any, *params: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *params)((name, ctypes.pythonapi))


_get_name = _capsule_function("PyCapsule_GetName", ctypes.c_char_p)
_set_name = _capsule_function("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)
_get_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_size_t, ctypes.c_char_p)


def _contents(capsule: Any) -> _Managed | _Versioned:
    name = _get_name(capsule)
    structure = _Versioned if name.endswith(b"versioned") else _Managed
    return structure.from_address(_get_pointer(capsule, name))


def device_code(device: str) -> tuple[int, int]:
    """Returns the pair that `__dlpack_device__` gives for a device."""
    kind, _, index = device.partition(":")
    return _DEVICE_TYPES.get(kind, _CPU), int(index or 0)


def device_of(x: Any) -> str:
    """Returns the device of a DLPack producer. "cpu" stands for anything but a GPU."""
    kind, index = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (_CPU, 0)
    return f"{_KINDS[kind]}:{index}" if kind in _KINDS else "cpu"


def export(span: Span, stream: int | None = None, max_version: Any = None) -> Any:
    """Returns a capsule for a span on a GPU, ready for use on the consumer's `stream`."""
    device, layout = gpu(span.storage.device), span.layout
    # NumPy builds the capsule and keeps the storage alive for it, without touching the memory.
    stand_in = host_memory.lend(span).view(f"u{layout.dtype.size}")
    capsule = stand_in.__dlpack__(**({"max_version": max_version} if max_version else {}))
    del stand_in
    tensor = _contents(capsule).tensor
    tensor.device_type, tensor.device_id = device_code(device.name)
    tensor.code = _type_code(layout.dtype)
    _report_failure(span)
    owner = span.storage.owner
    device.lend(owner.address if isinstance(owner, DeviceLease) else None, stream)
    return capsule


def _report_failure(span: Span) -> None:
    """Makes sure that a consumer cannot take the remains of a failed kernel for a result.

    Waiting raises the error at once. But a fresh result is poisoned on the device instead, and a
    later call raises the error.
    """
    from undertow.backends.cuda.poison import poison_byte, poison_if_failed

    device, storage = gpu(span.storage.device), span.storage
    if storage in device.suspects and (byte := poison_byte(span.layout.dtype)):
        poison_if_failed(device, storage.start, storage.nbytes, byte)
    else:
        device.settle()


class _Loan:
    """A producer's tensor, which is given back when this object dies.

    The producer may then overwrite the memory at once, on a stream that we do not know. So our work
    must end first, unless the streams are the same. For an array that cannot change, it is enough
    to give it back later.
    """

    def __init__(self, capsule: Any, device: str, shares_stream: bool, is_immutable: bool) -> None:
        self.managed, self.device, self.nbytes = _contents(capsule), gpu(device), 0
        self.shares_stream, self.is_immutable = shares_stream, is_immutable
        _set_name(capsule, _USED[isinstance(self.managed, _Versioned)])

    def __del__(self, address_of: Any = ctypes.addressof) -> None:  # Globals are gone at exit.
        managed = self.managed

        def give_back() -> None:
            if managed.deleter:
                managed.deleter(address_of(managed))

        if self.is_immutable:
            self.device.allocator.return_later(give_back, self.nbytes)
            return
        if not self.shares_stream:
            self.device.drain()
        give_back()


def take(
    x: Any, device: str, name: str, block: tuple[int, int] | None = None, is_immutable: bool = False
) -> Span:
    """Returns a span of a producer on a GPU, ready for use on our stream. Errors call it `name`.

    `block` is the address and size of the allocation that `x` is a view of. Only CuPy gives it.
    """
    with (opened := gpu(device)):
        stream = opened.context.stream
    try:
        try:
            capsule = x.__dlpack__(stream=stream or _LEGACY_STREAM, max_version=(1, 0))
        except TypeError:  # The producer is older than version 1.
            capsule = x.__dlpack__(stream=stream or _LEGACY_STREAM)
    except BufferError as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from None
    their_stream = block and sys.modules["cupy"].cuda.get_current_stream(opened.index).ptr
    loan = _Loan(capsule, device, their_stream == stream, is_immutable)
    tensor = loan.managed.tensor
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"{name} has dtype {getattr(x, 'dtype', '?')}, which kernels do not have")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    address, layout = tensor.data + tensor.byte_offset, strided(dtype, shape, strides)
    if address % dtype.size:
        raise ValueError(f"{name} is on a GPU, and is not aligned; pass a copy")
    start, size = block or (address + layout.low, layout.high - layout.low)
    loan.nbytes = size
    storage = claim(device, start, start + size, loan, is_whole=block is not None)
    return Span(storage, address, layout, not (is_immutable or loan.managed.flags & _READ_ONLY), x)


def claim(device: str, low: int, high: int, owner: Any, is_whole: bool) -> Storage:
    """Returns the storage of another library's device memory. No host address equals these."""
    storage = registry.claim(low, high, owner, is_whole) if low < high else Storage(low, low, owner)
    storage.device = gpu(device).name
    return storage
