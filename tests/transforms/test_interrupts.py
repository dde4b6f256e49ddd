"""Ctrl-C and forks, at any moment of a derivative, leave a process that works."""

import gc
import itertools
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from undertow.runtime.launch import dispatch

X = np.linspace(0.1, 1, 9000)  # It is large enough to be borrowed.


@ut.kernel
def bend(x):
    for i in ut.parallel(x.shape[0]):
        x[i] = ut.sin(x[i])


@ut.custom
def double(x):
    return 2 * x


@ut.vjp_of(double)
def _(x, g):
    return 2 * g


def interrupted(f, moment):
    """Calls `f`, and raises at one of the points where Python would run a signal's handler."""
    moments = itertools.count()

    def interrupt(frame, event, arg):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        f()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments) > moment


def sample_of_moments(f, count):
    moments = []
    for _ in range(4):
        f()
    sys.setprofile(lambda frame, event, arg: moments.append(event))
    f()
    sys.setprofile(None)
    total = moments.count("call") + moments.count("c_return")
    return range(0, total, 1 if os.environ.get("EVERY_MOMENT") else max(1, total // count))


def slope(steps):
    x, product = X, 2.0
    for _ in range(steps):
        x, product = np.sin(x), product * np.cos(x)
    return product


@pytest.fixture(autouse=True)
def quiet_finalisers(monkeypatch):
    """Python reports and drops an interrupt that arrives inside `__del__`."""
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: dropped.append(report.exc_type))
    yield
    gc.collect()
    assert set(dropped) <= {KeyboardInterrupt}


TRANSFORMS = {
    "grad": lambda f, x: ut.grad(f)(x),
    "budget": lambda f, x: ut.grad(f, memory=6 * X.nbytes)(x),
    "jvp": lambda f, x: ut.jvp(f, (x,), (x,)),
    "hvp": lambda f, x: ut.hvp(f, (x,), (x,), memory=1 << 24),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_interrupt_leaves_nothing_behind(name):
    x, state, steps = ut.asarray(X.copy()), ut.zeros(len(X)), 7 if name == "budget" else 2

    def f(x):
        bend(x)
        state[:] = double(x)
        state[:] /= 2
        for _ in range(steps - 1):
            bend(state)
        return 2 * ut.sum(state)

    for moment in sample_of_moments(lambda: TRANSFORMS[name](f, x), 300):
        interrupted(lambda: TRANSFORMS[name](f, x), moment)
        assert not (dispatch.running.transform or dispatch.live or dispatch.replaying), moment
        assert float(ut.sum(state * 0)) == 0
        assert_allclose(ut.grad(f)(x)[::1000], slope(steps)[::1000], rtol=1e-12)


@pytest.mark.parametrize("memory", [None, 5 * X.nbytes])
def test_an_interrupted_pullback_can_be_called_again(memory):
    def f(x):
        for _ in range(8):
            bend(x)
        return 2 * ut.sum(x)

    for moment in sample_of_moments(lambda: ut.vjp(f, X, memory=memory)[1](1.0), 200):
        _, pullback = ut.vjp(f, X, memory=memory)
        if not interrupted(lambda: pullback(1.0), moment):  # noqa: B023
            break
        assert_allclose(pullback(1.0)[0][::1000], slope(8)[::1000], rtol=1e-12)


FORKS = """
    import os, signal, threading
    import numpy as np
    import undertow as ut

    @ut.kernel
    def bend(x):
        for i in ut.parallel(x.shape[0]):
            x[i] = ut.sin(x[i])

    parent, paused, resume = os.getpid(), threading.Event(), threading.Event()
    state = ut.zeros(3)

    def pause(where):
        if where == WHERE and os.getpid() == parent:
            paused.set()
            resume.wait()

    @ut.custom
    def same(x):
        return x

    @ut.vjp_of(same)
    def _(x, g):
        pause("backward")
        return g

    def f(x):
        state[:] = x
        pause("forward")
        y = same(state)
        for _ in range(20):
            bend(y)
        return ut.sum(y)

    def work():
        global pullback
        pullback = ut.vjp(f, np.zeros(3), memory=9000, progress=True)[1]
        return pullback(1.0)[0]

    thread = threading.Thread(target=work)
    thread.start()
    if WHERE != "compiling":
        paused.wait()
    while True:
        if not (child := os.fork()):
            signal.alarm(60)
            is_right = WHERE != "backward" or (pullback(1.0)[0] == 1).all()
            os._exit(0 if is_right and (work() == 1).all() else 1)
        assert os.waitpid(child, 0)[1] == 0
        resume.set()
        if WHERE != "compiling" or not thread.is_alive():
            break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("where", ["compiling", "forward", "backward"])
def test_a_child_forked_during_another_threads_gradient(tmp_path, where):
    script = tmp_path / "forks.py"
    script.write_text(f"WHERE = {where!r}\n" + textwrap.dedent(FORKS))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
