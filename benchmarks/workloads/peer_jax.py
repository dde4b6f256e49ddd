"""The workloads in JAX: one jitted function each, time loops as `lax.scan`."""

import cases as c
import jax
import jax.numpy as jnp
import numpy as np
from cases import Built, Inputs
from jax import Array, lax

Pair = tuple[Array, Array]


def pointwise(a: Inputs) -> Array:
    x, y = a["x"], a["y"]
    t = jnp.tanh(x * y)
    u = t + jnp.exp(-x * x) * jnp.sin(3 * y)
    return jnp.where(x > 0, jnp.sqrt(1 + u * u), 0.5 * u * t)


def softmax(a: Inputs) -> Array:
    return jax.nn.softmax(a["x"], axis=1)


def scatter_sum(a: Inputs) -> Array:
    return jax.ops.segment_sum(a["src"], a["index"], len(a["weight"]))


def scatter_mul(a: Inputs) -> Array:
    """Forward only: JAX does not differentiate a product over repeated indices."""
    return jax.ops.segment_prod(a["src"], a["index"], len(a["weight"]))


def scatter_mul_by_logs(a: Inputs) -> Array:
    """Differentiable, but valid only for positive values."""
    return jnp.exp(jax.ops.segment_sum(jnp.log(a["src"]), a["index"], len(a["weight"])))


def nbody(a: Inputs) -> Array:
    """Rematerialised blocks of rows, one array per coordinate, to stay in cache."""
    columns = list(a["pos"].T)

    def row(p: Array) -> Array:
        d = [columns[k] - p[k] for k in range(3)]
        s = a["mass"] * lax.rsqrt(sum(e * e for e in d) + c.SOFTENING) ** 3
        return jnp.stack([(s * e).sum() for e in d])

    return lax.map(jax.checkpoint(row), a["pos"], batch_size=32)


def wave(a: Inputs) -> Array:
    k = jnp.pad((c.WAVE_DT * a["speed"][1:-1, 1:-1]) ** 2, 1)

    def step(state: Pair, _: None) -> tuple[Pair, None]:
        prev, u = state
        p = jnp.pad(u, 1)
        lap = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u
        return (u, 2 * u - prev + k * lap), None

    return lax.scan(step, (a["u0"], a["u0"]), length=a["steps"])[0][1]


def springs(a: Inputs) -> Array:
    i, j = a["edges"].T

    def step(state: Pair, _: None) -> tuple[Pair, None]:
        x, v = state
        d = x[j] - x[i]
        pull = (a["stiffness"] * (1 - a["rest"] * lax.rsqrt((d * d).sum(axis=1))))[:, None] * d
        f = jnp.zeros_like(x).at[i].add(pull).at[j].add(-pull)
        v = c.DAMPING * a["free"][:, None] * (v + c.SPRING_DT * (f + jnp.array(c.GRAVITY)))
        return (x + c.SPRING_DT * v, v), None

    return lax.scan(jax.checkpoint(step), (a["x0"], a["v0"]), length=a["steps"])[0][0]


def raymarch(a: Inputs) -> Array:
    """All MAX_STEPS steps under a mask: `lax.while_loop` has no reverse mode."""
    dirs = list(a["dirs"].T)

    def step(t: Array, _: None) -> tuple[Array, None]:
        total = 0.0
        for centre, radius in zip(a["centres"], a["radii"], strict=True):
            r2 = sum((c.EYE[k] + t * dirs[k] - centre[k]) ** 2 for k in range(3))
            total += jnp.exp(-c.SHARPNESS * (jnp.sqrt(r2) - radius))
        d = -jnp.log(total) / c.SHARPNESS
        return jnp.where((d >= c.HIT) & (t <= c.FAR), t + d, t), None

    t, _ = lax.scan(jax.checkpoint(step), jnp.zeros_like(dirs[0]), length=c.MAX_STEPS)
    return jnp.minimum(t, c.FAR)


def build(case_name: str, inputs: Inputs) -> Built:
    """Arrays are arguments of the jitted functions, so XLA cannot fold them."""
    model = globals()[case_name]
    differentiable = scatter_mul_by_logs if case_name == "scatter_mul" else model
    static = {k: v for k, v in inputs.items() if not isinstance(v, np.ndarray)}
    data = {k: jnp.asarray(v) for k, v in inputs.items() if k not in static}
    params = {k: data.pop(k) for k in c.CASES[case_name].wrt}

    run = jax.jit(lambda p, d: model(p | d | static))
    run_grad = jax.jit(
        jax.value_and_grad(lambda p, d: (differentiable(p | d | static) * d["weight"]).sum())
    )

    def value_and_grad() -> tuple[float, dict[str, c.Array]]:
        loss, grads = run_grad(params, data)
        return float(loss), {k: np.asarray(g) for k, g in grads.items()}

    return lambda: np.asarray(run(params, data)), value_and_grad
