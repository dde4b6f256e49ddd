import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import undertow as ut
import undertow.jax
from tests.interop import subjects

ours = ut.jax.wrap(subjects.swirled)
X, K = np.random.default_rng(0).random((2, 6), np.float32)


def theirs(x, k):
    return subjects.twin(jnp, x, k)


def total(f):
    return lambda x, k: f(x, k).sum()


def scanned(f):
    return lambda x, k: jax.lax.scan(lambda x, _: (f(x, k), None), x, length=3)[0]


TRANSFORMS = {
    "value": lambda f: f,
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "jvp": lambda f: lambda x, k: jax.jvp(f, (x, k), (k, x)),
    "vmap": lambda f: lambda x, k: jax.vmap(jax.grad(total(f)), (0, None))(jnp.stack([x, k]), k),
    "scan": lambda f: jax.grad(total(scanned(f)), (0, 1)),
    "hessian": lambda f: jax.hessian(total(f)),
}


@pytest.mark.parametrize("mode", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, mode):
    x, k = jnp.array(X), jnp.array(K)
    found, expected = (mode(TRANSFORMS[name](f))(x, k) for f in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(x, X)


def test_no_python_runs_under_jit():
    text = jax.jit(jax.grad(total(ours))).lower(X, K).as_text()
    assert "custom_call" in text
    assert "callback" not in text


def test_host_code_that_needs_a_value():
    with pytest.raises(Exception, match="out="):
        jax.jit(ut.jax.wrap(subjects.swirled_until_small))(X, K)
    f = ut.jax.wrap(subjects.swirled_until_small, out=lambda x, k: x)
    expected = ut.grad(total(subjects.swirled_until_small))(X, ut.asarray(K))
    np.testing.assert_allclose(jax.jit(jax.grad(total(f)))(X, K), expected, rtol=1e-5)


def test_an_index_error_arrives():
    with pytest.raises(Exception, match="out of bounds"):
        jax.jit(ours)(X, K[:3]).block_until_ready()


def test_a_kernel_cannot_write_a_jax_array():
    with pytest.raises(ValueError, match="read-only"):
        subjects.swirl(jnp.array(X), K)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_training_leaves_memory_flat():
    step, x = jax.jit(jax.value_and_grad(total(ours))), jnp.ones(1000)
    assert subjects.leak(lambda: jax.block_until_ready(step(x, x))) < 100


def test_a_memory_budget():
    def long_run(x, k):
        for _ in range(30):
            subjects.swirl(x, k)
        return x

    x, k = np.tile(X, 1000), np.tile(K + 1, 1000)
    frugal, plain = (ut.jax.wrap(long_run, memory=memory) for memory in (1 << 18, None))
    found, expected = (jax.jit(jax.grad(total(f), 1))(x, k) for f in (frugal, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@ut.kernel
def leap(older, u):
    for i in ut.parallel(u.shape[0]):
        older[i] = ut.sin(u[i])


@ut.kernel
def scale(y, c):
    for i in ut.parallel(y.shape[0]):
        y[i] *= c[i] + 2.0


@ut.kernel
def advance(rows, t):
    for i in ut.parallel(rows.shape[1]):
        rows[(t + 1) % 2, i] = ut.sin(rows[t % 2, i])


def two_buffers(x):
    y = ut.zeros_like(x)
    for _ in range(3):
        leap(y, x)
        x, y = y, x
    return ut.sum(x)


def constant_overwritten(make):
    def f(x):
        c = make(x)
        scale(x, c)
        leap(c, x)
        return ut.sum(c)

    return f


def two_rows(x):
    rows = ut.zeros((2, 8), x.dtype)
    rows[0] = x
    for t in range(3):
        advance(rows, t)
    return ut.sum(rows[1])


@pytest.mark.parametrize(
    ("f", "twin"),
    [
        (two_buffers, lambda x: jnp.sin(jnp.sin(jnp.sin(x))).sum()),
        (two_rows, lambda x: jnp.sin(jnp.sin(jnp.sin(x))).sum()),
        (constant_overwritten(ut.zeros_like), lambda x: jnp.sin(2 * x).sum()),
        (constant_overwritten(ut.ones_like), lambda x: jnp.sin(3 * x).sum()),
    ],
    ids=["two buffers", "two rows", "zeros", "ones"],
)
def test_under_jit_an_array_is_saved_before_it_is_overwritten(f, twin):
    x = jnp.linspace(0.1, 1.0, 8)
    found = jax.jit(jax.grad(undertow.jax.wrap(f)))(x)
    np.testing.assert_allclose(found, jax.grad(twin)(x), rtol=1e-5, atol=1e-6)
