"""Serial nests get threads only where the order of their iterations cannot be seen."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import undertow as ut
from undertow.passes.loops import parallelise


def windows(a, k, out):
    total = 0.5
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            value = (a[i : i + 2, j : j + 3] * k).sum()
            out[i, j] = value
            total += value * value
    return total


def sweep(a, k, out):
    for i in range(1, out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = 0.5 * out[i - 1, j] + a[i, j] * k[0, 0]
    return (out * out).sum()


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("f", [windows, sweep])
def test_values_and_gradients(f, backend, monkeypatch):
    monkeypatch.setattr(parallelise, "_LEAST_WORK", 1)
    rng = np.random.default_rng(0)
    a, k, out = rng.random((21, 22)), rng.random((2, 3)), np.zeros((20, 20))
    leaves = [torch.tensor(x, requires_grad=True) for x in (a, k)]
    (expected := f(*leaves, written := torch.tensor(out))).backward()
    kernel = ut.kernel(f)
    with ut.config(backend=backend, threads=3):
        assert_allclose(kernel(a, k, out), expected.detach())
        found = ut.grad(lambda a, k: kernel(a, k, ut.zeros(out.shape)), (0, 1))(a, k)
    assert_allclose(out, written.detach())
    for gradient, leaf in zip(found, leaves, strict=True):
        assert_allclose(gradient, leaf.grad)


def test_a_loop_that_may_fail_still_stops_at_its_first_failure(monkeypatch):
    @ut.kernel
    def gather(x, rows, out):
        for i in range(len(rows)):
            for j in range(out.shape[1]):
                out[i, j] = x[rows[i], j]

    monkeypatch.setattr(parallelise, "_LEAST_WORK", 1)
    rows, out = np.r_[np.zeros(900, int), 7, 8, np.zeros(98, int)], np.zeros((1000, 500))
    with pytest.raises(IndexError, match="7"):
        gather(np.ones((2, 500)), rows, out)
    assert out[:900].all() and not out[900:].any()
