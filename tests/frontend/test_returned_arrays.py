"""Kernels that return arrays: new ones, arguments, and views of either."""

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import M, X, agrees, fails

WIDE = np.sin(np.arange(42.0)).reshape(6, 7)


@agrees((X, WIDE, 2), (X[:1], WIDE[::2, ::-1], 0), (X, np.asfortranarray(WIDE), -3), dtypes=True)
def test_new_arrays_and_views(x, m, k):
    y = m * x
    views = m.T[k:], m[1], m.reshape(-1)[3::2], x[1:4], np.broadcast_to(x, (2, 7)), m[9:, None]
    return y, y[::-1, k], (x > 0, np.zeros((abs(k) + 1, 2), np.int32)), views, x.sum()


@agrees((X, 0), (X, 1))
def test_a_size_from_a_branch(x, k):
    return np.ones(len(x) if k else 2 * len(x))


@agrees((X,), (-abs(X),))
def test_a_slice_whose_size_depends_on_data(x):
    found, count = np.zeros_like(x), 0
    for value in x:
        if value > 0:
            found[count] = value
            count += 1
    return found[:count], x[count:]


@agrees((X,), (X * 2,), (X * 0,))
def test_a_new_array_whose_size_depends_on_data(x):
    x[2] += 1
    return np.arange(int(x[2])) * x[0], np.ones((2, int(x[0]))).T, x.sum()


def test_such_an_array_has_a_gradient_but_cannot_be_recorded():
    repeated = ut.kernel(lambda x: np.full(int(x[2]), x[0] ** 2))
    assert ut.grad(lambda x: ut.sum(repeated(x)))(X[:3]).tolist() == [3, 0, 0]
    assert ut.grad(lambda x: ut.sum(np.repeat(x, np.array([2, 0, 3]))))(X[:3]).tolist() == [2, 0, 3]
    with pytest.raises(Exception, match=r"ut\.kernel|value"):
        ut.jit(repeated)(X)


@fails("cannot have the extent -1", -1, error=ValueError)
def test_a_negative_extent(n):
    return np.zeros(n)  # here


def test_a_result_that_is_too_large():
    with pytest.raises(MemoryError, match="too large"):
        ut.kernel(lambda n: np.zeros((n, n)))(2**40)


@pytest.mark.parametrize("convert", [np.array, lambda x: ut.asarray(x.copy())])
def test_views_share_memory(convert):
    @ut.kernel
    def parts(m):
        doubled = 2 * m
        return m, m.T[1:], doubled, doubled[2]

    m = convert(WIDE)
    whole, columns, doubled, row = parts(m)
    assert type(whole) is type(columns) is type(m) and type(doubled) is np.ndarray
    whole[0, 0], columns[1, 3], row[4] = 5, 6, 7
    assert (m[0, 0], m[3, 2], doubled[2, 4]) == (5, 6, 7)


def test_a_short_slice_is_a_vector_that_shares_memory():
    x = X.copy()
    ut.kernel(lambda x: x[1:3])(x).y = 9
    assert x[2] == 9


def test_a_view_of_a_read_only_array_is_read_only():
    assert not ut.kernel(lambda x: x[1:])(np.broadcast_to(1.0, 5)).flags.writeable


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_of_returned_arrays(order):
    @ut.kernel
    def parts(m, x):
        return ut.sin(m[1:] * x[:, None][:3]), m.T[::-1], x[2:5]

    def loss(m, x):
        new, view, short = parts(m, x)
        view[0] *= 2
        return ut.sum(new * m[:-1]) + ut.sum(view**3) + ut.sum(short**2)

    ut.check_grads(lambda m, x: loss(1 * m, x), (M, X), order=order)


def test_an_expression_is_computed_straight_into_its_result():
    code = ut.kernel(lambda a, b: 2 * a + b).inspect(X, X.copy())
    assert code.count("parallel") == 1 and "alloc" not in code


def test_views_reach_a_func_that_is_called_at_many_places():
    @ut.func
    def scale(x):
        for i in range(len(x)):
            x[i] *= 2

    def scale_parts(x, m):
        for part in (x, x, m[0], m[1], x[::-2], m[:, 1], x[3:]):
            scale(part)

    agrees((X, WIDE))(scale_parts)()


def test_the_host_works_out_a_size_that_is_a_power():
    @ut.kernel
    def levels(k, base):
        return np.ones(base**3 - base ** len(k[:2])), np.ones(2**base), base**k

    for backend in ("cpu", "cuda-sim"):
        with ut.config(backend=backend):
            first, second, powers = ut.jit(levels)(np.arange(0, 90, 3), 3)
        assert (len(first), len(second)) == (18, 8)
        assert np.array_equal(powers, 3 ** np.arange(0, 90, 3))
