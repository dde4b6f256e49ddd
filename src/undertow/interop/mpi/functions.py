"""The public functions of `undertow.mpi`."""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.lib.array_utils import normalize_axis_index

from undertow.interop.mpi.messages import communicate
from undertow.interop.mpi.routes import Broadcast, Route, Shift, Sum, duplicate
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import as_span, deliver, kind_among, wrap
from undertow.runtime.memory import foreign


def allreduce(x: Any, comm: Any = None) -> Any:
    """Returns the sum of `x` over all ranks, on every rank."""
    return _apply(Sum(_world(comm)), x)


def bcast(x: Any, root: int = 0, comm: Any = None) -> Any:
    """Returns the `x` of rank `root`, on every rank. The other ranks may pass None."""
    comm = _world(comm)
    route = Broadcast(comm, _rank(root, "root", comm))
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
    return _apply(Shift(comm, *ends), x)


def exchange_halo(
    a: Any, axis: int = 0, width: int = 1, periodic: bool = False, comm: Any = None
) -> None:
    """Fills the first and last `width` layers of `a` from the neighbouring ranks' interiors.

    Ranks lie along `axis` in order, or as a Cartesian `comm` of several dimensions arranges them.
    Unless `periodic`, the outermost layers of the whole domain are left as they are.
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
    duplicate(comm)
    before, after = _neighbours(comm, axis, periodic)
    layers = array.transpose(axis, *(n for n in range(array.ndim) if n != axis))
    sends = (after, before, layers[-2 * width : -width]), (before, after, layers[width : 2 * width])
    # Both exchanges come before either store, so that no neighbour waits for a store.
    messages = [
        wrap(communicate(Shift(comm, dest, source), edge._span)) for dest, source, edge in sends
    ]
    halos = slice(width), slice(-width, None)
    for source, halo, received in zip((before, after), halos, messages, strict=True):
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
    """Returns the ranks before and after this one along `axis`."""
    is_grid = isinstance(comm, MPI.Cartcomm) and comm.ndim > 1
    position, count = (comm.coords[axis], comm.dims[axis]) if is_grid else (comm.rank, comm.size)
    found = []
    for other in (position - 1, position + 1):
        if not (periodic or (is_grid and comm.periods[axis]) or 0 <= other < count):
            found.append(MPI.PROC_NULL)
        elif is_grid:
            coords = [other % count if n == axis else c for n, c in enumerate(comm.coords)]
            found.append(comm.Get_cart_rank(coords))
        else:
            found.append(other % count)
    return found


def _apply(route: Route, x: Any) -> Any:
    return deliver(communicate(route, as_span(x, "`x`")), kind_among([x]))
