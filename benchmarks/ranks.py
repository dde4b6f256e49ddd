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

WORLD, STEPS = MPI.COMM_WORLD, 40


def cost(rows: int, columns: int, ranks: int, exchange: Any = id) -> float:
    """The least milliseconds for a step, on the first `ranks` ranks while the others sleep."""
    args, times = problem(rows, columns), []
    for _ in range(10):
        start = time.perf_counter()
        if WORLD.rank < ranks:
            ut.grad(energy)(*args, STEPS, exchange)
        done = WORLD.Ibarrier()
        while not done.Test():
            time.sleep(0.0005 * (WORLD.rank >= ranks))
        times.append(time.perf_counter() - start)
    return 1e3 * min(times) / STEPS


def row(side: int) -> list[Any]:
    """Ranks that never talk show what sharing this machine's memory allows."""
    strip = side // WORLD.size + 2
    alone = cost(side + 2, side, 1)
    split, silent = (cost(strip, side, WORLD.size, f) for f in (mpi.exchange_halo, id))
    with_halo, without = (cost(4, side, WORLD.size, f) for f in (mpi.exchange_halo, id))
    return [f"{side} x {side}", alone, split, alone / split, alone / silent, with_halo - without]


if __name__ == "__main__":
    ut.config(threads=1)
    rows = [row(side) for side in (1024, 2048, 4096)]
    if WORLD.rank == 0:
        ranks = ["one rank", f"{WORLD.size} ranks", "speed-up", "with no messages"]
        table(["value and gradient, ms a step", *ranks, "the exchanges alone"], rows)
