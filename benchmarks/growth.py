"""Time and memory at ten times the size or the steps: `python -m benchmarks.growth`.

Each figure comes from a fresh process. Memory is its peak less what it held before any input.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import undertow as ut
from benchmarks.subjects import CASES, enlarged, ours
from benchmarks.timing import least, peak_mib, table


@ut.kernel
def relax(x: Any, steps: int) -> None:
    for i in ut.parallel(x.shape[0]):
        k = 0
        while k < steps:
            x[i] -= 1e-5 * ut.sin(x[i])
            k += 1


def call(name: str, factor: int, size: Any = "full") -> Any:
    if name not in CASES:
        steps = 100_000 * factor if size == "full" else 10
        return lambda: ut.grad(lambda x: relax(x, steps) or ut.sum(x))(np.ones(32))
    inputs = CASES[name].inputs(size)
    if "steps" in inputs:
        return ours.build(name, inputs | {"steps": inputs["steps"] * factor})[1]
    return ours.build(name, enlarged(name, inputs, factor))[1]


def measure(name: str, factor: int) -> tuple[float, float]:
    call(name, 1, "small")()  # loads the compiler
    before = peak_mib()
    return least(call(name, factor), rounds=3)[0], peak_mib() - before


def row(name: str) -> list[Any]:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        (time, memory), (longer, more) = pool.map(measure, [name] * 2, [1, 10])
    return [name + " (100 times the pairs)" * (name == "nbody"), longer / time, memory, more]


if __name__ == "__main__":
    names = [*CASES, "a loop of 100,000 steps in a kernel"]
    table(["value and gradient", "times as long", "MiB", "MiB at ten times"], map(row, names))
