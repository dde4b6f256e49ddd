"""The patterns of communication, on NumPy arrays. See Note [Active messages] for `mask`.

Messages between two ranks travel on a duplicate of the user's communicator, where the user's own
receives cannot take them. Duplicating needs every rank, and `sendrecv` may be called by just two.
So the first collective call makes the duplicate, and until then only a tag keeps messages apart.
"""

import zlib
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI

_TAG = 32767  # This is the highest tag that every MPI allows.


@cache
def _duplicate_key() -> int:
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, key, duplicate: duplicate.Free())


def duplicate(comm: Any) -> None:
    """Gives `comm` its duplicate, which is freed with it. Every rank must call this."""
    if comm.Get_attr(_duplicate_key()) is None:
        comm.Set_attr(_duplicate_key(), comm.Dup())


class Route(ABC):
    """A linear map from each rank's array to each rank's result."""

    is_sending = True  # If so, some rank's result depends on this rank's array.

    def __init__(self, comm: Any) -> None:
        self.comm = comm

    @abstractmethod
    def exchange(self, data: np.ndarray, mask: int) -> tuple[np.ndarray, int]:
        """Returns the result, and the union of the masks of the arrays that it came from."""

    def derivative(self, sent: bool, received: bool, transposed: bool) -> "Route":
        """Returns the derivatives' route, given whether this rank's array and result have any."""
        return Sum(self.comm) if transposed else self


class Sum(Route):
    def exchange(self, data: np.ndarray, mask: int) -> tuple[np.ndarray, int]:
        duplicate(self.comm)
        checksum = zlib.crc32(f"{data.shape} {data.dtype}".encode())
        # A bit is set in the OR of a checksum and in that of its inverse only if the ranks differ.
        header = np.array([mask, checksum, ~checksum])
        self.comm.Allreduce(MPI.IN_PLACE, header, MPI.BOR)
        if header[1] & header[2]:
            specs = self.comm.allgather(f"{data.dtype}{list(data.shape)}")
            raise ValueError(f"allreduce needs one dtype and shape on all ranks, not {specs}")
        is_half = data.dtype.kind not in "biu" and data.itemsize == 2  # MPI cannot add these.
        wide = np.float32 if is_half else np.int64 if data.dtype == bool else data.dtype
        total = np.array(data, wide, order="C")
        self.comm.Allreduce(MPI.IN_PLACE, total)
        return total.astype(data.dtype) if is_half else total, int(header[0])


class Broadcast(Route):
    def __init__(self, comm: Any, root: int) -> None:
        super().__init__(comm)
        self._root, self.is_sending = root, comm.rank == root

    def exchange(self, data: np.ndarray, mask: int) -> Any:
        duplicate(self.comm)
        return self.comm.bcast((data, mask), self._root)


class Shift(Route):
    def __init__(self, comm: Any, dest: int, source: int) -> None:
        super().__init__(comm)
        self._dest, self._source, self.is_sending = dest, source, dest != MPI.PROC_NULL

    def exchange(self, data: np.ndarray, mask: int) -> Any:
        comm = self.comm.Get_attr(_duplicate_key()) or self.comm
        message = comm.sendrecv((data, mask), self._dest, _TAG, None, self._source, _TAG)
        return message or (np.zeros_like(data), 0)

    def derivative(self, sent: bool, received: bool, transposed: bool) -> Route:
        ends = self._dest if sent else MPI.PROC_NULL, self._source if received else MPI.PROC_NULL
        return Shift(self.comm, *ends[:: -1 if transposed else 1])
