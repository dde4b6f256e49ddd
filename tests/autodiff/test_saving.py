"""A launch saves values for its derivative, which then gives what a replay gives."""

import numpy as np
import pytest
import torch

import undertow as ut
from undertow.autodiff import kernels
from undertow.ir.printer import show

RANDOM = np.random.default_rng(0)


@pytest.fixture
def derivatives(monkeypatch):
    """Lists what each reverse derivative was told to read, and its text."""
    made, reverse = [], kernels.reverse

    def spy(function, active, zero_tests=True, saving=()):
        derivative = reverse(function, active, zero_tests, saving)
        made.append(
            (function.name, [each.value.name for each in saving], show(derivative.function))
        )
        return derivative

    monkeypatch.setattr(kernels, "reverse", spy)
    return made


def test_a_recurrence_runs_once_and_still_has_a_second_derivative(derivatives):
    @ut.kernel
    def recur(x):
        s = 0.0
        for t in range(len(x)):
            s = ut.tanh(0.9 * s + x[t])
        return s

    x, v = RANDOM.normal(0, 0.2, (2, 6000))

    def tail(x):  # Earlier inputs have no influence that float64 could show.
        s = torch.zeros((), dtype=x.dtype)
        for given in x:
            s = torch.tanh(0.9 * s + given)
        return s

    given = torch.tensor(x[-400:]), torch.tensor(v[-400:])
    _, expected = torch.autograd.functional.hvp(tail, *given)
    forward = ut.hvp(recur, (x,), (v,))[0]
    backward = ut.grad(lambda x: ut.sum(ut.grad(recur)(x) * v))(x)
    np.testing.assert_allclose([forward[-400:], backward[-400:]], [expected] * 2, atol=1e-12)
    _, saved, text = derivatives[0]
    assert saved and "tanh" not in text and text.count("for ") == 1


def test_a_search_keeps_its_integer_result(derivatives):
    @ut.kernel
    def nearest(points, sites, out):
        for i in ut.parallel(len(points)):
            best, k = 0, 1
            while k < len(sites):
                if abs(points[i] - sites[k]) < abs(points[i] - sites[best]):
                    best = k
                k += 1
            out[i] = (points[i] - sites[best]) ** 2

    points, sites = RANDOM.normal(size=20_000), RANDOM.normal(size=30)

    def loss(points):
        nearest(points, sites, out := ut.empty(len(points)))
        return ut.sum(out)

    gaps = points[:, None] - sites
    expected = 2 * gaps[np.arange(len(points)), abs(gaps).argmin(1)]
    np.testing.assert_allclose(ut.grad(loss)(points), expected)
    assert all("while" not in text for name, _, text in derivatives if name == "nearest")


def test_a_table_is_read_as_the_launch_left_it_even_if_it_changes_later(derivatives):
    @ut.kernel
    def fill(table):
        for b in ut.parallel(len(table)):
            for i in range(1, table.shape[1]):
                table[b, i] += ut.sin(table[b, i - 1] * 0.5)

    def loss(table):
        fill(table)
        total = ut.sum(table)
        table[:] = 7.0
        return total

    start = torch.tensor(RANDOM.normal(size=(700, 90)), requires_grad=True)
    columns = [start[:, 0]]
    for i in range(1, 90):
        columns.append(start[:, i] + torch.sin(columns[-1] * 0.5))
    sum(columns).sum().backward()
    for gradient in (ut.grad(loss), ut.jit(ut.grad(loss)), ut.grad(loss, memory=1 << 24)):
        np.testing.assert_allclose(gradient(start.detach().numpy()), start.grad, rtol=1e-10)


def test_a_factorisation_in_place_needs_no_tape_for_its_inner_loops(derivatives):
    @ut.kernel
    def factorise(a):
        for i in range(len(a)):
            for j in range(i):
                a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
            a[i, i] = ut.sqrt(a[i, i] - a[i, :i] @ a[i, :i])

    def loss(a):
        factorise(a)
        return ut.sum(a * np.tri(12))

    root = RANDOM.normal(size=(12, 12))
    a = torch.tensor(root @ root.T + np.eye(12), requires_grad=True)
    torch.linalg.cholesky(a.tril() + a.tril(-1).T).sum().backward()
    np.testing.assert_allclose(ut.grad(loss)(a.detach().numpy()), a.grad, atol=1e-10)
    text = next(text for name, _, text in derivatives if name == "factorise")
    assert "a_tape" not in text


def test_a_test_on_a_sum_is_saved_with_the_values_that_it_guards(derivatives):
    """A replay might round the sum otherwise, and then read what the launch never stored."""

    @ut.kernel
    def recur(x, weights):
        s, is_positive = 0.0, weights.sum() > 0
        if is_positive:
            for t in range(len(x)):
                s = ut.tanh(s / 2 + x[t])
        return s

    assert ut.grad(recur)(np.zeros(6000), np.ones(9))[-3:].tolist() == [0.25, 0.5, 1]
    assert "is_positive" in derivatives[0][1]


def test_a_stencil_saves_its_array_and_not_each_neighbour(derivatives):
    def flow(u, roll):
        for _ in range(12):
            u = u + 0.01 * (roll(u, 1, 0) * roll(u, -1, 1) - roll(u, -1, 0) * roll(u, 1, 1))
        return (u * u).sum()

    kernel = ut.kernel(lambda u: flow(u, np.roll))
    u, v = RANDOM.normal(size=(2, 90, 100))
    given = torch.tensor(u), torch.tensor(v)
    _, expected = torch.autograd.functional.hvp(lambda u: flow(u, torch.roll), *given)
    backward = ut.grad(lambda u: ut.sum(ut.grad(kernel)(u) * v))(u)
    np.testing.assert_allclose(
        [ut.hvp(kernel, (u,), (v,))[0], backward], [expected] * 2, atol=1e-10
    )
    _, saved, _ = derivatives[0]
    assert 0 < len(saved) <= 2
