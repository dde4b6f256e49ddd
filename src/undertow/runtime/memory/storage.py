"""Storages, which give memory an identity, and spans, which are views of them.

Transforms follow storages. So that every route to the same bytes leads to the same storage, those
that NumPy or another library can also reach are registered by address.
"""

import bisect
import functools
import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

from undertow.backends.interface import View
from undertow.errors import DifferentiationError
from undertow.runtime.devices import DeviceLease
from undertow.runtime.memory.layout import Layout, share_bytes
from undertow.runtime.memory.pool import Lease

next_serial = itertools.count().__next__  # tells which of two storages was made first

# A token for each tape or loan that may be watching memory that a plain array also reaches.
reliant: set[object] = set()


class ValueNeeded(Exception):
    """Host code asked for the contents of an array that is only being traced."""


class Watcher(Protocol):
    """Something that relies on the present contents of a storage."""

    def before_write(self, low: int, high: int) -> None:
        """These bytes, counted from the storage's start, are about to change."""

    def let_go(self) -> None:
        """From now on the contents may change without notice."""


class Storage:
    """The bytes from `start` to `end`, which `owner` keeps alive."""

    __slots__ = (
        "__weakref__",
        "device",
        "end",
        "exports",
        "is_exclusive",
        "is_traced",
        "owner",
        "pending_launch",
        "serial",
        "shadows",
        "start",
        "watchers",
    )

    def __init__(self, start: int, end: int, owner: Any, device: str = "cpu") -> None:
        self.start, self.end, self.owner, self.device = start, end, owner, device
        self.serial = next_serial()
        self.shadows: dict[Any, Any] = {}  # what each transform that follows it keeps about it
        self.watchers: dict[Any, Watcher] = {}
        self.exports = 0  # how many views of it NumPy has been given and still has
        self.is_exclusive = False  # its user will not change it by another route
        self.is_traced = False  # the launch that writes it was traced, and never run
        self.pending_launch: Callable[[], None] | None = None  # runs that launch, if it was put off

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    def let_go(self) -> None:
        for watcher in list(self.watchers.values()):
            watcher.let_go()


class Untouched:
    """Stays among the watchers of a new storage, under `key`, until its first write.

    For that long the storage holds zeros, if it was `zeroed`, or else nothing.
    """

    def __init__(self, storage: Storage, key: object, zeroed: bool = False) -> None:
        self.zeroed, self._watchers, self._key = zeroed, storage.watchers, key
        storage.watchers[key] = self

    def before_write(self, low: int, high: int) -> None:
        self.let_go()

    def let_go(self) -> None:
        self._watchers.pop(self._key, None)


class Span:
    """A view of a storage. `source` is the plain array that it stands for, if it does."""

    __slots__ = ("__weakref__", "layout", "source", "storage", "view", "writeable")

    def __init__(
        self,
        storage: Storage,
        address: int,
        layout: Layout,
        writeable: bool = True,
        source: Any = None,
    ) -> None:
        self.storage = storage
        self.view: View = tuple.__new__(View, (address, layout.shape, layout.strides))
        self.layout = layout
        self.writeable = writeable
        self.source = source
        if type(storage) is Borrowed and storage.lender:
            storage.spans.append(weakref.ref(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def offset(self) -> int:
        return self.view[0] - self.storage.start

    @property
    def is_active(self) -> bool:
        return bool(self.storage.shadows) and self.layout.dtype.is_float

    @property
    def is_volatile(self) -> bool:
        """Whether its contents may change without a launch."""
        storage = self.storage
        return self.source is not None or (storage.exports > 0 and not storage.is_exclusive)

    def known(self) -> Self:
        """Itself, for code that touches its bytes."""
        if self.storage.is_traced:
            raise ValueNeeded
        if pending_launch := self.storage.pending_launch:
            pending_launch()
        return self

    def seen_as(self, layout: Layout, shift: int = 0) -> "Span":
        """Another view, which starts `shift` elements on."""
        address = self.view[0] + shift * layout.dtype.size
        return Span(self.storage, address, layout, self.writeable, self.source)

    def overlaps(self, other: "Span") -> bool:
        distance = other.view[0] - self.view[0]
        return self.storage is other.storage and share_bytes(self.layout, other.layout, distance)

    def is_same_view(self, other: "Span") -> bool:
        same_place = self.storage is other.storage and self.view[0] == other.view[0]
        return same_place and self.layout.is_same_view(other.layout)

    def before_write(self) -> None:
        offset, layout = self.offset, self.layout
        for watcher in list(self.storage.watchers.values()):
            watcher.before_write(offset + layout.low, offset + layout.high)


class Borrowed(Storage):
    """A copy of part of `lender` that shares its memory until either is written."""

    __slots__ = ("lender", "spans")

    def __init__(self, start: int, end: int, lender: Storage) -> None:
        super().__init__(start, end, lender, lender.device)
        self.lender: Storage | None = lender
        self.spans: list[weakref.ref[Span]] = []

    def move_to(self, lease: Lease) -> None:
        """Ends the loan. `lease` already holds the contents."""
        shift = lease.address - self.start
        self.start, self.end, self.owner = lease.address, self.end + shift, lease
        self.lender, self.is_exclusive = None, False
        for reference in self.spans:
            if span := reference():
                span.view = span.view._replace(address=span.view.address + shift)
        self.spans.clear()


def allocate(layout: Layout, device: str = "cpu") -> Span:
    """Uninitialised memory for a dense view."""
    lease = Lease(layout.nbytes) if device == "cpu" else DeviceLease(layout.nbytes, device)
    address = lease.address
    return Span(Storage(address, address + layout.nbytes, lease, device), address, layout)


# All memory that is in no registered storage. Nothing follows or watches it.
UNCLAIMED = Storage(0, 1 << 64, None)


@functools.lru_cache(4096)
def shape_only(layout: Layout) -> Span:
    """Stands in for an array whose contents a kernel does not read."""
    return Span(UNCLAIMED, 0, layout.packed())


class _Registry:
    """Disjoint storages in order of address. An entry may outlive its storage."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.entries: list[tuple[int, weakref.ref[Storage]]] = []  # (end, storage)
        self.purge_at = 64
        self.reset_lock()

    def reset_lock(self) -> None:
        self.lock = threading.RLock()

    def find(self, low: int, high: int) -> Storage | None:
        """The storage that holds these bytes; None if only some of them are in a storage."""
        with self.lock:
            k = bisect.bisect_left(self.starts, high)
            while k and self.entries[k - 1][0] > low:
                k -= 1
                if storage := self.entries[k][1]():
                    return storage if storage.start <= low and high <= storage.end else None
        return UNCLAIMED

    def claim(self, low: int, high: int, owner: Any) -> Storage:
        """The storage that holds these bytes, made if need be."""
        with self.lock:
            found = self.find(low, high)
            if found and found is not UNCLAIMED:
                return found
            parts = [s for _, reference in self.entries[self._run(low, high)] if (s := reference())]
            storage = _merged(low, high, owner, parts) if parts else Storage(low, high, owner)
            self.add(storage)
            return storage

    def add(self, storage: Storage) -> None:
        if storage.start == storage.end:
            return
        with self.lock:
            run = self._run(storage.start, storage.end)
            self.starts[run] = [storage.start]
            self.entries[run] = [(storage.end, weakref.ref(storage))]
            if len(self.starts) > self.purge_at:
                live = [k for k, (_, reference) in enumerate(self.entries) if reference()]
                self.starts = [self.starts[k] for k in live]
                self.entries = [self.entries[k] for k in live]
                self.purge_at = 2 * len(live) + 64

    def _run(self, low: int, high: int) -> slice:
        first = stop = bisect.bisect_left(self.starts, high)
        while first and self.entries[first - 1][0] > low:
            first -= 1
        return slice(first, stop)


def _merged(low: int, high: int, owner: Any, parts: list[Storage]) -> Storage:
    """One storage in place of several that turn out to be parts of one allocation.

    That takes parts which hid their origin, as DLPack does. It is rare enough to search for their
    spans rather than keep lists of them.
    """
    if any(part.shadows for part in parts):
        raise DifferentiationError(
            "this array overlaps part of another that a transform is following",
            hint="call ut.asarray on the whole array first, and take the parts from that",
        )
    whole = Storage(min(low, parts[0].start), max(high, parts[-1].end), (owner, parts))
    for part in parts:
        part.let_go()
        whole.watchers |= part.watchers
        whole.is_exclusive |= part.is_exclusive
    gc.unfreeze()  # the search passes over frozen objects
    for referrer in gc.get_referrers(*parts):
        if isinstance(referrer, Span):
            referrer.storage = whole
    return whole


registry = _Registry()
os.register_at_fork(after_in_child=registry.reset_lock)
