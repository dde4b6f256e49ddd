"""Storages, which give memory an identity, and spans, which are views of them.

A transform attaches its shadows to storages, so every route to the same bytes must lead to the same
storage. Storages that NumPy or another library can also reach are therefore registered by address.

Note [Who may write]
Only undertow can write a private storage, and it tells the storage's watchers first, so private
memory can be kept by reference and copied lazily. Another library may write a shared storage at any
time. A span of one is "volatile", and whoever needs its contents later must copy them now, unless
the span came from `ut.asarray`, whose user promises to leave the memory alone.
"""

import bisect
import ctypes
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, Self

from undertow.analysis.footprint import Box
from undertow.backends.interface import View
from undertow.backends.locks import ResetOnFork
from undertow.errors import DifferentiationError
from undertow.runtime.devices import DeviceLease
from undertow.runtime.memory.layout import Layout, share_bytes, strided
from undertow.runtime.memory.pool import ALIGNMENT, Lease

_START, _STEP = operator.attrgetter("start"), operator.attrgetter("step")

# Up to this many bytes, Python's allocator is quicker than the pool. A block has room to align.
MOST_UNPOOLED = 1024
_SMALL_BLOCKS = [
    ctypes.c_char * (n + 2 * ALIGNMENT) for n in range(0, MOST_UNPOOLED + 1, ALIGNMENT)
]

next_serial = itertools.count().__next__  # Serial numbers tell which storage was made first.

# There is a token here for each launch tape or lazy copy that may be watching a storage. While
# there is none, a kernel can write a NumPy array without looking up its storage.
watcher_tokens: set[object] = set()


class ValueNeeded(Exception):
    """Host code asked for the contents of an array that is only being traced.

    A message that it is given explains the whole fault, and `ut.jit` and `ut.vmap` pass that on.
    """

    def __str__(self) -> str:
        return super().__str__() or (
            "this array has no value, because ut.jit or wrap only recorded the launch that writes "
            "it; return it from the function, or store it with `a[...] = value`"
        )


class Watcher(Protocol):
    """Something that relies on the present contents of a storage."""

    def before_write(self, low: int, high: int) -> None:
        """Called before these bytes change. They are counted from the storage's start."""

    def let_go(self) -> None:
        """Called when the contents may begin to change without notice."""


class Storage:
    """The bytes from `start` to `end`, which `owner` keeps alive."""

    __slots__ = (
        "__weakref__",
        "device",
        "end",
        "exports",
        "is_foreign",
        "is_traced",
        "owner",
        "serial",
        "shadows",
        "spans",
        "start",
        "watchers",
    )

    def __init__(self, start: int, end: int, owner: Any, device: str = "cpu") -> None:
        self.start, self.end, self.owner, self.device = start, end, owner, device
        self.serial = next_serial()
        self.shadows: dict[Any, Any] = {}  # Each transform that it is active in has an entry.
        self.watchers: dict[Any, Watcher] = {}
        self.exports = 0  # This many views that were given to other libraries are still alive.
        self.is_foreign = False  # True if the memory belongs to another library.
        self.is_traced = False  # True if the launch that writes it was traced and never run.
        # A storage that may have to move or merge lists its spans, so that it can update them.
        self.spans: set[weakref.ref[Span]] | None = None

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    @property
    def is_shared(self) -> bool:
        """Whether another library can reach the memory. See Note [Who may write]."""
        return self.is_foreign or self.exports > 0

    def let_go(self) -> None:
        """Tells the watchers that the contents may now change without notice."""
        for watcher in list(self.watchers.values()):
            watcher.let_go()

    def live_spans(self) -> list["Span"]:
        return [span for reference in list(self.spans or ()) if (span := reference())]


class Untouched:
    """A watcher that stays on a new storage, under `key`, until the first write.

    Until then the storage holds zeros if it was `zeroed`, and otherwise nothing of use.
    """

    def __init__(self, storage: Storage, key: object, zeroed: bool = False) -> None:
        self.zeroed, self._watchers, self._key = zeroed, storage.watchers, key
        storage.watchers[key] = self

    def before_write(self, low: int, high: int) -> None:
        self.let_go()

    def let_go(self) -> None:
        self._watchers.pop(self._key, None)


class Span:
    """A view of a storage.

    `source` is the other library's array that the span stands for, if there is one. The span
    `is_promised` if it is, or is a view of, what `ut.asarray` returned.
    """

    __slots__ = (
        "__weakref__", "address", "is_promised", "layout", "source", "storage", "writeable",
    )  # fmt: skip

    def __init__(
        self,
        storage: Storage,
        address: int,
        layout: Layout,
        writeable: bool = True,
        source: Any = None,
        is_promised: bool = False,
    ) -> None:
        self.storage = storage
        self.address = address
        self.layout = layout
        self.writeable = writeable
        self.source = source
        self.is_promised = is_promised
        if storage.spans is not None:
            storage.spans.add(weakref.ref(self, storage.spans.discard))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def view(self) -> View:
        """The array as a backend takes it."""
        return tuple.__new__(View, (self.address, self.layout.shape, self.layout.strides))

    @property
    def offset(self) -> int:
        return self.address - self.storage.start

    @property
    def is_active(self) -> bool:
        """Whether a running transform is differentiating its contents."""
        return bool(self.storage.shadows) and self.layout.dtype.is_inexact

    @property
    def is_volatile(self) -> bool:
        """Whether its contents may change without notice. See Note [Who may write]."""
        return self.source is not None or (self.storage.exports > 0 and not self.is_promised)

    def known(self) -> Self:
        """Returns the span if its contents are in memory. Call it before touching its bytes."""
        if self.storage.is_traced:
            raise ValueNeeded
        return self

    def seen_as(self, layout: Layout, shift: int = 0) -> "Span":
        """Returns another view of the same memory, which starts `shift` elements later."""
        address = self.address + shift * layout.dtype.size
        return Span(self.storage, address, layout, self.writeable, self.source, self.is_promised)

    def at(self, offset: int, layout: Layout) -> "Span":
        """As `seen_as`, but `offset` counts bytes, and the result may be the span itself."""
        if layout is self.layout and not offset:
            return self
        address = self.address + offset
        return Span(self.storage, address, layout, self.writeable, self.source, self.is_promised)

    def as_real(self) -> "Span":
        """Returns a complex view as floats, with the two parts along a new last axis."""
        layout = self.layout
        strides = (*(2 * stride for stride in layout.strides), 1)
        return self.seen_as(strided(layout.dtype.part, (*layout.shape, 2), strides))

    def part(self, k: int) -> "Span":
        """Returns the real (0) or the imaginary (1) parts of a complex view."""
        layout = self.layout
        strides = tuple(2 * stride for stride in layout.strides)
        floats = strided(layout.dtype.part, layout.shape, strides, layout.role)
        return self.seen_as(floats, k if layout.size else 0)

    def within(self, box: Box | None) -> "Span":
        """Returns the view of these indices along each axis. None stands for all of them."""
        if box is None:
            return self
        layout = self.layout
        strides = tuple(map(operator.mul, layout.strides, map(_STEP, box)))
        shift = sum(map(operator.mul, layout.strides, map(_START, box)))
        return self.seen_as(strided(layout.dtype, tuple(map(len, box)), strides), shift)

    def overlaps(self, other: "Span") -> bool:
        distance = other.address - self.address
        return self.storage is other.storage and share_bytes(self.layout, other.layout, distance)

    def is_same_view(self, other: "Span") -> bool:
        same_place = self.storage is other.storage and self.address == other.address
        return same_place and self.layout.is_same_view(other.layout)

    def before_write(self) -> None:
        """Tells the storage's watchers that this view is about to be written."""
        offset, layout = self.offset, self.layout
        for watcher in list(self.storage.watchers.values()):
            watcher.before_write(offset + layout.low, offset + layout.high)


def split_complex(slots: Sequence[Any]) -> list[Any]:
    """Returns the slots of a launch as `passes/split_complex.py` has arranged its parameters."""

    def real(x: Any) -> Any:
        if type(x) is Span:
            return x.as_real() if x.layout.dtype.is_complex else x
        return x.real if type(x) is complex else x

    return [*map(real, slots), *(x.imag for x in slots if type(x) is complex)]


class Borrowed(Storage):
    """A copy of part of `lender` that shares its memory until either is written."""

    __slots__ = ("arrays", "lender")

    def __init__(self, start: int, end: int, lender: Storage) -> None:
        super().__init__(start, end, lender, lender.device)
        self.lender: Storage | None = lender
        self.is_foreign = lender.is_shared
        self.spans = set()
        # These are the live `ut.Array`s over it, by their `id`.
        self.arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def move_to(self, copy: Storage) -> None:
        """Ends the loan, and takes over the memory of `copy`, which holds the same contents."""
        shift = copy.start - self.start
        spans = self.live_spans()
        addresses = [span.address + shift for span in spans]

        def commit() -> None:
            self.start, self.end, self.owner = copy.start, copy.end, copy.owner
            for span, address in zip(spans, addresses, strict=True):
                span.address = address
            self.lender, self.is_foreign, self.spans = None, False, None

        try:
            commit()
        except BaseException:  # Ctrl-C must not leave some of the spans behind.
            commit()
            raise


def allocate(layout: Layout, device: str = "cpu") -> Span:
    """Returns memory for a dense view. Up to `MOST_UNPOOLED` bytes on the host, it holds zeros."""
    nbytes = layout.nbytes
    if nbytes <= MOST_UNPOOLED and device == "cpu":
        owner: Any = _SMALL_BLOCKS[nbytes // ALIGNMENT]()
        address = (ctypes.addressof(owner) + ALIGNMENT - 1) & -ALIGNMENT
    else:
        owner = Lease(nbytes) if device == "cpu" else DeviceLease(nbytes, device)
        address = owner.address
    return Span(Storage(address, address + nbytes, owner, device), address, layout)


# This stands for all memory that is in no registered storage. It has no shadows and no watchers.
UNCLAIMED = Storage(0, 1 << 64, None)


@functools.lru_cache(4096)
def shape_only(layout: Layout) -> Span:
    """Returns a stand-in for an array whose contents a kernel does not read."""
    return Span(UNCLAIMED, 0, layout.packed())


class _Registry(ResetOnFork):
    """Disjoint storages in order of address. An entry may outlive its storage."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[tuple[int, int, weakref.ref[Storage]]] = []  # (start, end, storage)
        self._purge_at = 64

    def find(self, low: int, high: int) -> Storage | None:
        """Returns the storage that holds these bytes, or None if a storage holds only some."""
        with self.lock:
            entries = self._entries
            k = bisect.bisect_left(entries, (high,))
            while k and entries[k - 1][1] > low:
                k -= 1
                if storage := entries[k][2]():
                    return storage if storage.start <= low and high <= storage.end else None
        return UNCLAIMED

    def claim(self, low: int, high: int, owner: Any, is_whole: bool = False) -> Storage:
        """Returns the storage that holds these bytes of another library's, and makes it if need be.

        Unless they are known to be a whole allocation, a later claim may show that they are part
        of a larger one.
        """
        with self.lock:
            found = self.find(low, high)
            if found and found is not UNCLAIMED:
                return found
            overlapping = self._entries[self._overlapping(low, high)]
            parts = [part for _, _, reference in overlapping if (part := reference())]
            if parts:
                low, high = min(low, parts[0].start), max(high, parts[-1].end)
            storage = Storage(low, high, (owner, parts) if parts else owner)
            storage.is_foreign = True
            storage.spans = None if is_whole else set()
            _forward(parts, storage)
            self.add(storage)
            return storage

    def add(self, storage: Storage) -> None:
        if storage.start == storage.end:
            return
        with self.lock:
            entry = storage.start, storage.end, weakref.ref(storage)
            self._entries[self._overlapping(storage.start, storage.end)] = [entry]
            if len(self._entries) > self._purge_at:
                self._entries = [entry for entry in self._entries if entry[2]()]
                self._purge_at = 2 * len(self._entries) + 64

    def _overlapping(self, low: int, high: int) -> slice:
        first = stop = bisect.bisect_left(self._entries, (high,))
        while first and self._entries[first - 1][1] > low:
            first -= 1
        return slice(first, stop)


def _forward(parts: list[Storage], whole: Storage) -> None:
    """Points the spans of `parts` at `whole`.

    Parts of one allocation get separate storages only if they hide their origin, as DLPack does.
    """
    if any(part.shadows for part in parts):
        raise DifferentiationError(
            "this array overlaps part of another that is being differentiated",
            hint="call ut.asarray on the whole array first, and take the parts from that",
        )
    for part in parts:
        part.let_go()
        whole.watchers |= part.watchers
        for span in part.live_spans():
            span.storage = whole
            if whole.spans is not None:
                whole.spans.add(weakref.ref(span, whole.spans.discard))


registry = _Registry()
