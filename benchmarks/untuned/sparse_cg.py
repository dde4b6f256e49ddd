"""Sparse: 25 steps of conjugate gradients on a CSR matrix of 20,000 uneven rows; the compliance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1)
SIZE, STEPS = 20_000, 25


def inputs(rng: np.random.Generator) -> Any:
    a = rng.integers(0, SIZE, 4 * SIZE)
    b, weights = (a + rng.integers(1, 500, len(a))) % SIZE, rng.uniform(0.5, 1.5, len(a))
    diagonal = np.bincount(a, weights, SIZE) + np.bincount(b, weights, SIZE) + 0.1
    rows, columns = np.r_[a, b, :SIZE], np.r_[b, a, :SIZE]
    order = np.lexsort((columns, rows))
    values, rows, columns = np.r_[-weights, -weights, diagonal][order], rows[order], columns[order]
    starts = np.searchsorted(rows, np.arange(SIZE + 1))
    return values, rng.normal(0, 1, SIZE), np.int32(starts), np.int32(rows), np.int32(columns)


@ut.kernel
def iterate(values: Any, starts: Any, columns: Any, x: Any, r: Any, p: Any, q: Any) -> None:
    old, curvature, new = 0.0, 0.0, 0.0
    for i in ut.parallel(len(x)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * p[columns[k]]
        q[i] = total
        old += r[i] * r[i]
        curvature += p[i] * total
    alpha = old / curvature
    for i in ut.parallel(len(x)):
        x[i] += alpha * p[i]
        r[i] -= alpha * q[i]
        new += r[i] * r[i]
    for i in ut.parallel(len(x)):
        p[i] = r[i] + new / old * p[i]


def in_undertow(values: Any, load: Any, starts: Any, rows: Any, columns: Any) -> Any:
    x, r, p, q = ut.zeros_like(load), load.copy(), load.copy(), ut.zeros_like(load)
    for _ in range(STEPS):
        iterate(values, starts, columns, x, r, p, q)
    return ut.sum(load * x)


def in_jax(values: Any, load: Any, starts: Any, rows: Any, columns: Any) -> Any:
    @jax.checkpoint
    def iterate(state: Any, _: Any) -> Any:
        x, r, p, old = state
        q = jax.ops.segment_sum(values * p[columns], rows, SIZE, indices_are_sorted=True)
        alpha = old / (p @ q)
        x, r = x + alpha * p, r - alpha * q
        new = r @ r
        return (x, r, r + new / old * p, new), None

    state = jnp.zeros_like(load), load, load, load @ load
    return load @ jax.lax.scan(iterate, state, length=STEPS)[0][0]
