"""Scatters under `deterministic=True`, against exact arithmetic and in more than one order."""

import math
from fractions import Fraction

import numpy as np
import pytest

import undertow as ut

BUCKETS = 71  # too many for each thread to keep a copy


@pytest.fixture(autouse=True)
def deterministic():
    with ut.config(deterministic=True):
        yield


@ut.kernel
def scatter(terms, factors, index, sums, products, row):
    for i in ut.parallel(index.shape[0]):
        sums[row, index[i]] += terms[i]
        products[index[i]] *= factors[i]


def scattered(device, terms, factors, index):
    sums, products = (
        ut.zeros((3, BUCKETS), terms.dtype, device),
        ut.ones(BUCKETS, terms.dtype, device),
    )
    scatter(*(ut.asarray(x, device=device) for x in (terms, factors, index)), sums, products, 1)
    assert not np.asarray(sums)[::2].any()
    return np.asarray(sums)[1], np.asarray(products)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_totals_are_rounded_once_in_any_order(device, dtype, assembler):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    index = rng.integers(0, BUCKETS - 1, 2000)
    scales = np.geomspace(float(limits.smallest_subnormal) * 64, float(limits.max) / 64, BUCKETS)
    terms = (rng.standard_normal(index.size) * scales[index]).astype(dtype)
    factors = (rng.choice([-1, 1], index.size) * rng.uniform(0.6, 1.5, index.size)).astype(dtype)
    sums, products = scattered(device, terms, factors, index)
    for k in range(BUCKETS):
        exact_product = math.prod(map(Fraction, factors[index == k].tolist()))
        assert sums[k] == dtype(math.fsum(terms[index == k]))
        assert abs(products[k] - float(exact_product)) <= abs(np.spacing(products[k]))
    order = rng.permutation(index.size)
    again = scattered(device, terms[order], factors[order], index[order])
    assert [x.tobytes() for x in again] == [sums.tobytes(), products.tobytes()]
    if dtype is np.float32:
        assembler.assemble_all()


def test_special_and_exact_values(device):
    values = [np.inf, -np.inf, np.nan, 0.0, -0.0, 2.0, -3.0, 1.5e308]
    pairs = np.array([(a, b) for a in values for b in values] + [(5e-324, 1.0), (0.1, 1.0)])
    index = np.repeat(np.arange(len(pairs)), 2)
    sums, products = scattered(device, pairs.ravel(), pairs.ravel(), index)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(sums[: len(pairs)], pairs.sum(axis=1))
        np.testing.assert_array_equal(products[: len(pairs)], pairs.prod(axis=1))


@ut.kernel
def deposit(x, index, grid):
    for i in ut.parallel(x.shape[0]):
        while x[i] > 1:
            x[i] *= 0.5
            grid[index[i], 0] += x[i]
        for k in range(3):
            grid[index[i] - k, 1] += x[i] * k


def test_terms_may_depend_on_what_the_loop_writes(device):
    def loss(x, index):
        grid = ut.zeros((BUCKETS, 2), device=x.device)
        deposit(x, index, grid)
        return ut.sum(grid[index] ** 2) + ut.sum(x)

    x, index = np.linspace(0.3, 9, 300), np.arange(300) * 7 % BUCKETS
    on_device = [ut.asarray(each, device=device) for each in (x, index)]
    results = zip(
        ut.value_and_grad(loss)(*on_device), ut.value_and_grad(loss)(x, index), strict=True
    )
    for actual, expected in results:
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-12)
    on_device[1][5] = BUCKETS
    with pytest.raises(IndexError, match="grid"):
        float(loss(*on_device))
