"""Keeps the contents that recorded launches read, until their derivatives have run.

A `ut.Array` is kept by reference, and copied only when a launch is about to overwrite it. A plain
array can change at any time, so it is copied when it is read.
"""

from undertow.errors import DifferentiationError
from undertow.runtime import copying, host_memory, profiling
from undertow.runtime.geometry import Geometry, geometry
from undertow.runtime.launch import Level, band, caller
from undertow.runtime.options import settings
from undertow.runtime.program import Program
from undertow.runtime.storage import Span, Storage

_Key = tuple[int, Geometry, range | None]

# A write that passes over more than this many kept views saves them all, so that no sequence of
# writes costs quadratic time.
_MOST_PASSED = 16


class Kept:
    """`span` holds what some `rows` of a view held, wherever that now is."""

    __slots__ = ("high", "low", "position", "program", "rows", "span", "witness")

    def __init__(self, span: Span, rows: range | None, program: Program, position: int) -> None:
        self.span, self.rows, self.program, self.position = span, rows, program, position
        part = span if rows is None else band(span, rows)
        offset = part.view[0] - span.storage.start
        self.low, self.high = offset + part.geometry.low, offset + part.geometry.high
        self.witness: bytes | None = None

    def contents(self) -> bytes:
        part = self.span if self.rows is None else band(self.span, self.rows)
        return host_memory.peek(part).tobytes()

    def verify(self) -> None:
        if self.witness is not None and self.witness != self.contents():
            name = self.program.function.params[self.position].name
            raise DifferentiationError(
                f"the memory behind `{name}` was changed by another route after "
                f"`{self.program.name}` read it, and the derivative needs what it held",
                caller(),
                "pass the plain array without ut.asarray, or write it through the ut.Array",
            )

    def save(self, level: Level) -> Span:
        """Moves to a copy, and returns the memory that it took."""
        span, rows, form = self.span, self.rows, self.span.geometry
        if span.storage.marks and level.outers:
            rows = None  # the shadow of the copy must have room for every row
        part = span if rows is None else band(span, rows)
        if form.overlaps_itself:  # an axis that was broadcast is copied once
            extents = (n if s else 1 for n, s in zip(part.shape, form.strides, strict=True))
            part = part.seen_as(geometry(form.dtype, tuple(extents), form.strides))
        self.span = copy = copying.copy_outside(level, part)
        if part is not span:
            pairs = zip(copy.geometry.strides, form.strides, strict=True)
            strides = tuple([packed if given else 0 for packed, given in pairs])
            # The rows that were not copied lie outside the copy, and are never read.
            shift = -rows.start * strides[0] if rows else 0
            self.span = copy.seen_as(geometry(form.dtype, form.shape, strides), shift)
        self.witness = None
        return copy


class Keeper:
    """All that one reverse level keeps."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.watches: dict[Storage, _Watch] = {}
        self._snapshots: dict[_Key, tuple[Kept, Span]] = {}  # the latest of each plain array

    def keep(self, span: Span, rows: range | None, program: Program, position: int) -> Kept:
        storage = span.storage
        if span.source is not None or (storage.exports and span.is_volatile):
            return self._snapshot(Kept(span, rows, program, position))
        watch = self.watches.get(storage)
        if watch is None:
            watch = self.watches[storage] = storage.watchers[self] = _Watch(self, storage)
        key = (span.view[0] - storage.start, span.geometry, rows)
        kept = watch.kept.get(key)
        if kept is None:
            kept = watch.kept[key] = Kept(span, rows, program, position)
            watch.low, watch.high = min(watch.low, kept.low), max(watch.high, kept.high)
            if storage.promised and settings.options.debug:
                kept.witness = kept.contents()
        elif kept.witness is not None:
            kept.verify()
        return kept

    def _snapshot(self, kept: Kept) -> Kept:
        """Shares the last copy of the same view, if nothing has changed since."""
        span = kept.span
        key = (span.view[0], span.geometry, kept.rows)
        earlier, saved = self._snapshots.get(key, (None, None))
        if span.storage.marks:  # equal values may have different derivatives
            earlier = saved = None
        is_whole = span.geometry.dense and kept.rows is None
        if earlier and saved and is_whole and host_memory.same_bytes(saved, span):
            return earlier
        copy = kept.save(self.level)
        if earlier and saved and not is_whole and host_memory.same_bytes(saved, copy):
            return earlier
        _count(kept, copy)
        if not copy.storage.marks:
            self._snapshots[key] = kept, copy
        return kept

    def verify(self) -> None:
        for watch in list(self.watches.values()):
            for kept in list(watch.kept.values()):
                kept.verify()

    def release(self) -> None:
        """Stops watching for writes."""
        while self.watches:
            self.watches.popitem()[0].watchers.pop(self, None)
        self._snapshots.clear()


class _Watch:
    """The views of one storage that are kept by reference. They lie between `low` and `high`."""

    __slots__ = ("high", "keeper", "kept", "low", "storage")

    def __init__(self, keeper: Keeper, storage: Storage) -> None:
        self.keeper, self.storage = keeper, storage
        self.kept: dict[_Key, Kept] = {}
        self.low, self.high = storage.end - storage.start, 0

    def before_write(self, low: int, high: int) -> None:
        if low < self.high and self.low < high:
            hit = [key for key, kept in self.kept.items() if low < kept.high and kept.low < high]
            self._save(hit if len(self.kept) - len(hit) <= _MOST_PASSED else list(self.kept))

    def let_go(self) -> None:
        self._save(list(self.kept))

    def _save(self, keys: list[_Key]) -> None:
        for key in keys:
            kept = self.kept[key]
            kept.verify()
            _count(kept, kept.save(self.keeper.level))
            del self.kept[key]
        if not self.kept:
            self.keeper.watches.pop(self.storage, None)
            self.storage.watchers.pop(self.keeper, None)


def _count(kept: Kept, copy: Span) -> None:
    if profiling.active:
        profiling.count(kept.program.name, kept.program.phase, saved=copy.geometry.nbytes)
