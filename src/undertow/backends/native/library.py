"""Assembles the runtime from its `.ll` files and loads it, once in a process."""

import ctypes
import mmap
import threading
import time
from enum import IntEnum
from functools import cache
from pathlib import Path
from string import Template

from undertow.backends.llvm import cache as disk
from undertow.backends.llvm import jit
from undertow.system import physical_memory, register_at_fork

_FILES = (
    "core/launch.ll",
    "core/call.ll",
    "core/threads.ll",
    "core/memory.ll",
    "core/copy.ll",
    "cpython/launch.ll",
    "cpython/semaphores.ll",
    "cpython/direct.ll",
)
_FOR_KERNELS = (
    "ut_run_tasks",
    "ut_grow",
    "ut_release",
    "ut_fail",
    "ut_print",
    "ut_poll",
    "ut_call",
    "ut_copy_bytes",
)
_FOR_PYTHON = (
    "ut_bind",
    "ut_copy",
    "ut_configure_memory",
    "ut_adopt_process",
    "ut_launch_natively",
    "ut_bind_direct",
    "ut_publish",
    "ut_now",
)


class Status(IntEnum):
    """The reason why a launch ended early."""

    FAILED = 1  # The kernel called `ut_fail`.
    NO_MEMORY = 2
    RAISED = 3  # Python raised in a signal handler, or while printing or compiling.
    FORKED = 4  # A signal handler forked, and the child has none of the kernel's threads.


LEAST_COPY_SHARE = 64 << 10  # One thread copies at least this many bytes.

# These are the `$NAME`s of the `.ll` files.
_CONSTANTS = {
    **{status.name: status.value for status in Status},
    **{"IDLE": 0, "ASLEEP": 1, "POSTED": 2, "WORKING": 3, "AWAITED": 4},  # See `core/threads.ll`.
    "MAX_VALUES": 40,
    "MAX_THREADS": 1024,
    "STACK_BYTES": 16 << 20,
    # A waiting thread first spins, then yields its core between tests, and then sleeps.
    "YIELD_AFTER_NS": 20_000,
    "SLEEP_AFTER_NS": 1_000_000,
    # Taking the GIL from a busy thread costs 5 ms, so signals are polled only this often.
    "POLL_NS": 25_000_000,
    "POLL_US": 25_000,
    "LEAST_COPY_SHARE": LEAST_COPY_SHARE,
    "POOLS": 64,
    # Only `posix/system.ll` uses these, so the values that Windows gets do not matter.
    "CLOCK_MONOTONIC": getattr(time, "CLOCK_MONOTONIC", 0),
    "PAGE_BYTES": mmap.PAGESIZE,
    "ADVICE": getattr(mmap, "MADV_HUGEPAGE", 0),  # 0 is MADV_NORMAL.
}


def symbols() -> dict[str, int]:
    """Returns the addresses of the functions that kernels call, for `jit.link`."""
    return {name: address(name) for name in _FOR_KERNELS}


def address(symbol: str) -> int:
    return loaded()[symbol]


def loaded() -> jit.Library:
    with jit.lock:
        return _load()


def source(machine: jit.Machine) -> str:
    """Returns the text of the whole runtime as one module."""
    pause = "@llvm.aarch64.isb(i32 15)" if machine.is_arm else "@llvm.x86.sse2.pause()"
    system = "windows" if machine.is_windows else "posix"
    files = (Path(__file__).parent / name for name in (*_FILES, f"{system}/system.ll"))
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return Template(text).substitute(_CONSTANTS, PAUSE=pause)


@cache
def _load() -> jit.Library:
    """Loads the runtime for good, since the workers run its code until the process ends."""
    machine = jit.host()
    key = disk.key("runtime", *machine, repr(_CONSTANTS))
    if stored := disk.variants(key):
        _, code = stored[0]
    else:
        code = jit.compile_object(source(machine), machine, is_handwritten=True)
        disk.add(key, None, code)
    library = jit.link(code, _FOR_KERNELS + _FOR_PYTHON, {})

    word = ctypes.c_uint64
    physical = physical_memory()
    configure = ctypes.PYFUNCTYPE(None, word, word)(library["ut_configure_memory"])
    configure(physical, min(physical // 8, 4 << 30))
    adopt = ctypes.PYFUNCTYPE(None, word)(library["ut_adopt_process"])
    adopt(threading.main_thread().ident)
    register_at_fork(after_in_child=lambda: adopt(threading.get_ident()))
    return library
