"""Dynamic programming: the mean soft-DTW distance of 64 pairs of series, 128 long, in 3-D."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1)
GAMMA, FAR = 0.5, 1e9


def inputs(rng: np.random.Generator) -> Any:
    return tuple(np.float32(rng.normal(0, 0.1, (2, 64, 128, 3)).cumsum(2)))


@ut.func
def soft_min(a: Any, b: Any, c: Any) -> Any:
    low = min(a, b, c)
    total = ut.exp((low - a) / GAMMA) + ut.exp((low - b) / GAMMA) + ut.exp((low - c) / GAMMA)
    return low - GAMMA * ut.log(total)


@ut.kernel
def warp(x: Any, y: Any, table: Any) -> None:
    for b in ut.parallel(x.shape[0]):
        table[b, 0, 0] = 0.0
        for i in range(x.shape[1]):
            for j in range(y.shape[1]):
                cost = 0.0
                for k in range(x.shape[2]):
                    cost += (x[b, i, k] - y[b, j, k]) ** 2
                best = soft_min(table[b, i, j], table[b, i, j + 1], table[b, i + 1, j])
                table[b, i + 1, j + 1] = cost + best


def in_undertow(x: Any, y: Any) -> Any:
    table = ut.full((x.shape[0], x.shape[1] + 1, y.shape[1] + 1), FAR, x.dtype)
    warp(x, y, table)
    return ut.mean(table[:, -1, -1])


def in_jax(x: Any, y: Any) -> Any:
    def distance(x: Any, y: Any) -> Any:
        n = len(x)
        cost = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T
        skewed = jnp.pad(cost, ((0, 0), (0, n)), constant_values=FAR).ravel()[:-n].reshape(n, -1)

        @jax.checkpoint
        def step(last: Any, cost: Any) -> Any:  # one antidiagonal from the two before it
            older, old = last
            ways = jnp.stack([older[:-1], old[:-1], old[1:]])
            new = cost - GAMMA * jax.nn.logsumexp(-ways / GAMMA, 0)
            return (old, jnp.pad(new, (1, 0), constant_values=FAR)), None

        edge = jnp.full(n + 1, FAR, x.dtype)
        return jax.lax.scan(step, (edge.at[0].set(0), edge), skewed.T)[0][1][-1]

    return jax.vmap(distance)(x, y).mean()
