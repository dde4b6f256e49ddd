import numpy as np

import undertow as ut
from examples import splats
from examples.common import minimise

TARGET = splats.julia(16)


def loss(**arrays):
    return splats.loss(TARGET, **arrays)


def test_the_picture_nears_its_target():
    _, losses = minimise(loss, splats.scatter(40, 16, float), 60, splats.RATES)
    assert losses[-1] < losses[0] / 3


def test_the_gradient_agrees_with_differences():
    ut.check_grads(lambda arrays: loss(**arrays), (splats.scatter(6, 16, float),))


def test_tiles_and_early_stops_lose_nothing_visible():
    given = splats.scatter(300, 32, float)
    given["log_radii"] += [0.9, 0.2]
    given["opacity"] += 3
    pixels = np.stack(np.mgrid[:32, :32], axis=-1) + 0.5
    expected, clear = np.zeros((32, 32, 3)), np.ones((32, 32, 1))
    for centre, log_radii, angle, colour, opacity in zip(*given.values(), strict=True):
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        square = np.sum(((pixels - centre) @ turn / np.exp(log_radii)) ** 2, -1, keepdims=True)
        alpha = np.maximum(np.exp(-square / 2) - np.exp(-4.5), 0) / (1 + np.exp(-opacity))
        expected, clear = expected + clear * alpha * colour, clear * (1 - alpha)
    assert clear.min() < 1e-3
    np.testing.assert_allclose(splats.render(32, **given), expected, atol=1e-3)
