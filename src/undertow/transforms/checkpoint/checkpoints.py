"""Checkpoints, which hold what a stretch of the journal needs from before its start.

A checkpoint is filled lazily. The first time that its stretch touches some bytes, they are kept, by
reference until they are overwritten. So it holds only what is live, and constants cost nothing.
"""

import bisect
from collections.abc import Sequence
from typing import Any

from undertow.backends.locks import ResetOnFork
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Slots, in_force, launch
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, shape_only
from undertow.transforms.checkpoint import schedules
from undertow.transforms.checkpoint.journal import Access, ByteRange, Journal, Logged, Step, Track
from undertow.transforms.shadow import ShadowKey
from undertow.transforms.tape.launches import Launched, keep_slots
from undertow.transforms.tape.saved_arrays import SavedArray, SavedArrays
from undertow.transforms.tape.sweep import Record, Sweep

_Key = tuple[Track, int, int]
_MOST_SLOTS = 256  # Past this number slots grow in size, so that planning stays cheap.
_LEAST_SLOTS = 4  # A sweep that cannot meet the default budget anyway takes this many.


class Checkpoint:
    """The state that a replay from position `start` of the journal needs.

    `loads` maps byte ranges of tracks to their contents, or to None where those do not matter.
    """

    def __init__(self, start: int) -> None:
        self.start = start
        self.loads: dict[_Key, SavedArray | None] = {}

    def lacks(self, key: _Key) -> bool:
        """Whether these bytes have yet to be kept."""
        track = key[0]
        if track.zeroed is not None and track.first >= self.start:
            return False
        return key not in self.loads and (track, 0, track.nbytes) not in self.loads

    def note(
        self, saved_arrays: SavedArrays, step: Step, slots: Slots, constants: Any = None
    ) -> None:
        """Keeps the bytes that a launch is the first to touch. `constants` finds shared loads."""
        for k in step.program.arrays:
            if type(access := step.args[k]) is not Access:
                continue
            for byte_range in access.ranges:
                if not self.lacks(key := (access.track, byte_range.low, byte_range.high)):
                    continue
                if constants and (source := constants(key)):
                    self.loads[source[0]] = source[1]
                elif byte_range.is_blank:
                    self.loads[key] = None
                else:
                    flat = _flat(slots[k], access, byte_range)
                    self.loads[key] = saved_arrays.keep(flat, step.program, k)

    def absorb(self, later: "Checkpoint") -> None:
        """Extends this checkpoint over the stretch of the next one."""
        self.loads.update({key: kept for key, kept in later.loads.items() if self.lacks(key)})

    def savings(self, later: "Checkpoint") -> int:
        """Returns the bytes that absorbing `later` would free."""
        return sum(
            kept.cost
            for key, kept in later.loads.items()
            if kept and not self.lacks(key) and self.loads.get(key) is not kept
        )


def _flat(span: Span, access: Access, byte_range: ByteRange) -> Span:
    dtype = access.layout.dtype
    row = dense(dtype, ((byte_range.high - byte_range.low) // dtype.size,))
    return span.seen_as(row, (byte_range.low - access.offset) // dtype.size)


class Checkpoints(ResetOnFork):
    """A journal and its checkpoints. On a launch tape, it is one record for the whole journal."""

    created: Sequence[ShadowKey] = ()

    def __init__(self, saved_arrays: SavedArrays, budget: int) -> None:
        super().__init__()
        self.journal = Journal(saved_arrays)
        self.held = [Checkpoint(0)]
        self._saved_arrays, self._budget = saved_arrays, budget
        self._sizes = [0]  # Dropping each of `held` would free about this many bytes.
        self._size = 0  # This is the size of a typical checkpoint.
        self._next = 0.0  # The next checkpoint is due at this weight of the journal.

    @property
    def excess(self) -> int:
        """The bytes by which a sweep that tapes one launch at a time would pass the budget."""
        return self._saved_arrays.bytes + self.journal.widest - self._budget

    def advance(self) -> None:
        """Takes and drops checkpoints as the schedule says. Call it between launches."""
        position, weights = len(self.journal.entries), self.journal.weights
        if weights[-1] >= self._next and position > self.held[-1].start:
            self._measure()
            self.held.append(Checkpoint(position))
            self._sizes.append(self._size)
            self._plan()
        self.fit()

    def fit(self) -> None:
        """Drops checkpoints until the budget is met, or only one is left."""
        while self.excess > 0 and len(self.held) > 1:
            self._measure()
            if len(self.held) > 2:
                self._plan(most=len(self.held) - 1)
            else:
                self._drop(1)

    def _measure(self) -> None:
        if len(self.held) > 1:
            self._sizes[-1] = self.held[-2].savings(self.held[-1])
        self._size = max(*self._sizes[-3:], self.journal.widest, 1)

    def _plan(self, most: int = _MOST_SLOTS) -> None:
        room = self._budget - self._saved_arrays.bytes + sum(self._sizes[:-1])
        unit = max(self._size, room / _MOST_SLOTS)
        positions = [self.journal.weights[each.start] / unit for each in self.held]
        for action in schedules.online(positions, max(2, min(most, int(room / unit)))):
            if isinstance(action, schedules.Keep):
                self._next = action.position * unit
                return
            self._drop(action.index_)

    def _drop(self, index: int) -> None:
        self.held[index - 1].absorb(self.held[index])
        del self.held[index], self._sizes[index]

    def backward(self, sweep: Sweep) -> None:
        """Sweeps the journal. Used checkpoints are merged, so a later sweep has only the first."""
        with self.lock:
            self._measure()
            saved_arrays = SavedArrays(copying.copy, in_force())
            stop = len(self.journal.entries)
            while True:
                self._reverse(sweep, saved_arrays, stop)
                if not (stop := self.held[-1].start):
                    return
                self._drop(len(self.held) - 1)

    def _reverse(self, sweep: Sweep, saved_arrays: SavedArrays, stop: int) -> None:
        """Sweeps the stretch from the last checkpoint that is held to `stop`."""
        stack = [self.held[-1]]
        while stack:
            cuts = self._cuts(stack[-1].start, stop, saved_arrays)
            replay = _Replay(self.journal, saved_arrays, stack[-1])
            stack += replay.advance(cuts)
            records = replay.tape(cuts[-1], stop)
            del replay
            sweep.run(records)
            stop = cuts[-1]
            if stop == stack[-1].start:
                stack.pop()

    def _cuts(self, start: int, stop: int, saved_arrays: SavedArrays) -> list[int]:
        """Returns `start`, the positions of new checkpoints, and where taping begins."""
        weights, unit = self.journal.weights, self._size
        slots = (-self.excess - saved_arrays.bytes) / unit
        if self.excess > 0:
            slots = max(slots, _LEAST_SLOTS - saved_arrays.bytes / unit)
        cuts = [start]
        for position in schedules.offline((weights[stop] - weights[start]) / unit, max(slots, 0)):
            cut = bisect.bisect_left(weights, weights[start] + round(position * unit), start, stop)
            if (cut := min(cut, stop - 1)) > cuts[-1]:
                cuts.append(cut)
        return cuts


class _Replay:
    """Runs launches again from a checkpoint, on arrays of its own."""

    def __init__(self, journal: Journal, saved_arrays: SavedArrays, checkpoint: Checkpoint) -> None:
        self._entries, self._saved_arrays, self._from = journal.entries, saved_arrays, checkpoint
        self._pending = checkpoint.loads.copy()
        self._arrays: dict[Track, Span] = {}

    def advance(self, cuts: Sequence[int]) -> list[Checkpoint]:
        """Runs to the last cut, and returns new checkpoints for those between the two ends."""
        taken = []
        for n, start in enumerate(cuts[:-1]):
            if n:
                taken.append(Checkpoint(start))
            for position in range(start, cuts[n + 1]):
                if type(step := self._entries[position]) is Step:
                    slots = self._slots(step, position)
                    if n:
                        taken[-1].note(self._saved_arrays, step, slots, self._constant)
                    launch(step.program.without_prints, slots)
        return taken

    def tape(self, start: int, stop: int) -> list[Record]:
        """Runs a stretch again, and returns its records."""
        records: list[Record] = []
        for position in range(start, stop):
            step: Any = self._entries[position]
            if type(step) is not Step:
                records.append(step)
                continue
            slots = self._slots(step, position)
            if derivatives := step.derivatives:
                places = [_place(step.args[k]) for k in derivatives.shadows]
                kept = keep_slots(self._saved_arrays, derivatives, slots)
                records.append(Launched(derivatives, kept, places, step.created))
            if position + 1 < stop:
                launch(step.program.without_prints, slots)
        return records

    def _slots(self, step: Step, position: int) -> list[Any]:
        slots = list(step.args)
        for k in step.program.arrays:
            if type(arg := slots[k]) is Access:
                slots[k] = self._span(arg)
            elif arg.kept is None:
                slots[k] = shape_only(arg.layout)
            elif k in step.program.writes:
                slots[k] = copying.copy(arg.kept.span)
            else:
                slots[k] = arg.kept.span
        for arg in step.args:
            if type(arg) is Access and arg.track.last == position:
                self._arrays.pop(arg.track, None)
        return slots

    def _constant(self, key: _Key) -> tuple[_Key, SavedArray] | None:
        """Returns the load that holds these bytes, if nothing writes their track any more."""
        track, loads = key[0], self._from.loads
        if track.last_write < self._from.start:
            for found in (key, (track, 0, track.nbytes)):
                if kept := loads.get(found):
                    return found, kept
        return None

    def _span(self, access: Access) -> Span:
        track, offset, layout, ranges, _ = access
        if len(ranges) == 1 and (constant := self._constant((track, *ranges[0][:2]))):
            (_, low, _), kept = constant
            address = kept.span.address + offset - low
            return Span(kept.span.storage, address, layout, is_promised=kept.span.is_promised)
        array = self._arrays.get(track)
        if array is None:
            array = self._arrays[track] = track.shadow(zeroed=bool(track.zeroed))
        span = array.at(offset, layout)
        if self._pending:
            for byte_range in ranges:
                if due := self._pending.pop((track, byte_range.low, byte_range.high), None):
                    copying.assign(array.at(byte_range.low, due.span.layout), due.span)
        return span


def _place(arg: Access | Logged) -> Any:
    return arg.place if isinstance(arg, Logged) else (arg.track.adjoint_key, arg.offset, arg.layout)
