"""Keeps the contents that recorded launches read, until their derivatives have run.

A `ut.Array` is kept by reference, and copied only when a launch is about to overwrite it. A plain
array can change at any time, so it is copied when it is read.
"""

import weakref
from collections.abc import Callable
from typing import Any

from undertow.runtime import profiling
from undertow.runtime.launch.dispatch import band, broken_promise
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import Layout, strided
from undertow.runtime.memory.storage import Span, Storage, next_serial, reliant
from undertow.runtime.options import settings

_Key = tuple[int, Layout, range | None]

# A write that passes over more than this many kept views saves them all, so that no sequence of
# writes costs quadratic time.
_MOST_PASSED = 16

OVERHEAD = 1024  # about what Python's objects for one kept array take, in bytes


class SavedArray:
    """`span` holds what some `rows` of a view held, wherever that now is.

    `cost` is what it adds to its keeper's `bytes`, for as long as it lives.
    """

    __slots__ = (
        "__weakref__",
        "cost",
        "is_shared",
        "position",
        "program",
        "rows",
        "saved_arrays",
        "span",
        "watched",
    )  # fmt: skip

    def __init__(
        self,
        saved_arrays: "SavedArrays",
        span: Span,
        rows: range | None,
        program: Program,
        position: int,
    ) -> None:
        self.saved_arrays, self.span, self.rows = saved_arrays, span, rows
        self.program, self.position = program, position
        self.cost = 0
        self.is_shared = False  # by several launches
        self.watched: tuple[_Watch, _Key] | None = None  # while it is kept by reference

    def __del__(self) -> None:
        self.saved_arrays.bytes -= self.cost
        if self.watched:
            self.watched[0].forget(self.watched[1])

    def part(self) -> Span:
        return self.span if self.rows is None else band(self.span, self.rows)

    def charge(self, nbytes: int) -> None:
        self.saved_arrays.bytes += nbytes + OVERHEAD - self.cost
        self.cost = nbytes + OVERHEAD

    def save(self) -> Span:
        """Moves to a copy, and returns the memory that it took."""
        span, rows, layout = self.span, self.rows, self.span.layout
        if rows is not None and span.storage.shadows and self.saved_arrays.is_nested:
            rows = None  # the shadow of the copy must have room for every row
        part = span if rows is None else band(span, rows)
        if layout.overlaps_itself:  # an axis that was broadcast is copied once
            extents = (n if s else 1 for n, s in zip(part.shape, layout.strides, strict=True))
            part = part.seen_as(strided(layout.dtype, tuple(extents), layout.strides))
        self.span = copy = self.saved_arrays.copy(part)
        if part is not span:
            pairs = zip(copy.layout.strides, layout.strides, strict=True)
            strides = tuple([packed if given else 0 for packed, given in pairs])
            # The rows that were not copied lie outside the copy, and are never read.
            shift = -rows.start * strides[0] if rows else 0
            self.span = copy.seen_as(strided(layout.dtype, layout.shape, strides), shift)
        self.charge(copy.layout.nbytes)
        if profiling.active:
            profiling.count(self.program.name, self.program.phase, saved=copy.layout.nbytes)
        return copy


class SavedArrays:
    """Makes `SavedArray`s. `bytes` counts their copies and the newer storages they keep alive.

    `copy` makes a copy that the transforms further out follow, if it `is_nested` in any.
    """

    def __init__(self, copy: Callable[[Span], Span], is_nested: bool) -> None:
        self.copy, self.is_nested = copy, is_nested
        self.bytes = 0
        self.is_watching = True
        self._serial = next_serial()
        self._snapshots: dict[_Key, tuple[SavedArray, Span]] = {}  # the latest of each plain array
        self._witnesses: weakref.WeakKeyDictionary[SavedArray, bytes] | None = None
        reliant.add(self._serial)

    def release(self, tokens: set[object] = reliant) -> None:  # globals are gone at exit
        """From now on, nothing is saved."""
        self.is_watching = False
        tokens.discard(self._serial)

    __del__ = release

    def keep(self, span: Span, rows: range | None, program: Program, position: int) -> SavedArray:
        storage = span.storage
        if span.source is not None or (storage.exports and span.is_volatile):
            return self._snapshot(span, rows, program, position)
        watch: Any = storage.watchers.get(self)
        if watch is None:
            if rows is None and position in program.writes:  # it would be saved in a moment
                kept = SavedArray(self, span, rows, program, position)
                kept.save()
                return kept
            watch = storage.watchers[self] = _Watch(self, storage)
        key = (span.view[0] - storage.start, span.layout, rows)
        entry = watch.entries.get(key)
        if entry and (known := entry[0]()):
            if self._witnesses:
                self.verify(known)
            known.is_shared = True
            return known  # type: ignore[no-any-return]
        kept = SavedArray(self, span, rows, program, position)
        watch.add(key, kept, part := kept.part())
        if not storage.is_exclusive:
            if storage.serial > self._serial:
                kept.charge(min(part.layout.nbytes, storage.end - storage.start))
        elif settings.options.debug:
            self._witnesses = self._witnesses or weakref.WeakKeyDictionary()
            self._witnesses[kept] = host_memory.peek(part).tobytes()
        return kept

    def _snapshot(
        self, span: Span, rows: range | None, program: Program, position: int
    ) -> SavedArray:
        """Shares the last copy of the same view, if nothing has changed since."""
        key = (span.view[0], span.layout, rows)
        earlier, contents = self._snapshots.get(key, (None, None))
        if span.storage.shadows:  # equal values may have different derivatives
            earlier = contents = None
        is_whole = span.layout.dense and rows is None
        if earlier and contents and is_whole and host_memory.same_bytes(contents, span):
            return earlier
        kept = SavedArray(self, span, rows, program, position)
        copy = kept.save()
        if earlier and contents and not is_whole and host_memory.same_bytes(contents, copy):
            return earlier
        if not span.storage.shadows:
            self._snapshots[key] = kept, copy
        return kept

    def verify(self, only: SavedArray | None = None) -> None:
        """Under `debug`, checks the promise that `ut.asarray` was given."""
        witnesses: Any = self._witnesses or {}
        for kept in [only] if only else list(witnesses):
            witness = witnesses.get(kept) if kept.watched else None
            if witness is not None and witness != host_memory.peek(kept.part()).tobytes():
                did = "read it, and the derivative needs what it held"
                raise broken_promise(kept.program, kept.position, did)

    def forget_snapshots(self) -> None:
        self._snapshots.clear()


class _Watch:
    """The views of one storage that are kept by reference. They lie between `low` and `high`."""

    __slots__ = ("entries", "high", "low", "saved_arrays", "watchers")

    def __init__(self, saved_arrays: SavedArrays, storage: Storage) -> None:
        self.saved_arrays, self.watchers = saved_arrays, storage.watchers
        self.entries: dict[_Key, tuple[weakref.ref[SavedArray], int, int]] = {}
        self.low, self.high = storage.end - storage.start, 0

    def add(self, key: _Key, kept: SavedArray, part: Span) -> None:
        offset = part.view[0] - part.storage.start
        low, high = offset + part.layout.low, offset + part.layout.high
        self.entries[key] = weakref.ref(kept), low, high
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high
        kept.watched = self, key

    def forget(self, key: _Key) -> None:
        self.entries.pop(key, None)
        if not self.entries and self.watchers.get(self.saved_arrays) is self:
            del self.watchers[self.saved_arrays]

    def before_write(self, low: int, high: int) -> None:
        if low < self.high and self.low < high:
            entries = list(self.entries.values())
            hit = [entry for entry in entries if low < entry[2] and entry[1] < high]
            self._save(hit if len(entries) - len(hit) <= _MOST_PASSED else entries)

    def let_go(self) -> None:
        self._save(list(self.entries.values()))

    def _save(self, entries: list[tuple[weakref.ref[SavedArray], int, int]]) -> None:
        for reference, _, _ in entries:
            if (kept := reference()) and kept.watched:
                if self.saved_arrays.is_watching:
                    self.saved_arrays.verify(kept)
                    kept.save()
                self.forget(kept.watched[1])
                kept.watched = None
