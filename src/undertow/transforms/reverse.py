"""Reverse mode: launches are recorded as they run, and their derivatives launched backwards.

Note [Three stages]
A level starts by only taping: each launch keeps what its derivative needs. Once the budget comes
into view, which for a stated budget is at once, it also journals launches, so that it could run
them again. If the budget is then passed, it drops the tape of all that is journalled, and goes on
with checkpoints alone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Call, Slots, Transform, caller, replaying
from undertow.runtime.launch.program import Derivatives, Program
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.checkpoint import budget, stepping
from undertow.transforms.checkpoint.checkpoints import Checkpoints
from undertow.transforms.checkpoint.journal import Step
from undertow.transforms.forward import Forward
from undertow.transforms.tape.loss_fusion import Fusion
from undertow.transforms.tape.repeating import Repeats
from undertow.transforms.tape.saved_arrays import OVERHEAD, SavedArrays
from undertow.transforms.tape.sweep import (
    AdjointKey,
    Failed,
    Launched,
    Place,
    Record,
    Sweep,
    keep_slots,
)
from undertow.transforms.tape.tallies import Tallies, Tally, shows_nan

Seeds = Sequence[tuple[Place, Span]]

_USUAL_STEPS = 10_000  # of a loop in a kernel, where its arguments do not tell
_LEAST_REPEATS = 2  # launches of a kernel, before it is worth remembering their arrays
_SMALL = 32 << 20  # bytes that are kept without asking how much memory there is


class Reverse(Transform):
    """Marks a storage with the `Cell` that stands for it on the tape. `release` must be called."""

    def __init__(
        self, memory: int | None = None, progress: bool = False, fuses: bool = False
    ) -> None:
        """It `fuses` if it is known that there will be one sweep, from a scalar."""
        super().__init__()
        self.saved_arrays = SavedArrays(
            functools.partial(copying.copy_outside, self), bool(self.outers)
        )
        self._fusion = (
            Fusion(self.saved_arrays) if fuses and memory is None and not self.outers else None
        )
        self.runs_host_code = False  # a record calls a rule written in Python
        self._records: list[Record] = []
        self._tallies = Tallies()
        self._progress, self._launches = progress, 0
        # Each forward level around this one keeps a tangent beside all that is kept.
        self._copies = 2 ** sum(isinstance(transform, Forward) for transform in self.outers)
        self._memory = memory
        self._budget = None if memory is None else memory // self._copies
        self._review_above = _SMALL if memory is None else -1
        self._checkpoints: Checkpoints | None = None
        self._is_taping = True
        self._journalled_from = 0  # in `_records`
        self._repeats: Repeats | None = None

    def launch(self, program: Program, slots: Slots) -> None:
        if (repeats := self._repeats) and repeats.book:
            self._catch_up()
        if (
            repeats
            and program in repeats.programs
            and self.saved_arrays.bytes <= self._review_above
        ):
            if record := repeats.record(self, program, slots):
                self._launches += 1
                try:
                    self.send(program, slots)
                except BaseException:
                    self._fail(record.repeat.derivatives, record.repeat.places, ())
                    raise
                self._records.append(record)
                self.wants_call = repeats.is_worth_a_shortcut(record.repeat)
                return
        self._record(program, slots)

    def offer_shortcut(self, call: Call) -> None:
        self.wants_call = False
        if self._repeats:
            self._repeats.offer_shortcut(self, call)

    def _catch_up(self) -> None:
        """Records the launches that took a shortcut."""
        if self._repeats:
            self._launches += self._repeats.catch_up(self._records)

    def _record(self, program: Program, slots: Slots) -> None:
        derivatives = self.derivatives(program, slots)
        if self.saved_arrays.bytes > self._review_above:
            self._review()
        if derivatives is None and self._checkpoints is None:
            self.send(program, slots)
            return
        if derivatives and program.has_time_loop and self._is_too_long(program, slots):
            stepping.launch_in_steps(program, slots, self.launch)
            return
        places, born = self._places(derivatives, slots) if derivatives else ([], ())
        if born and derivatives and self._fusion and self._may_fuse():
            tally = self._tallies[derivatives]
            if fused := self._fusion.take(self, derivatives, slots, places, born, tally):
                self._records.append(fused)
                return
        kept = (
            keep_slots(self.saved_arrays, derivatives, slots)
            if derivatives and self._is_taping
            else []
        )
        try:
            if self._checkpoints:
                self._journal(
                    self._checkpoints, program.with_serial_atomics, slots, derivatives, places, born
                )
            else:
                self.send(program.with_serial_atomics, slots)
        except BaseException:
            if derivatives:
                self._fail(derivatives, places, born)
            raise
        # Only now, since the launch may first have set off copies that this level recorded.
        if derivatives and self._is_taping:
            self._records.append(record := Launched(derivatives, kept, places, born))
            if not born and self._tallies[derivatives].launches >= _LEAST_REPEATS:
                self._expect_repeats(record, slots)

    def _may_fuse(self) -> bool:
        if settings.options.deterministic:  # these stages depend on free memory, and earlier calls
            return self._budget is None and self._repeats is None
        return self._checkpoints is None

    def _fail(
        self, derivatives: Derivatives, places: list[Place], born: Sequence[AdjointKey]
    ) -> None:
        self.append(Failed(derivatives, caller(), places, born))

    def _expect_repeats(self, record: Launched, slots: Slots) -> None:
        program = record.derivatives.program
        if self.outers or self._checkpoints or self._memory is not None:
            return
        if program.has_time_loop or program.with_serial_atomics is not program:
            return
        self._repeats = self._repeats or Repeats(self.saved_arrays)
        self._repeats.expect(record, slots, self._tallies[record.derivatives])

    def _forget_repeats(self) -> None:
        if self._repeats:
            self._catch_up()
            self._repeats.close()
            self._repeats = None

    def _is_too_long(self, program: Program, slots: Slots) -> bool:
        """Whether a time loop would keep too much for the kernel's own tape to be left with it."""
        if self._memory is None:
            size = stepping.history_bytes(program, slots, _USUAL_STEPS)
            is_over = size > _SMALL and 4 * size * self._copies > budget.default(0)
        else:
            size = stepping.history_bytes(program, slots, math.inf)
            size += sum(OVERHEAD for _ in program.arrays if size)
            is_over = 8 * size > self._memory
        is_traced = any(slots[k].storage.is_traced for k in program.arrays)
        return is_over and not is_traced and program.sections is not None

    def _places(
        self, derivatives: Derivatives, slots: Slots
    ) -> tuple[list[Place], Sequence[AdjointKey]]:
        """Where the adjoint of each shadow lies, and the cells that are followed from now on."""
        if (tally := self._tallies.get(derivatives)) is None:
            tally = self._tallies[derivatives] = Tally(derivatives, slots)
        tally.launches += 1
        self._launches += 1
        places = []
        born: tuple[AdjointKey, ...] = ()
        for k in derivatives.shadows:
            span = slots[k]
            storage = span.storage
            key = storage.shadows.get(self)
            if key is None:
                self.follow(storage, key := AdjointKey(storage))
                born += (key,)
            places.append((key, span.view[0] - storage.start, span.layout))
        tally.creations += bool(born)
        return places, born

    def _journal(
        self,
        checkpoints: Checkpoints,
        program: Program,
        slots: Slots,
        derivatives: Derivatives | None,
        places: list[Place],
        born: Sequence[AdjointKey],
    ) -> None:
        journal = checkpoints.journal
        if journal.skips(program, slots) and derivatives is None:
            self.send(program, slots)
            return
        journal.depth += 1
        try:
            step = Step(
                program, derivatives, journal.describe(program, slots, derivatives, places), born
            )
            checkpoints.held[-1].note(self.saved_arrays, step, slots)
            self.send(program, slots)
        except BaseException:
            journal.close()  # nothing that it knows explains the arrays as they now are
            raise
        finally:
            journal.depth -= 1
        journal.add(step)

    def append(self, record: Record) -> None:
        """Adds a record that is not a launch. A replay takes its outputs as given."""
        self._catch_up()
        if self._is_taping:
            self._records.append(record)
        if self._checkpoints:
            self._checkpoints.journal.append(record)

    def allocated(self, span: Span, zeroed: bool) -> None:
        if self._fusion:
            self._fusion.allocated(span)
        if self._checkpoints:
            self._checkpoints.journal.track(span.storage, zeroed)

    def __enter__(self) -> "Reverse":
        super().__enter__()
        if self._memory is not None:
            self._review()
        return self

    def _review(self, is_last: bool = False) -> None:
        """Moves from stage to stage. See Note [Three stages]."""
        saved_arrays, checkpoints = self.saved_arrays, self._checkpoints
        if self._budget is None:
            self._budget = budget.default(saved_arrays.bytes * self._copies) // self._copies
            self._review_above = self._budget // 2
        if checkpoints is None:
            if saved_arrays.bytes > self._review_above:
                self._forget_repeats()
                if self._fusion:
                    self._fusion.finish()
                self._checkpoints = Checkpoints(saved_arrays, self._budget)
                self._journalled_from, self._review_above = len(self._records), self._budget
                replaying.add(self)
        elif checkpoints.journal.depth:
            return
        elif not self._is_taping:
            checkpoints.advance()
        elif (
            2 * checkpoints.journal.weights[-1] > self._budget
            or self._memory is None
            or (is_last and self._taped_bytes() > self._budget)
        ):
            self._records[self._journalled_from :] = [checkpoints]
            self._is_taping, self._review_above = False, -1
            checkpoints.advance()
        elif saved_arrays.bytes > _SMALL and not self._journalled_from:
            # It is the journal that is heavy, with data that no derivative needs.
            self._end_journal()
            self._review_above = self._budget // 2

    def _taped_bytes(self) -> int:
        """What the tape alone keeps. Unlike the journal's weights, this counts constants too."""
        launches = (record for record in self._records if isinstance(record, Launched))
        return sum(
            kept.cost for kept in {r.slots[k] for r in launches for k in r.derivatives.needs}
        )

    def _end_journal(self) -> None:
        if self._checkpoints:
            self._checkpoints.journal.close()
        self._checkpoints = None
        self.saved_arrays.forget_snapshots()
        replaying.discard(self)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._forget_repeats()
        if error[0] is None and self._checkpoints and self.saved_arrays.bytes > self._review_above:
            self._review(is_last=True)
        checkpoints, least = self._checkpoints, self.saved_arrays.bytes
        self._end_journal()
        if checkpoints and not self._is_taping:
            checkpoints.fit()
            least = needed = self.saved_arrays.bytes + checkpoints.journal.widest
        else:
            del checkpoints
            needed = self.saved_arrays.bytes
        if error[0] is None and self._memory is not None and needed * self._copies > self._memory:
            raise MemoryError(
                f"the least budget that would do is memory={least * self._copies}, "
                f"and {self._memory} bytes were given"
            )

    def seed(self, span: Span) -> Place:
        """Follows the storage of `span` from here on."""
        if self in span.storage.shadows:
            self._forget_repeats()
        self.follow(span.storage, key := AdjointKey(span.storage))
        return key, span.offset, span.layout

    def place(self, span: Span) -> Place | None:
        key = span.storage.shadows.get(self) if span.is_active else None
        return (key, span.offset, span.layout) if key else None

    def pull(self, seeds: Seeds, inputs: Sequence[Place], last: bool) -> list[Span]:
        """The adjoints of `inputs`. If this is the `last` sweep, the tape is freed on the way."""
        self.saved_arrays.verify()
        if not self._progress:
            return self._pull(seeds, inputs, last, None)
        from tqdm import tqdm  # it takes as long to import as NumPy

        with tqdm(total=self._launches, desc="backward", unit="launch") as bar:
            return self._pull(seeds, inputs, last, bar)

    def _pull(self, seeds: Seeds, inputs: Sequence[Place], last: bool, bar: Any) -> list[Span]:
        tick: Callable[[], Any] | None = None if bar is None else bar.update
        size = sum(layout.size for _, _, layout in inputs)

        def swept(sweep: Sweep) -> list[Span]:
            sweep.frequent = self._tallies.frequent()
            for place, cotangent in seeds:
                sweep.seed(place, cotangent)
            sweep.run(self._records if sweep.is_last else self._records.copy())
            return [sweep.result(place) for place in inputs]

        if not self.runs_host_code and (without_zero_tests := self._tallies.fast_reverse(size)):
            if not shows_nan(adjoints := swept(Sweep(without_zero_tests, tick))):
                return adjoints
            for derivatives in without_zero_tests:
                derivatives.needs_zero_tests = True
            if bar is not None:
                bar.reset()
        return swept(Sweep(tick=tick, is_last=last))

    def release(self) -> None:
        self._records.clear()
        self._end_journal()
        self.saved_arrays.copy = copying.copy  # so that no cycle is left for the collector
        self.saved_arrays.release()
        if self._fusion:
            self._fusion.finish()
