"""The part of the runtime that knows the operating system."""

import mmap
import os
import time
from collections.abc import Callable

# These are the `$NAME`s of `system.ll`.
CONSTANTS = {
    "CLOCK_MONOTONIC": time.CLOCK_MONOTONIC,
    "PAGE_BYTES": mmap.PAGESIZE,
    "ADVICE": getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL),
}


def physical_memory() -> int:
    """Returns the size of the machine's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def call_in_forked_children(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)
