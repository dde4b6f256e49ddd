"""How much memory reverse mode may use for what it saves."""

import functools
import numbers
import os
import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from undertow.runtime.memory.pool import pool
from undertow.runtime.options import ranks_on_this_node
from undertow.system import physical_memory

_PROC = "/proc"
_CGROUPS = "/sys/fs/cgroup"


class _CgroupFiles(NamedTuple):
    """The names that one version of control groups uses."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]  # These are the fields of `memory.stat` that can be reclaimed.


_VERSION_1 = _CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_VERSION_2 = _CgroupFiles(
    ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)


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
    physical = physical_memory()
    free = 1024 * _field(_read(f"{_PROC}/meminfo"), "MemAvailable:") or physical // 2
    shared = min([free, *_room_in_cgroups(physical)]) // ranks_on_this_node()
    return max(0, min([shared, *_room_in_rlimits()]) + pool.idle + held) // 2


def _room_in_rlimits() -> Iterator[int]:
    """Yields the bytes that are left under `ulimit -v` and `ulimit -d`, where those are set."""
    if sys.platform == "win32":
        return
    import resource

    for limit, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        allowed, _ = resource.getrlimit(limit)
        if allowed != resource.RLIM_INFINITY:
            yield allowed - 1024 * _field(_read(f"{_PROC}/self/status"), usage)


def _room_in_cgroups(physical: int) -> Iterator[int]:
    """Yields the bytes that are left in this process's control group and in each one above it."""
    for folder, files in _cgroup_folders(_CGROUPS, _read(f"{_PROC}/self/cgroup")):
        limits = [_field(_read(f"{folder}/{name}"), "") for name in files.limits]
        if allowed := min((n for n in limits if 0 < n < physical), default=0):
            statistics = _read(f"{folder}/memory.stat")
            reclaimable = sum(_field(statistics, name) for name in files.cache)
            used = _field(_read(f"{folder}/{files.usage}"), "") - reclaimable
            yield allowed - max(used, _resident())


@functools.lru_cache(1)
def _cgroup_folders(mount: str, membership: str) -> list[tuple[str, _CgroupFiles]]:
    """Returns the folders that can limit memory. A container may show only the topmost."""
    found = []
    for line in membership.splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, files = (f"{mount}/memory", _VERSION_1) if controllers else (mount, _VERSION_2)
            path = PurePosixPath(group)
            found += [(f"{root}{each}", files) for each in (path, *path.parents)]
    return [
        (folder, files) for folder, files in found if os.path.exists(f"{folder}/{files.limits[0]}")
    ]


def _resident() -> int:
    return 1024 * _field(_read(f"{_PROC}/self/status"), "RssAnon:")


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(1 << 14))
    except OSError:  # Other systems have no such file.
        return ""


def _field(text: str, name: str) -> int:
    """Returns the number after `name` at the start of a line, or 0 if there is none."""
    found = re.search(rf"^{name}\s*(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
