"""Launches that keep coming with the same arrays, against the same loops in PyTorch."""

import numpy as np
import pytest
import torch

import undertow as ut

N = 37
X, C = np.random.default_rng(0).uniform(0.5, 1.0, (2, N))


@ut.kernel
def step(x, c, t):
    for i in ut.parallel(x.shape[0]):
        x[i] += 0.1 * ut.sin(x[i] * c[i] + t)


@ut.kernel
def mix(c, x):
    for i in ut.parallel(x.shape[0]):
        c[i] = 0.9 * c[i] + 0.1 * ut.cos(x[i] * c[i])


def ours(x0, c0, plan, is_c_varied):
    x, c = x0.copy(), c0.copy() if is_c_varied else ut.asarray(C.copy())
    for t, action in enumerate(plan):
        if action == "s":
            step(x, c, 0.01 * t)
        elif action == "m":
            mix(c, x)
        elif action == "h":
            c[3] = 0.25
        else:
            x = x.copy()
    return ut.sum(x * c)


def theirs(x, c, plan, is_c_varied):
    c = c if is_c_varied else torch.tensor(C) + 0 * c
    for t, action in enumerate(plan):
        if action == "s":
            x = x + 0.1 * torch.sin(x * c + 0.01 * t)
        elif action == "m":
            c = 0.9 * c + 0.1 * torch.cos(x * c)
        elif action == "h":
            c = torch.where(torch.arange(N) == 3, 0.25, c)
    return (x * c).sum()


PLANS = {
    "steady": "s" * 80,
    "alternating": "sm" * 40,
    "a constant starts to vary": "s" * 40 + "m" + "s" * 9,
    "a variable stops": "sm" * 30 + "s" * 70,
    "host writes": ("s" * 30 + "h") * 3,
    "fresh arrays": ("s" * 30 + "n") * 3,
    "random": "".join(np.random.default_rng(1).choice(list("sssssmmmhn"), 150)),
}


@pytest.mark.parametrize("is_c_varied", [False, True])
@pytest.mark.parametrize("name", PLANS)
def test_gradients(name, is_c_varied):
    inputs = [torch.tensor(a, requires_grad=True) for a in (X, C)]
    want = torch.autograd.grad(theirs(*inputs, PLANS[name], is_c_varied), inputs)
    _, pullback = ut.vjp(lambda x, c: ours(x, c, PLANS[name], is_c_varied), X, C)
    for scale in (1.0, -2.0):
        for got, expected in zip(pullback(scale), want, strict=True):
            np.testing.assert_allclose(got, scale * expected.numpy(), rtol=1e-9, atol=1e-13)


def test_an_array_that_stops_changing_stops_being_copied():
    with ut.profile() as profile:
        ut.grad(ours, (0, 1))(X, C, "sm" * 6 + "s" * 400, True)
    copies = sum(row.saved_bytes for row in profile.rows) / X.nbytes
    assert 400 < copies < 490


def test_a_repeat_that_raises_is_remembered():
    @ut.kernel
    def square(x, k):
        x[k] = x[k] * x[k]

    def f(x0):
        x = x0.copy()
        with pytest.raises(IndexError):
            for k in range(N + 1):
                square(x, k)
        return ut.sum(x)

    with pytest.raises(ut.DifferentiationError, match="when it raised"):
        ut.grad(f)(X)


def test_a_captured_value_may_change_in_mid_loop():
    rate = 0.5

    @ut.kernel
    def grow(x):
        for i in ut.parallel(x.shape[0]):
            x[i] = ut.sin(x[i]) * rate + 0.5

    def f(x):
        nonlocal rate
        for t in range(40):
            rate = 0.5 if t < 35 else 2.0
            grow(x)
        return ut.sum(x)

    x, slope = X, 1.0
    for t in range(40):
        k = 0.5 if t < 35 else 2.0
        x, slope = np.sin(x) * k + 0.5, slope * np.cos(x) * k
    np.testing.assert_allclose(ut.grad(f)(X), slope, rtol=1e-9)


def test_a_borrowed_cotangent_that_one_kernel_reads_and_another_writes():
    @ut.kernel
    def decay(y):
        for i in ut.parallel(y.shape[0]):
            y[i] *= 0.9

    @ut.kernel
    def feed(y, x):
        for i in ut.parallel(y.shape[0]):
            y[i] += x[i]

    def f(x):
        y = x.copy()
        for _ in range(100):
            decay(y)
            feed(y, x)
        return y, x

    ones = np.ones(10_000)
    for _ in range(2):
        np.testing.assert_allclose(ut.vjp(f, ones)[1]((ones, ones))[0], 11 - 9 * 0.9**100)
