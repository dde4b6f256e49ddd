"""Array expressions and calls inside kernels: `python -m benchmarks.whole_kernels`."""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

import undertow as ut
from benchmarks.timing import least, table

ELEMENTS = 2_000_000


@ut.kernel
def expression(x, y, out):
    out[:] = 2 * x * y + x * x - y


@ut.kernel
def by_hand_1d(x, y, out):
    for i in ut.parallel(x.shape[0]):
        out[i] = 2 * x[i] * y[i] + x[i] * x[i] - y[i]


@ut.kernel
def by_hand_2d(x, y, out):
    for i, j in ut.parallel(x.shape[0], x.shape[1]):
        out[i, j] = 2 * x[i, j] * y[i, j] + x[i, j] * x[i, j] - y[i, j]


@ut.kernel
def stencil(a, b):
    for i, j in ut.parallel(range(1, a.shape[0] - 1), range(1, a.shape[1] - 1)):
        around = a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]
        b[i, j] = a[i, j] + 0.1 * (around - 4 * a[i, j]) * a[i, j]


@ut.kernel
def stencils(a, b, places: ut.Const[tuple]):
    for is_even in places:  # A loop over a tuple is unrolled, so each item is a place.
        if is_even:
            stencil(a, b)
        else:
            stencil(b, a)


def expression_rows(shape: tuple[int, ...], by_hand: Any) -> list[list[Any]]:
    x, y = (ut.asarray(np.random.default_rng(k).random(shape)) for k in (0, 1))
    out = ut.empty_like(x)

    def loss(x: Any, y: Any, kernel: Any) -> Any:
        kernel(x, y, result := ut.empty_like(x))
        return ut.sum(result)

    kernels, gradient = (expression, by_hand), ut.jit(ut.value_and_grad(loss, (0, 1)))
    forward = least(*[lambda k=k: k(x, y, out) for k in kernels])
    both = least(*[lambda k=k: gradient(x, y, k) for k in kernels])
    return [
        [f"{len(shape)}-D, {name}", *times, times[0] / times[1]]
        for name, times in (("forward", forward), ("value and gradient", both))
    ]


def first_gradient(places: int) -> float:
    """Times the first call, after another kernel has loaded the compiler and its runtime."""

    def loss(a: Any) -> Any:
        stencils(a, b := ut.zeros_like(a), tuple(k % 2 == 0 for k in range(places)))
        return ut.sum(b * b)

    a = np.random.default_rng(0).random((256, 256))
    ut.grad(lambda a: ut.sum(a * a))(a)
    start = time.perf_counter()
    ut.grad(loss)(a)
    return time.perf_counter() - start


def in_a_fresh_process(places: int) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.whole_kernels", str(places)]
        return float(
            subprocess.check_output(command, env=os.environ | {"UNDERTOW_CACHE_DIR": cache})
        )


def main() -> None:
    rows = expression_rows((ELEMENTS,), by_hand_1d) + expression_rows((1000, 2000), by_hand_2d)
    table(["`out[:] = 2*x*y + x*x - y`, ms", "expression", "loop", "ratio"], rows)
    print()
    once, often = map(min, zip(*(map(in_a_fresh_process, (1, 64)) for _ in range(5)), strict=True))
    heading = [
        "first gradient of calls of a stencil, s",
        "once",
        "at 64 places",
        "ratio",
    ]
    table(heading, [["empty cache", once, often, often / once]])


if __name__ == "__main__":
    print(first_gradient(int(sys.argv[1]))) if sys.argv[1:] else main()
