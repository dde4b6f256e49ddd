"""`ut.config`, which sets options for the process or, in a `with`, for one thread."""

import dis
import functools
import math
import numbers
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from undertow.runtime.devices import GPU_BACKENDS

BACKENDS = {"cpu": "undertow.backends.cpu", "python": "undertow.backends.interpreter"}


class Options(NamedTuple):
    threads: int
    backend: str = "cpu"
    debug: bool = False
    deterministic: bool = False
    lanes: int | None = None

    @property
    def is_compiled(self) -> bool:
        return self.backend != "python" and not self.debug

    @property
    def is_native(self) -> bool:
        """Whether host arrays go to the CPU backend."""
        return self.backend == "cpu" and not self.debug


def ranks_on_this_node() -> int:
    """Returns how many ranks MPICH, Intel MPI, Open MPI or torchrun has started on this node."""
    names = "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"
    return max(1, *(int(os.environ.get(name) or 1) for name in names))


def _usable_cpus() -> int:
    """Returns this process's share of its affinity mask, or of its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 1) // ranks_on_this_node())
    mask, ranks = os.sched_getaffinity(0), ranks_on_this_node()
    # A launcher that binds ranks gives each of them a mask that differs from the launcher's.
    is_shared = ranks > 1 and mask == os.sched_getaffinity(os.getppid())
    count = max(1, len(mask) // ranks) if is_shared else len(mask)
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, _, period = limit.read_text().partition(" ") if limit.exists() else ("max", "", "")
    return count if quota == "max" else min(count, math.ceil(int(quota) / int(period) / ranks))


def _validated(option: str, value: Any, name: str) -> Any:
    if option == "backend":
        if value not in (known := [*BACKENDS, *GPU_BACKENDS]):
            raise ValueError(f"{name} must be one of {known}, not {value!r}")
        return value
    if option in ("debug", "deterministic"):
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a positive integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def _from_environment() -> Options:
    truths = {"1": True, "true": True, "on": True, "yes": True}
    truths |= {"0": False, "false": False, "off": False, "no": False}
    found: dict[str, Any] = {"threads": _usable_cpus()}
    for option in ("backend", "threads", "debug"):
        name = f"UNDERTOW_{option.upper()}"
        if text := os.environ.get(name, "").strip().lower():
            number = int(text) if text.isdecimal() else text
            value = truths.get(text, text) if option == "debug" else number
            found[option] = _validated(option, value, name)
    return Options(**found)


@functools.cache
def _interned(options: Options) -> Options:
    """Returns one object for all equal options, so that direct launches can compare addresses."""
    return options


class _Settings(threading.local):
    """The class attribute has the process's options, and a thread's `with` overrides it."""

    options = _interned(_from_environment())


settings = _Settings()


class config:
    """Sets options for the whole process; in a `with`, for that block and that thread alone.

    `backend`, for arrays on the host, is "cpu", "python" or "cuda-sim". `debug` reports races, the
    first NaN in a derivative, and a broken promise to `ut.asarray`. `deterministic` gives the
    same bits on every run and thread count.
    """

    def __init__(
        self,
        *,
        backend: str | None = None,
        threads: int | None = None,
        debug: bool | None = None,
        deterministic: bool | None = None,
        _lanes: int | None = None,
    ) -> None:
        given = zip(Options._fields, (threads, backend, debug, deterministic, _lanes), strict=True)
        self._changes = {k: _validated(k, v, f"`{k}`") for k, v in given if v is not None}
        self._outer: list[Options | None] = []
        self._replaced: tuple[dict[str, Any], Options | None] | None = None
        if not _is_entered_next(sys._getframe(1)):
            local = vars(settings).get("options")
            self._replaced = {k: getattr(_Settings.options, k) for k in self._changes}, local
            _Settings.options = _interned(_Settings.options._replace(**self._changes))
            _set_local(local and local._replace(**self._changes))

    def __enter__(self) -> None:
        if self._replaced:
            (values, local), self._replaced = self._replaced, None
            _Settings.options = _interned(_Settings.options._replace(**values))
            _set_local(local)
        self._outer.append(vars(settings).get("options"))
        _set_local(settings.options._replace(**self._changes))

    def __exit__(self, *error: object) -> None:
        _set_local(self._outer.pop())


def _set_local(options: Options | None) -> None:
    if options:
        settings.options = _interned(options)
    else:
        vars(settings).pop("options", None)


def _is_entered_next(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is the subject of a `with`.

    Its options must then never be set for the process: another thread could see them before
    `__enter__` took them back.
    """
    code = frame.f_code.co_code
    names = (dis.opname[code[k]] for k in range(frame.f_lasti + 2, len(code), 2))
    following = next((name for name in names if name not in ("CACHE", "COPY")), "")
    return following in ("BEFORE_WITH", "LOAD_SPECIAL")
