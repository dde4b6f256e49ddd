"""Per-sample gradients and Jacobians, beside JAX: `python -m benchmarks.batching`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut
from benchmarks.timing import least, table


@ut.kernel
def recurrence(rate, series):
    state = 0.0
    for t in range(len(series)):
        state = ut.sin(rate * state + series[t])
    return state


def recurrence_in_jax(rate: Any, series: Any) -> Any:
    return jax.lax.scan(lambda state, x: (jnp.sin(rate * state + x), None), 0.0, series)[0]


def bratu(x: Any, exp: Any = ut.exp) -> Any:
    return x[:-2] - 2 * x[1:-1] + x[2:] + 1e-4 * exp(x[1:-1])


def beside_jax(name: str, ours: Any, theirs: Any, *args: Any) -> list[Any]:
    compiled, on_device = jax.jit(theirs), jax.device_put(args)
    np.testing.assert_allclose(ours(*args), compiled(*on_device), rtol=1e-9, atol=1e-12)
    times = least(lambda: ours(*args), lambda: compiled(*on_device).block_until_ready())
    return [name, *times, times[1] / times[0]]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    data, x = rng.random((1000, 100)), rng.random(100_000)
    mapped = ut.vmap(ut.grad(recurrence), (None, 0))
    theirs = jax.vmap(jax.grad(recurrence_in_jax), (None, 0))
    dense = jax.jacrev(lambda x: bratu(x, jnp.exp))
    rows = [
        beside_jax("1,000 gradients of 100 steps, `ut.vmap`", mapped, theirs, 0.9, data),
        beside_jax("the same under `ut.jit`", ut.jit(mapped), theirs, 0.9, data),
        beside_jax("dense Jacobian, 2,000 points", ut.jacobian(bratu), dense, x[:2000]),
    ]
    table(["float64, ms", "undertow", "JAX", "JAX / undertow"], rows)
    sparse, array = ut.jacobian(bratu, sparse=True), ut.asarray(x)
    whole, forward = least(lambda: sparse(x), lambda: bratu(array))
    print(f"\nThe sparse Jacobian at 100,000 points took {whole / forward:.0f} forward runs.")


if __name__ == "__main__":
    main()
