"""The functions behind `undertow.mpi`, and their derivatives.

Note [Who takes part]
A message carries a mask of the transforms that follow its contents. So both ends know whether a
derivative must pass between them later, even where one rank's values are constants. Received
arrays count as given data to a checkpointed replay, which therefore never communicates.
"""

import sys
import zlib
from abc import ABC, abstractmethod
from types import TracebackType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from undertow.errors import DifferentiationError
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import as_span, deliver, kind_among, wrap
from undertow.runtime.launch.dispatch import caller, in_force, outside, require_reach
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.storage import Span, allocate
from undertow.transforms.forward import Forward
from undertow.transforms.reverse import Reverse
from undertow.transforms.tape.sweep import Place, Sweep

try:
    from mpi4py import MPI
except ImportError as error:
    raise ImportError('undertow.mpi needs mpi4py: pip install "undertow[mpi]"') from error

_TAG = 32767  # the highest that every MPI allows


def allreduce(x: Any, comm: Any = None) -> Any:
    """The sum of `x` over all ranks, on every rank."""
    return _apply(_Sum(_world(comm)), x)


def bcast(x: Any, root: int = 0, comm: Any = None) -> Any:
    """The `x` of rank `root`, on every rank. The others may pass None."""
    comm = _world(comm)
    route = _Broadcast(comm, _rank(root, "root", comm))
    return _apply(route, 0.0 if x is None and comm.rank != root else x)


def sendrecv(x: Any, dest: int | None, source: int | None, comm: Any = None) -> Any:
    """Sends `x` to `dest`, and returns what `source` sent, which may have another shape.

    Either may be None or `MPI.PROC_NULL`. With no source, the result is zeros like `x`.
    """
    comm = _world(comm)
    ends = [
        MPI.PROC_NULL if rank in (None, MPI.PROC_NULL) else _rank(rank, name, comm)
        for rank, name in ((dest, "dest"), (source, "source"))
    ]
    return _apply(_Shift(comm, *ends), x)


def exchange_halo(
    a: Any, axis: int = 0, width: int = 1, periodic: bool = False, comm: Any = None
) -> None:
    """Fills the first and last `width` layers of `a` with the neighbouring ranks' nearest own ones.

    Ranks lie along `axis` in order; those of a Cartesian `comm` of several dimensions lie as it
    says. Unless `periodic`, the outermost layers of the whole are left as they are.
    """
    comm, kind = _world(comm), foreign.kind_of(a)
    if kind is None or not np.shape(a):
        raise TypeError(f"`a` must be an array, not {type(a).__name__}")
    array = wrap(as_span(a, "`a`"))
    copying.require_writeable(array._span)
    axis = normalize_axis_index(axis, array.ndim)
    if not 0 < 3 * width <= array.shape[axis]:
        raise ValueError(
            f"`width` must be from 1 to a third of the extent, {array.shape[axis]}, not {width}"
        )
    before, after = _neighbours(comm, axis, periodic)
    layers = array.transpose(axis, *(n for n in range(array.ndim) if n != axis))
    ways = (after, before, layers[-2 * width : -width]), (before, after, layers[width : 2 * width])
    # Both go before either is stored, so that no neighbour waits for the storing.
    arrivals = [wrap(_carry(_Shift(comm, dest, source), own._span)) for dest, source, own in ways]
    halos = slice(width), slice(-width, None)
    for source, halo, received in zip((before, after), halos, arrivals, strict=True):
        if source == MPI.PROC_NULL:
            continue
        if received.shape != layers[halo].shape:
            raise ValueError(
                f"rank {source} sent layers of shape {received.shape} along axis {axis}, "
                f"but those of rank {comm.rank} have shape {layers[halo].shape}"
            )
        layers[halo] = received
    kind.was_written(a)


def _world(comm: Any) -> Any:
    if not (comm is None or isinstance(comm, MPI.Intracomm)):
        raise TypeError(f"`comm` must be an mpi4py Intracomm, not {type(comm).__name__}")
    return MPI.COMM_WORLD if comm is None else comm


def _rank(rank: Any, name: str, comm: Any) -> int:
    if rank not in range(comm.size):
        raise ValueError(f"`{name}` must be a rank from 0 to {comm.size - 1}, not {rank!r}")
    return int(rank)


def _neighbours(comm: Any, axis: int, periodic: bool) -> list[int]:
    is_grid = isinstance(comm, MPI.Cartcomm) and comm.ndim > 1
    place, count = (comm.coords[axis], comm.dims[axis]) if is_grid else (comm.rank, comm.size)
    found = []
    for other in (place - 1, place + 1):
        if not (periodic or (is_grid and comm.periods[axis]) or 0 <= other < count):
            found.append(MPI.PROC_NULL)
        elif is_grid:
            coords = [other % count if n == axis else c for n, c in enumerate(comm.coords)]
            found.append(comm.Get_cart_rank(coords))
        else:
            found.append(other % count)
    return found


class _Route(ABC):
    """A linear map from each rank's array to each rank's result."""

    is_sending = True  # whether any rank's result depends on this rank's array

    def __init__(self, comm: Any) -> None:
        self.comm = comm

    @abstractmethod
    def exchange(self, data: np.ndarray, mask: int) -> tuple[np.ndarray, int]:
        """The result, and the union of the masks of the arrays that it came from."""

    def derivative(self, sent: bool, received: bool, transposed: bool) -> "_Route":
        """The route for derivatives, given whether this rank's array and result have any."""
        return _Sum(self.comm) if transposed else self


class _Sum(_Route):
    def exchange(self, data: np.ndarray, mask: int) -> tuple[np.ndarray, int]:
        form = zlib.crc32(f"{data.shape} {data.dtype}".encode())
        header = np.array([mask, form, ~form])
        self.comm.Allreduce(MPI.IN_PLACE, header, MPI.BOR)
        if header[1] & header[2]:
            forms = self.comm.allgather(f"{data.dtype}{list(data.shape)}")
            raise ValueError(f"allreduce needs one dtype and shape on all ranks, not {forms}")
        is_half = data.dtype.kind not in "biu" and data.itemsize == 2  # which MPI cannot add
        wide = np.float32 if is_half else np.int64 if data.dtype == bool else data.dtype
        total = np.array(data, wide, order="C")
        self.comm.Allreduce(MPI.IN_PLACE, total)
        return total.astype(data.dtype) if is_half else total, int(header[0])


class _Broadcast(_Route):
    def __init__(self, comm: Any, root: int) -> None:
        super().__init__(comm)
        self._root, self.is_sending = root, comm.rank == root

    def exchange(self, data: np.ndarray, mask: int) -> Any:
        return self.comm.bcast((data, mask), self._root)


class _Shift(_Route):
    def __init__(self, comm: Any, dest: int, source: int) -> None:
        super().__init__(comm)
        self._dest, self._source, self.is_sending = dest, source, dest != MPI.PROC_NULL

    def exchange(self, data: np.ndarray, mask: int) -> Any:
        message = self.comm.sendrecv((data, mask), self._dest, _TAG, None, self._source, _TAG)
        return message or (np.zeros_like(data), 0)

    def derivative(self, sent: bool, received: bool, transposed: bool) -> _Route:
        ends = self._dest if sent else MPI.PROC_NULL, self._source if received else MPI.PROC_NULL
        return _Shift(self.comm, *ends[:: -1 if transposed else 1])


def _apply(route: _Route, x: Any) -> Any:
    return deliver(_carry(route, as_span(x, "`x`")), kind_among([x]))


def _carry(route: _Route, span: Span) -> Span:
    """Communicates, through the transforms in force. See Note [Who takes part]."""
    require_reach([span])
    levels = in_force()[::-1]
    marks = span.storage.shadows if span.is_active and route.is_sending else {}
    sent = sum(1 << n for n, level in enumerate(levels) if level in marks)
    data, received = route.exchange(host_memory.peek(span), sent)
    if received >> len(levels):
        raise DifferentiationError(
            "another rank sent a value that it is differentiating, and this rank is not",
            caller(),
            "run the same transforms on every rank, or send ut.detach of the value",
        )
    out = _arrived(data, span)
    for n, level in enumerate(levels):
        is_sent, is_received = bool(sent >> n & 1), bool(received >> n & 1)
        if not (is_sent or is_received):
            continue
        onward = route.derivative(is_sent, is_received, transposed=isinstance(level, Reverse))
        if isinstance(level, Forward):
            with outside(level):
                tangent = level.tangent(span) or copying.zeros(span.layout.packed(), _device(span))
                tangent = _carry(onward, tangent)
            if is_received:
                level.seed(out, tangent)
        elif isinstance(level, Reverse):
            output = level.seed(out) if is_received else None
            level.append(_Message(onward, level.place(span) if is_sent else None, output))
            level.runs_host_code = True
    return out


def _device(span: Span) -> str:
    return span.storage.device


def _arrived(data: np.ndarray, like: Span) -> Span:
    source = as_span(data)
    is_weak = like.layout.role == "weak" and like.layout.is_same_view(source.layout)
    out = allocate(like.layout if is_weak else source.layout.packed())
    host_memory.copy(out, source)
    return wrap(out).to(_device(like))._span


class _Message:
    """On the tape. It communicates even where its adjoint is zero, since other ranks wait."""

    def __init__(self, route: _Route, sent: Place | None, received: Place | None) -> None:
        self._route, self._sent, self._received = route, sent, received
        self.born = [received[0]] if received else []

    def backward(self, sweep: Sweep) -> None:
        adjoint = sweep.adjoint(self._received) if self._received else as_span(0.0)
        returned = _carry(self._route, adjoint)
        if self._sent:
            sweep.add(self._sent, returned)


def _abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Ends the job: a rank that only exited would leave the others waiting for it for ever."""
    _report(kind, error, trace)
    if MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        MPI.COMM_WORLD.Abort(1)


_report, sys.excepthook = sys.excepthook, _abort
