"""Three programs that the compiler was not designed around, beside JAX.

python -m benchmarks.untuned
"""

from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut
from benchmarks.timing import least, table

STEPS, GRID = 20, 128


@ut.kernel
def diffuse(u: Any, rate: Any, out: Any) -> None:
    a, b, c = u.shape
    for i, j, k in ut.parallel(range(1, a - 1), range(1, b - 1), range(1, c - 1)):
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        around += u[i, j, k - 1] + u[i, j, k + 1]
        out[i, j, k] = u[i, j, k] + rate[i, j, k] * (around - 6.0 * u[i, j, k])


def stencil(u: Any, rate: Any) -> Any:
    out = u.copy()
    for _ in range(STEPS // 2):
        diffuse(u, rate, out)
        diffuse(out, rate, u)
    return u


def stencil_in_jax(u: Any, rate: Any) -> Any:
    inside = (slice(1, -1),) * 3
    ways = [(*inside[:n], s, *inside[n + 1 :]) for n in range(3) for s in np.s_[:-2, 2:]]

    def step(u: Any, _: None) -> Any:
        return u + jnp.pad(rate[inside] * (sum(u[way] for way in ways) - 6 * u[inside]), 1), None

    return jax.lax.scan(step, u, length=STEPS)[0]


@ut.kernel
def to_grid(x: ut.Array[ut.vec2], v: ut.Array[ut.vec2], grid: ut.Array[ut.vec3]) -> None:
    for p in ut.parallel(x.shape[0]):
        corner = ut.floor(x[p] * GRID - 0.5)
        f = x[p] * GRID - corner
        w = ut.mat([0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2])
        for i in range(3):
            for j in range(3):
                share = w[i, 0] * w[j, 1]
                grid[int(corner.x) + i, int(corner.y) + j] += share * ut.vec(v[p].x, v[p].y, 1.0)


def transfer(x: Any, v: Any) -> Any:
    grid = ut.zeros((GRID, GRID, 3), x.dtype)
    to_grid(x, v, grid)
    return grid


def transfer_in_jax(x: Any, v: Any) -> Any:
    corner = jnp.floor(x * GRID - 0.5)
    f, cell = x * GRID - corner, corner.astype(jnp.int32) @ np.array([GRID, 1], np.int32)
    w = [0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]
    grid, load = jnp.zeros((GRID * GRID, 3)), jnp.pad(v, ((0, 0), (0, 1)), constant_values=1)
    for i, j in product(range(3), repeat=2):
        grid = grid.at[cell + i * GRID + j].add((w[i][:, 0] * w[j][:, 1])[:, None] * load)
    return grid.reshape(GRID, GRID, 3)


@ut.kernel
def perceptron(x: Any, first: Any, second: Any, last: Any, out: Any) -> None:
    for p in ut.parallel(x.shape[0]):
        hidden = ut.zeros(first.shape[0], x.dtype)
        for h in range(first.shape[0]):
            total = 0.0
            for k in range(first.shape[1]):
                total += first[h, k] * x[p, k]
            hidden[h] = ut.tanh(total)
        result = 0.0
        for h in range(second.shape[0]):
            total = 0.0
            for k in range(second.shape[1]):
                total += second[h, k] * hidden[k]
            result += last[h] * ut.tanh(total)
        out[p] = result


def network(x: Any, *layers: Any) -> Any:
    out = ut.empty(len(x), x.dtype)
    perceptron(x, *layers, out)
    return out


def network_in_jax(x: Any, first: Any, second: Any, last: Any) -> Any:
    return jnp.tanh(jnp.tanh(x @ first.T) @ second.T) @ last


# Each has its twin, the range of its inputs, and their shapes.
PROGRAMS = {
    "3-D stencil, 64³, 20 steps": (stencil, stencil_in_jax, (0.05, 0.15), [(64, 64, 64)] * 2),
    "200,000 particles to a grid": (transfer, transfer_in_jax, (0.1, 0.9), [(200_000, 2)] * 2),
    "a 3-16-16-1 network on 200,000 points": (
        network,
        network_in_jax,
        (-0.5, 0.5),
        [(200_000, 3), (16, 3), (16, 16), (16,)],
    ),
}


def squared(f: Any) -> Any:
    return lambda args: (f(*args) ** 2).sum()


def row(name: str) -> list[Any]:
    ours, theirs, bounds, shapes = PROGRAMS[name]
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(*bounds, shape).astype(np.float32) for shape in shapes]
    a, b = [ut.asarray(x.copy()) for x in inputs], [jnp.array(x) for x in inputs]
    our_gradient = ut.value_and_grad(squared(ours))
    their_gradient, theirs = jax.jit(jax.value_and_grad(squared(theirs))), jax.jit(theirs)
    for found, expected in zip(our_gradient(a)[1], their_gradient(b)[1], strict=True):
        assert np.linalg.norm(np.asarray(found) - expected) < 1e-3 * np.linalg.norm(expected)
    times = least(
        lambda: ours(*a),
        lambda: theirs(*b).block_until_ready(),
        lambda: our_gradient(a),
        lambda: jax.block_until_ready(their_gradient(b)),
    )
    return [name, *times, times[3] / times[2]]


if __name__ == "__main__":
    headings = ["ms", "forward", "JAX's", "value and gradient", "JAX's", "JAX / undertow"]
    table(headings, map(row, PROGRAMS))
