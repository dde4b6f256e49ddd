"""Notices what NumPy does, during a recording, to memory that recorded launches use too.

Nothing tells us when NumPy reads or writes its own arrays. So their bytes are compared with a copy
at each launch. A recorded launch does not run, and so what it would have written is filled with
marks, which are signalling NaNs in a float array. Any write by NumPy changes them, and a float that
NumPy computes from one is a NaN with the same payload.
"""

import gc
import sys
import weakref
from typing import Any

import numpy as np

from undertow.errors import located, users_line
from undertow.ir.types import BF16, U8
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, dense, numpy_at, strided
from undertow.runtime.memory.storage import Span, Storage, ValueNeeded, allocate

# These are the marks of each size. All floats have one payload in their highest bits.
_MARKS = {1: 0, 2: 0x7D68, 4: 0x7FAD2D00, 8: 0x7FF5A5A0 << 32}
_BF16_MARK = 0x7FAD
_PAYLOAD = 0x7FBF0000  # This selects that payload in a float32, without the sign and quiet bit.


class SharedMemory:
    """One storage on the host. `original` has its first contents. `restore` must be called."""

    def __init__(self, storage: Storage) -> None:
        layout = dense(U8, (storage.nbytes,))
        self._start, self._storage = storage.start, storage
        self._locked: list[weakref.ref[np.ndarray]] = []
        self._memory = Span(Storage(storage.start, storage.end, None), storage.start, layout)
        self.original = self._expected = self._copy()
        self._marked: set[tuple[int, Layout]] = set()

    def _copy(self) -> Span:
        host_memory.copy(copy := allocate(self._memory.layout), self._memory)
        return copy

    def verify(self, span: Span | None = None) -> None:
        """Raises if NumPy has changed the bytes under `span`, or by default any of them."""
        span = span or self._memory
        offset, layout = span.view[0] - self._start, span.layout
        low, high = max(0, offset + layout.low), min(self._memory.layout.size, offset + layout.high)
        row = dense(U8, (max(0, high - low),))
        if not host_memory.same_bytes(
            self._memory.seen_as(row, low), self._expected.seen_as(row, low)
        ):
            raise ValueError(
                located(
                    "NumPy changed an array that a launch had used, and ut.jit cannot repeat that",
                    users_line(),
                    "make the array with ut.zeros or ut.asarray and change it through that "
                    "ut.Array, or make a new array",
                )
            )

    def mark(self, span: Span) -> None:
        """Fills a view that a recorded launch writes with marks."""
        offset, layout = span.view[0] - self._start, span.layout
        if (offset, layout) in self._marked:
            return
        if not self._marked:
            self._expected = self._copy()
        self._marked.add((offset, layout))
        bits = _bits(self._memory, offset, layout)
        # The lowest bits tell neighbours apart, so that a permutation is noticed too.
        counts = np.resize(
            np.arange(2, 7 if bits.itemsize == 2 else 253, dtype=bits.dtype), layout.shape
        )
        marks = _BF16_MARK if layout.dtype is BF16 else counts | _MARKS[bits.itemsize]
        bits[...] = _bits(self._expected, offset, layout)[...] = marks

    def lock(self, array: Any) -> None:
        """Makes a marked NumPy array and its base read-only. A write may leave NaN as NaN."""
        while isinstance(array, np.ndarray):
            owner = array if array.base is None else array.base
            if array.flags.writeable and isinstance(owner, np.ndarray) and owner.flags.owndata:
                foreign.locked.add(self._storage)
                self._locked.append(weakref.ref(array))
                array.flags.writeable = False
            array = array.base

    def restore(self) -> None:
        """Removes the marks and the locks. It may be called again."""
        arrays = [x for reference in self._locked if (x := reference()) is not None]
        for array in sorted(arrays, key=lambda x: x.base is not None):  # Owners must come first.
            array.flags.writeable = True
        if self._locked:
            foreign.locked.discard(self._storage)
        for offset, layout in self._marked:
            _bits(self._memory, offset, layout)[...] = _bits(self.original, offset, layout)


def _bits(whole: Span, offset: int, layout: Layout) -> np.ndarray:
    plain = strided(layout.dtype, layout.shape, layout.strides)
    return numpy_at(whole.view[0] + offset, plain).view(f"u{layout.dtype.size}")


def require_unmarked(values: Any) -> None:
    """Raises `ValueNeeded` if one of these numbers is a mark, or a float computed from one."""
    values = np.asarray(values)
    if values.dtype.kind in "iu":
        is_marked = np.isin(values.astype(np.int64) >> 8, [_MARKS[4] >> 8, _MARKS[8] >> 8])
    elif values.dtype.kind in "fV":
        with np.errstate(all="ignore"):
            nans = values[np.isnan(values)].astype(np.float32)
        is_marked = nans.view(np.uint32) & _PAYLOAD == _MARKS[4] & _PAYLOAD
    else:
        return
    if is_marked.any():
        raise ValueNeeded


def is_abandoned(storage: Storage, must_be_sure: bool) -> bool:
    """Whether no array of another library is left over this memory."""
    if must_be_sure and _is_held(storage):
        gc.collect()
    return not _is_held(storage)


def _is_held(storage: Storage) -> bool:
    if (tensor := tensor_under(storage)) is None:
        return foreign.is_held_elsewhere(storage)
    # One use is the tensor under our NumPy view, and the other is the storage object made here.
    block = tensor.untyped_storage()
    return bool(sys.modules["torch"]._C._storage_Use_Count(block._cdata) > 2)


def tensor_under(storage: Storage) -> Any:
    """Returns the PyTorch tensor whose memory this is, or None."""
    root = storage.owner
    while isinstance(root, np.ndarray):
        root = root.base
    return root if isinstance(root, getattr(sys.modules.get("torch"), "Tensor", ())) else None
