"""A loop over a slice saves only that slice for reverse mode."""

import numpy as np

import undertow as ut


@ut.kernel
def sweep(p, q, k):
    for j in range(1, p.shape[1]):
        p[:, j] = np.sin(p[:, j - 1]) * q[:, j]
        q[:, j] = p[:, j - k] * p[:, j] * p[0, j - 1]  # With k = 0 it reads what it has written.
    return np.sum(p * q)


def test_slices_that_may_be_the_same():
    p, q = np.random.default_rng(0).normal(size=(2, 5, 6))
    code = sweep.inspect(p, q, 0, grad=True).splitlines()
    assert not [
        line for line in code if line.startswith(" " * 8) and "," in line.partition("parallel(")[2]
    ]
    with ut.config(backend="python"):
        for k in (0, 1):
            ut.check_grads(lambda p, q, k=k: sweep(p, q, k), (p, q), order=2)
