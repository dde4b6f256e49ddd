"""Times the evals on one thread and on all, beside JAX on all, and prints a Markdown table."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import undertow as ut
from benchmarks.gradbench import evals, in_jax, inputs
from benchmarks.gradbench.protocol import measure

_CASES = [
    ("gmm", {"d": 10, "k": 25, "n": 1000}),
    ("gmm", {"d": 32, "k": 50, "n": 1000}),
    ("kmeans", {"k": 100, "n": 10000, "d": 16}),
    ("llsq", {"n": 4096, "m": 128}),
    ("lse", {"n": 160000}),
    ("ba", {"n": 49, "m": 7776, "p": 31843}),
    ("det", {"ell": 9}),
    ("ht", {"vertices": 544, "points": 800}),
    ("lstm", {"layers": 2, "c": 1024, "b": 7}),
    ("lstm", {"layers": 4, "c": 4096, "b": 7}),
]
_HEADINGS = (
    *("eval", "size", "primal, 1 thread", "derivative, 1 thread", "primal", "derivative"),
    *("derivative / primal", "JAX primal", "JAX derivative", "JAX's derivative / ours"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evals", nargs="+", choices=sorted({name for name, _ in _CASES}))
    parser.add_argument("--seconds", type=float, default=0.5, help="least time for each figure")
    options = parser.parse_args()
    print("Median milliseconds, in float64, without compilation.\n")
    for cells in (_HEADINGS, ["---"] * len(_HEADINGS)):
        print("|", " | ".join(cells), "|")
    for name, size in _CASES:
        if options.evals is None or name in options.evals:
            print("|", " | ".join(_row(name, size, options.seconds)), "|", flush=True)


def _row(name: str, size: dict[str, int], seconds: float) -> list[str]:
    given = getattr(inputs, name)(np.random.default_rng(0), **size)
    functions = list(evals.load(name).FUNCTIONS)  # the primal, then the derivative

    def time_both(bind: Callable[..., Any]) -> tuple[list[Any], list[float]]:
        runs = [measure(bind(name, function, given), 7, seconds) for function in functions]
        return [output for output, _ in runs], [statistics.median(ns) / 1e6 for _, ns in runs]

    with ut.config(threads=1):
        _, alone = time_both(evals.bind)
    outputs, ours = time_both(evals.bind)
    figures = [*alone, *ours, ours[1] / ours[0]]
    if name in in_jax.NAMES:
        expected, theirs = time_both(in_jax.bind)
        jax.tree.map(_check, outputs, expected)
        figures += [*theirs, theirs[1] / ours[1]]
    cells = [name, ", ".join(f"{key}={value}" for key, value in size.items())]
    cells += [f"{figure:.3g}" for figure in figures]
    return cells + ["-"] * (len(_HEADINGS) - len(cells))


def _check(ours: Any, theirs: Any) -> None:
    np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-7, atol=1e-8, equal_nan=False)


if __name__ == "__main__":
    main()
