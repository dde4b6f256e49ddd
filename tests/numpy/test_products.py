"""Products of the sizes at which loops and BLAS take turns, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut


@pytest.mark.parametrize(
    ("left", "right", "uses_blas"),
    [
        ((70, 65), (65, 90), False),
        ((9, 1100), (1100, 40), True),
        ((3, 2, 17, 33), (2, 33, 40), False),
    ],
)
def test_values_and_gradients(left, right, uses_blas):
    product, rng = ut.kernel(lambda a, b: a @ b), np.random.default_rng(0)
    a, b = rng.normal(size=left), rng.normal(size=right)
    value, pullback = ut.vjp(product, a, b)
    a_adj, b_adj = pullback(seed := rng.normal(size=value.shape))
    assert_allclose(value, a @ b, atol=1e-12)
    assert_allclose(a_adj, seed @ b.swapaxes(-1, -2), atol=1e-12)
    assert_allclose(b_adj, (a.swapaxes(-1, -2) @ seed).reshape(-1, *right).sum(0), atol=1e-12)
    assert ("@external" in product.inspect(a, b, stage="llvm")) == uses_blas
