"""Array expressions in kernels become one loop, and keep their results and their errors."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut

BACKENDS = ["cpu", "python", "cuda-sim"]


@ut.kernel
def polynomial(x, y, out):
    out[:] = 2 * x * y + x * x - y


def operands(shape):
    return np.random.default_rng(0).uniform(-1, 1, (3, *shape))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shape", [(100,), (90, 70)])
def test_an_expression_leaves_one_loop_and_no_temporary(shape, grad):
    text = polynomial.inspect(*operands(shape), grad=grad)
    assert re.findall(r"\b(parallel|alloc|clone|tape)\(", text) == ["parallel"], text


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fused_expression_and_its_gradient(backend):
    def applied(x, y):
        polynomial(x, y, out := ut.zeros(x.shape, x.dtype))
        return out

    x, y, seed = operands((9, 7))
    with ut.config(backend=backend):
        value, pullback = ut.vjp(applied, x, y)
        assert_allclose(pullback(seed), [seed * (2 * y + 2 * x), seed * (2 * x - 1)])
    assert_array_equal(value, 2 * x * y + x * x - y)


def test_equal_products_still_cancel_exactly():
    @ut.kernel
    def gap(a, b, out):
        out[:] = ut.sqrt(a * a - b * b)

    a, _, out = operands((20,))
    gap(a, a.copy(), out)
    assert_array_equal(out, 0)


def test_an_expression_reads_its_operands_before_it_writes():
    @ut.kernel
    def centre(x):
        x[:] = 2 * x - ut.sum(x * x)
        x[:] = x / x[0]

    x = operands((20,))[0]
    centred = 2 * x - x @ x
    centre(x)
    assert_allclose(x, centred / centred[0])


def test_a_wrong_shape_is_reported_after_the_writes_before_it():
    @ut.kernel
    def steps(x, y, out):
        doubled = 2 * x
        x[0] = 5.0
        out[:] = doubled + y

    x, out = np.ones(4), np.zeros(4)
    with pytest.raises(ValueError, match="shape"):
        steps(x, np.ones(3), out)
    assert x[0] == 5 and not out.any()


def test_an_assertion_of_equality_fails_before_the_index_that_it_fixes():
    @ut.kernel
    def total(x):
        s = 0.0
        for t in range(x.shape[0]):
            assert t + 1 == 50
            s += x[t + 1]
        return s

    with pytest.raises(AssertionError):
        total(np.ones(7))


def test_ties_are_shared_within_each_nest_and_not_across_two():
    @ut.kernel
    def greatest(x):
        best, copy = np.zeros(x.shape[0]), np.zeros_like(x)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                copy[i, j] = x[i, j]
                ut.atomic_max(best, i, x[i, j])
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                ut.atomic_max(best, i, 3 * copy[i, j] - 2)
        return best[0]

    # The first nest's winner, whose slope is 1/2, then ties with two operands of slope 3.
    with ut.config(backend="python"):
        assert_allclose(ut.grad(greatest)(np.ones((1, 2))), [[(0.5 + 3) / 3] * 2])


def test_gathers_of_short_rows_join_the_loop_that_uses_them():
    def lengths(x, edges):
        d = x[edges[:, 1]] - x[edges[:, 0]]
        return np.sqrt((d * d).sum(axis=1)).sum()

    x, edges = np.arange(30.0).reshape(10, 3) ** 2, np.arange(40).reshape(20, 2) % 7
    kernel = ut.kernel(lengths)
    np.testing.assert_allclose(kernel(x, edges), lengths(x, edges))
    assert kernel.inspect(x, edges, stage="ir").count("parallel") == 1
    edges[11, 0] = 10
    with pytest.raises(IndexError, match="10"):
        kernel(x, edges)
