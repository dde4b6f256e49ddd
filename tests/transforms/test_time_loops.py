"""Random host loops over a few arrays, against the same steps in PyTorch."""

import random

import jax
import numpy as np
import pytest
import torch

import undertow as ut
import undertow.jax
from undertow.runtime.array import copying
from undertow.transforms.checkpoint import stepping

N = 8200  # enough for arguments and cotangents to be borrowed


@ut.kernel
def decay(y, x, s):
    for i in ut.parallel(y.shape[0]):
        y[i] *= 0.97


@ut.kernel
def feed(y, x, s):
    for i in ut.parallel(y.shape[0]):
        y[i] += 0.02 * x[i]


@ut.kernel
def replace(y, x, s):
    for i in ut.parallel(y.shape[0]):
        y[i] = ut.sin(x[i] + s)


@ut.kernel
def couple(y, x, s):
    for i in ut.parallel(y.shape[0]):
        y[i] += 0.05 * ut.sin(x[i] * y[i] + s)


STEPS = {
    decay: lambda y, x, s: y * 0.97,
    feed: lambda y, x, s: y + 0.02 * x,
    replace: lambda y, x, s: torch.sin(x + s),
    couple: lambda y, x, s: y + 0.05 * torch.sin(x * y + s),
}


def draw(seed, length):
    """A list of actions, and the arrays that are returned."""
    rng = random.Random(seed)
    body = [(rng.choice(list(STEPS)), *rng.sample(range(4), 2)) for _ in range(rng.randint(1, 4))]
    body += [("swap", *rng.sample(range(4), 2))] * rng.randint(0, 1)
    actions = body * length
    for _ in range(rng.choice([0, 0, 1, 4])):
        kind = rng.choice([*STEPS, "copy", "poke", "sum", "swap"])
        actions.insert(rng.randrange(len(actions)), (kind, *rng.sample(range(4), 2)))
    return actions, rng.sample(range(4), rng.randint(1, 4))


def run(m, actions, outputs, a, b):
    arrays = [a, b, m.zeros_like(a), m.ones_like(a)]
    for t, (kind, i, j) in enumerate(actions):
        y, x = arrays[i], arrays[j]
        if kind == "swap":
            arrays[i], arrays[j] = x, y
        elif kind == "copy":
            arrays[i] = x * 1.0
        elif kind == "sum":
            arrays[i] = y + m.mean(x * x)
        elif kind == "poke":
            arrays[i] = y = y.clone() if m is torch else y
            y[5] = x[7]
        elif m is torch:
            arrays[i] = STEPS[kind](y, x, 0.001 * t)
        else:
            kind(y, x, 0.001 * t)
    return [arrays[k] for k in outputs]


def check(seed, length, way):
    actions, outputs = draw(seed, length)
    a, b, *weights = np.random.default_rng(seed).uniform(0.2, 1.0, (2 + len(outputs), N))
    leaves = [torch.tensor(x, requires_grad=True) for x in (a, b)]
    results = zip(run(torch, actions, outputs, *leaves), weights, strict=True)
    (sum((y * torch.tensor(w)).sum() for y, w in results) + 0 * sum(leaves).sum()).backward()

    def f(a, b):
        return run(ut, actions, outputs, a, b)

    def loss(a, b):
        return sum(ut.sum(y * ut.asarray(w)) for y, w in zip(f(a, b), weights, strict=True))

    if way == "vjp":
        found = ut.vjp(f, a, b)[1](weights)
    elif way == "grad":
        found = ut.grad(loss, (0, 1))(a, b)
    else:
        with jax.enable_x64():
            found = jax.jit(jax.grad(undertow.jax.wrap(loss), (0, 1)))(a, b)
    for got, leaf in zip(found, leaves, strict=True):
        np.testing.assert_allclose(got, leaf.grad, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("way", ["vjp", "grad"])
def test_long_loops(way):
    for seed in range(12):
        check(seed, 70, way)


def test_short_loops_under_jit():
    for seed in range(5):
        check(seed, 3, "jit")


@ut.kernel
def leap(older, u, c):
    for i, j in ut.parallel(range(1, u.shape[0] - 1), range(1, u.shape[1] - 1)):
        older[i, j] = c[i, j] * (u[i - 1, j] + u[i + 1, j] + u[i, j + 1]) - 0.5 * older[i, j]


@pytest.mark.parametrize(("shape", "threads"), [((131, 257), 3), ((5, 7001), 2), ((2, 9001), 1)])
def test_a_stencil_makes_its_own_snapshots(shape, threads, monkeypatch):
    monkeypatch.setattr(copying, "_BEYOND_CACHES", 0)

    def loss(u, c):
        older = u.copy()
        for _ in range(60):
            leap(older, u, c)
            u, older = older, u
        return ut.sum(u * u)

    inputs = np.random.default_rng(0).uniform(0.3, 0.5, (2, *shape))
    u, c = leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    older = u
    for _ in range(60):
        new = older.clone()
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, 2:]
        new[1:-1, 1:-1] = c[1:-1, 1:-1] * around - 0.5 * older[1:-1, 1:-1]
        u, older = new, u
    with ut.config(threads=threads):
        found = ut.grad(loss, (0, 1))(*inputs)
    for got, want in zip(found, torch.autograd.grad(u.square().sum(), leaves), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12)


@ut.kernel
def four_stages(x, y, steps):
    k = np.empty((4, len(x)))
    for _ in range(steps):
        k[0] = x * y
        for stage in 1, 2, 3:
            k[stage, 0] = x[0]
            k[stage, 1:] = x[1:] * (y[:-1] + 0.1 * k[stage - 1, :-1])
        y += 0.1 * (k[0] + k[3])


def test_a_large_tape_of_stages_gives_way_to_one_state_for_each_step(monkeypatch):
    def loss(x, integrate=four_stages):
        integrate(x, y := x.copy(), 30)
        return ut.sum(y)

    def gradient():
        with ut.profile() as profile:
            return ut.grad(loss)(x), sum(row.saved_bytes for row in profile.rows)

    x = np.linspace(0.1, 0.5, 50_000)
    taped, tape = gradient()
    monkeypatch.setattr(stepping, "_LARGE_TAPE", 0)
    stepped, states = gradient()
    ahead, behind = (loss(x + h, four_stages.py_func) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(stepped.sum(), (ahead - behind) / 2e-6, rtol=1e-7)
    np.testing.assert_allclose(stepped, taped, rtol=1e-12)
    assert states <= 31 * x.nbytes < tape / 3


def test_a_small_triangular_nest_is_one_launch():
    def factorise(a):
        for i in range(len(a)):
            for j in range(i):
                a[i, j] -= a[i, :j] @ a[:j, j]
        return (a * a).sum()

    a, v = np.random.default_rng(0).uniform(0, 0.1, (2, 90, 90))
    with ut.profile() as profile:
        slope = np.vdot(ut.grad(ut.kernel(factorise))(a), v)
    difference = (factorise(a + 1e-6 * v) - factorise(a - 1e-6 * v)) / 2e-6
    np.testing.assert_allclose(slope, difference, rtol=1e-6)
    assert {row.launches for row in profile.rows if row.kernel == "factorise"} == {1}
