"""Makes, fills and copies spans.

These operations are launches only if a transform must see them, or if a kernel is faster.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from undertow.backends.locks import compiler_lock
from undertow.frontend.definitions.builtin import scalar_type
from undertow.frontend.definitions.func import Func
from undertow.ir.types import U8
from undertow.runtime.array.kernels import elementwise
from undertow.runtime.devices import device_among, opened
from undertow.runtime.launch.device_launch import TRANSFER
from undertow.runtime.launch.dispatch import Send, Transform, announce, execute, launch, replaying
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.pool import pool
from undertow.runtime.memory.storage import (
    MOST_UNPOOLED,
    Borrowed,
    Span,
    Storage,
    allocate,
    watcher_tokens,
)
from undertow.runtime.options import settings

# These sizes are in bytes. They choose how a copy is made, and never what it holds.
_WORTH_THREADS = 128 << 10
_BEYOND_CACHES = 8 << 20  # With more in use, a saved array would be evicted before it is read.
_WORTH_A_KERNEL = 512 << 10
_WORTH_BORROWING = 64 << 10


def _wants_threads(layout: Layout) -> bool:
    return layout.nbytes >= _WORTH_THREADS and settings.options.is_native


def _same(x: Any) -> Any:
    return x


_same.__name__ = TRANSFER
_across_devices = Func(_same)


@functools.cache
def _copy_on_threads() -> Callable[..., None]:
    with compiler_lock:
        from undertow.backends.native.copy import copy  # The Python backend never loads LLVM.

    return copy


def _duplicate(span: Span, is_for_later: bool = False) -> Span:
    """Returns a dense copy that no transform sees. One that `is_for_later` may skip the caches."""
    layout, device = span.layout, span.known().storage.device
    out = allocate(layout.packed(), device)
    if device == "cpu" and _wants_threads(layout):
        if layout.dense:
            is_streamed = is_for_later and pool.total - pool.idle > _BEYOND_CACHES
            threads = settings.options.threads
            _copy_on_threads()(out.address, span.address, layout.nbytes, threads, is_streamed)
            return out
    elif device == "cpu" or layout.dense:
        host_memory.copy(out, span)
        return out
    return elementwise(scalar_type(layout.dtype), [span], out, execute)


def threads_for_copy(nbytes: int) -> int:
    return settings.options.threads if nbytes >= _WORTH_THREADS else 1


def empty(layout: Layout, device: str = "cpu") -> Span:
    """Returns uninitialised memory, which launches may write in part."""
    return announce(allocate(layout, device), zeroed=False)


def zeros(layout: Layout, device: str = "cpu") -> Span:
    span = allocate(layout, device)
    if device == "cpu" and layout.nbytes <= MOST_UNPOOLED:
        pass  # It holds zeros already.
    elif device == "cpu" and _wants_threads(layout):
        _copy_on_threads()(span.address, 0, layout.nbytes, settings.options.threads)
    else:
        host_memory.clear(span)
    return announce(span, zeroed=True)


def copy(span: Span, send: Send = launch) -> Span:
    """Returns a dense copy. If a transform must see it, it is a launch that goes to `send`."""
    if not (span.storage.shadows or span.storage.is_traced or replaying):
        return _duplicate(span)
    out = allocate(span.layout.packed(), span.storage.device)
    return elementwise(scalar_type(out.layout.dtype), [span], out, send)


def copy_outside(transform: Transform, span: Span) -> Span:
    """Returns a dense copy that is active only in the transforms around `transform`."""
    if transform.outers and (
        replaying or not span.storage.shadows.keys().isdisjoint(transform.outers)
    ):
        return copy(span, transform.send)
    return _duplicate(span, is_for_later=True)


def assign(target: Span, value: Any) -> None:
    """Does `target[...] = value` for a span or a number, with NumPy's broadcasting and casting."""
    require_writeable(target)
    layout = target.layout
    if type(value) is Span:
        if value.is_same_view(target):
            return
        if value.overlaps(target):
            value = copy(value)
        is_direct = value.layout.dtype is layout.dtype and not value.storage.shadows
    elif isinstance(value, complex | np.complexfloating) and layout.dtype.kind in "iuf":
        raise TypeError(f"cannot store the complex number {value} in an array of {layout.dtype}")
    else:
        value, is_direct = layout.dtype.numpy.type(value), True
    if opened and device_among([target, value]) != "cpu":
        _assign_on_gpu(target, value, is_direct and not (target.storage.shadows or replaying))
        return
    is_large = layout.nbytes >= _WORTH_A_KERNEL and settings.options.is_native
    if not is_direct or target.storage.shadows or replaying or is_large:
        elementwise(scalar_type(layout.dtype), [value], target)
        return
    target.before_write()
    if type(value) is Span and value.shape == layout.shape:
        host_memory.copy(target, value)
    elif type(value) is Span:
        host_memory.peek(target)[...] = host_memory.peek(value)
    elif layout.shape:
        host_memory.peek(target).fill(value)
    else:
        host_memory.write_number(target, value)


def _assign_on_gpu(target: Span, value: Any, is_direct: bool) -> None:
    layout, is_span = target.layout, type(value) is Span
    if (
        is_direct
        and is_span
        and value.shape == layout.shape
        and layout.dense
        and value.layout.dense
    ):
        target.before_write()
        host_memory.copy(target, value)
    elif is_span and value.storage.device != target.storage.device:
        elementwise(_across_devices, [value], target)
    else:
        elementwise(scalar_type(layout.dtype), [value], target)


def moved(span: Span, device: str) -> Span:
    """Returns `span` if it is on `device`, and otherwise a differentiable copy there."""
    if span.storage.device == device:
        return span
    out = allocate(span.layout.packed(), device)
    assign(out, span)
    return out


def require_writeable(span: Span) -> None:
    if not span.writeable:
        raise ValueError("the array being assigned to is read-only")
    if span.layout.overlaps_itself:
        raise ValueError("the array being assigned to overlaps itself, as a broadcast view does")


def snapshot(span: Span) -> Span:
    """Returns a dense copy that is not active, and that stays right for as long as it lives."""
    return _eager_copy(span) if span.storage.is_shared else lazy_copy(span)


def lazy_copy(span: Span) -> Span:
    """As `snapshot`, but promised memory may be borrowed too.

    The caller must call `settle` or `settle_if_visible` before the promise can end.
    """
    layout, lender = span.layout, span.storage
    if (
        span.is_volatile
        or lender.is_traced
        or not layout.dense
        or layout.nbytes <= _WORTH_BORROWING
    ):
        return _eager_copy(span)
    address = span.known().address
    if isinstance(lender, Borrowed):
        lender = lender.lender or lender
    storage = Borrowed(address, address + layout.nbytes, lender)
    _Loan(storage, lender)
    return Span(storage, address, layout)


def _eager_copy(span: Span) -> Span:
    return copy(span) if span.storage.is_traced else _duplicate(span)


class _Loan:
    """Watches a `Borrowed` storage and its lender, and makes the copy before either changes."""

    def __init__(self, borrower: Borrowed, lender: Storage) -> None:
        watchers, tokens, key = lender.watchers, watcher_tokens, object()

        def end(_: object = None) -> None:
            watchers.pop(key, None)
            tokens.discard(key)

        tokens.add(key)
        self._end = end
        self._borrower = weakref.ref(borrower, self._end)
        self._low, self._high = borrower.start - lender.start, borrower.end - lender.start
        watchers[key] = self
        borrower.watchers[Borrowed] = _OnAnyWrite(self)

    def before_write(self, low: int, high: int) -> None:
        if low < self._high and self._low < high:
            self.let_go()

    def let_go(self) -> None:
        borrower = self._borrower()
        if borrower and borrower.lender:
            layout = dense(U8, (borrower.end - borrower.start,))
            borrower.move_to(_duplicate(Span(borrower.lender, borrower.start, layout)).storage)
        if borrower:
            borrower.watchers.pop(Borrowed, None)
        self._end()


class _OnAnyWrite:
    """The watcher on the borrower's side of a loan."""

    def __init__(self, loan: _Loan) -> None:
        self.let_go = loan.let_go

    def before_write(self, low: int, high: int) -> None:
        self.let_go()


def settle(span: Span) -> None:
    """Makes the copy now, if `span` is a lazy copy."""
    if watcher := span.storage.watchers.get(Borrowed):
        watcher.let_go()


def settle_if_visible(span: Span) -> None:
    """Makes the copy now if `span` borrows promised memory, and a `ut.Array` still shows it."""
    storage = span.storage
    if type(storage) is Borrowed and storage.is_foreign and storage.arrays:
        settle(span)
