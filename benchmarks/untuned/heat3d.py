"""Stencil: 40 steps of heat in a 48³ block with a source and radiation; the soft peak."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1, 2)
SIDE, STEPS, RADIATION = 48, 40, 0.002


def inputs(rng: np.random.Generator) -> Any:
    shape = (SIDE,) * 3
    return rng.uniform(0, 1, shape), rng.uniform(0.05, 0.15, shape), rng.uniform(0, 0.02, shape)


@ut.kernel
def step(u: Any, rate: Any, source: Any, out: Any) -> None:
    a, b, c = u.shape
    for i, j, k in ut.parallel(range(1, a - 1), range(1, b - 1), range(1, c - 1)):
        here = u[i, j, k]
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        around += u[i, j, k - 1] + u[i, j, k + 1]
        gain = rate[i, j, k] * (around - 6 * here) + source[i, j, k]
        out[i, j, k] = here + gain - RADIATION * here**4


def in_undertow(start: Any, rate: Any, source: Any) -> Any:
    u, out = start.copy(), start.copy()
    for _ in range(STEPS):
        step(u, rate, source, out)
        u, out = out, u
    return ut.log(ut.mean(ut.exp(8 * u))) / 8


def in_jax(start: Any, rate: Any, source: Any) -> Any:
    m = slice(1, -1)

    @jax.checkpoint
    def step(u: Any, _: Any) -> Any:
        here = u[m, m, m]
        around = u[:-2, m, m] + u[2:, m, m] + u[m, :-2, m] + u[m, 2:, m]
        around += u[m, m, :-2] + u[m, m, 2:]
        gain = rate[m, m, m] * (around - 6 * here) + source[m, m, m]
        return u + jnp.pad(gain - RADIATION * here**4, 1), None

    u, _ = jax.lax.scan(step, start, length=STEPS)
    return jnp.log(jnp.exp(8 * u).mean()) / 8
