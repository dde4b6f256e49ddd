"""Each example that uses the geometry library, at a small size.

The smallest are interpreted, which takes less time than compiling their many kernels.
"""

import numpy as np
import torch
from numpy.testing import assert_allclose

import undertow as ut
from examples import beam, crawler, grains, surface


def assert_slope_agrees(f, x, step=1e-6):
    direction = np.random.default_rng(0).normal(size=x.shape)
    above, below = (float(f(x + s * direction)) for s in (step, -step))
    assert_allclose(np.vdot(ut.grad(f)(x), direction), (above - below) / (2 * step), rtol=1e-4)


def test_the_crawler_learns_to_move():
    torch.manual_seed(0)
    distances = crawler.train(crawler.make_policy(), steps=12, decisions=12)
    assert distances[-1] > distances[0] + 0.02


def test_the_grains_have_a_gradient_through_their_contacts():
    start, thrown = (x.astype(float) for x in grains.heaps(2))
    start += np.sign(thrown) * [0.333, 0]  # The heaps now touch.
    with ut.config(backend="python"):
        *_, end = grains.simulate(thrown / 9, start, steps=3)
        assert abs(end - start - thrown * grains.DT / 3)[:, 0].max() > 1e-5
        assert_slope_agrees(lambda v: grains.loss(v, start, steps=3), thrown / 9)


def test_the_surface_has_a_gradient_through_the_solve_and_the_queries():
    with ut.config(backend="python"):
        sphere, cloud = surface.Surface(5), surface.scan(5)
        pull = np.random.default_rng(1).normal(0, 0.1, (5, 3))
        assert_slope_agrees(lambda x: surface.misfit(sphere.pulled(x), cloud), pull, 1e-5)


def test_the_beam_sags_and_has_a_gradient_through_its_equilibrium():
    assert beam.sagged(beam.shape(np.zeros(8)))[-1, 0, 1] < -0.05
    assert_slope_agrees(beam.loss, np.zeros(8))
