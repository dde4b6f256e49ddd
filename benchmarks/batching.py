"""Per-sample gradients and Jacobians, beside JAX: `python -m benchmarks.batching`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import undertow as ut
import undertow.jax
import undertow.torch
from benchmarks.timing import least, table

TIMES = np.linspace(0, 1, 75)


@ut.kernel
def recurrence(rate, series):
    state = 0.0
    for t in range(len(series)):
        state = ut.sin(rate * state + series[t])
    return state


def recurrence_in_jax(rate: Any, series: Any) -> Any:
    return jax.lax.scan(lambda state, x: (jnp.sin(rate * state + x), None), 0.0, series)[0]


def bratu(x: Any, m: Any = ut) -> Any:
    return x[:-2] - 2 * x[1:-1] + x[2:] + 1e-4 * m.exp(x[1:-1])


@ut.kernel
def bratu_kernel(x):
    out = np.empty(len(x) - 2)
    for i in ut.parallel(len(out)):
        out[i] = x[i] - 2 * x[i + 1] + x[i + 2] + 1e-4 * ut.exp(x[i + 1])
    return out


def coupled(x: Any, m: Any = ut) -> Any:
    return m.sin(x) * m.sum(x * x)


def decay(p: Any, m: Any = ut) -> Any:
    return p[0] * m.exp(-p[1] * TIMES) + p[2]


def beside_jax(name: str, ours: Any, theirs: list[Any], *args: Any) -> list[Any]:
    """JAX gets the time of the fastest of `theirs`."""
    compiled, on_device = [*map(jax.jit, theirs)], jax.device_put(args)
    calls = [partial(f, *args) for f in (ours, ut.jit(ours))]
    calls += [lambda f=f: f(*on_device).block_until_ready() for f in compiled]
    for call in calls:
        np.testing.assert_allclose(call(), calls[-1](), rtol=1e-9, atol=1e-12)
    eager, jitted, *others = least(*calls)
    return [name, eager, jitted, min(others)]


def through_frameworks(data: Any) -> Iterator[list[Any]]:
    """Yields the time of the per-sample gradients by each framework's own `vmap`."""
    tensors = torch.tensor(0.9, dtype=torch.float64), torch.from_numpy(data)
    arrays = jax.device_put((np.float64(0.9), data))
    inside = torch.func.vmap(undertow.torch.wrap(ut.grad(recurrence)), (None, 0))
    outside = torch.func.vmap(torch.func.grad(undertow.torch.wrap(recurrence)), (None, 0))
    in_jax = jax.jit(jax.vmap(jax.grad(undertow.jax.wrap(recurrence)), (None, 0)))
    mapped = ut.vmap(ut.grad(recurrence), (None, 0))
    calls = {
        "`ut.vmap(ut.grad(f))`": lambda: mapped(0.9, data),
        "`torch.func.vmap(wrap(ut.grad(f)))`": lambda: inside(*tensors),
        "`torch.func.vmap(torch.func.grad(wrap(f)))`": lambda: outside(*tensors),
        "`jax.jit(jax.vmap(jax.grad(wrap(f))))`": lambda: in_jax(*arrays).block_until_ready(),
    }
    for call in calls.values():
        np.testing.assert_allclose(call(), mapped(0.9, data))
    times = least(*calls.values())
    yield from ([name, ms, ms / times[0]] for name, ms in zip(calls, times, strict=True))


def sparse(name: str, f: Any, x: Any) -> list[Any]:
    kept, array = ut.jacobian(f, sparse=True), ut.asarray(x)
    times = least(lambda: f(array), lambda: ut.jacobian(f, sparse=True)(x), lambda: kept(x))
    return [name, *times, times[2] / times[0]]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    data, x = rng.random((1000, 100)), rng.random(100_000)
    mapped = ut.vmap(ut.grad(recurrence), (None, 0))
    theirs = jax.vmap(jax.grad(recurrence_in_jax), (None, 0))
    rows = [beside_jax("1,000 gradients of 100 steps", mapped, [theirs], 0.9, data)]
    for name, f, point in [
        ("Jacobian of Bratu's residual, 1,998 x 2,000", bratu, x[:2000]),
        ("Jacobian of `sin(x) * sum(x * x)`, 2,000 x 2,000", coupled, x[:2000]),
        ("Jacobian of a decay, 75 x 3", decay, x[:3]),
    ]:
        modes = [mode(partial(f, m=jnp)) for mode in (jax.jacfwd, jax.jacrev)]
        rows.append(beside_jax(name, ut.jacobian(f), modes, point))
    table(["float64, ms", "undertow", "under `ut.jit`", "`jax.jit`"], rows)
    print()
    table(["1,000 gradients of 100 steps", "ms", "times the first"], through_frameworks(data))
    print()
    headings = ["function, ms", "first Jacobian, ms", "later ones, ms", "later ones / function"]
    rows = [sparse("array operations", bratu, x), sparse("one kernel", bratu_kernel, x)]
    table(["Bratu, 100,000 points", *headings], rows)


if __name__ == "__main__":
    main()
