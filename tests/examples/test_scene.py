import numpy as np

import undertow as ut
from examples import scene
from examples.common import minimise


def problem():
    truth, guess = scene.scenes(np.float64)
    return scene.misfit(scene.render(**truth, size=16)), guess


def test_the_pictures_come_to_agree():
    _, losses = minimise(*problem(), steps=50, rate=0.03)
    assert losses[-1] < losses[0] / 3


def test_the_gradient_agrees_with_differences():
    loss, guess = problem()
    ut.check_grads(lambda arrays: loss(**arrays), (guess,))
