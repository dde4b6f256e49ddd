from functools import partial

import numpy as np

import undertow as ut
from examples import walker
from examples.common import minimise

WEIGHTS = np.random.default_rng(0).normal(0, 0.5, (5, walker.MUSCLES))


def test_the_body_learns_to_move_right():
    _, losses = minimise(partial(walker.loss, steps=128), {"weights": 0 * WEIGHTS}, 4, rate=0.2)
    assert losses[-1] < losses[0] - 0.002


def test_the_gradient_agrees_with_differences():
    ut.check_grads(partial(walker.loss, steps=20), (WEIGHTS,))
