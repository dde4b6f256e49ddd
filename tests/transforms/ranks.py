"""Run by `test_mpi` under mpiexec. The ranks are compared with one process that does it all."""

import os
import sys

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow import mpi
from undertow.runtime.options import settings

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
X, DIRECTION = np.random.default_rng(0).uniform(0.5, 1.5, (2, SIZE, 4))


def agree(split, whole):
    """`split` takes this rank's row, and `whole` all the rows."""
    x, direction = X[RANK], DIRECTION[RANK]
    assert_allclose(WORLD.allreduce(float(split(ut.asarray(x.copy())))), float(whole(X)))
    assert_allclose(ut.grad(split)(x), ut.grad(whole)(X)[RANK])
    slope = WORLD.allreduce(float(ut.jvp(split, (x,), (direction,))[1]))
    assert_allclose(slope, ut.jvp(whole, (X,), (DIRECTION,))[1])
    expected = ut.hvp(whole, (X,), (DIRECTION,))[0][RANK]
    assert_allclose(ut.hvp(split, (x,), (direction,))[0], expected)
    assert_allclose(ut.grad(lambda x: ut.sum(ut.grad(split)(x) * direction))(x), expected)
    assert_allclose(ut.grad(lambda x: ut.jvp(split, (x,), (direction,))[1])(x), expected)


def collectives():
    agree(lambda x: ut.sum(mpi.allreduce(x * x) * x), lambda x: ut.sum(ut.sum(x * x, 0) * x))
    agree(lambda x: ut.sum(mpi.bcast(x * x, root=1) * x), lambda x: ut.sum(x[1] * x[1] * x))
    order = np.roll(range(SIZE), 1)
    agree(
        lambda x: ut.sum(mpi.sendrecv(x * x, (RANK + 1) % SIZE, (RANK - 1) % SIZE) * x),
        lambda x: ut.sum((x * x)[order] * x),
    )


def lopsided():
    """Some ranks send constants, or nothing, or return a value that depends on nothing."""
    agree(
        lambda x: ut.sum(mpi.allreduce(x * x if RANK == 0 else np.ones(4)) * x),
        lambda x: ut.sum((x[0] * x[0] + (SIZE - 1)) * x),
    )

    def gather_on_last(x):
        y = mpi.sendrecv(
            x[:2] ** 3, SIZE - 1 if RANK == 0 else None, 0 if RANK == SIZE - 1 else None
        )
        return ut.sum(y * x[2:]) if RANK == SIZE - 1 else 0.0

    agree(gather_on_last, lambda x: ut.sum(x[0, :2] ** 3 * x[-1, 2:]))

    def with_a_constant(x):
        step = float(mpi.allreduce(ut.detach(ut.sum(x))))
        return ut.sum(x * mpi.bcast(x if RANK == 0 else None)) * step

    assert_allclose(ut.grad(with_a_constant)(X[RANK]), X.sum() * (X[0] + (RANK == 0) * X.sum(0)))


@ut.kernel
def diffuse(u, out, k):
    for i, j in ut.parallel(u.shape[0], range(2, u.shape[1] - 2)):
        out[i, j] = u[i, j] + 0.1 * k[i, j] * ut.sin(u[i, j - 2] - 2.0 * u[i, j] + u[i, j + 1])


def halos():
    def run(k, exchange):
        u, out = k.copy(), k.copy()
        for _ in range(60):
            exchange(u)
            diffuse(u, out, k)
            u, out = out, u
        return ut.sum(u[:, 2:-2] ** 2)

    def wrap_around(u):
        u[:, :2], u[:, -2:] = u[:, -4:-2], u[:, 2:4]

    k = np.random.default_rng(1).uniform(0.5, 1.5, (300, 6 * SIZE + 4))
    mine = k[:, 6 * RANK : 6 * RANK + 10]
    for periodic, alone in ((False, lambda u: None), (True, wrap_around)):
        expected = ut.grad(run)(k, alone)[:, 6 * RANK + 2 : 6 * RANK + 8]
        for memory in (None, 1_000_000 + 100_000 * RANK):
            found = ut.grad(run, memory=memory)(
                mine, lambda u, p=periodic: mpi.exchange_halo(u, 1, 2, p)
            )
            assert_allclose(found[:, 2:-2], expected, rtol=1e-10)


def plain_values():
    assert mpi.allreduce(RANK) == sum(range(SIZE))
    total = mpi.allreduce(np.ones((2, 3), np.float16).T)
    assert (type(total), total.dtype, total.shape) == (np.ndarray, np.float16, (3, 2))
    assert_array_equal(total, SIZE)
    assert (
        mpi.sendrecv(np.ones(RANK), (RANK + 1) % SIZE, (RANK - 1) % SIZE).size == (RANK - 1) % SIZE
    )
    grid, a = WORLD.Create_cart([1, SIZE]), np.full((3, 3), RANK)
    mpi.exchange_halo(a, axis=0, comm=grid)
    mpi.exchange_halo(a, axis=1, comm=grid)
    assert_array_equal(a, [[max(RANK - 1, 0), RANK, min(RANK + 1, SIZE - 1)]] * 3)
    np.testing.assert_raises(ValueError, mpi.allreduce, np.ones(RANK))
    np.testing.assert_raises(ValueError, mpi.bcast, 1.0, root=SIZE)
    np.testing.assert_raises(ValueError, mpi.exchange_halo, np.ones(2))


def other_messages():
    """A receive of the user's that is waiting for any message takes none of undertow's."""
    comm, inbox, u = WORLD.Split(0), np.zeros(99), np.full(3, float(RANK))
    if RANK < 2:  # No other rank takes part in the first call.
        assert mpi.sendrecv(RANK, 1 - RANK, 1 - RANK, comm) == 1 - RANK
    waiting = comm.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    mpi.exchange_halo(u, periodic=True, comm=comm)
    assert mpi.sendrecv(RANK, (RANK + 1) % SIZE, (RANK - 1) % SIZE, comm) == u[0]
    comm.Send(u, (RANK + 1) % SIZE)
    waiting.Wait()
    assert inbox[1] == u[0] == (RANK - 1) % SIZE
    comm.Free()


def jitted():
    def f(x):
        total = mpi.allreduce(x * x)
        shifted = mpi.sendrecv(total * x, (RANK + 1) % SIZE, (RANK - 1) % SIZE)
        mpi.exchange_halo(shifted, periodic=True)
        return ut.sum(mpi.bcast(shifted) * x * shifted)

    for fast in ut.jit(ut.grad(f)), ut.grad(ut.jit(f)):
        for x in X[RANK], DIRECTION[RANK]:
            assert_allclose(fast(x), ut.grad(f)(x))
    lone = ut.jit(mpi.allreduce) if RANK else mpi.allreduce
    np.testing.assert_raises(RuntimeError, lone, X[RANK])


def threads():
    counts = WORLD.allgather(settings.options.threads)
    assert sum(counts) <= max(SIZE, os.cpu_count())


def failing():
    def f(x):
        if RANK == 1:
            raise RuntimeError("the mesh is torn")
        return ut.sum(mpi.allreduce(x))

    ut.grad(f)(X[RANK])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        # The Python backend is quicker on arrays too small to repay compiling.
        with ut.config(backend="cpu" if name == "halos" else "python"):
            globals()[name]()
