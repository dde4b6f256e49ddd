"""Gradients of long wave simulations under budgets: `python -m benchmarks.long_runs`.

Each figure comes from a fresh process, and is that of the better of two calls.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import undertow as ut
from benchmarks.subjects import ours
from benchmarks.timing import least, peak_mib, table


def problem(rows: int, columns: int) -> tuple[Any, Any]:
    modes = (np.sin(np.linspace(0, 3 * np.pi, n), dtype=np.float32) for n in (rows, columns))
    return np.full((rows, columns), 0.9, np.float32), np.outer(*modes)


def energy(speed: Any, start: Any, steps: int, exchange: Callable[[Any], None] = id) -> Any:
    u, older = ut.asarray(start.copy()), ut.asarray(start.copy())
    for _ in range(steps):
        ours.wave_step(u, older, speed)
        u, older = older, u
        exchange(u)
    return ut.sum(u[1:-1] * u[1:-1])


def row(side: int, steps: int, budget: int | None) -> list[Any]:
    gradient, args = ut.grad(energy, memory=budget and budget << 20), problem(side, side)
    gradient(*args, 3)
    before = peak_mib()
    (time,) = least(lambda: gradient(*args, steps), rounds=1)
    return [f"{side} x {side}", f"{steps:,}", budget or "default", time / 1e3, peak_mib() - before]


if __name__ == "__main__":
    runs = [(512, 4000, None), (512, 4000, 64), (512, 4000, 16), (32, 10**5, None), (32, 10**5, 64)]
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        headings = ["grid", "steps", "budget, MiB", "seconds", "peak grew, MiB"]
        table(headings, pool.map(row, *zip(*runs, strict=True)))
