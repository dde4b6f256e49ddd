"""The journal, which lists launches so that they can run again, and holds none of their arrays.

A track is the history of one storage, for as long as only journalled launches write it. Any other
write starts a new track, whose first contents no replay can produce, so a checkpoint keeps them for
good. Volatile arrays may change at any time, so their contents are saved at each launch.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from undertow.runtime.launch.dispatch import Slots
from undertow.runtime.launch.program import Derivatives, Program
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span, Storage
from undertow.transforms.shadow import ShadowKey, covers
from undertow.transforms.tape.saved_arrays import OVERHEAD, SavedArray, SavedArrays
from undertow.transforms.tape.sweep import Place, Record


class Track(ShadowKey):
    """The history of one storage, of which it is a watcher.

    `first`, `last`, `last_write` and `needed` are the positions in the journal at which it was
    first used, last used, last written and last read by a derivative, or -1 for never. `zeroed` is
    None unless the storage was new. All writes so far lie between `low` and `high`.
    """

    __slots__ = (
        "adjoint_key",
        "first",
        "high",
        "journal",
        "last",
        "last_write",
        "low",
        "needed",
        "zeroed",
    )

    def __init__(self, journal: "Journal", storage: Storage, zeroed: bool | None) -> None:
        super().__init__(storage)
        self.journal: Journal | None = journal  # It is None once the track has ended.
        self.zeroed = zeroed
        self.adjoint_key: ShadowKey | None = None
        self.first = self.last = self.last_write = self.needed = -1
        self.low, self.high = self.nbytes, 0

    def before_write(self, low: int, high: int) -> None:
        if self.journal and not self.journal.depth:
            self.journal = None

    def let_go(self) -> None:
        self.journal = None


class ByteRange(NamedTuple):
    """Bytes of a track that a launch touches. If `is_blank`, their old contents are unused."""

    low: int
    high: int
    is_blank: bool


class Access(NamedTuple):
    """A launch's view of a track."""

    track: Track
    offset: int
    layout: Layout
    ranges: tuple[ByteRange, ...]
    nbytes: int  # The launch touches about this many bytes, without the gaps in `parts`.


class Logged(NamedTuple):
    """A volatile array as the launch found it. `kept` is None if only its shape is used."""

    kept: SavedArray | None
    layout: Layout
    place: Place | None


class Step(NamedTuple):
    """A journalled launch. `args` has a number, an `Access` or a `Logged` for each slot."""

    program: Program
    derivatives: Derivatives | None
    args: tuple[Any, ...]
    created: Sequence[ShadowKey]


class Journal:
    """The launches and other records of a run, in order.

    `weights[n]` estimates the bytes that a launch tape of the first `n` entries would save, and
    `widest` is the most that any one launch needs. `depth` counts the launches in progress.
    """

    def __init__(self, saved_arrays: SavedArrays) -> None:
        self.entries: list[Step | Record] = []
        self.weights = [0]
        self.widest = self.depth = 0
        self._saved_arrays = saved_arrays
        self._proxy = weakref.proxy(self)  # Its tracks must not keep it alive.
        self._storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._recent: dict[Any, Any] = {}  # Equal values are stored once.

    def track(self, storage: Storage, zeroed: bool | None = None) -> Track:
        """Returns the present track of `storage`, and starts one if need be."""
        track: Any = storage.watchers.get(self)
        if track is None or track.journal is None:
            self._storages.add(storage)
            track = storage.watchers[self] = Track(self._proxy, storage, zeroed)
        return track  # type: ignore[no-any-return]

    def describe(
        self, program: Program, slots: Slots, derivatives: Derivatives | None, places: list[Place]
    ) -> tuple[Any, ...]:
        """Returns the `args` of a step. Call it before the launch."""
        args = list(slots)
        active = dict(zip(derivatives.shadows, places, strict=True)) if derivatives else {}
        for k in program.arrays:
            span, place = slots[k], active.get(k)
            if k not in program.reads and k not in program.writes:
                args[k] = Logged(None, span.layout, place)
            elif span.is_volatile:
                args[k] = Logged(self._saved_arrays.keep(span, program, k), span.layout, place)
            else:
                args[k] = access = self._access(program, slots, k)
                if place:
                    access.track.adjoint_key = place[0]
        return tuple(args)

    def skips(self, program: Program, slots: Slots) -> bool:
        """Ends the tracks of the volatile spans that a launch writes. True if that is all."""
        plain = [slots[k] for k in program.writes if slots[k].is_volatile]
        for span in plain:
            if track := span.storage.watchers.get(self):
                track.let_go()
        return len(plain) == len(program.writes)

    def _access(self, program: Program, slots: Slots, k: int) -> Access:
        span = slots[k]
        storage, layout = span.storage, span.layout
        is_filled = k in program.fills and layout.dense
        is_new = is_filled and self not in storage.watchers and covers(layout, storage.nbytes)
        track = self.track(storage, False if is_new else None)
        if track.first < 0:
            track.first = len(self.entries)
        regions = [span]
        if program.takes_integers and not self._saved_arrays.is_nested:
            boxes = program.read_footprint.box(k, slots), program.write_footprint.box(k, slots)
            if None not in boxes:
                regions = [span.within(box) for box in boxes]
        ranges = tuple(
            [_byte_range(track, each, is_filled) for each in regions if each.layout.size]
        )
        nbytes = min(sum([each.layout.nbytes for each in regions]), _size(ranges), layout.nbytes)
        access = Access(track, span.offset, layout, self._shared(ranges), nbytes)
        return access if track.first == len(self.entries) else self._shared(access)

    def _shared(self, value: Any) -> Any:
        if len(self._recent) > 1024:
            self._recent.clear()
        return self._recent.setdefault(value, value)

    def add(self, step: Step) -> None:
        """Appends a step with its weight. Call it after the launch."""
        position, program = len(self.entries), step.program
        weight = width = 0
        needs = step.derivatives.needs if step.derivatives else ()
        for k in program.arrays:
            if type(access := step.args[k]) is not Access:
                continue
            track = access.track
            track.last = position
            is_written = k in program.writes
            if k in needs and (is_written or track.last_write >= 0):
                size = OVERHEAD + access.nbytes
                width += size
                if track.needed <= track.last_write or size < track.nbytes:
                    weight += size
                track.needed = position
            if is_written:
                track.last_write = position
                for low, high, _ in access.ranges:
                    track.low, track.high = min(track.low, low), max(track.high, high)
        self.widest = max(self.widest, width)
        self.append(step, weight)

    def append(self, entry: Step | Record, weight: int = 0) -> None:
        self.entries.append(entry)
        self.weights.append(self.weights[-1] + weight if weight else self.weights[-1])

    def close(self) -> None:
        for storage in list(self._storages):
            if track := storage.watchers.get(self):
                track.let_go()
                del storage.watchers[self]
        self._storages.clear()
        self._recent.clear()


def _byte_range(track: Track, span: Span, is_filled: bool) -> ByteRange:
    offset, layout = span.offset, span.layout
    low, high = max(0, offset + layout.low), min(track.nbytes, offset + layout.high)
    # Views that are large, or mostly gaps as columns are, share one copy of the whole track.
    if not is_filled and (2 * (high - low) > track.nbytes or high - low > 8 * layout.nbytes):
        low = low % layout.dtype.size
        high = track.nbytes - (track.nbytes - low) % layout.dtype.size
    is_untouched = track.zeroed is not None and (high <= track.low or track.high <= low)
    return ByteRange(low, high, is_filled or is_untouched)


def _size(ranges: Sequence[ByteRange]) -> int:
    return sum([high - low for low, high, _ in ranges])
