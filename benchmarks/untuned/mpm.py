"""Particles and a grid: 4 steps of an MLS-MPM fluid, with 4,096 particles in 32³ cells."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1)
CELLS, STEPS, DT, BULK, GRAVITY = 32, 4, 2e-3, 40.0, 9.8
Vectors, Matrices = ut.Array[ut.vec3], ut.Array[ut.mat33]


def inputs(rng: np.random.Generator) -> Any:
    x, v = rng.uniform(0.25, 0.75, (4096, 3)), rng.normal(0, 1, (4096, 3))
    return np.float32(x), np.float32(v), np.float32(x + rng.normal(0, 0.01, x.shape))


@ut.func
def spline(x: Any) -> Any:
    base = ut.floor(x * CELLS - 0.5)
    f = x * CELLS - base
    w = ut.mat([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])
    return int(base.x), int(base.y), int(base.z), f, w


@ut.kernel
def step(x: Vectors, v: Vectors, c: Matrices, volume: Any, flow: Vectors, mass: Any) -> None:
    for p in ut.parallel(len(x)):
        a, b, d, f, w = spline(x[p])
        affine = c[p] - 4 * DT * BULK * CELLS**2 * (volume[p] - 1) * ut.eye(3)
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    share, arm = w[i, 0] * w[j, 1] * w[k, 2], (ut.vec(i, j, k) - f) / CELLS
                    flow[a + i, b + j, d + k] += share * (v[p] + affine @ arm)
                    mass[a + i, b + j, d + k] += share
    for i, j, k in ut.parallel(CELLS, CELLS, CELLS):
        flow[i, j, k] = flow[i, j, k] / (mass[i, j, k] + 1e-4) - ut.vec(0.0, DT * GRAVITY, 0.0)
    for p in ut.parallel(len(x)):
        a, b, d, f, w = spline(x[p])
        new_v, new_c = ut.vec(0.0, 0.0, 0.0), 0.0 * ut.eye(3)
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    share, arm = w[i, 0] * w[j, 1] * w[k, 2], (ut.vec(i, j, k) - f) / CELLS
                    new_v += share * flow[a + i, b + j, d + k]
                    new_c += 4 * CELLS**2 * share * ut.outer(flow[a + i, b + j, d + k], arm)
        v[p], c[p] = new_v, new_c
        x[p] += DT * new_v
        volume[p] *= 1 + DT * ut.trace(new_c)


def in_undertow(x: Any, v: Any, goal: Any) -> Any:
    x, v = x.copy(), v.copy()
    c, volume = ut.zeros((len(x), 3, 3), x.dtype), ut.ones(len(x), x.dtype)
    for _ in range(STEPS):
        flow, mass = ut.zeros((CELLS,) * 3 + (3,), x.dtype), ut.zeros((CELLS,) * 3, x.dtype)
        step(x, v, c, volume, flow, mass)
    return ut.mean(ut.sqrt(ut.sum((x - goal) ** 2, axis=1)))


def in_jax(x: Any, v: Any, goal: Any) -> Any:
    offsets, strides = np.indices((3, 3, 3)).reshape(3, 27).T, np.array([CELLS**2, CELLS, 1])

    @jax.checkpoint
    def step(state: Any, _: Any) -> Any:
        x, v, c, volume = state
        base = jnp.floor(x * CELLS - 0.5)
        f = x * CELLS - base
        w = jnp.stack([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2], 1)
        share = w[:, :, None, None, 0] * w[:, None, :, None, 1] * w[:, None, None, :, 2]
        share, arm = share.reshape(-1, 27, 1), (offsets - f[:, None]) / CELLS
        cell = (base.astype(int) @ strides)[:, None] + offsets @ strides
        affine = c - 4 * DT * BULK * CELLS**2 * (volume - 1)[:, None, None] * jnp.eye(3)
        load = v[:, None] + jnp.einsum("pij,pnj->pni", affine, arm)
        load = share * jnp.pad(load, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        grid = jnp.zeros((CELLS**3, 4)).at[cell].add(load)
        flow = grid[:, :3] / (grid[:, 3:] + 1e-4) - jnp.array([0, DT * GRAVITY, 0])
        taken = share * flow[cell]
        v, c = taken.sum(1), 4 * CELLS**2 * jnp.einsum("pni,pnj->pij", taken, arm)
        return (x + DT * v, v, c, volume * (1 + DT * jnp.trace(c, axis1=1, axis2=2))), None

    state = x, v, jnp.zeros((len(x), 3, 3)), jnp.ones(len(x))
    return jnp.linalg.norm(jax.lax.scan(step, state, length=STEPS)[0][0] - goal, axis=1).mean()
