"""Recurrence with a small state: 20,000 Runge-Kutta steps of two driven, coupled pendulums."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (0, 1, 2)
STEPS, DT = 20_000, 0.005
# Lets XLA compile the whole loop as one function, which is many times faster.
XLA_FLAGS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"


def inputs(rng: np.random.Generator) -> Any:
    start, constants = np.array([0.4, -0.2, 0.0, 0.1]), np.array([1.0, 1.5, 0.4, 0.3])
    push = 0.3 * np.sin(0.7 * DT * np.arange(STEPS))
    return start, constants, push, rng.normal(0, 0.3, STEPS)


@ut.func
def slope(y: Any, c: Any, push: Any) -> Any:
    spring = c[2] * (y[1] - y[0])
    first = push + spring - c[0] * ut.sin(y[0]) - c[3] * y[2]
    second = -spring - c[1] * ut.sin(y[1]) - c[3] * y[3]
    return ut.vec(y[2], y[3], first, second)


@ut.kernel
def in_undertow(start: Any, c: Any, push: Any, seen: Any) -> Any:
    y = ut.vec(start[0], start[1], start[2], start[3])
    loss = 0.0
    for t in range(len(push)):
        k1 = slope(y, c, push[t])
        k2 = slope(y + DT / 2 * k1, c, push[t])
        k3 = slope(y + DT / 2 * k2, c, push[t])
        k4 = slope(y + DT * k3, c, push[t])
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        loss += ut.log1p((y[1] - seen[t]) ** 2)
    return loss / len(push)


def in_jax(start: Any, c: Any, push: Any, seen: Any) -> Any:
    def slope(y: Any, push: Any) -> Any:
        spring = c[2] * (y[1] - y[0])
        first = push + spring - c[0] * jnp.sin(y[0]) - c[3] * y[2]
        second = -spring - c[1] * jnp.sin(y[1]) - c[3] * y[3]
        return jnp.array([y[2], y[3], first, second])

    @jax.checkpoint
    def step(y: Any, push: Any) -> Any:
        k1 = slope(y, push)
        k2 = slope(y + DT / 2 * k1, push)
        k3 = slope(y + DT / 2 * k2, push)
        k4 = slope(y + DT * k3, push)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y[1]

    return jnp.log1p((jax.lax.scan(step, start, push)[1] - seen) ** 2).mean()
