"""Notices what NumPy changes, during a recording, in memory that recorded launches read.

Nothing tells us when NumPy writes its own arrays, so their bytes are compared with a copy at each
launch. `decoys` watches the arrays that launches write.
"""

import gc
import sys
from typing import Any

import numpy as np

from undertow.errors import located, users_line
from undertow.ir.types import U8
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, Storage, allocate


class SharedMemory:
    """One storage on the host. `original` has its first contents."""

    def __init__(self, storage: Storage) -> None:
        layout, self._start = dense(U8, (storage.nbytes,)), storage.start
        self._memory = Span(Storage(storage.start, storage.end, None), storage.start, layout)
        self.original = allocate(layout)
        host_memory.copy(self.original, self._memory)

    def verify(self, span: Span | None = None) -> None:
        """Raises if NumPy has changed the bytes under `span`, or by default any of them."""
        span = span or self._memory
        offset, layout = span.address - self._start, span.layout
        low, high = max(0, offset + layout.low), min(self._memory.layout.size, offset + layout.high)
        row = dense(U8, (max(0, high - low),))
        if not host_memory.same_bytes(
            self._memory.seen_as(row, low), self.original.seen_as(row, low)
        ):
            raise ValueError(
                located(
                    "NumPy changed an array that a launch had used, and ut.jit cannot repeat that",
                    users_line(),
                    "make the array with ut.zeros or ut.asarray and change it through that "
                    "ut.Array, or make a new array",
                )
            )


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
