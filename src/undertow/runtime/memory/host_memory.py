"""Direct access to the bytes of a span. No transform sees these operations."""

import ctypes
from typing import Any

import numpy as np

from undertow.runtime.memory import device_memory
from undertow.runtime.memory.layout import numpy_at
from undertow.runtime.memory.storage import Borrowed, Span, Storage, registry
from undertow.system import c_library

_DATA_FIELD = object.__basicsize__  # In NumPy's C ABI, `data` follows the object's header.
_pointer_at = ctypes.c_size_t.from_address

_memcmp = c_library.memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def address_of(array: np.ndarray) -> int:
    """Returns `array.ctypes.data`, at a tenth of the cost."""
    return _pointer_at(id(array) + _DATA_FIELD).value


def set_address(array: np.ndarray, address: int) -> None:
    """Points an array at other memory. One that owns its data must get it back before it dies."""
    _pointer_at(id(array) + _DATA_FIELD).value = address


def peek(span: Span) -> np.ndarray:
    """Returns a NumPy view that is valid only until the next launch.

    For a span on a GPU it returns a read-only copy.
    """
    if span.storage.device != "cpu":
        return device_memory.peek(span)
    return numpy_at(span.known().address, span.layout, span)


def peek_bits(span: Span) -> np.ndarray:
    """As `peek`, but with elements that are equal only if their bits are."""
    size = span.layout.dtype.size
    return peek(span).view(f"u{size}" if size <= 8 else f"V{size}")


def read_number(span: Span) -> Any:
    if span.storage.device != "cpu":
        span = device_memory.mirror(span, "cpu")
    dtype = span.layout.dtype.numpy
    return np.frombuffer(ctypes.string_at(span.known().address, dtype.itemsize), dtype)[0]


def write_number(span: Span, number: Any) -> None:
    data = span.layout.dtype.numpy.type(number).tobytes()
    ctypes.memmove(span.known().address, data, len(data))


def copy(target: Span, source: Span) -> None:
    """Copies between views of one dtype. They may overlap or broadcast unless one is on a GPU."""
    first, second = target.layout, source.layout
    if target.storage.device != "cpu" or source.storage.device != "cpu":
        device_memory.move_bytes(target, source)
    elif first.dense and second.dense and first.nbytes == second.nbytes:
        ctypes.memmove(target.known().address, source.known().address, first.nbytes)
    else:
        np.copyto(peek(target), peek(source))


def clear(span: Span) -> None:
    """Zeroes a dense view."""
    if span.storage.device == "cpu":
        ctypes.memset(span.address, 0, span.layout.nbytes)
    else:
        device_memory.clear(span)


def same_bytes(first: Span, second: Span) -> bool:
    """Whether two dense views of one size are known to hold the same bytes.

    On a GPU the answer is always False, because a copy costs less than waiting for the device.
    """
    if first.storage.device != "cpu" or second.storage.device != "cpu":
        return False
    return not _memcmp(first.known().address, second.known().address, first.layout.nbytes)


class _Export:
    """The base of an exported NumPy view. It counts in `storage.exports` while it lives."""

    storage: Storage | None = None  # Ctrl-C may stop `__init__`.

    def __init__(self, storage: Storage) -> None:
        storage.exports += 1
        self.storage = storage

    def __del__(self) -> None:
        if self.storage:
            self.storage.exports -= 1


def export(span: Span) -> np.ndarray:
    """Returns a NumPy view that the user may keep, write and pass back; from a GPU, a copy."""
    return lend(span) if span.storage.device == "cpu" else peek(span)


def lend(span: Span) -> np.ndarray:
    """As `export`, but it never copies. The host must not read the view of a GPU's span."""
    storage = span.known().storage
    if isinstance(storage, Borrowed) or not storage.is_foreign:
        storage.let_go()
    if registry.find(storage.start, storage.end) is not storage:
        registry.add(storage)
    array = numpy_at(span.address, span.layout, _Export(storage))
    array.flags.writeable = span.writeable
    return array
