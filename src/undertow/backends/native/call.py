"""The tables through which `ut_call` finds the variants of a separately compiled callee."""

import ctypes
from collections.abc import Callable, Sequence

from undertow.backends.llvm import jit
from undertow.backends.llvm.sites import Sites
from undertow.backends.native import library
from undertow.backends.native.entry import Entry

_PUBLISH = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class _Variant(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("entry", ctypes.py_object),
        ("sites", ctypes.py_object),  # Only Python reads this.
    )


class _Callee(ctypes.Structure):
    _fields_ = (("next", ctypes.c_void_p), ("add", ctypes.py_object), ("words", ctypes.c_int64))


class CallTable:
    """A linked list of variants that native code walks.

    If no variant accepts a block of arguments, `add` is called with the block's address.
    """

    def __init__(self, add: Callable[[int], None], words: int) -> None:
        self._nodes: list[ctypes.Structure] = [_Callee(None, add, words)]
        self.address = ctypes.addressof(self._nodes[0])

    def append(self, entry: Entry, sites: Sites) -> None:
        variant = _Variant(None, entry.fields[0], entry.fields, sites)
        with jit.lock:
            self._nodes.append(variant)
            _PUBLISH(library.address("ut_publish"))(*map(ctypes.addressof, self._nodes[-2:]))


def failure(sites: Sites, site: int, words: Sequence[int]) -> Exception:
    """Returns the error that a kernel reported, with the line of each call that led to it."""
    caller = None
    while sites.is_call(site):
        caller = sites.location(site, caller)
        *words, site, variant = words
        sites = _Variant.from_address(variant).sites
    return sites.error(site, words, caller)
