"""How much memory reverse mode may use for what it saves."""

import mmap
import numbers
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from undertow.runtime.memory.pool import pool
from undertow.runtime.options import ranks_on_this_node

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def validated(memory: Any) -> int | None:
    """Returns the user's `memory=` as a whole number of bytes."""
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"`memory` must be a number of bytes, such as 64 << 20, not {memory!r}")
    if not float(memory) >= 0:
        raise ValueError(f"`memory` must be a number of bytes, not {memory!r}")
    return int(min(float(memory), 2.0**62))


def default(held: int) -> int:
    """Returns half of the memory that this process can use, counting what it has `held` so far."""
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    free = 1024 * _field(_read(_PROC / "meminfo"), "MemAvailable:") or physical // 2
    shared = min([free, *_room_in_cgroups(physical)]) // ranks_on_this_node()
    return max(0, min([shared, *_room_in_rlimits()]) + pool.idle + held) // 2


def _room_in_rlimits() -> Iterator[int]:
    """Yields the bytes that are left under `ulimit -v` and `ulimit -d`, where those are set."""
    for limit, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        allowed, _ = resource.getrlimit(limit)
        if allowed != resource.RLIM_INFINITY:
            yield allowed - 1024 * _field(_read(_PROC / "self/status"), usage)


def _room_in_cgroups(physical: int) -> Iterator[int]:
    """Yields the bytes that are left in this process's control group and in each one above it."""
    for line in _read(_PROC / "self/cgroup").splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # This is version 2.
            root, limits, usage = _CGROUPS, ["memory.max", "memory.high"], "memory.current"
            cache = ["active_file", "inactive_file"]
        elif "memory" in controllers.split(","):
            root, limits = _CGROUPS / "memory", ["memory.limit_in_bytes"]
            usage, cache = "memory.usage_in_bytes", ["total_active_file", "total_inactive_file"]
        else:
            continue
        # A container may show its own group as the root, and have none of the folders below it.
        relative = Path(group.lstrip("/"))
        for folder in (root / part for part in (relative, *relative.parents)):
            found = [_field(_read(folder / name), "") for name in limits]
            if allowed := min((n for n in found if 0 < n < physical), default=0):
                statistics = _read(folder / "memory.stat")
                reclaimable = sum(_field(statistics, name) for name in cache)
                yield allowed - max(_field(_read(folder / usage), "") - reclaimable, _resident())


def _resident() -> int:
    return 1024 * _field(_read(_PROC / "self/status"), "RssAnon:")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # Other systems have no such file.
        return ""


def _field(text: str, name: str) -> int:
    """Returns the number after `name` at the start of a line, or 0 if there is none."""
    found = re.search(rf"^{name}\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
