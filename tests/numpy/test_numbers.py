"""Functions of `math` and ufuncs that must be exact, on the values where that is hard."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import scipy.special as sp
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut

SIZES = [0.0, 5e-324, 3e-310, 0.5, 1.0, 1.5, 2.0, 3.0, 7.25, 1e300, 1.7976931348623157e308]
FLOATS = [*SIZES, *(-x for x in SIZES)]


def same(ours, right):
    for x, y in zip(ours, right, strict=True):
        assert_array_equal(x, y, strict=True)
        assert_array_equal(np.signbit(x) & (x == x), np.signbit(y) & (y == y))


def test_math_of_floats():
    def f(x, y):
        return (
            *math.frexp(x),
            *math.modf(x),
            math.ulp(x),
            math.nextafter(x, y),
            math.remainder(x, y),
        )

    kernel = ut.kernel(f)
    for x, y in itertools.product(FLOATS, filter(None, FLOATS)):
        assert repr([z.item() for z in kernel(x, y)]) == repr(list(f(x, y))), (x, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_ufuncs_of_floats(dtype):
    def f(x, n):
        neighbours = np.nextafter(x, x[:, None]), np.spacing(x[:-2])
        return *neighbours, *np.frexp(x), *np.modf(x), np.ldexp(x, n[:, None])

    x = np.array([*FLOATS, np.inf, np.nan]).astype(dtype)
    n = np.array([-5000, -2090, -1075, -1030, -3, 0, 1024, 2090])
    with ut.config(backend="python"):
        same(ut.kernel(f)(x, n), f(x, n))


def test_integers():
    def f(n, k):
        counts = math.comb(n, k), math.perm(n, min(k, 9)), math.factorial(min(k, 20))
        return *counts, math.gcd(n, -k, 30), math.lcm(n, k), math.isqrt((n << 25) ** 2 - (n > 0))

    def ufuncs(a):
        return np.gcd(a, a[:, None]), np.lcm(a, a[:, None]), np.bitwise_count(a)

    a = np.array([-128, -12, 0, 1, 18, 127], np.int8)
    with ut.config(backend="python"):
        kernel = ut.kernel(f)
        for pair in itertools.product([0, 1, 12, 66], [0, 1, 8, 33, 70]):
            assert kernel(*pair) == f(*pair)
        same(ut.kernel(ufuncs)(a[1:]), ufuncs(a[1:]))
        with pytest.raises(OverflowError, match="comb"):
            kernel(68, 34)


def test_an_exact_sum():
    fsum = ut.kernel(lambda x: math.fsum(x))
    wild = np.random.default_rng(0).normal(size=200) ** 31
    for terms in ([], [1e100, 1, -1e100], [1, 2**-53, 2**-200], [1, 2**-53], [*wild, 1e-9, *-wild]):
        assert fsum(np.array(terms, float)) == math.fsum(terms)
    with ut.config(backend="python"):
        assert_array_equal(ut.grad(fsum)(np.array([1e100, 1, -1e100])), 1)


def test_gamma():
    gamma = ut.kernel(lambda x: math.gamma(x))
    with ut.config(backend="python"):
        assert [gamma(x) for x in (1, 5, 21, 1e300, -300.5)] == [1, 24, math.gamma(21), np.inf, 0]
        for x in (1e-300, -1e-9, 0.5, -2.5, 33.3, 171.5, -170.2):
            assert_allclose(gamma(x), math.gamma(x), 1e-14)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions_that_skip_nans():
    def f(a):
        extremes = np.nanmin(a, 1), np.nanmax(a, 0, keepdims=True)
        return *extremes, np.nansum(a), np.nanmean(a, 1), np.nanstd(a, 0), np.nanvar(a, ddof=1)

    a = np.array([[1, np.nan, 4], [np.nan] * 3, [-2, 3, 5]])
    with ut.config(backend="python"):
        for ours, right in zip(ut.kernel(f)(a), f(a), strict=True):
            assert_allclose(ours, right, strict=True)
        slope = ut.grad(np.nanvar)(a)
    assert_allclose(slope, np.nan_to_num(2 * (a - np.nanmean(a)) / 5))


def test_special_functions_at_their_limits():
    def f(x):
        pairs = sp.xlog1py(x, x[:, None]), sp.rel_entr(x, x[:, None])
        return *pairs, sp.entr(x), sp.erfinv(x), sp.erfcinv(x), sp.digamma(x)

    sizes = [0.0, 1e-300, 1e-9, 0.49, 0.5, 1.0, 2.0, 7.25, 1e300, np.inf]
    x = np.array([*sizes, *np.negative(sizes), 1 - 1e-15, np.nan])
    for ours, right in zip(ut.kernel(f)(x), f(x), strict=True):
        assert_allclose(ours, right, 1e-13)


def test_the_logarithm_of_beta_does_not_cancel():
    log_beta = ut.kernel(lambda a, b: sp.betaln(a, b))
    for a, b in (0, 0), (0, -1), (-2, -3), (np.inf, 3), (-1, 1), (-3, 2), (-3, 4), (-0.5, 1e17):
        assert_allclose(log_beta(float(a), float(b)), sp.betaln(a, b), 1e-13, 1e-13)
    assert_allclose(ut.grad(log_beta, 1)(1.0, 1e200), -1e-200)
    for a, b in itertools.product([1e-9, 0.3, 2.0, 99.0, 101.0, 1e5, 1e15], repeat=2):
        with mpmath.workdps(50):
            assert_allclose(log_beta(a, b), float(mpmath.log(mpmath.beta(a, b))), 1e-13, 1e-13)
