"""The native runtime through signals, forks and exit, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import os, signal, sys, threading, time
from harness import *

def after(arrivals, count, action):
    def wait():
        while arrivals[0] < count:
            time.sleep(0.001)
        action()
    threading.Thread(target=wait).start()

def child_works():
    if (child := os.fork()) == 0:
        sums = words(4)
        run("parallel", "tape", 4, sums, 1000, threads=2)
        os._exit(0 if len(set(meet(3))) == 3 and sums[0] == 499500 else 1)
    return os.waitpid(child, 0)[1] == 0
"""


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def check(script):
    source = PRELUDE + textwrap.dedent(script)
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_ctrl_c_stops_an_endless_kernel():
    check("""
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(arrivals, count, *args, threads):
            after(arrivals, count, lambda: signal.raise_signal(signal.SIGINT))
            try:
                run("parallel", *args, threads=threads)
            except KeyboardInterrupt:
                return len(set(meet(2))) == 2

        for threads in (1, 3):
            here = words(1)
            assert interrupted(here, threads, "meet", 3, words(3), here, NEVER, threads=threads)

        # Only a worker is stuck, and the caller waits for it.
        here, ids = words(1), words(2)
        assert interrupted(here, 1, "straggle", 2, ids, words(1), 2, ids, here, NEVER, threads=2)

        # No task polls, but there is no end to them.
        here = words(1)
        assert interrupted(here, 1, "nest", NEVER, "tally", 1, here, threads=2)
    """)


def test_a_signal_handler_that_returns_lets_the_kernel_go_on():
    check("""
        here = words(1)
        signal.signal(signal.SIGINT, lambda *_: run("parallel", "tally", 1, here, threads=2))
        after(here, 2, lambda: signal.raise_signal(signal.SIGINT))
        assert run("parallel", "meet", 2, words(2), here, 3, threads=2)
    """)


@needs_fork
def test_the_pool_survives_a_fork_at_any_time():
    check("""
        library()
        assert child_works()
        meet(3)
        assert child_works()

        here, outcomes = words(1), []
        def fork_during_the_job():
            outcomes.append(child_works())
            here[0] = NEVER
        after(here, 3, fork_during_the_job)
        run("parallel", "meet", 3, words(3), here, NEVER, threads=3)
        assert outcomes == [True]
    """)


@needs_fork
def test_a_child_that_returns_into_its_parents_kernel_gets_an_error():
    check("""
        here, ids, parent = words(1), words(2), os.getpid()
        def fork(*_):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                here[0] = NEVER
        signal.signal(signal.SIGUSR1, fork)
        after(here, 1, lambda: os.kill(parent, signal.SIGUSR1))
        try:
            run("parallel", "straggle", 2, ids, words(1), 2, ids, here, NEVER, threads=2)
        except RuntimeError:
            os._exit(0 if os.getpid() != parent and len(set(meet(2))) == 2 else 1)
        assert os.getpid() == parent
    """)


@pytest.mark.parametrize("running", [False, True])
def test_the_process_exits_cleanly(running):
    check(f"""
        meet(4)
        if {running}:
            here = words(1)
            args = ("parallel", "meet", 2, words(2), here, NEVER)
            threading.Thread(target=run, args=args, kwargs={{"threads": 2}}, daemon=True).start()
            after(here, 2, lambda: None)
    """)


def test_pooled_memory_stays_within_its_budget():
    check("""
        import ctypes
        from undertow.backends.native.library import address

        word = ctypes.c_uint64
        ctypes.PYFUNCTYPE(None, word, word)(address("ut_configure_memory"))(1 << 30, 1 << 20)

        def comes_back_larger(size):
            # Only a pool gives a growing tape more than it asks for.
            slot = words(2)
            run("grow", slot, 8, 0)
            run("grow", slot, size // 2, 8)
            capacity = slot[1]
            run("release", slot)
            return capacity == size

        def use(size):
            run("grow", slot := words(2), size, 0)
            run("release", slot)

        use(1 << 18)
        assert comes_back_larger(1 << 18)
        use(1 << 21)
        assert not comes_back_larger(1 << 18)
        assert not comes_back_larger(1 << 21)
    """)
