"""Makes spans of other libraries' arrays. It never imports a library that the user has not."""

import copy
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from undertow.errors import DifferentiationError
from undertow.frontend.definitions.vector import Vector
from undertow.ir.types import ALL_DTYPES, BF16, FROM_NUMPY
from undertow.runtime.memory import dlpack, host_memory
from undertow.runtime.memory.layout import Layout, Role, strided
from undertow.runtime.memory.storage import UNCLAIMED, Span, Storage, registry

_BY_NAME = {dtype.numpy_name: dtype for dtype in ALL_DTYPES}


class _Interception(threading.local):
    """While a wrapped function runs, `hook` may supply the span for a framework's array."""

    hook: Callable[[Any], Span | None] | None = None


interception = _Interception()


class Decoy(Storage):
    """Blank memory at which the arrays over `real` point, while writes to that are recorded."""

    __slots__ = ("real",)
    real: Storage


class Kind:
    """How to exchange arrays with one library. This base class serves any DLPack producer."""

    def to_numpy(self, x: Any, name: str) -> np.ndarray:
        """Returns a NumPy view of the memory of `x`. Errors call it `name`."""
        try:
            array = np.from_dlpack(x)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name} cannot be read through DLPack: {error}") from None
        if array.flags.writeable or not _is_writeable(x):
            return array
        interface = array.__array_interface__ | {"data": (host_memory.address_of(array), False)}
        return np.asarray(_Writeable(interface, array))

    def from_numpy(self, array: np.ndarray) -> Any:
        return array

    def device_span(self, x: Any, name: str) -> Span | None:
        """Returns a span that is ready for the next launch, or None if `x` is not on a GPU."""
        device = dlpack.device_of(x)
        return None if device == "cpu" else dlpack.take(x, device, name)

    def from_device(self, array: Any) -> Any:
        """Converts a `ut.Array` on a GPU to this library's class, without a copy."""
        return array

    def snapshot(self, x: Any) -> Any:
        """Returns a copy of `x`, of the same class."""
        return copy.deepcopy(x)

    def was_written(self, x: Any) -> None:
        """Tells the library that the contents of `x` have changed."""

    def allocation(self, x: Any) -> tuple[int, int] | None:
        """Returns the start and end of the allocation that `x` is a view of, if that is known."""
        return None


class _Writeable:
    def __init__(self, interface: dict[str, Any], base: np.ndarray) -> None:
        self.__array_interface__, self.base = interface, base


def _is_writeable(x: Any) -> bool:
    """Whether a DLPack producer may be written, though NumPy has made its view read-only.

    Before version 1, DLPack could not say "read-only", so producers refused to export such arrays.
    NumPy treats those exports as read-only, and its older releases treat all exports so.
    """
    try:
        if np.from_dlpack(np.zeros(1)).flags.writeable and _has_versioned_dlpack(x):
            return False
        x.__dlpack__()
    except BufferError:
        return False
    return True


def _has_versioned_dlpack(x: Any) -> bool:
    try:
        return "versioned" in repr(x.__dlpack__(max_version=(1, 0)))
    except TypeError:
        return False


class _NumPy(Kind):
    def to_numpy(self, x: Any, name: str) -> np.ndarray:
        if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
        array: np.ndarray = x
        return array

    def device_span(self, x: Any, name: str) -> None:
        return None

    def snapshot(self, x: Any) -> Any:
        return x.copy()

    def allocation(self, x: Any) -> tuple[int, int]:
        return np.lib.array_utils.byte_bounds(x)


class _Torch(Kind):
    def _require_constant(self, x: Any, name: str) -> None:
        torch = sys.modules["torch"]
        is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        if is_dual or (x.requires_grad and torch.is_grad_enabled()):
            raise DifferentiationError(
                f"{name} is a tensor that requires grad, and PyTorch would lose its gradient",
                hint="call the function through undertow.torch.wrap, or pass tensor.detach()",
            )

    def device_span(self, x: Any, name: str) -> Span | None:
        """Launches go on PyTorch's current stream, so its memory needs no further care."""
        if interception.hook and (span := interception.hook(x)):
            return span
        if not x.is_cuda or x.layout != sys.modules["torch"].strided:
            return None
        self._require_constant(x, name)
        if (dtype := _BY_NAME.get(str(x.dtype).removeprefix("torch."))) is None:
            raise TypeError(f"{name} is a {x.dtype} tensor, which kernels lack")
        if x.is_neg() or x.is_conj():
            raise TypeError(f"{name} is a negated or conjugated view; pass a `.clone()` of it")
        layout, device = strided(dtype, tuple(x.shape), x.stride()), f"cuda:{x.get_device()}"
        storage = dlpack.claim(device, *self.allocation(x), x.untyped_storage(), is_whole=True)
        return Span(storage, x.data_ptr(), layout, True, x)

    def from_device(self, array: Any) -> Any:
        return sys.modules["torch"].from_dlpack(array)

    def to_numpy(self, x: Any, name: str) -> np.ndarray:
        torch = sys.modules["torch"]
        self._require_constant(x, name)
        if x.device.type != "cpu" or x.layout != torch.strided:
            raise TypeError(
                f"{name} is a {x.layout} tensor on {x.device}, not a dense CPU or CUDA one"
            )
        if x.is_conj() or x.is_neg():  # Its memory holds other numbers, so this is a copy.
            copied: np.ndarray = x.detach().resolve_conj().resolve_neg().numpy()
            copied.flags.writeable = False
            return copied
        is_bf16 = x.dtype == torch.bfloat16
        array: np.ndarray = (x.detach().view(torch.int16) if is_bf16 else x.detach()).numpy()
        return array.view(BF16.numpy) if is_bf16 else array

    def from_numpy(self, array: np.ndarray) -> Any:
        torch = sys.modules["torch"]
        if not array.flags.writeable or any(stride < 0 for stride in array.strides):
            array = array.copy()
        if FROM_NUMPY.get(array.dtype) is BF16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def snapshot(self, x: Any) -> Any:
        return x.clone()

    def was_written(self, x: Any) -> None:
        if not x.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(x)

    def allocation(self, x: Any) -> tuple[int, int]:
        block = x.untyped_storage()
        return block.data_ptr(), block.data_ptr() + block.nbytes()


class _Jax(Kind):
    def to_numpy(self, x: Any, name: str) -> np.ndarray:
        if isinstance(x, sys.modules["jax"].core.Tracer):
            raise DifferentiationError(
                f"{name} is being traced by JAX, which cannot see inside a kernel",
                hint="call the function through undertow.jax.wrap",
            )
        array = np.asarray(x).view()
        array.flags.writeable = False
        return array

    def from_numpy(self, array: np.ndarray) -> Any:
        return sys.modules["jax"].numpy.array(array)

    def device_span(self, x: Any, name: str) -> Span | None:
        if interception.hook and (span := interception.hook(x)):
            return span
        if isinstance(x, sys.modules["jax"].core.Tracer) or len(x.devices()) > 1:
            return None
        device = dlpack.device_of(x)
        return None if device == "cpu" else dlpack.take(x, device, name, is_immutable=True)

    def from_device(self, array: Any) -> Any:
        return sys.modules["jax"].numpy.from_dlpack(array)

    def snapshot(self, x: Any) -> Any:
        return x  # It cannot change.


class _CuPy(Kind):
    def device_span(self, x: Any, name: str) -> Span:
        return dlpack.take(x, f"cuda:{x.device.id}", name, (x.data.mem.ptr, x.data.mem.size))

    def from_device(self, array: Any) -> Any:
        return sys.modules["cupy"].from_dlpack(array)


NUMPY = _NumPy()
_DLPACK = Kind()

# The keys are the module and name of each library's array class.
KINDS: dict[tuple[str, str], Kind] = {
    ("torch", "Tensor"): _Torch(),
    ("jax", "Array"): _Jax(),
    ("cupy", "ndarray"): _CuPy(),
}


def kind_of(x: object) -> Kind | None:
    """Returns the kind of another library's array, or None if `x` is not one."""
    if isinstance(x, np.ndarray):
        return NUMPY
    for (module, name), kind in KINDS.items():
        if isinstance(x, getattr(sys.modules.get(module), name, ())):
            return kind
    return _DLPACK if hasattr(x, "__dlpack__") and not isinstance(x, type) else None


@functools.lru_cache(4096)
def _layout_of(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], role: Role
) -> Layout | None:
    # A complex array is aligned as its parts are, so its strides may hold half an element.
    if dtype not in FROM_NUMPY or any(
        s % dtype.itemsize for s, n in zip(strides, shape, strict=True) if n > 1
    ):
        return None
    return strided(FROM_NUMPY[dtype], shape, tuple([s // dtype.itemsize for s in strides]), role)


def direct_span(array: np.ndarray, role: Role = "array") -> Span | None:
    """Returns a span of the array's own memory, or None if kernels cannot use that as it is."""
    layout = _layout_of(array.dtype, array.shape, array.strides, role)
    flags = array.flags
    if not layout or not flags.aligned:
        return None
    address = host_memory.address_of(array)
    storage = UNCLAIMED
    if layout.size:
        storage = registry.find(address + layout.low, address + layout.high) or claim(array)
        if type(storage) is Decoy:
            address, storage = address - storage.start + storage.real.start, storage.real
    return Span(storage, address, layout, flags.writeable, array)


def plain_span(array: np.ndarray, name: str) -> Span:
    """Returns a span of the array, or of a read-only copy if it is unaligned or byte-swapped."""
    role: Role = "array"
    if isinstance(array, Vector):
        role = "weak" if array.weak else "value"
    if span := direct_span(array, role):
        return span
    native = array.dtype.newbyteorder("=")
    if native not in FROM_NUMPY:
        raise TypeError(f"{name} has dtype {array.dtype}, which kernels do not have")
    staged = np.array(array, native)
    staged.flags.writeable = False
    return plain_span(staged, name)


def claim(array: np.ndarray) -> Storage:
    """Returns the storage of the whole allocation that `array` is a view of."""
    low, high = NUMPY.allocation(array)
    root: Any = array
    while (base := getattr(root, "base", None)) is not None:
        root, kind = base, kind_of(base)
        if bounds := kind and kind.allocation(base):
            low, high = min(low, bounds[0]), max(high, bounds[1])
    is_whole = isinstance(root, np.ndarray) and root.flags.owndata
    return registry.claim(low, high, array, is_whole)


def claimed(span: Span) -> Span:
    """Returns a span of another library's array as a promised one, in a registered storage."""
    storage = span.storage
    if storage is UNCLAIMED:
        address = span.address
        storage = claim(span.source) if span.layout.size else Storage(address, address, None)
    return Span(storage, span.address, span.layout, span.writeable, is_promised=True)


_OWNERS = memoryview, bytearray


def is_held_elsewhere(storage: Storage) -> bool:
    """Whether the user may still have an array of another library over this memory.

    It is certain that there is none only if the storage holds the one reference to a NumPy array,
    and that holds the one reference to its base.
    """
    if storage.exports or not storage.is_foreign:
        return storage.exports > 0
    array = storage.owner
    alone = object()
    while type(array) in _OWNERS or isinstance(array, np.ndarray):
        if sys.getrefcount(array) != sys.getrefcount(alone) + 1:
            break
        array = array.obj if type(array) is memoryview else getattr(array, "base", None)
    return array is not None


class _Notifier:
    """Tells a library of each write to one of its arrays that `ut.asarray` was given."""

    def __init__(self, kind: Kind, x: Any) -> None:
        self._kind, self._array = kind, x

    def before_write(self, low: int, high: int) -> None:
        self._kind.was_written(self._array)

    def let_go(self) -> None:
        pass


def adopt(x: Any, kind: Kind, name: str) -> Span:
    """Returns the promised span for `ut.asarray(x)`."""
    span = kind.device_span(x, name) or plain_span(kind.to_numpy(x, name), name)
    if span.source is None:  # The interception hook supplied it.
        return span
    if not span.layout.size:
        storage = Storage(span.address, span.address, span.source, span.storage.device)
        storage.is_foreign = True
    else:
        storage = claim(span.source) if span.storage is UNCLAIMED else span.storage
    if type(kind).was_written is not Kind.was_written:
        storage.watchers[kind] = _Notifier(kind, x)
    return Span(storage, span.address, span.layout, span.writeable, is_promised=True)


def to_dlpack(array: np.ndarray, **options: Any) -> Any:
    """Returns a capsule. NumPy cannot export bf16, so that goes out as u16 with a new type code."""
    if FROM_NUMPY.get(array.dtype) is not BF16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    versioned = "versioned" in repr(capsule)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    managed = get_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    # In dlpack.h, a versioned tensor has a 32-byte header, `dtype.code` is at 20, and bf16 is 4.
    ctypes.c_uint8.from_address(managed + 32 * versioned + 20).value = 4
    return capsule
