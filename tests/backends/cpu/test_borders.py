"""Periodic and clamped stencils, and accesses with gaps, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import undertow as ut
from undertow.backends.cpu.schedule import parallel_loops, sharing


@ut.kernel
def spread(x, out):
    n, m = x.shape
    for i, j in ut.parallel(n, m):
        out[(i + 1) % n, j - 1] += x[i, j]
        out[i - 1, (j + m - 1) % m] += 2 * x[i, j]
        out[min(i + 2, n - 1), j] += 3 * x[i, j]


@pytest.mark.parametrize("threads", [1, 3])
def test_colliding_borders_are_summed_whatever_the_tasks(monkeypatch, threads):
    for module in parallel_loops, sharing:
        monkeypatch.setattr(module, "GRAIN", 1)
    for shape in (1, 1), (2, 40), (31, 40), (43, 40), (700, 40):
        x = np.random.default_rng(0).integers(9, size=shape).astype(float)
        expected = np.roll(x, (1, -1), (0, 1)) + 2 * np.roll(x, (-1, -1), (0, 1))
        np.add.at(expected, np.minimum(np.arange(len(x)) + 2, len(x) - 1), 3 * x)
        with ut.config(threads=threads), ut.profile() as profile:
            spread(x, out := np.zeros(shape))
        assert_allclose(out, expected)
    assert "atomic" not in profile.explain() and "one thread" not in profile.explain()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_few_elements_move_without_touching_those_between(dtype):
    def interleave(x, y):
        y[1::2] = x[::3] * x[2::3]
        y[::2] += x[1::3]
        return (y[::4] ** 2).sum() + (y[1::2] ** 2).sum()

    x, y = (np.linspace(0, 1, n, dtype=dtype) for n in (3 * 1001, 2 * 1001))
    given = [torch.tensor(a, requires_grad=True) for a in (x, y)]
    interleave(given[0], written := given[1].clone()).backward()
    kernel = ut.kernel(interleave)
    for found, expected in zip(ut.grad(kernel, (0, 1))(x, y), given, strict=True):
        assert_allclose(found, expected.grad, rtol=1e-5)
    kernel(x, y)
    assert_allclose(y, written.detach(), rtol=1e-6)
