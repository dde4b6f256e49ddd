"""Kernels that call other kernels at many places, against the same source run by CPython."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut

BACKENDS = ["cpu", "python", "cuda-sim"]


def plain(kernel):
    """The kernel as Python, with each kernel and func that it calls as Python too."""
    function = kernel.py_func
    names = dict(function.__globals__)
    for name in function.__code__.co_names:
        if hasattr(names.get(name), "py_func"):
            names[name] = plain(names[name])
    return type(function)(function.__code__, names, argdefs=function.__defaults__)


@ut.kernel
def smooth(a, b, k):
    for i in ut.parallel(range(1, a.shape[0] - 1)):
        b[i] = ut.sin(a[i]) + k * (a[i - 1] - 2.0 * a[i] * a[i] + a[i + 1])


@ut.kernel
def ping_pong(x, k):
    y = np.zeros_like(x)
    smooth(x, y, k)
    smooth(y, x, k)
    smooth(x, y, k)
    smooth(y, x, k)
    smooth(x, y, k)
    smooth(y, x, k)
    return ut.sum(x * x)


@ut.kernel
def with_varying_constants(x, k):
    y = np.zeros_like(x)
    smooth(x, y, 0.1)
    smooth(y, x, 0.2)
    smooth(x, y, 0.3)
    smooth(y, x, 0.15)
    smooth(x, y, 0.25)
    smooth(y, x, 0.35)
    return ut.sum(x * x) * k


@ut.kernel
def in_a_time_loop(x, k):
    y = np.zeros_like(x)
    for t in range(3):
        smooth(x, y, k)
        smooth(y, x, k)
        if x[2] > 0.3 * t:
            smooth(x, y, k * x[1])
            smooth(y, x, k)
        smooth(x, y, k)
        smooth(y, x, k)
    return ut.sum(x * y)


@ut.kernel
def by_rows(x, k):
    u = np.zeros((7, x.shape[0]), x.dtype)
    u[0] = x
    smooth(u[0], u[1], k)
    smooth(u[1], u[2], k)
    smooth(u[2], u[3], k)
    smooth(u[3], u[4], k)
    smooth(u[4], u[5], k)
    smooth(u[5], u[6], k)
    return ut.sum(u[6] * u[3])


@ut.kernel
def advance(u, t, k):
    for i in ut.parallel(u.shape[1]):
        u[t + 1, i] = ut.tanh(u[t, i] * k + u[t, i - 1])


@ut.kernel
def by_row_numbers(x, k):
    u = np.zeros((7, x.shape[0]), x.dtype)
    u[0] = x
    advance(u, 0, k)
    advance(u, 1, k)
    advance(u, 2, k)
    advance(u, 3, k)
    advance(u, 4, k)
    advance(u, 2, k)  # This overwrites a row that a later step has read.
    advance(u, -2, k)
    return ut.sum(u[6] * u[3])


@ut.func
def normalise(x, gain):
    total = 0.0
    for i in ut.parallel(x.shape[0]):
        total += x[i] * x[i]
    for i in ut.parallel(x.shape[0]):
        x[i] = gain * x[i] / ut.sqrt(total) + 0.1 * i
    return total, x.shape[0]


@ut.kernel
def with_results(x, k):
    k = ut.f64(k)
    a, n = normalise(x, k)
    b, _ = normalise(x, a)
    c, _ = normalise(x, 1.0 / b)
    d, _ = normalise(x, k * c)
    e, _ = normalise(x, k)
    normalise(x, e)
    return d + x[n - 1]


@ut.kernel
def nested(x, k):
    ping_pong(x, k)
    ping_pong(x, k)
    ping_pong(x, k)
    ping_pong(x, k)
    return ping_pong(x, k) + ping_pong(x, 0.5 * k)


@ut.kernel
def mix(a, b, k):
    for i in ut.parallel(a.shape[0]):
        b[i] += k * ut.cos(a[i])


@ut.kernel
def with_aliases(x, k):
    y = np.zeros_like(x)
    mix(x, x, k)
    mix(x, y, k)
    mix(y, y, k)
    mix(y, x, k)
    mix(x, x, k)
    mix(x, x, k)
    mix(y, y, k)
    return ut.sum(x * y)


@ut.func
def running_product(x, k):
    s = k
    for i in range(x.shape[0]):
        s = ut.sin(s * x[i] + 1.0)
        x[i] = s


@ut.kernel
def with_serial_callee(x, k):
    running_product(x, k)
    running_product(x, k)
    running_product(x, k)
    running_product(x, 2.0 * k)
    running_product(x, k)
    return x[-1] + x[0]


PROGRAMS = [
    ping_pong,
    with_varying_constants,
    in_a_time_loop,
    by_rows,
    by_row_numbers,
    with_results,
    nested,
    with_aliases,
    with_serial_callee,
]
X, K = np.linspace(0.2, 0.9, 13), 0.3


def slopes(f, x, k, h=1e-5):
    steps = np.eye(len(x)) * h
    by_x = np.array([f(x + step, k) - f(x - step, k) for step in steps]) / (2 * h)
    return by_x, (f(x.copy(), k + h) - f(x.copy(), k - h)) / (2 * h)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_callee_stays_a_call(program):
    assert program.inspect(X.copy(), K).count("\ndef ") >= 1


def on(backend, *programs):
    return [(program, backend) for program in programs]


# Compiling is slow, so the two compiling backends share the programs between them.
@pytest.mark.parametrize(
    ("program", "backend"),
    on("python", *PROGRAMS)
    + on("cpu", in_a_time_loop, by_rows, with_results, nested, with_aliases, with_serial_callee)
    + on("cuda-sim", in_a_time_loop, with_varying_constants, by_row_numbers, with_results, nested),
)
def test_values_and_first_derivatives(program, backend):
    ours, theirs = X.copy(), X.copy()
    by_x, by_k = slopes(plain(program), X, K)
    with ut.config(backend=backend):
        assert_allclose(program(ours, K), plain(program)(theirs, K), rtol=1e-10)
        assert_allclose(ours, theirs, rtol=1e-10)
        found = ut.grad(program, (0, 1))(X, K)
        tangent = ut.jvp(program, (X, K), (X, 2.0))[1]
    assert_allclose(found[0], by_x, rtol=1e-5, atol=1e-7)
    assert_allclose(found[1], by_k, rtol=1e-5)
    assert_allclose(tangent, by_x @ X + 2 * by_k, rtol=1e-5)


@pytest.mark.parametrize(
    ("program", "backend"),
    on("python", ping_pong, in_a_time_loop, by_row_numbers, with_results)
    + on("cpu", by_row_numbers)
    + on("cuda-sim", ping_pong),
)
def test_higher_derivatives(program, backend):
    def slope(k):
        return ut.sum(ut.grad(program)(X, k) * X)

    h = 1e-5
    with ut.config(backend=backend):
        second = (slope(K + h) - slope(K - h)) / (2 * h)
        assert_allclose(ut.grad(slope)(K), second, rtol=1e-5)
        assert_allclose(ut.jvp(slope, (K,), (1.0,))[1], second, rtol=1e-5)
    if backend == "python":
        with ut.config(backend=backend):
            third = (ut.grad(slope)(K + h) - ut.grad(slope)(K - h)) / (2 * h)
            assert_allclose(ut.grad(ut.grad(slope))(K), third, rtol=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_a_callee_is_compiled_for_each_size_and_stride_that_it_meets(backend):
    sizes = (2, 1), (9, -2), (20_000, 1), (40, 1), (3, -2)
    for x in (np.linspace(0, 1, n)[::step] for n, step in sizes):
        theirs = x.copy()
        with ut.config(backend=backend):
            total = ping_pong(x, K)
        assert_allclose(total, plain(ping_pong)(theirs, K), rtol=1e-9)
        assert_allclose(x, theirs, rtol=1e-9)


def test_a_memory_budget_still_divides_a_time_loop_of_calls():
    @ut.kernel
    def run(x, k, steps):
        y = np.zeros_like(x)
        for _ in range(steps):
            smooth(x, y, k)
            smooth(y, x, k)
            smooth(x, y, k)
            smooth(y, x, k)
            smooth(x, y, k)
            smooth(y, x, k)
        return ut.sum(x * x)

    x = np.linspace(0.2, 0.9, 2000)
    with ut.profile() as profile:
        within = ut.grad(run, memory=30 * x.nbytes)(x, K, 50)
    assert_allclose(within, ut.grad(run)(x, K, 50), rtol=1e-9)
    assert "run" in str(profile)
    with pytest.raises(MemoryError):
        ut.grad(run, memory=100)(x, K, 50)


@ut.kernel
def pick(x, where, out):
    for i in ut.parallel(where.shape[0]):
        out[i] = x[where[i]]  # the failing line


@ut.kernel
def pick_often(x, good, bad, out, untouched):
    pick(x, good, out)
    pick(x, good, out)
    pick(x, good, out)
    pick(x, good, out)
    pick(x, bad, out)  # the failing call
    pick(x, good, untouched)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failure_in_a_callee_stops_the_caller(backend):
    good, out, untouched = np.arange(5), np.zeros(5), np.zeros(5)
    with ut.config(backend=backend):
        with pytest.raises(IndexError, match=r"index 13 is out of bounds(.|\n)*the failing line"):
            pick_often(X, good, good + 9, out, untouched)
        assert not untouched.any()
        pick_often(X, good, good, out, untouched)
    assert_allclose(untouched, X[:5])


def test_a_failure_names_the_line_of_the_call():
    with pytest.raises(IndexError, match=r"the failing call(.|\n)*the failing line"):
        pick_often(X, np.arange(5), np.arange(5) + 9, np.zeros(5), np.zeros(5))


def test_a_callee_prints_once_under_grad(capsys):
    @ut.func
    def square(x, step):
        for i in ut.parallel(x.shape[0]):
            x[i] *= x[i]
        print("step", step)

    @ut.kernel
    def run(x):
        for step in (0, 1, 2, 3, 4):
            square(x, step)
        return x[0]

    assert_allclose(ut.grad(run)(np.array([1.01]))[0], 32 * 1.01**31)
    assert capsys.readouterr().out.split("\n")[:-1] == [f"step {k}" for k in range(5)]


def test_constants_keep_their_meaning_in_a_callee():
    @ut.func
    def shrink(x, level):
        for i in ut.parallel(x.shape[0]):
            x[i] += 2**-level

    @ut.kernel
    def run(x):
        for level in (1, 2, 3, 4, 5, 6):
            shrink(x, level)

    run(x := np.zeros(3))
    assert_allclose(x, 1 - 2**-6)


@ut.func
def add_cube(x, n):
    for i in ut.parallel(x.shape[0]):
        x[i] += 1.0 * (n * n * n)


@ut.func
def add_in_a_chosen_type(x, n):
    for i in ut.parallel(x.shape[0]):
        x[i] += ut.f32(0.1) if n % 3 else 0.1


@pytest.mark.parametrize("add", [add_cube, add_in_a_chosen_type])
def test_a_constant_neither_overflows_nor_changes_a_type(add):
    @ut.kernel
    def run(x):
        for n in (1, 2, 3, 4, 5, 6):
            add(x, n * 10**7)

    with ut.config(backend="python"):
        run(ours := np.zeros(3))
    theirs = np.zeros(3)
    for n in range(1, 7):
        add.py_func(theirs, n * 10**7)
    assert_allclose(ours, theirs, rtol=1e-13)


def test_a_constant_that_a_callee_returns_stays_a_constant():
    @ut.func
    def step(x, n):
        for i in ut.parallel(x.shape[0]):
            x[i] += 1.0
        return n + 1

    @ut.kernel
    def run(x, y):
        for n in (0, 1, 2, 3, 4, 5):
            (x, y)[step(x, n) % 2][0] += 10.0

    with ut.config(backend="python"):
        run(x := np.zeros(1), y := np.zeros(1))
    assert (x[0], y[0]) == (36, 30)


def test_a_callee_that_changes_a_vector_still_changes_the_callers():
    @ut.func
    def add_total(v, x):
        total = 0.0
        for i in ut.parallel(x.shape[0]):
            total += x[i]
        v[0] += total

    @ut.kernel
    def run(x):
        v = ut.vec(0.0, 0.0)
        for _ in (0, 1, 2, 3, 4, 5):
            add_total(v, x)
        return v

    assert_allclose(run(X), [6 * X.sum(), 0])


def test_an_array_that_gets_no_active_value_may_be_plain():
    @ut.kernel
    def both(x, y, counts):
        for i in ut.parallel(x.shape[0]):
            y[i] += x[i] * x[i]
            counts[i] += 1.0

    @ut.kernel
    def run(x, counts):
        y = np.zeros_like(x)
        for _ in (0, 1, 2, 3, 4, 5):
            both(x, y, counts)
        return ut.sum(y)

    counts = np.zeros(13)
    assert_allclose(ut.grad(run)(X, counts), 12 * X)
    assert_allclose(counts, 6)


def test_rows_that_no_later_call_overwrites_are_not_saved():
    assert "clone(u" not in by_rows.inspect(X.copy(), K, grad=True)


def test_the_code_of_a_gradient_does_not_grow_with_the_calls():
    def loops(places):
        steps = tuple(range(places))

        @ut.kernel
        def run(x, y):
            for _ in steps:
                smooth(x, y, 0.5)
                smooth(y, x, 0.5)

        return run.inspect(X.copy(), X.copy(), stage="llvm", grad=True).count("define ")

    assert loops(8) == loops(4)
