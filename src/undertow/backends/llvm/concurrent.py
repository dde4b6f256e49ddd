"""Runs LLVM on several modules at once, while the calling thread makes the next ones."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future

from undertow.backends.llvm import jit
from undertow.backends.locks import compiler_lock

# This starts to compile a module, and returns a function that waits for its object code.
Start = Callable[[str, jit.Machine], Callable[[], bytes]]


def on_this_thread(text: str, machine: jit.Machine) -> Callable[[], bytes]:
    """A `Start` that compiles when the code is asked for."""
    return lambda: jit.compile_object(text, machine)


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[Start]:
    """Gives a `Start` that compiles up to `count` modules at a time. The `with` waits for all.

    It holds `compiler_lock`, so that a fork never happens while LLVM runs. A collection on another
    thread could run a finaliser that needs that lock, so the collector is paused.
    """
    workers = _Workers(count)
    with compiler_lock:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            yield workers.start
            workers.join()
        finally:
            if was_collecting:
                gc.enable()
            workers.is_stopped = True
            workers.join()


class _Workers:
    """Each module has a thread, which parses it at once and then waits for its turn.

    The caller waits for the parsing. That takes many short calls, and after each the thread would
    otherwise wait milliseconds for the caller to give up the interpreter.
    """

    def __init__(self, count: int) -> None:
        self._turns, self.is_stopped = threading.Semaphore(count), False
        self._threads: list[threading.Thread] = []
        self._codes: dict[tuple[str, jit.Machine], Future[bytes]] = {}

    def start(self, text: str, machine: jit.Machine) -> Callable[[], bytes]:
        if (text, machine) not in self._codes:
            code, parsed = Future[bytes](), threading.Event()
            thread = threading.Thread(target=self._compile, args=(text, machine, code, parsed))
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, or the process may have no more threads.
                return on_this_thread(text, machine)
            self._threads.append(thread)
            self._codes[text, machine] = code
            parsed.wait()
        return self._codes[text, machine].result

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _compile(
        self, text: str, machine: jit.Machine, code: Future[bytes], parsed: threading.Event
    ) -> None:
        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            parsed.set()
            with self._turns:
                if self.is_stopped:
                    raise CancelledError
                yield

        try:
            code.set_result(jit.compile_in_own_context(text, machine, turn()))
        except BaseException as error:
            code.set_exception(error)
        finally:
            parsed.set()
