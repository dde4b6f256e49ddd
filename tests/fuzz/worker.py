"""Checks programs in a process of its own, so that a crash or a hang is one more finding."""

import faulthandler
import multiprocessing
import signal
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import NamedTuple

_CPU_SECONDS = 60  # for one program; a clock on the wall would also count a busy machine
_PROGRAMS_PER_PROCESS = 500  # compiled code is never unloaded


class Outcome(NamedTuple):
    verdict: str  # "passed", "unsuitable" or "failed"
    kind: str = ""  # the same for two failures that look like one fault
    detail: str = ""


def attempt(text, backend):
    from tests.fuzz import checks, integers

    try:
        (integers.check_integers if "'is_integer'" in text else checks.check)(text, backend)
    except checks.Unsuitable as reason:
        return Outcome("unsuitable", str(reason))
    except checks.Mismatch as error:
        return Outcome("failed", str(error).partition("\n")[0], str(error))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1].name
        return Outcome("failed", f"{type(error).__name__} in {place}", traceback.format_exc())
    return Outcome("passed")


def _attempt_in_time(text, backend):
    if hasattr(signal, "setitimer"):  # Windows has no such timer.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # nothing handles it, so it kills
    return attempt(text, backend)


class Worker:
    def __init__(self, backend):
        self._backend, self._pool = backend, None

    def __call__(self, text):
        self._pool = self._pool or ProcessPoolExecutor(
            1,
            multiprocessing.get_context("spawn"),
            faulthandler.enable,
            max_tasks_per_child=_PROGRAMS_PER_PROCESS,
        )
        try:
            return self._pool.submit(_attempt_in_time, text, self._backend).result()
        except BrokenExecutor:
            self.close()
            return Outcome("failed", "crashed or hung")

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
