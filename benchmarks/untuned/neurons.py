"""Small launches: 200 steps of 1,000 Morris-Lecar neurons in a ring, mostly as host arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1, 2)
CELLS, STEPS, DT = 1000, 200, 0.05


def inputs(rng: np.random.Generator) -> Any:
    return tuple(rng.uniform(*span, CELLS) for span in [(-0.4, 0.1), (0.05, 0.15), (0.05, 0.2)])


@ut.kernel
def junctions(v: Any, coupling: Any, out: Any) -> None:
    n = len(v)
    for i in ut.parallel(n):
        out[i] = coupling[i] * (v[i - 1] + v[(i + 1) % n] - 2 * v[i])


def in_undertow(v: Any, drive: Any, coupling: Any) -> Any:
    w, spikes = ut.zeros_like(v), ut.zeros_like(v)
    for _ in range(STEPS):
        inflow = ut.empty_like(v)
        junctions(v, coupling, inflow)
        calcium = ut.sigmoid((v + 0.01) / 0.075)
        current = drive + inflow - calcium * (v - 1) - 2 * w * (v + 0.7) - 0.5 * (v + 0.5)
        w = w + DT / 3 * (ut.sigmoid((v - 0.1) / 0.07) - w) * ut.cosh((v - 0.1) / 0.29)
        v = v + DT * current
        spikes = spikes + DT * calcium
    return ut.mean(ut.log1p(spikes))


def in_jax(v: Any, drive: Any, coupling: Any) -> Any:
    @jax.checkpoint
    def step(state: Any, _: Any) -> Any:
        v, w, spikes = state
        inflow = coupling * (jnp.roll(v, 1) + jnp.roll(v, -1) - 2 * v)
        calcium = jax.nn.sigmoid((v + 0.01) / 0.075)
        current = drive + inflow - calcium * (v - 1) - 2 * w * (v + 0.7) - 0.5 * (v + 0.5)
        w = w + DT / 3 * (jax.nn.sigmoid((v - 0.1) / 0.07) - w) * jnp.cosh((v - 0.1) / 0.29)
        return (v + DT * current, w, spikes + DT * calcium), None

    state = v, jnp.zeros_like(v), jnp.zeros_like(v)
    return jnp.log1p(jax.lax.scan(step, state, length=STEPS)[0][2]).mean()
