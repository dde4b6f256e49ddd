"""How much memory reverse mode may keep."""

import mmap
import numbers
import os
import re
from typing import Any

from undertow.runtime.memory.pool import pool
from undertow.runtime.options import ranks_on_this_node

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def validated(memory: Any) -> int | None:
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"`memory` must be a number of bytes, such as 64 << 20, not {memory!r}")
    if not float(memory) >= 0:
        raise ValueError(f"`memory` must be a number of bytes, not {memory!r}")
    return int(min(float(memory), 2.0**62))


def default(held: int) -> int:
    """Half of the memory available to this process, of which the tape has `held` already."""
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    free = _number("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024) or physical // 2
    limits = [n for path in _CONTAINER_LIMITS if 0 < (n := _number(path, r"^(\d+)")) < physical]
    resident = _number("/proc/self/statm", r"\d+ (\d+)", mmap.PAGESIZE) if limits else 0
    ranks = ranks_on_this_node()
    available = min([free // ranks, *(limit // ranks - resident for limit in limits)])
    return max(0, available + pool.idle + held) // 2


def _number(path: str, pattern: str, unit: int = 1) -> int:
    """0 where the system has no such file, or sets no limit."""
    if not os.access(path, os.R_OK):
        return 0
    with open(path, "rb", buffering=0) as file:
        found = re.search(pattern.encode(), file.read(4096))
    return int(found[1]) * unit if found else 0
