"""The progress bar of the backward sweep."""

import functools
import threading
from typing import Any

from undertow.backends.locks import compiler_lock
from undertow.system import register_at_fork


@functools.cache
def _bar_class() -> Any:
    with compiler_lock:
        from tqdm import tqdm  # It takes as long to import as NumPy.

    # tqdm's own lock is shared with forked children, which may find it held for ever.
    bar: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar.set_lock(threading.RLock())
    register_at_fork(after_in_child=lambda: bar.set_lock(threading.RLock()))
    return bar


def progress_bar(launches: int) -> Any:
    return _bar_class()(total=launches, desc="backward", unit="launch")
