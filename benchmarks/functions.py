"""The math functions beside NumPy, PyTorch and JAX: `python -m benchmarks.functions`.

Each is applied to 65,536 numbers from 0.1 to 0.9 on one core, and the least of many times is given
in nanoseconds per element, the cost of the call included. So are random numbers and decompositions.
"""

import os
import timeit
from functools import partial

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before any library counts the cores

import jax
import numpy as np
import scipy.special
import torch

import undertow as ut

COUNT = 1 << 16
NAMES = "exp log tanh sin cos sigmoid erf log1p expm1 atan pow lgamma".split()
SCIPY = {"sigmoid": scipy.special.expit, "erf": scipy.special.erf, "lgamma": scipy.special.gammaln}
JAX = {"sigmoid": jax.nn.sigmoid, "erf": jax.lax.erf, "lgamma": jax.lax.lgamma}


@ut.kernel
def unary(f, out, x):
    for i in ut.parallel(out.shape[0]):
        out[i] = f(x[i])


@ut.kernel
def binary(f, out, x, y):
    for i in ut.parallel(out.shape[0]):
        out[i] = f(x[i], y[i])


@ut.kernel
def draw(f, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = f(0, i)


@ut.kernel
def decompose(f, m: ut.Array[ut.mat33], outputs):
    for i in ut.parallel(m.shape[0]):
        for out, part in zip(outputs, f(m[i]), strict=True):
            out[i] = part


def compiled_by_jax(f, *operands):
    jitted, operands = jax.jit(f), [jax.numpy.asarray(x) for x in operands]
    return lambda: jax.block_until_ready(jitted(*operands))


def row(name, runs, repeat=100):
    times = [min(timeit.repeat(run, number=1, repeat=repeat)) / COUNT * 1e9 for run in runs]
    cells = " | ".join(f"{time:.2f}" for time in times)
    print(f"| {name} | {cells} | {min(times[1:]) / times[0]:.1f} |", flush=True)


def elementwise(name, dtype):
    rng = np.random.default_rng(0)
    xs = [rng.uniform(0.1, 0.9, COUNT).astype(dtype) for _ in range(2 if name == "pow" else 1)]
    out = np.empty(COUNT, dtype)
    return (
        partial(binary if name == "pow" else unary, getattr(ut, name), out, *xs),
        partial(SCIPY.get(name) or getattr(np, name), *xs, out=out),
        partial(getattr(torch, name), *map(torch.from_numpy, xs), out=torch.from_numpy(out)),
        compiled_by_jax(JAX.get(name) or getattr(jax.numpy, name), *xs),
    )


def random(name):
    out, generator = np.empty(COUNT, np.float32), np.random.default_rng(0)
    by_numpy = generator.random if name == "uniform" else generator.standard_normal
    by_jax = partial(getattr(jax.random, name), shape=(COUNT,), dtype=np.float32)
    return (
        partial(draw, getattr(ut.random, name), out),
        partial(by_numpy, dtype=np.float32, out=out),
        getattr(torch.from_numpy(out), f"{name}_"),
        compiled_by_jax(by_jax, jax.random.key(0)),
    )


def decomposition(name):
    m = np.random.default_rng(0).normal(size=(COUNT, 3, 3)).astype(np.float32)
    outputs = tuple(getattr(np.linalg, name)(m))
    return (
        partial(decompose, getattr(ut, name), m, outputs),
        partial(getattr(np.linalg, name), m),
        partial(getattr(torch.linalg, name), torch.from_numpy(m)),
        compiled_by_jax(getattr(jax.numpy.linalg, name), m),
    )


def main():
    jax.config.update("jax_enable_x64", True)
    torch.set_num_threads(1)
    ut.config(threads=1)
    print("| | undertow | NumPy or SciPy | PyTorch | JAX | best of those over undertow |")
    print("|---|--:|--:|--:|--:|--:|")
    for dtype in ("float32", "float64"):
        for name in NAMES:
            row(f"{name}, {dtype}", elementwise(name, dtype))
    for name in ("uniform", "normal"):
        row(f"{name}, float32", random(name))
    for name in ("svd", "eigh"):
        row(f"{name}, 3 x 3 float32", decomposition(name), repeat=3)


if __name__ == "__main__":
    main()
