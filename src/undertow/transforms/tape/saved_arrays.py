"""Keeps the contents that recorded launches read, until their derivatives have run.

A `ut.Array` is kept by reference, and copied only when a launch is about to overwrite it. A
volatile array can change at any time, so it is copied when it is read. The copy is as small as the
launch allows: the box that it read, the elements that changed since the last copy, or all of it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from undertow.analysis.footprint import Box
from undertow.runtime import profiling
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Transform, live, replaying
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, strided
from undertow.runtime.memory.storage import Span, Storage, next_serial, watcher_tokens
from undertow.transforms.forward import Forward
from undertow.transforms.tape.versions import Cursor, Versions

_Key = tuple[int, Layout, Box | None, bool]  # (offset or address, layout, box, is_sparse)
_Version = tuple[Versions, int]

# A write that misses more than this many kept views saves them all, so that no sequence of writes
# takes quadratic time.
_MOST_MISSED = 16

OVERHEAD = 1024  # Python's objects for one saved array take about this many bytes.


class SavedArray:
    """What one `box` of a view held when a launch read it. None stands for the whole view.

    It `is_sparse` if the launch touched few of the elements in the box. Unless it has a box or is
    sparse, `span` always has its contents; otherwise ask a `Restorer` for them. For as long as it
    lives it adds `cost` to the `bytes` of its `saved_arrays`.
    """

    __slots__ = (
        "__weakref__", "box", "cost", "is_packed", "is_sparse", "layout", "program",
        "saved_arrays", "span", "tangent_version", "version", "watched",
    )  # fmt: skip

    def __init__(
        self,
        saved_arrays: "SavedArrays",
        span: Span,
        program: Program,
        box: Box | None,
        is_sparse: bool,
    ) -> None:
        self.cost = 0
        self.watched: tuple[_Watch, _Key] | None = None  # It is set while it is kept by reference.
        self.saved_arrays, self.program = saved_arrays, program
        self.span, self.layout, self.box, self.is_sparse = span, span.layout, box, is_sparse
        self.is_packed = False  # True if `span` is a copy of the box alone.
        self.version: _Version | None = None  # It is set if only the changes were saved.
        self.tangent_version: _Version | None = None

    def __del__(self) -> None:
        try:
            self.saved_arrays.bytes -= self.cost
        except AttributeError:  # Ctrl-C stopped `__init__`.
            return
        if watched := self.watched:
            watched[0].forget(watched[1])

    def charge(self, nbytes: int) -> None:
        self.saved_arrays.bytes += nbytes + OVERHEAD - self.cost
        self.cost = nbytes + OVERHEAD

    def save(self) -> Span | None:
        """Moves to a copy. Returns that copy, unless only the changed elements were saved."""
        span, box, copy = self.span, self.box, None
        is_active_outside = self.saved_arrays.is_nested and bool(span.storage.shadows or replaying)
        is_on_host = span.storage.device == "cpu"
        if self.is_sparse and is_on_host and (self.saved_arrays.forward or not is_active_outside):
            nbytes = self._save_changes()
        else:
            if box and _is_rows(box, span) and not is_active_outside:
                copy = self._save_rows(box)
            elif box and 2 * span.within(box).layout.size <= span.layout.size:
                copy = self.saved_arrays.copy(span.within(box))
                self.span, self.is_packed = copy, True
            else:
                copy = self._save_rows(None)
            nbytes = copy.layout.nbytes
        self.charge(nbytes)
        if profiling.active:
            profiling.count(self.program.name, self.program.phase, saved=nbytes)
        return copy

    def _save_changes(self) -> int:
        saved_arrays, forward = self.saved_arrays, self.saved_arrays.forward
        version, nbytes = saved_arrays.add_version(self.span)
        if forward and (tangent := forward.tangent(self.span)):
            self.tangent_version, tangent_nbytes = saved_arrays.add_version(tangent)
            nbytes = max(nbytes, tangent_nbytes)  # The budget counts each byte twice.
        self.span, self.version = version[0].latest, version
        return nbytes

    def _save_rows(self, box: Box | None) -> Span:
        """Copies adjacent rows, or all of them, so that the derivative can read them in place."""
        span, layout = self.span, self.layout
        part = span.within(box)
        if layout.overlaps_itself:  # An axis that was broadcast is copied once.
            extents = (n if s else 1 for n, s in zip(part.shape, layout.strides, strict=True))
            part = part.seen_as(strided(layout.dtype, tuple(extents), layout.strides))
        copy = self.saved_arrays.copy(part)
        if part is span:
            self.span = copy
            return copy
        pairs = zip(copy.layout.strides, layout.strides, strict=True)
        strides = tuple([packed if given else 0 for packed, given in pairs])
        # The rows that were not copied lie outside the copy, and are never read.
        shift = -box[0].start * strides[0] if box else 0
        self.span = copy.seen_as(strided(layout.dtype, layout.shape, strides), shift)
        return copy


def _is_rows(box: Box, span: Span) -> bool:
    return box[0].step == 1 and tuple(map(len, box[1:])) == span.shape[1:]


class Restorer:
    """Gives saved arrays their full shape again, in memory that one sweep reuses."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, Layout, str], Span] = {}
        self._cursors: dict[int, weakref.WeakKeyDictionary[Versions, Cursor]] = {}

    def restore(self, saved: SavedArray, position: int) -> Span:
        """Returns a span that is valid until the next call for the same `position` in a launch."""
        if saved.is_packed:
            key = position, saved.layout.packed(), saved.span.storage.device
            if key not in self._arrays:
                self._arrays[key] = copying.empty(*key[1:])
            copying.assign(self._arrays[key].within(saved.box), saved.span)
            return self._arrays[key]
        forward = saved.saved_arrays.forward
        if saved.version and forward in live:
            span = self._seek(saved.version, position)
            span.storage.shadows.pop(forward, None)
            if forward and saved.tangent_version:
                forward.seed(span, self._seek(saved.tangent_version, position))
            return span
        if saved.version and saved.version[1] < saved.version[0].number:
            return self._seek(saved.version, position)
        return saved.span

    def _seek(self, version: _Version, position: int) -> Span:
        versions, number = version
        cursors = self._cursors.setdefault(position, weakref.WeakKeyDictionary())
        if versions not in cursors:
            cursors[versions] = Cursor(versions)
        return cursors[versions].seek(versions, number)


class SavedArrays:
    """Makes `SavedArray`s. `bytes` counts their copies and the newer storages they keep alive.

    `outers` are the transforms around this launch tape. They must see the copies that `copy` makes.
    """

    def __init__(self, copy: Callable[[Span], Span], outers: Sequence[Transform]) -> None:
        self.serial = next_serial()
        self.copy, self.is_nested = copy, not all(outer.is_final for outer in outers)
        self.is_recorded = any(outer.is_recorder for outer in outers)
        # Under one forward transform, as in `hvp`, a tangent's changes can be saved like a value's.
        only = outers[0] if len(outers) == 1 else None
        self.forward = only if isinstance(only, Forward) else None
        self.bytes = 0
        self.is_watching = True
        self._versions: weakref.WeakValueDictionary[Any, Versions] | None = None
        # This has the latest copy of each volatile view.
        self._snapshots: dict[_Key, tuple[SavedArray, Span]] = {}
        watcher_tokens.add(self.serial)

    @property
    def has_versions(self) -> bool:
        return self._versions is not None

    def add_version(self, span: Span) -> tuple[_Version, int]:
        """Saves what has changed in a view. Returns its version, and the bytes that this took."""
        if self._versions is None:
            self._versions = weakref.WeakValueDictionary()
        view = span.storage.serial, span.offset, span.layout
        versions = self._versions.get(view)
        nbytes = versions.update(span) if versions else None
        if versions is None or nbytes is None:
            versions = self._versions[view] = Versions(span)
            nbytes = span.layout.nbytes
        return (versions, versions.number), nbytes

    def release(self, tokens: set[object] = watcher_tokens) -> None:  # Globals are gone at exit.
        """Stops saving what is about to be overwritten."""
        self.is_watching = False
        tokens.discard(getattr(self, "serial", None))

    __del__ = release

    def keep(
        self,
        span: Span,
        program: Program,
        position: int,
        box: Box | None = None,
        is_sparse: bool = False,
    ) -> SavedArray:
        """Keeps the present contents of `span`, which `program` is about to read."""
        if span.source is not None or (span.storage.exports and not span.is_promised):
            if not self.is_recorded:
                return self._snapshot(span, program, box, is_sparse)
            span = foreign.claimed(span)  # A recorder refuses writes that are not launches.
        storage = span.storage
        is_sparse = is_sparse and not self.is_recorded  # Finding the changes takes values.
        watch: Any = storage.watchers.get(self)
        if watch is None:
            if box is None and position in program.writes:  # It would be saved in a moment anyway.
                saved = SavedArray(self, span, program, box, is_sparse)
                saved.save()
                return saved
            watch = storage.watchers[self] = _Watch(self, storage)
        key = (span.address - storage.start, span.layout, box, is_sparse)
        entry = watch.entries.get(key)
        if entry and (known := entry[0]()):
            return known  # type: ignore[no-any-return]
        saved = SavedArray(self, span, program, box, is_sparse)
        watch.add(key, saved, part := span.within(box) if box else span)
        if storage.serial > self.serial and not storage.is_foreign:
            saved.charge(min(part.layout.nbytes, storage.end - storage.start))
        return saved

    def own(self, span: Span, program: Program) -> SavedArray:
        """Keeps a new array that nothing else can reach, and that so needs no watcher."""
        saved = SavedArray(self, span, program, None, False)
        saved.charge(span.layout.nbytes)
        if profiling.active:
            profiling.count(program.name, program.phase, saved=span.layout.nbytes)
        return saved

    def _snapshot(
        self, span: Span, program: Program, box: Box | None, is_sparse: bool
    ) -> SavedArray:
        """Copies a volatile view, or shares its last copy if nothing has changed since."""
        key = (span.address, span.layout, box, is_sparse)
        earlier, contents = self._snapshots.get(key, (None, None))
        if span.storage.shadows:  # Equal values may have different derivatives.
            earlier = contents = None
        is_whole = span.layout.dense and box is None
        if earlier and contents and is_whole and host_memory.same_bytes(contents, span):
            return earlier
        saved = SavedArray(self, span, program, box, is_sparse)
        if (copy := saved.save()) is None:
            return saved
        if earlier and contents and not is_whole and host_memory.same_bytes(contents, copy):
            return earlier
        if not span.storage.shadows:
            self._snapshots[key] = saved, copy
        return saved

    def forget_snapshots(self) -> None:
        self._snapshots.clear()


class _Watch:
    """The views of one storage that are kept by reference. They lie between `low` and `high`."""

    __slots__ = ("entries", "high", "low", "saved_arrays", "watchers")

    def __init__(self, saved_arrays: SavedArrays, storage: Storage) -> None:
        self.saved_arrays, self.watchers = saved_arrays, storage.watchers
        self.entries: dict[_Key, tuple[weakref.ref[SavedArray], int, int]] = {}
        self.low, self.high = storage.end - storage.start, 0

    def add(self, key: _Key, saved: SavedArray, part: Span) -> None:
        offset = part.address - part.storage.start
        low, high = offset + part.layout.low, offset + part.layout.high
        self.entries[key] = weakref.ref(saved), low, high
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high
        saved.watched = self, key

    def forget(self, key: _Key) -> None:
        self.entries.pop(key, None)
        if not self.entries:
            self._leave()

    def _leave(self) -> None:
        if self.watchers.get(self.saved_arrays) is self:
            del self.watchers[self.saved_arrays]

    def before_write(self, low: int, high: int) -> None:
        if not self.saved_arrays.is_watching:
            self._leave()
        elif low < self.high and self.low < high:
            entries = list(self.entries.values())
            hit = [entry for entry in entries if low < entry[2] and entry[1] < high]
            self._save(hit if len(entries) - len(hit) <= _MOST_MISSED else entries)

    def let_go(self) -> None:
        self._save(list(self.entries.values()))

    def _save(self, entries: list[tuple[weakref.ref[SavedArray], int, int]]) -> None:
        for reference, _, _ in entries:
            if (saved := reference()) and saved.watched:
                if self.saved_arrays.is_watching and not (saved.is_packed or saved.version):
                    saved.save()
                self.forget(saved.watched[1])
                saved.watched = None
