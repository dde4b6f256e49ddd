"""Tracers that a wrapped function captures, and dropout without a seed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import undertow as ut
import undertow.jax
from tests.interop.subjects import swirled, swirled_until_small, twin

X, W = np.random.default_rng(0).random((2, 4), np.float32)

USES = {
    "kernel argument": (swirled, lambda x, w: twin(jnp, x, w)),
    "arithmetic": (lambda x, w: w * x + ut.sin(w) * w[0], lambda x, w: w * x + jnp.sin(w) * w[0]),
    "derived": (lambda x, w: ut.asarray(jnp.exp(w)) * x, lambda x, w: jnp.exp(w) * x),
    "operator": (lambda x, w: x * ut.ops.softmax(w), lambda x, w: x * jax.nn.softmax(w)),
    "returned": (lambda x, w: w, lambda x, w: w),
}
TRANSFORMS = {
    "grad": lambda f: jax.grad(lambda w: f(X, w).sum())(W),
    "jit of grad": lambda f: jax.jit(jax.grad(lambda x, w: f(x, w).sum(), (0, 1)))(X, W),
    "jvp": lambda f: jax.jvp(f, (X, W), (W, X)),
    "vmap": lambda f: jax.vmap(f, (None, 0))(X, jnp.stack([X, W])),
    "hessian": lambda f: jax.hessian(lambda w: f(X, w).sum())(W),
    "scan": lambda f: jax.grad(
        lambda w: jax.lax.scan(lambda x, _: (f(x, w), None), X, length=2)[0].sum()
    )(W),
}


def capturing(body, **options):
    return lambda x, w: ut.jax.wrap(lambda x: body(x, w), **options)(x)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("use", USES)
def test_a_captured_tracer_is_an_input(use, transform):
    body, plain = USES[use]
    found, expected = (TRANSFORMS[transform](f) for f in (capturing(body), plain))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("mode", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("out", [None, lambda x: x], ids=["traced", "declared"])
def test_a_function_that_cannot_be_traced_refuses_a_captured_tracer(out, mode):
    f = capturing(swirled_until_small, out=out)
    with pytest.raises(Exception, match=r"as an argument|out="):
        jax.block_until_ready(mode(jax.grad(lambda w, x: f(x, w).sum()))(W, X + 1))


ONES = np.ones(128, np.float32)
DROPOUTS = {
    "operator": ut.ops.dropout,
    "wrapped": ut.jax.wrap(ut.ops.dropout),
    "called back": ut.jax.wrap(ut.ops.dropout, out=lambda x, seed=None: x),
}
each_dropout = pytest.mark.parametrize("drop", DROPOUTS.values(), ids=DROPOUTS)
REPEATING = {
    "jit": lambda drop: jax.jit(drop)(ONES),
    "jit of a constant": lambda drop: jax.jit(lambda x: x * drop(ONES))(ONES),
    "jit of grad": lambda drop: jax.jit(jax.grad(lambda x: drop(x).sum()))(ONES),
    "scan": lambda drop: jax.lax.scan(lambda x, _: (x, drop(x)), ONES, length=2),
    "vmap": lambda drop: jax.vmap(drop)(jnp.ones((2, 128))),
}


@each_dropout
@pytest.mark.parametrize("transform", REPEATING)
def test_dropout_asks_for_a_seed_where_jax_would_repeat_its_mask(transform, drop):
    with pytest.raises(Exception, match="needs a `seed`"):
        jax.block_until_ready(REPEATING[transform](drop))


@each_dropout
def test_a_traced_seed_gives_the_mask_of_that_seed(drop):
    seeds = jax.random.bits(jax.random.key(0), (3,))
    expected = [ut.ops.dropout(ONES, seed=int(seed)) for seed in seeds]
    gradient = jax.grad(lambda x, seed: drop(x, seed=seed).sum())
    np.testing.assert_array_equal(jax.jit(jax.vmap(gradient, (None, 0)))(ONES, seeds), expected)


@each_dropout
def test_eager_derivatives_draw_one_mask_for_each_call(drop):
    jacobian, value = jax.jacrev(lambda x: (y := drop(x), y), has_aux=True)(ONES)
    np.testing.assert_array_equal(jnp.diag(jacobian), value)
    assert not np.array_equal(value, jax.vjp(drop, ONES)[0])


def test_vmap_makes_the_same_launches_for_any_batch():
    f, counts = ut.jax.wrap(swirled), []
    for size in 2, 30:
        with ut.profile() as profile:
            jax.vmap(jax.grad(lambda x: f(x, W).sum()))(jnp.tile(X, (size, 1)))
        counts.append(sum(row.launches for row in profile.rows))
    assert counts[0] == counts[1] > 0
    xs = jnp.stack([X, W])
    linear = jax.vmap(lambda x, t: jax.jvp(lambda x: f(x, W), (x,), (t,))[1])
    (found,) = jax.linear_transpose(lambda ts: linear(xs, ts), xs)(xs)
    np.testing.assert_allclose(found[1], jax.vjp(lambda x: f(x, W), W)[1](W)[0], rtol=1e-5)


def test_vmap_takes_an_empty_batch():
    none = jnp.zeros((0, 4))
    assert jax.vmap(jax.grad(lambda x: ut.jax.wrap(swirled)(x, x).sum()))(none).shape == (0, 4)
