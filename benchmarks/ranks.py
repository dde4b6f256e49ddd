"""The gradient of a large wave simulation on single-threaded MPI ranks, against one of them.

mpiexec -n 2 python -m benchmarks.ranks
"""

import time
from typing import Any

from mpi4py import MPI

import undertow as ut
from benchmarks.long_runs import energy, problem
from benchmarks.timing import table
from undertow import mpi

WORLD, SIDE, STEPS = MPI.COMM_WORLD, 2048, 40


def seconds(rows: int, columns: int, ranks: int, exchange: Any = id) -> float:
    """The least time of a gradient, on the first `ranks` ranks while the others sleep."""
    args, times = problem(rows, columns), []
    for _ in range(6):
        start = time.perf_counter()
        if WORLD.rank < ranks:
            ut.grad(energy)(*args, STEPS, exchange)
        done = WORLD.Ibarrier()
        while not done.Test():
            time.sleep(0.0005 * (WORLD.rank >= ranks))
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    ut.config(threads=1)
    count = WORLD.size
    alone = seconds(SIDE + 2, SIDE, 1)
    split = seconds(SIDE // count + 2, SIDE, count, mpi.exchange_halo)
    with_halo, without = (seconds(4, SIDE, count, f) for f in (mpi.exchange_halo, id))
    if WORLD.rank == 0:
        rows = [
            ["one rank, ms a step", 1e3 * alone / STEPS],
            [f"{count} ranks, ms a step", 1e3 * split / STEPS],
            ["speed-up", alone / split],
            ["a halo exchange and its adjoint, ms", 1e3 * (with_halo - without) / STEPS],
        ]
        table([f"value and gradient, {SIDE} x {SIDE}", ""], rows)


if __name__ == "__main__":
    main()
