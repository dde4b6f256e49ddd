"""Five of the evals as one would write them in JAX, taking the same arguments as ours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from benchmarks.gradbench import evals
from benchmarks.gradbench.evals.gmm import constant_terms


def _llsq(x: Any, n: int) -> Any:
    t = -1 + 2 * jnp.arange(n) / (n - 1)
    return jnp.sum((jnp.sign(t) - jnp.polyval(x[::-1], t)) ** 2) / 2


def _gmm(model: dict[str, Any], x: Any, gamma: float, m: int) -> Any:
    alpha, mu, q = model["alpha"], model["mu"], model["q"]
    k, d = mu.shape
    columns, rows = np.triu_indices(d, 1)
    factors = (jnp.exp(q)[:, :, None] * jnp.eye(d)).at[:, rows, columns].set(model["l"])
    z = jnp.einsum("crs,cis->cir", factors, x - mu[:, None])
    scores = (alpha + q.sum(1))[:, None] - jnp.sum(z * z, 2) / 2
    likelihood = logsumexp(scores, 0).sum() - len(x) * logsumexp(alpha)
    prior = m * q.sum() - gamma**2 / 2 * jnp.sum(factors**2)
    return likelihood + prior + constant_terms(len(x), k, d, gamma, m)


def _kmeans(centroids: Any, points: Any) -> Any:
    nearest = jnp.argmin(jnp.sum(centroids**2, 1) - 2 * points @ centroids.T, 1)
    return jnp.sum((points - centroids[nearest]) ** 2)


def _kmeans_direction(centroids: Any, points: Any) -> Any:
    slope = jax.grad(lambda moved: _kmeans(moved, points))
    gradient, diagonal = jax.jvp(slope, (centroids,), (jnp.ones_like(centroids),))
    return gradient / diagonal


def _lstm(main: Any, extra: Any, start: Any, sequence: Any) -> Any:
    def step(state: Any, row: Any) -> tuple[Any, Any]:
        v, after = row * extra[0], []
        for (weight, bias), (h, s) in zip(main, state, strict=True):
            gates = jnp.stack([v, h, v, h]) * weight + bias
            forget, admit, emit = jax.nn.sigmoid(gates[:3])
            s = s * forget + admit * jnp.tanh(gates[3])
            v = emit * jnp.tanh(s)
            after.append((v, s))
        return jnp.array(after), v

    y = jax.lax.scan(step, start, sequence[:-1])[1] * extra[1] + extra[2]
    return -jnp.mean(sequence[1:] * (y - jnp.log(2 + jnp.exp(y).sum(1, keepdims=True))))


def _lstm_jacobian(*args: Any) -> Any:
    return jnp.concatenate([part.ravel() for part in jax.grad(_lstm, (0, 1))(*args)])


_FUNCTIONS: dict[str, dict[str, Any]] = {
    "lse": {"primal": logsumexp, "gradient": jax.grad(logsumexp)},
    "llsq": {"primal": _llsq, "gradient": jax.grad(_llsq)},
    "gmm": {"objective": _gmm, "jacobian": jax.grad(_gmm)},
    "kmeans": {"cost": _kmeans, "dir": _kmeans_direction},
    "lstm": {"objective": _lstm, "jacobian": _lstm_jacobian},
}
NAMES = tuple(_FUNCTIONS)


def bind(name: str, function: str, given: Any) -> Any:
    """Like `evals.bind`. It runs in float64, compiled for its sizes, and waits for its result."""
    jax.config.update("jax_enable_x64", True)
    args = evals.load(name).arguments(given)
    static = [position for position, arg in enumerate(args) if isinstance(arg, int | float)]
    compiled = jax.jit(_FUNCTIONS[name][function], static_argnums=static)
    args = jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, int | float) else jnp.array(np.asarray(leaf)), args
    )
    return lambda: jax.block_until_ready(compiled(*args))
