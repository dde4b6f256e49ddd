"""Differentiable communication between MPI ranks.

The function that a transform differentiates is the sum over ranks of what each returns. Every rank
must run the same transforms, and call a pullback the same number of times.
"""

from undertow.interop.mpi.functions import allreduce, bcast, exchange_halo, sendrecv
from undertow.pickles import publish

__all__ = ["allreduce", "bcast", "exchange_halo", "sendrecv"]
publish(__name__)
