"""Under any budget, a gradient is what it is with everything kept, and memory stays within it."""

import gc
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from tests.programs import corpus
from undertow.runtime.memory.pool import pool
from undertow.transforms import reverse
from undertow.transforms.checkpoint import budget

N = 256
START = np.linspace(0.1, 0.9, N)


@ut.kernel
def bend(x, k):
    for i in ut.parallel(x.shape[0]):
        x[i] += 0.02 * ut.sin(x[i] * k[i])


@ut.kernel
def leap(u, older, k):
    for i in ut.parallel(range(1, u.shape[0] - 1)):
        older[i] = 2.0 * u[i] - older[i] + 0.3 * k[i] * (u[i - 1] - 2.0 * u[i] + u[i + 1])


@ut.kernel
def next_row(history, k, t):
    for i in ut.parallel(k.shape[0]):
        history[t + 1, i] = history[t, i] + 0.02 * ut.sin(history[t, i] * k[i])


@ut.kernel
def listen(x, traces, t):
    for r in ut.parallel(traces.shape[1]):
        traces[t, r] = x[3 * r]


@ut.kernel
def shake(x, counter):
    for i in ut.parallel(x.shape[0]):
        x[i] = ut.sin(x[i]) + 0.1 * ut.random.uniform(7, counter[0], i)
    counter[0] += 1


@ut.custom
def damp(x):
    return np.tanh(x)


@ut.vjp_of(damp, output=True)
def _(x, y, g):
    return (g * (1 - y * y),)


def in_place(k, steps=120):
    x = ut.asarray(START.copy())
    for _ in range(steps):
        bend(x, k)
    return ut.sum(x * x)


def swapped(k):
    u, older = ut.asarray(START**2), ut.asarray(START**2)
    traces = ut.zeros((120, 2))
    for t in range(120):
        leap(u, older, k)
        u, older = older, u
        listen(u, traces, t)
    return ut.sum(traces * traces)


def temporaries(k):
    x = k.copy()
    for _ in range(40):
        force = ut.zeros(N)
        force[1:] += x[:-1] * x[1:]
        x = x - 0.01 * force * ut.detach(x) / ut.sum(x)
    return ut.sum(x * x)


def history(k):
    rows = ut.zeros((61, N))
    rows[0] = START
    for t in range(60):
        next_row(rows, k, t)
    return ut.sum(rows[-1] * rows[30])


def plain_counter(k):
    x, counter = k.copy(), np.zeros(1, np.int64)
    for _ in range(60):
        shake(x, counter)
    assert counter[0] == 60
    return ut.sum(x)


def host_changes(k):
    x, plain, exported = k.copy(), np.ones(N), ut.ones(N)
    for t in range(80):
        if t % 20 == 7:
            plain[:] = t / 50
            np.asarray(exported)[:] += 0.1
        bend(x, plain)
        bend(x, exported)
        x[t] = 0.5
    return ut.sum(x)


def with_a_rule(k):
    x = k.copy()
    for t in range(90):
        bend(x, k)
        if t % 30 == 3:
            x = damp(x)
    return ut.sum(x)


def caught_error(k):
    x = k.copy()
    for t in range(60):
        bend(x, k)
        if t == 30:
            with pytest.raises(IndexError):
                bend(x.copy(), k[:5])
    return ut.sum(x)


@ut.kernel
def simulate(x, k, steps):
    old = ut.zeros(x.shape, x.dtype)
    gain = 0.02 * k[0]
    for t in range(1, steps + 1):
        total = 0.0
        for i in ut.parallel(x.shape[0]):
            old[i] = 0.5 * old[i] + x[i]
            total += x[i]
        for i in ut.parallel(range(1, x.shape[0])):
            x[i] += gain * ut.sin(old[i - 1] * k[i]) + total * 1e-4 / t
        gain *= 0.99
    return gain * old[3]


@ut.kernel
def settle(x, k, go):
    rounds = 0
    if go:
        while x[-1] < 2.0:
            for _ in range(5):
                for i in ut.parallel(x.shape[0]):
                    x[i] += 0.01 * ut.cos(0.2 * x[i] * k[i])
            rounds += 1
    return rounds


def loop_in_kernel(k):
    x = k.copy()
    return simulate(x, k, 80) + ut.sum(x * x)


def while_in_kernel(k):
    x = k.copy()
    return int(settle(x, k, True)) * ut.sum(x * x)


PROGRAMS = [
    *(in_place, swapped, temporaries, history, plain_counter, host_changes, with_a_rule),
    *(caught_error, loop_in_kernel, while_in_kernel),
]


def least_budget(transformed):
    with pytest.raises(MemoryError, match="least budget") as caught:
        transformed(0)
    return int(re.search(r"memory=(\d+)", str(caught.value))[1])


def launches(f, *args):
    with ut.profile() as profile:
        f(*args)
    return sum(row.launches for row in profile.rows if row.phase == "forward")


@pytest.mark.parametrize("f", PROGRAMS)
def test_any_budget_gives_the_same_gradient(f):
    value, expected = ut.value_and_grad(f)(START)
    least = least_budget(lambda memory: ut.grad(f, memory=memory)(START))
    for memory in (least, least + 20_000, least + 80_000, 1 << 30):
        found, gradient = ut.value_and_grad(f, memory=memory)(START)
        assert_allclose(found, value, rtol=1e-12)
        assert_allclose(gradient, expected, rtol=1e-9, atol=1e-12)
    with pytest.raises(MemoryError):
        ut.grad(f, memory=least - 1)(START)


@pytest.mark.parametrize("f", [in_place, swapped, temporaries, loop_in_kernel, while_in_kernel])
def test_the_least_budget_is_a_few_states(f):
    assert least_budget(lambda memory: ut.grad(f, memory=memory)(START)) < 10 * START.nbytes


@pytest.mark.parametrize(("path", "name"), corpus.names(), ids=[n for _, n in corpus.names()])
def test_every_program_under_its_least_budget(path, name):
    f = getattr(corpus.load(path, ut), name)
    args = f.inputs(7)
    argnums = tuple(range(len(args)))
    with ut.config(backend="python"):
        try:
            gradients = ut.grad(f, argnums, memory=0)(*args)
        except MemoryError:
            least = least_budget(lambda memory: ut.grad(f, argnums, memory=memory)(*args))
            gradients = ut.grad(f, argnums, memory=least)(*args)
        for actual, expected in zip(gradients, ut.grad(f, argnums)(*args), strict=True):
            assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_nothing_is_recomputed_while_everything_fits():
    assert launches(ut.grad(in_place, memory=1 << 20), START) == launches(in_place, START)


def test_recomputation_follows_the_binomial_bound():
    state = START.nbytes + 1024  # C(20 + 3, 3) steps can be reversed with three recomputations
    assert launches(ut.grad(in_place, memory=22 * state), START, 1700) < 4.2 * 1700


@pytest.mark.parametrize("f", [swapped, temporaries, loop_in_kernel])
def test_second_derivatives(f):
    direction = np.cos(np.arange(N))
    (expected,) = ut.hvp(f, (START,), (direction,))
    (product,) = ut.hvp(f, (START,), (direction,), memory=100_000)
    inner = ut.grad(f, memory=50_000)
    twice = ut.grad(lambda k: ut.sum(inner(k) * direction), memory=600_000)(START)
    over = ut.grad(lambda k: ut.jvp(f, (k,), (direction,))[1], memory=100_000)(START)
    for found in (product, twice, over):
        assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


def test_a_pullback_can_be_called_again_after_the_state_changes():
    state = ut.asarray(START.copy())

    def f(k):
        for _ in range(100):
            bend(state, k)
        return ut.sum(state * state)

    _, pullback = ut.vjp(f, START, memory=40_000)
    state[:] = 9.0
    for scale in (1.0, 2.0):
        assert_allclose(pullback(scale)[0], scale * ut.grad(in_place)(START, 100), rtol=1e-12)
    assert_array_equal(np.asarray(state), 9.0)


@ut.kernel
def chatter(x, t):
    print(t)
    x[0] = ut.sin(x[0])


def test_side_effects_happen_once(capsys):
    calls = []

    def f(x):
        for t in range(30):
            calls.append(t)
            chatter(x, t)
        return x[0]

    ut.grad(f, memory=8000)(np.ones(4))
    assert calls == list(range(30)) == list(map(int, capsys.readouterr().out.split()))


def in_use():
    return pool.total - pool.idle


def big(k, steps):
    x = k.copy()
    for _ in range(steps):
        bend(x, k)
        x = x * 0.999
    return ut.sum(x)


def peak_of(monkeypatch, f, *args):
    gc.collect()
    before, peaks, take = in_use(), [], pool.take
    monkeypatch.setattr(pool, "take", lambda size: peaks.append(in_use() + size) or take(size))
    return f(*args), max(peaks) - before


def test_memory_stays_within_the_budget(monkeypatch):
    k = np.linspace(0, 1, 1 << 14)
    _, peak = peak_of(monkeypatch, ut.grad(big, memory=16 * k.nbytes), k, 300)
    assert 8 * k.nbytes < peak <= (16 + 6) * k.nbytes  # states in use and adjoints come on top


def test_the_default_budget_bounds_a_long_run(monkeypatch):
    k = np.linspace(0, 1, 1 << 14)
    expected = ut.grad(big)(k, 200)
    monkeypatch.setattr(reverse, "_SMALL", 0)
    monkeypatch.setattr(budget, "default", lambda held: 30 * k.nbytes)
    gradient, peak = peak_of(monkeypatch, ut.grad(big), k, 200)
    assert peak <= (30 + 6) * k.nbytes
    assert_allclose(gradient, expected, rtol=1e-12)


@pytest.mark.parametrize("sweep", ["forward", "backward"])
def test_an_interruption_frees_the_tape_and_leaves_the_state(sweep):
    state, expected = ut.asarray(START.copy()), START.copy()

    @ut.custom
    def trap(x):
        return x

    @ut.vjp_of(trap)
    def _(x, g):
        raise KeyboardInterrupt

    def f(k):
        k = trap(k)
        for _ in range(100):
            bend(state, k)
            bend(expected, START)
        if sweep == "forward":
            raise KeyboardInterrupt
        return ut.sum(state)

    gc.collect()
    before = in_use()
    with pytest.raises(KeyboardInterrupt):
        ut.grad(f, memory=60_000)(START)
    gc.collect()
    assert in_use() <= before
    assert_allclose(np.asarray(state), expected, rtol=1e-13)


@pytest.mark.parametrize("memory", [None, 40_000])
def test_progress_counts_the_backward_launches(memory, capsys):
    ut.grad(in_place, memory=memory, progress=True)(START)
    assert "122/122" in capsys.readouterr().err


@pytest.mark.parametrize("memory", ["64MB", True, -1, float("nan")])
def test_a_bad_budget_is_refused_at_once(memory):
    with pytest.raises((TypeError, ValueError), match="`memory`"):
        ut.grad(in_place, memory=memory)
