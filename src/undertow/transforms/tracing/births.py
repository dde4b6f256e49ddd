"""Tells which NumPy arrays were made during a recording.

Each array remembers the memory handler that was current on its thread when it was made (NEP 49). A
recording installs a copy of the current handler that differs only in its name.
"""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_multiarray: Any = importlib.import_module("numpy._core.multiarray")
_PREFIX = "undertow recording "
_CAPSULE = b"mem_handler"
_SET_HANDLER, _GET_HANDLER = 304, 305  # These are positions in the table of NumPy's C API.


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_void_p * 5),
    )


_object, _pointer, _text = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
_pointer_in = ctypes.PYFUNCTYPE(_pointer, _object, _text)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_of = ctypes.PYFUNCTYPE(_object, _pointer, _pointer, _pointer)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_allocate = ctypes.PYFUNCTYPE(_pointer, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))


_table = ctypes.cast(_pointer_in(_multiarray._ARRAY_API, None), ctypes.POINTER(_pointer))
_set_handler = ctypes.PYFUNCTYPE(_object, _object)(_table[_SET_HANDLER])
_get_handler = ctypes.PYFUNCTYPE(_object)(_table[_GET_HANDLER])

# An array may use its handler until the process ends, so a handler is never freed. These have no
# arrays left, and can be used again.
_spare: list[int] = []


@contextlib.contextmanager
def noting_births(serial: int) -> Iterator[None]:
    """Gives this number to each array that the thread makes inside the `with`."""
    previous, size = _get_handler(), ctypes.sizeof(_Handler)
    try:
        address = _spare.pop()
    except IndexError:
        address = _allocate(size + len(_CAPSULE) + 1)
    ctypes.memmove(address, _pointer_in(previous, _CAPSULE), size)
    ctypes.memmove(address + size, _CAPSULE, len(_CAPSULE) + 1)
    _Handler.from_address(address).name = f"{_PREFIX}{serial}".encode()
    capsule = _capsule_of(address, address + size, None)
    references = sys.getrefcount(capsule)
    try:
        _set_handler(capsule)
        yield
    finally:
        _set_handler(previous)
        if sys.getrefcount(capsule) == references:
            _spare.append(address)


def is_born_since(array: Any, serial: int) -> bool:
    """Whether `array` is a view of a NumPy array that has this number, or a later one."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    name = _multiarray.get_handler_name(array) if isinstance(array, np.ndarray) else None
    return bool(name and name.startswith(_PREFIX) and int(name.removeprefix(_PREFIX)) >= serial)
