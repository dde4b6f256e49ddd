"""The implementation of `undertow.mpi`.

`functions` has the public functions, `routes` the MPI calls, and `messages` their derivatives.
Importing this package also makes an uncaught exception on any rank end the whole job.
"""

import sys
from types import TracebackType

try:
    from mpi4py import MPI
except ImportError as error:
    raise ImportError('undertow.mpi needs mpi4py: pip install "undertow[mpi]"') from error


def _abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Ends the job, since a rank that merely exited would leave the others waiting for ever."""
    _previous_excepthook(kind, error, trace)
    if MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        MPI.COMM_WORLD.Abort(1)


_previous_excepthook, sys.excepthook = sys.excepthook, _abort
