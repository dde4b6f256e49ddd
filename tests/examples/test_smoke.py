from functools import partial

import numpy as np

import undertow as ut
from examples import smoke
from examples.common import minimise

loss = partial(smoke.loss, size=32, steps=8)


def test_the_smoke_nears_its_target():
    _, losses = minimise(loss, {"force": np.zeros((8, 8, 2))}, steps=20, rate=0.01)
    assert losses[-1] < losses[0] / 3


def test_the_gradient_agrees_with_differences():
    ut.check_grads(loss, (np.random.default_rng(0).normal(0, 0.05, (4, 4, 2)),))


def test_projection_removes_divergence():
    v = np.random.default_rng(0).normal(size=(32, 32, 2))
    smoke.project(v, np.zeros((32, 32)))
    divergence = np.diff(v[:-1, 1:-1, 0], axis=0) + np.diff(v[1:-1, :-1, 1], axis=1)
    assert np.abs(divergence).max() < 0.05
