"""Recurrence with a mid-size state: a GRU of 64 units on 32 sequences of 200; a logistic loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (2, 3, 4, 5)
STEPS, BATCH, FEATURES, UNITS = 200, 32, 16, 64


def inputs(rng: np.random.Generator) -> Any:
    x = rng.standard_normal((STEPS, BATCH, FEATURES), np.float32)
    signs = np.float32(rng.choice([-1, 1], (STEPS, BATCH)))
    shapes = (3 * UNITS, FEATURES), (3 * UNITS, UNITS), 3 * UNITS, UNITS
    return x, signs, *(np.float32(rng.normal(0, 0.15, shape)) for shape in shapes)


@ut.kernel
def recur(x: Any, w: Any, u: Any, bias: Any, h: Any) -> None:
    n = h.shape[2]
    for b in ut.parallel(x.shape[1]):
        for t in range(x.shape[0]):
            for j in range(n):
                now, before = x[t, b], h[t, b]
                reset = ut.sigmoid(w[j] @ now + u[j] @ before + bias[j])
                keep = ut.sigmoid(w[n + j] @ now + u[n + j] @ before + bias[n + j])
                k = 2 * n + j
                new = ut.tanh(w[k] @ now + reset * (u[k] @ before) + bias[k])
                h[t + 1, b, j] = keep * before[j] + (1 - keep) * new


@ut.kernel
def logistic(h: Any, readout: Any, signs: Any) -> Any:
    loss = 0.0
    for t, b in ut.parallel(signs.shape[0], signs.shape[1]):
        loss += ut.log1p(ut.exp(-signs[t, b] * (h[t + 1, b] @ readout)))
    return loss / signs.size


def in_undertow(x: Any, signs: Any, w: Any, u: Any, bias: Any, readout: Any) -> Any:
    h = ut.zeros((STEPS + 1, BATCH, UNITS), x.dtype)
    recur(x, w, u, bias, h)
    return logistic(h, readout, signs)


def in_jax(x: Any, signs: Any, w: Any, u: Any, bias: Any, readout: Any) -> Any:
    def step(h: Any, given: Any) -> Any:
        (xr, xk, xn), (hr, hk, hn) = jnp.split(given, 3, 1), jnp.split(h @ u.T, 3, 1)
        reset, keep = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xk + hk)
        h = keep * h + (1 - keep) * jnp.tanh(xn + reset * hn)
        return h, h

    _, h = jax.lax.scan(step, jnp.zeros((BATCH, UNITS), x.dtype), x @ w.T + bias)
    return jax.nn.softplus(-signs * (h @ readout)).mean()


def in_torch(x: Any, signs: Any, w: Any, u: Any, bias: Any, readout: Any) -> Any:
    import torch

    weights = {"weight_ih_l0": w, "weight_hh_l0": u, "bias_ih_l0": bias, "bias_hh_l0": 0 * bias}
    h, _ = torch.func.functional_call(torch.nn.GRU(FEATURES, UNITS), weights, x)
    return torch.nn.functional.softplus(-signs * (h @ readout)).mean()
