"""Races that indices reveal raise, and their race-free neighbours run."""

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import M, X, agrees, fails


@pytest.fixture(params=["python", "cpu"])
def _each_backend(request):
    with ut.config(backend=request.param):
        yield


pytestmark = pytest.mark.usefixtures("_each_backend")
Y = np.arange(1.0, 9.0)


def races(*args):
    return fails("this is a race.*`y`", *args)


@races(M, Y[:3])
def test_dividing_one_array(x, y):
    for i in ut.parallel(len(x)):
        y /= x[i]  # here


@races(X, Y)
def test_reading_and_assigning_one_element(x, y):
    for i in ut.parallel(len(x)):
        y[0] = y[0] + x[i]  # here


@races(X, Y, 2)
def test_an_index_that_wraps_around(x, y, m):
    for i in ut.parallel(len(x)):
        y[i % m] = y[i % m] + x[i]  # here


@races(X, Y)
def test_an_index_that_is_halved(x, y):
    for i in ut.parallel(len(x)):
        y[i // 2] = y[i // 2] + x[i]  # here


@agrees((Y + 1, Y))
def test_a_rotation_and_a_halved_even_index_do_not_repeat(x, y):
    for i in ut.parallel(len(x)):
        y[(i + 3) % len(y)] = y[(i + 3) % len(y)] * x[i]
    for i in ut.parallel(range(0, len(x), 2)):
        y[i // 2] = y[i // 2] + x[i]


@races(X, Y, 2)
def test_an_element_that_an_argument_picks(x, y, k):
    for i in ut.parallel(len(x)):
        y[k + 1] = max(y[k + 1], x[i])  # here


@races(X, Y)
def test_under_a_branch_on_data(x, y):
    for i in ut.parallel(len(x)):
        if x[i] > 0:
            y[-1] = 2 * y[-1] + x[i]  # here


@races(M, Y)
def test_a_row_under_a_branch_on_data(x, y):
    for i in ut.parallel(len(x)):
        if x[i, 0] < 0.9:
            for j in range(x.shape[1]):
                y[j] = 2 * y[j] + x[i, j]  # here


@races(M, Y)
def test_an_index_that_leaves_out_one_axis(x, y):
    for i, j in ut.parallel(*x.shape):
        y[i] = y[i] * x[i, j]  # here


@races(X, Y)
def test_a_recurrence(x, y):
    for i in ut.parallel(range(1, len(x))):
        y[i] = y[i - 1] + x[i]  # here


@races(Y)
def test_scaling_by_an_element_that_changes(y):
    for i in ut.parallel(len(y)):
        y[i] /= y[0]  # here


@races(X, Y)
def test_two_kinds_of_update(x, y):
    for i in ut.parallel(len(x)):
        y[0] += x[i]  # here
        y[0] *= 2


@races(X)
def test_a_shared_temporary(x):
    y = ut.zeros(1)
    for i in ut.parallel(len(x)):
        y[0] = x[i]  # here
        x[i] = y[0] ** 2


@races(X, Y)
def test_storing_different_values(x, y):
    for i in ut.parallel(len(x)):
        y[0] = x[i]  # here


@agrees((X, Y), (X[:1], Y))
def test_storing_one_value(x, y):
    for i in ut.parallel(len(x)):
        y[0] = 1
        y[1] = abs(x[i]) * 0 + x[0]
        if x[i] > 2 and y[2] != -1:
            y[2] = -1


@agrees((X, Y))
def test_an_element_that_one_iteration_reaches(x, y):
    for i in ut.parallel(len(x)):
        if x[i] == 3:
            y[0] = 2 * y[0] + x[i]
        for j in range(1, len(y)):
            if j == i:
                y[j] /= 2


@agrees((X[:1], Y))
def test_a_loop_of_one_iteration(x, y):
    for i in ut.parallel(len(x)):
        y[0] = 2 * y[0] + x[i]


@agrees((Y, 4))
def test_parts_that_do_not_overlap(y, n):
    for i in ut.parallel(n):
        y[i + 4] = y[i]
    for i in ut.parallel(n):
        y[2 * i] = y[2 * i + 1]
    for i in ut.parallel(range(1, len(y))):
        y[i] /= y[0]


def test_a_checked_loop_has_its_gradient():
    @ut.kernel
    def square_at(x, y, k):
        for i in ut.parallel(len(x)):
            if i == k:
                y[0] = y[0] * x[i] ** 2

    def loss(x):
        y = ut.ones(1)
        square_at(x, y, 2)
        return y[0]

    np.testing.assert_allclose(ut.grad(loss)(X), 2 * X * (np.arange(len(X)) == 2))


@ut.struct
class Totals:
    mass: float
    moment: ut.vec2


@agrees((X,), (X[:0],))
def test_reductions_spelt_as_assignments(x):
    up, down, product, some, top, v = 1.0, 1.0, 1.0, 0.0, -9.0, ut.vec(0.0, 0.0)
    totals = Totals(0.0, ut.vec(0.0, 1.0))
    for i in ut.parallel(len(x)):
        up = x[i] * 2 + up - 1
        down = down - x[i] - 3
        product = (1 + x[i]) * product * 0.5
        some = some + x[i] if x[i] > 0 else some
        top = max(max(top, x[i]), 2.0)
        v = v + ut.vec(x[i], 1.0)
        totals.mass = totals.mass + x[i]
        totals.moment[1] = totals.moment[1] + x[i] * i
    return up, down, product, some, top, v, totals


@pytest.mark.parametrize("form", range(4))
def test_assignments_that_only_resemble_reductions(form):
    @ut.kernel
    def total(x):
        s = 1.0
        for i in ut.parallel(len(x)):
            if form == 0:
                s = x[i] - s
            elif form == 1:
                s = 2 * s + x[i]
            elif form == 2:
                s = s + s * x[i]
            else:
                s = s + x[i] if s < 3 else s
        return s

    with pytest.raises(ut.CompileError, match="`s` is carried"):
        total(X)
