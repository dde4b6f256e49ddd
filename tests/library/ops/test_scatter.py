"""The corner cases of scatters and segments."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow import ops

INF, NAN = math.inf, math.nan

pytestmark = pytest.mark.usefixtures("interpreted")


def gradient(f, *args):
    value, pullback = ut.vjp(f, *map(np.array, args))
    found = pullback(np.ones_like(value))
    return found if len(args) > 1 else found[0]


def rounded(number, dtype):
    with np.errstate(over="ignore"):
        return dtype(float(number) if abs(number) < 2**1024 else INF * (1 if number > 0 else -1))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("factors", "dtype"),
    [
        ([2, 0, 3, -1, 1], np.float64),
        ([2, 0, 3, 0, 1], np.float64),
        ([1e-200, 1e-200, 1, 1, 1], np.float64),
        ([1e200, -1e200, 1, 1, 1], np.float64),
        ([1e200, 1e200, 1e-200, 1e-200, 3], np.float64),
        ([0, 1, 1e200, 1e200, 1e-300], np.float64),
        ([5e-320, 1e300, 1e19, 1, 1], np.float64),
        ([1e-30, 1e-30, 1e30, 7, 1], np.float32),
    ],
)
def test_a_product_has_the_other_factors_for_its_gradient(factors, dtype):
    src = np.array(factors, dtype)
    exact = [Fraction(float(x)) for x in src]
    expected = [rounded(math.prod(exact[:k] + exact[k + 1 :]), dtype) for k in range(5)]
    found = gradient(lambda x: ops.scatter_mul(x, [0] * 5), src)
    assert_allclose(found, expected, 8 * np.finfo(dtype).eps)


def test_a_product_with_infinite_factors():
    found = gradient(lambda x: ops.scatter_mul(x, [0, 0, 0, 1]), [2, INF, 3, 5.0])
    assert_array_equal(found, [INF, 6, INF, 1])


@pytest.mark.parametrize("src", [[2.0, 5, 3, 4], [2.0, 0, 3, 4], [0.0, 0, 3, 0]])
def test_a_product_and_its_start_have_derivatives_of_third_order(src):
    def f(x, out):
        return ut.sum(ut.sin(ops.scatter_mul(x * 0.5, [0, 0, 0, 2], out=out)))

    ut.check_grads(f, (np.array(src), np.array([0.5, 2, -1])), order=3)


def test_the_earlier_contents_of_out_get_a_gradient():
    for f, expected in (ops.scatter_mul, [6, 0, 1]), (ops.scatter_sum, [1, 1, 1]):
        found = gradient(lambda x, out, f=f: f(x, [0, 0, 1], out=out), [2.0, 3, 0], [0.0, 5, 7])
        assert_array_equal(found[1], expected)


def test_a_masked_gradient_is_zero_at_zeros_to_any_order():
    def f(x):
        return ut.sum(ops.scatter_mul(x, [0, 0, 0, 1, 1], masked_grad=True))

    x = np.array([2.0, 0, 3, 4, 5])
    assert_array_equal(ut.grad(f)(x), [0, 0, 0, 5, 4])
    assert_array_equal(ut.hvp(f, (x,), (np.ones(5),))[0], [0, 0, 0, 1, 1])


@pytest.mark.usefixtures("backend")
def test_extrema_skip_nan_and_keep_infinities():
    src, index = np.array([NAN, 2, 2, NAN, -INF]), np.array([0, 0, 0, 1, 2])
    for found in ops.scatter_max(src, index, dim_size=4), ops.segment_max_csr(src, [0, 3, 4, 5, 5]):
        assert_array_equal(found, [[2, 0, -INF, 0], [1, 5, 4, 5]])
    assert_array_equal(ops.scatter_max(np.zeros(2, np.uint8), [1, 1]), [[0, 0], [2, 0]])


def test_the_first_of_a_tie_gets_the_gradient_and_out_comes_first():
    found = gradient(
        lambda x, out: ops.scatter_min(x, [0, 0, 1], out=out)[0], [1.0, 1, 2], [3.0, 2]
    )
    assert_array_equal(found[0], [1, 0, 0])
    assert_array_equal(found[1], [0, 1])


def test_logsumexp_of_infinities_and_of_nothing():
    src, index = np.array([-INF, -INF, INF, 1, NAN, 0, -INF, 2]), [0, 0, 1, 1, 2, 2, 4, 4]
    assert_allclose(ops.scatter_logsumexp(src, index), [-INF, INF, NAN, 0, 2])
    assert ops.scatter_logsumexp(src, index, out=np.full(5, 9.0))[3] == 9
    found = gradient(lambda x: ops.scatter_logsumexp(x, index), src)
    assert_allclose(found[[0, 1, 2, 3, 6, 7]], [0, 0, 0, 0, 0, 1])


def test_equal_elements_have_no_spread():
    src, index = np.array([0.1, 0.1, 0.1, 7.0]), [0, 0, 0, 1]
    assert_array_equal(ops.scatter_std(src, index), 0)
    assert_array_equal(gradient(lambda x: ops.scatter_std(x, index), src), 0)
    out = np.array([8.0, 9.0])
    assert_array_equal(ops.scatter_std(src, index, out=out), [2, 3])
    assert_array_equal(out, [8, 9])


@pytest.mark.parametrize("name", ["mean", "softmax", "log_softmax", "logsumexp", "std", "max"])
def test_second_derivatives(name):
    def f(x):
        found = getattr(ops, f"scatter_{name}")(x, [0, 2, 0, 0, 2], 0)
        return ut.sum(ut.sin(found[0] if name == "max" else found))

    ut.check_grads(f, (np.cos(np.arange(5.0)),), order=2)


def test_means_treat_out_as_each_family_does():
    src, start = np.array([1.0, 3.0]), np.array([2.0, 5.0])
    assert_array_equal(ops.scatter_mean(src, [0, 0], out=start.copy()), [3, 5])
    assert_array_equal(ops.segment_mean_coo(src, [0, 0], start.copy()), [2, 5])
    assert_array_equal(ops.segment_mean_csr(src, [0, 2, 2], start.copy()), [2, 0])


def test_an_integer_mean_divides_by_a_count_that_its_dtype_cannot_hold():
    src = np.zeros(300, np.int8)
    src[0] = -1
    assert ops.scatter_mean(src, [0]) == -1


def test_rows_outside_indptr_are_ignored():
    src = np.array([NAN, 1, 2, INF])
    assert_array_equal(gradient(lambda x: ops.segment_sum_csr(x, [1, 3]), src), [0, 1, 1, 0])
    assert_array_equal(ut.vjp(lambda x: ops.segment_mean_csr(x, [1, 3]), src)[0], [1.5])
    assert_array_equal(ops.gather_csr(np.array([5, 6]), [1, 2, 4]), [0, 5, 6, 6])
    assert_array_equal(ops.gather_csr(np.array([5]), [1, 2], np.full(3, 9)), [9, 5, 9])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_accumulate_in_f32(dtype):
    ones, index = np.ones(3072, dtype), np.zeros(3072, int)
    with ut.config(backend="cpu"):
        assert ops.scatter_sum(ones, index) == ops.segment_sum_csr(ones, [0, 3072]) == 3072
        assert gradient(lambda x: ops.gather_coo(x, index), ones[:1]) == 3072


def test_out_may_be_src_or_byte_swapped():
    src = np.array([1.0, 2, 3])
    assert_array_equal(ops.scatter_sum(src, [1, 2, 0], out=src), [4, 3, 5])
    out = np.ones(2, ">f8")
    assert ops.scatter_sum(src, [0, 0, 1], out=out) is out
    assert_array_equal(out, [8, 6])


def test_results_have_the_kind_of_the_argument():
    assert type(ops.scatter_sum(np.ones(2), [0, 0])) is np.ndarray
    assert [type(x) for x in ops.scatter_max(ut.ones(2), [0, 0])] == [ut.Array, ut.Array]
    assert ops.scatter_sum(np.zeros((0, 3)), [], 0).shape == (0, 3)


def test_an_index_that_changes_later_does_not_change_the_gradient():
    index = np.array([0, 1])
    _, pullback = ut.vjp(lambda x: ops.scatter_sum(x, index), np.ones(2))
    index[:] = 0
    assert_array_equal(pullback(np.array([3.0, 4.0]))[0], [3, 4])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("f", "key", "error", "message"),
    [
        (ops.scatter_sum, [0, 1, 2], IndexError, "`index` holds 2, which is out of range"),
        (ops.scatter_mul, [0, -1, 1], IndexError, "`index` holds -1"),
        (ops.scatter_sum, np.array([0, 2**63, 1], np.uint64), IndexError, "holds 92233720"),
        (ops.scatter_sum, [0, 1], ValueError, r"`index` of shape \(2,\) does not fit"),
        (ops.scatter_sum, [0.0, 1, 1], TypeError, "`index` must hold integers"),
        (ops.segment_sum_coo, [0, 1, 0], ValueError, "must be sorted, but holds 0 at position 2"),
        (ops.segment_sum_csr, [0, 2, 1], ValueError, "`indptr` must not decrease"),
        (ops.segment_max_csr, [0, 2, 4], IndexError, "`indptr` runs from 0 to 4"),
        (ops.segment_sum_csr, [-1, 2, 3], IndexError, "`indptr` runs from -1"),
        (ops.segment_sum_csr, [0, 3], ValueError, r"`out` must have shape \(1,\)"),
        (ops.gather_coo, [0, 3], IndexError, "`index` holds 3"),
        (ops.gather_csr, [0, 1, 2], ValueError, "must have one more entry"),
    ],
)
def test_a_bad_index_leaves_out_untouched(f, key, error, message):
    out = np.ones(2)
    with pytest.raises(error, match=message):
        f(np.full(3, 2.0), key, out=out)
    assert_array_equal(out, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"src": np.ones(2, bool)}, TypeError, "not bool"),
        ({"dim": 1}, IndexError, "`dim` is 1"),
        ({"dim_size": -1}, ValueError, "`dim_size` cannot be negative"),
        ({"out": np.ones(2, np.float32)}, TypeError, "`out` must have the dtype of `src`"),
        ({"out": np.broadcast_to(1.0, 2)}, ValueError, "`out` is read-only"),
        ({"out": [0.0, 0.0]}, TypeError, "`out` must be an array"),
        ({"reduce": "median"}, ValueError, "`reduce` must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.scatter(**{"src": np.ones(2), "index": [0, 1]} | arguments)


def test_statistics_refuse_integers():
    with pytest.raises(TypeError, match="scatter_softmax needs a `src` of floats"):
        ops.scatter_softmax(np.ones(2, int), [0, 0])
