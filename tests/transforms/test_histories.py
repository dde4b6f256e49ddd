"""The launch tape of a history array grows linearly with its steps, however it is indexed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut

N, STEPS = 40, 60
T = STEPS + 1


@ut.kernel
def rows(h, t, clock):
    for i in ut.parallel(N):
        h[t + 1, i] = ut.sin(h[t, i])


@ut.kernel
def columns(h, t, clock):
    for i in ut.parallel(N):
        h[i, t + 1] = ut.sin(h[i, t])


@ut.kernel
def middle_axis(h, t, clock):
    for i, j in ut.parallel(N // 2, 2):
        h[i, 3 * t // 3 + 1, j] = ut.sin(h[i, (t + T) % T, j])


@ut.kernel
def flat(h, t, clock):
    steps = h.shape[0] // N
    for i in ut.parallel(N):
        h[i * steps + t + 1] = ut.sin(h[i * steps + t])


@ut.kernel
def from_the_end(h, t, clock):
    for i in ut.parallel(N):
        h[i, t - STEPS] = ut.sin(h[i, t - T])


@ut.kernel
def loaded(h, t, clock):
    for i in ut.parallel(N):
        h[i, clock[i] + 1] = ut.sin(h[i, clock[i]])
        clock[i] += 1


@ut.kernel
def from_a_float(h, t, clock):
    now = int(0.5 * (2 * t) + 0.25)
    for i in ut.parallel(N):
        h[i, now + 1] = ut.sin(h[i, now])


@ut.kernel
def read_back(h, t, clock):
    for i in ut.parallel(N):
        h[i, t + 1] = h[i, t]
    for i in ut.parallel(N):
        h[i, t + 1] = ut.sin(h[i, t + 1])


def host_views(h, t, clock):
    h[:, t + 1] = ut.sin(h[:, t])


# Each step has the shape of its history, and a function that views that with time on axis 0.
PREDICTABLE = {
    rows: ((T, N), lambda h: h),
    columns: ((N, T), lambda h: h.T),
    middle_axis: ((N // 2, T, 2), lambda h: h.transpose(1, 0, 2)),
    flat: ((N * T,), lambda h: h.reshape(N, T).T),
    from_the_end: ((N, T), lambda h: h.T),
    host_views: ((N, T), lambda h: h.T),
}
CASES = PREDICTABLE | dict.fromkeys([loaded, from_a_float, read_back], PREDICTABLE[columns])
START = np.linspace(0.2, 1.4, N)


def loss_of(step):
    shape, by_time = CASES[step]

    def loss(x):
        history, clock = ut.zeros(shape), ut.zeros(N, ut.i64)
        by_time(history)[0] = x.reshape(by_time(history).shape[1:])
        for t in range(STEPS):
            step(history, t, clock)
        return ut.sum(history)

    return loss


def by_hand():
    x, slope, curvature, first, second = START, 1.0, 0.0, 1.0, 0.0
    for _ in range(STEPS):
        curvature = np.cos(x) * curvature - np.sin(x) * slope**2
        x, slope = np.sin(x), np.cos(x) * slope
        first, second = first + slope, second + curvature
    return first, second


def saved_bytes(profile):
    return sum(row.saved_bytes for row in profile.rows)


def each(steps):
    return pytest.mark.parametrize("step", steps, ids=lambda step: step.__name__)


@each(CASES)
def test_the_gradient_saves_a_few_histories_at_most(step):
    with ut.profile() as profile:
        _, pullback = ut.vjp(loss_of(step), START)
    assert saved_bytes(profile) < 5 * N * T * 8
    for scale in (1.0, -2.0):
        assert_allclose(pullback(scale)[0], scale * by_hand()[0], rtol=1e-12)
    assert_allclose(ut.grad(loss_of(step))(START), by_hand()[0], rtol=1e-12)


@each(CASES)
@pytest.mark.parametrize("memory", [150_000, 400_000])
def test_under_a_budget(step, memory):
    assert_allclose(ut.grad(loss_of(step), memory=memory)(START), by_hand()[0], rtol=1e-12)


@each([rows, columns, flat, loaded, read_back])
def test_second_derivatives(step):
    loss = loss_of(step)
    with ut.profile() as profile:
        (forward,) = ut.hvp(loss, (START,), (np.ones(N),))
        assert saved_bytes(profile) < 5 * N * T * 8
        reverse = ut.grad(lambda x: ut.sum(ut.grad(loss)(x)))(START)
    (budgeted,) = ut.hvp(loss, (START,), (np.ones(N),), memory=400_000)
    assert_allclose([forward, reverse, budgeted], [by_hand()[1]] * 3, rtol=1e-10)
    assert step not in PREDICTABLE or saved_bytes(profile) < 12 * N * T * 8


def test_a_history_at_rest_changes_only_in_its_tangents():
    @ut.kernel
    def step(h, clock):
        for i in ut.parallel(N):
            h[i, clock[0] + 1] = h[i, clock[0]] + h[i, clock[0]] ** 2

    def loss(x):
        history = ut.zeros((N, T))
        history[:, 0] = x
        for t in range(STEPS):
            step(history, np.array([t]))
        return ut.sum(history[:, -1])

    assert_allclose(ut.hvp(loss, (0 * START,), (START,))[0], 2 * STEPS * START)


@pytest.mark.parametrize("make", [np.zeros, ut.zeros])
def test_a_table_of_constants_that_changes_an_element_at_a_time(make):
    @ut.kernel
    def scale(x, table, where):
        x[0] *= table[where[0]]

    def f(x):
        table = make(5000)
        for k in range(80):
            table[k % 3] = 1 + k / 100
            scale(x, table, np.array([k % 3]))
            scale(x, table, np.array([0]))
        return x[0]

    expected = np.prod([(1 + k / 100) * (1 + (k - k % 3) / 100) for k in range(80)])
    with ut.profile() as profile:
        assert_allclose(ut.grad(f)(np.ones(1)), expected, rtol=1e-12)
    assert saved_bytes(profile) < 2 * 5000 * 8
