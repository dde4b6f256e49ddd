"""Times each program's value and gradient in a fresh process for each system."""

import importlib
import multiprocessing
import os
import pkgutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import least, table

# With these, glibc keeps freed memory. The peers would otherwise spend much time in page faults.
_ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TOP_PAD_": "500000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}
_TOLERANCES = {"float32": 1e-3, "float64": 1e-9}


class Run(NamedTuple):
    first_seconds: float
    milliseconds: float
    results: list[np.ndarray]


def in_undertow(program: Any, inputs: Any) -> Callable[[], Any]:
    import undertow as ut

    both = ut.jit(ut.value_and_grad(program.in_undertow, program.WRT))
    args = list(map(ut.asarray, inputs))
    return lambda: both(*args)


def in_jax(program: Any, inputs: Any) -> Callable[[], Any]:
    import jax

    os.environ["XLA_FLAGS"] = getattr(program, "XLA_FLAGS", "")
    jax.config.update("jax_enable_x64", any(x.dtype == np.float64 for x in inputs))
    both, args = jax.jit(jax.value_and_grad(program.in_jax, program.WRT)), jax.device_put(inputs)
    return lambda: jax.block_until_ready(both(*args))


def in_torch(program: Any, inputs: Any) -> Callable[[], Any]:
    import torch

    args = [torch.tensor(x, requires_grad=k in program.WRT) for k, x in enumerate(inputs)]

    def both() -> Any:
        value = program.in_torch(*args)
        return value.detach(), torch.autograd.grad(value, [args[k] for k in program.WRT])

    return both


SYSTEMS = {"undertow": in_undertow, "JAX": in_jax, "PyTorch": in_torch}


def measure(name: str, system: str) -> Run | None:
    program = importlib.import_module(f"benchmarks.untuned.{name}")
    if not hasattr(program, SYSTEMS[system].__name__):
        return None
    both = SYSTEMS[system](program, program.inputs(np.random.default_rng(0)))
    start = time.perf_counter()
    value, gradients = both()
    first = time.perf_counter() - start
    return Run(first, *least(both, seconds=0.2), [np.array(x) for x in (value, *gradients)])


def row(name: str) -> list[Any]:
    runs = {}
    for system in SYSTEMS:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(_ALLOCATOR, UNDERTOW_CACHE_DIR=cache)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                runs[system] = pool.apply(measure, (name, system))
    ours, *peers = filter(None, runs.values())
    for found, expected in zip(ours.results, peers[0].results, strict=True):
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        assert error < _TOLERANCES[expected.dtype.name], f"{name} is off by {error}"
    times = [run.milliseconds if run else "-" for run in runs.values()]
    speed_up = min(run.milliseconds for run in peers) / ours.milliseconds
    return [name, ours.results[1].dtype.name, *times, speed_up, ours.first_seconds]


def main() -> None:
    modules = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]))
    rows = [row(name) for name in sys.argv[1:] or modules if not name.startswith("_")]
    headings = ["value and gradient, ms", "dtype", *SYSTEMS, "fastest peer / undertow"]
    table([*headings, "first call, s"], rows)
    mean = statistics.geometric_mean(each[-2] for each in rows)
    print(f"\nThe geometric mean of the speed-ups is {mean:.2f}.")
