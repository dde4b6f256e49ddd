"""Solves on device arrays, which pass through rules that run on the host."""

import numpy as np
from numpy.testing import assert_allclose

import undertow as ut


def test_solutions_and_their_gradients_stay_on_the_device(device):
    def loss(k):
        a = ut.sparse.matrix(k, [0, 1], [0, 1], (2, 2))
        ones = ut.ones(2, device=device)
        root = ut.implicit(lambda x, k: k * x - ones, lambda x0, k: ones / k)
        parts = ut.sparse.cg(a, ones), ut.sparse.cg(lambda x: k * x, ones), root(ones, k)
        assert all(x.device == k.device for x in parts)
        return ut.sum(sum(parts))

    slope = ut.grad(loss)(ut.asarray(np.array([2.0, 4.0]), device=device))
    assert_allclose(slope.to("cpu"), [-3 / 4, -3 / 16])
