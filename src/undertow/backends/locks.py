"""Locks that a forked child can still take.

A child inherits every lock but only the forking thread, so a lock that another thread held would
stay held for ever. A fork therefore waits for the locks that protect long changes, and the child
gets new locks in place of the rest.
"""

import enum
import threading
import weakref
from typing import Any

from undertow.system import register_at_fork


class Order(enum.IntEnum):
    """The order in which any thread, the forking one included, must take these locks."""

    COMPILER = enum.auto()
    LLVM = enum.auto()


_awaited: dict[Order, Any] = {}
_held: list[Any] = []
_forking = threading.RLock()


def hold_across_fork(order: Order, lock: Any) -> None:
    """Makes every fork wait for this reentrant lock, so that no child sees half a change."""
    _awaited[order] = lock


# Passes change shared IR in place, so only the thread that holds this may compile.
compiler_lock = threading.RLock()
hold_across_fork(Order.COMPILER, compiler_lock)


class ResetOnFork:
    """Has a reentrant `lock` that a child finds free. Its data must be valid at every moment."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _resettable.add(self)

    def reset_in_child(self) -> None:
        self.lock = threading.RLock()


_resettable: weakref.WeakSet[ResetOnFork] = weakref.WeakSet()


def _acquire_all() -> None:
    _forking.acquire()
    for order in Order:  # A later lock may be registered while the fork waits for an earlier one.
        if lock := _awaited.get(order):
            lock.__enter__()
            _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().__exit__(None, None, None)
    _forking.release()


def _reset_in_child() -> None:
    _release_all()
    for holder in _resettable:
        holder.reset_in_child()


register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_reset_in_child)
