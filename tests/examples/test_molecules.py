from functools import partial

import numpy as np
import pytest

import undertow as ut
from examples import molecules
from examples.common import minimise


@pytest.fixture(scope="module")
def data():
    return molecules.experiment(7)


def test_the_fitted_forces_near_the_true_ones(data):
    loss = partial(molecules.loss, x=data[0], box=data[1], measured=data[2])
    _, losses = minimise(loss, {"heights": np.zeros(16)}, steps=60, rate=0.2)
    assert losses[-1] < losses[0] / 10


def test_the_gradient_agrees_with_differences(data):
    ut.check_grads(lambda heights: molecules.loss(heights, *data), (np.cos(np.arange(8.0)),))


def test_the_grid_finds_every_pair(data):
    x, box, measured = data
    gaps = x[:, None] - x
    gaps -= box * np.round(gaps / box)
    r = np.linalg.norm(gaps, axis=-1, keepdims=True) + 9 * np.eye(len(x))[..., None]
    ahead, behind = (molecules.morse.py_func(r + h, molecules.TRUTH) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(measured, np.sum((behind - ahead) / 2e-6 * gaps / r, 1), atol=1e-5)
