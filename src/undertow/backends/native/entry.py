"""A compiled kernel as a Python callable."""

import ctypes
from collections.abc import Callable
from typing import NoReturn

from undertow.backends.native import library as runtime
from undertow.backends.native.library import Status
from undertow.errors import InternalError

_BIND = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)


class Entry:
    """`entry.call(args, threads)` runs the kernel at `address` without the GIL.

    It returns False if the kernel declined `args`. `on_failure` makes the exception for a call of
    `ut_fail`, and `on_print` handles `ut_print`. Both receive the site and the values, as signed
    64-bit integers. `call` is a built-in function, and it keeps `library` loaded.
    """

    __slots__ = ("call", "fields")
    call: Callable[[bytes, int], bool]

    def __init__(
        self,
        address: int,
        library: object,
        on_failure: Callable[[int, tuple[int, ...]], BaseException],
        on_print: Callable[[int, tuple[int, ...]], object],
    ) -> None:
        def fail(status: int, site: int, values: bytes) -> NoReturn:
            if status == Status.FAILED:
                raise on_failure(site, _words(values))
            if status == Status.NO_MEMORY:
                (size,) = _words(values)
                amount = f"{size:,} bytes" if size >= 0 else "a negative or overflowing size"
                raise MemoryError(f"a kernel could not allocate {amount} for scratch or tape")
            if status == Status.FORKED:
                raise RuntimeError("a forked process cannot finish a kernel that its parent began")
            raise InternalError(f"a kernel returned the unknown status {status}")

        def show(site: int, values: bytes) -> None:
            on_print(site, _words(values))

        self.fields = (address, fail, show, library)  # Native code takes an entry as this tuple.
        self.call = _BIND(runtime.address("ut_bind"))(self.fields)


def _words(values: bytes) -> tuple[int, ...]:
    return tuple(memoryview(values).cast("q"))
