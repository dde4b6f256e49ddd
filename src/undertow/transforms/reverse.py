"""Reverse mode: launches are recorded as they run, and their derivatives are launched backwards."""

import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from undertow.errors import users_line
from undertow.runtime.array import copying
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import Transform, replaying, require_reach
from undertow.runtime.launch.program import Derivatives, Program, Slots
from undertow.runtime.launch.promises import PromiseCheck
from undertow.runtime.launch.saving import SavingDerivatives, choose_saving
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.checkpoint import budget, stepping
from undertow.transforms.checkpoint.checkpoints import Checkpoints
from undertow.transforms.checkpoint.journal import Step
from undertow.transforms.forward import Forward
from undertow.transforms.progress import progress_bar
from undertow.transforms.shadow import ShadowKey
from undertow.transforms.tape.launches import Failed, Launched, keep_slot, keep_slots
from undertow.transforms.tape.saved_arrays import OVERHEAD, SavedArray, SavedArrays
from undertow.transforms.tape.sweep import Place, Record, Sweep
from undertow.transforms.tape.tallies import Tallies, Tally, shows_nan

_USUAL_STEPS = 10_000  # This is assumed of a time loop whose length the arguments do not give.
_SMALL = 32 << 20  # This many bytes are saved without asking how much memory there is.


class _State(enum.Enum):
    """How launches are being recorded.

    TAPING -> JOURNALLING         at half of the default budget, or at once under a stated one
    JOURNALLING -> CHECKPOINTING  when the budget is passed
    JOURNALLING -> TAPING         when the journal, and not the launch tape, is what passed it
    """

    TAPING = "Each launch saves what its derivative needs."
    JOURNALLING = "Launches are taped, and also journalled so that they could run again."
    CHECKPOINTING = "Launches are only journalled. The sweep replays them from checkpoints."


class Reverse(Transform):
    """The launch tape of one run of a function. `release` must be called.

    The shadow of an active storage is its `ShadowKey`.
    """

    def __init__(self, memory: int | None = None, progress: bool = False) -> None:
        super().__init__()
        copy = functools.partial(copying.copy_outside, self)
        self.saved_arrays = SavedArrays(copy, self.outers)
        self.promises = PromiseCheck() if settings.options.debug else None
        self.runs_host_code = False  # True if a record calls a rule that is written in Python.
        self.expects_nans = False  # True if seeds hold NaN, so no sweep may omit its zero tests.
        self.inputs: list[Place] = []
        self.outputs: list[Place | None] = []
        # If so, the adjoint of the last input is the function's value. See `tracing.losses`.
        self.has_loss_scale = False
        self._records: list[Record] = []
        self._tallies = Tallies()
        self._progress = progress
        # Each forward transform around this one keeps its tangents beside all that is saved.
        self._copies = math.prod(1 + x.directions for x in self.outers if isinstance(x, Forward))
        self._memory = memory
        self._budget: int | None = None if memory is None else memory // self._copies
        self._state = _State.TAPING
        self._threshold = _SMALL if memory is None else -1  # More saved bytes may change the state.
        self._checkpoints: Checkpoints | None = None
        self._first_journalled = 0  # This is a position in `_records`.

    # Running the function

    def record(self, f: Callable[[], list[Span]], inputs: Iterable[Span]) -> list[Span]:
        """Runs `f`, which returns the outputs. It may add to `self.inputs` as it goes."""

        def run() -> list[Span]:
            self.inputs += map(self.seed, inputs)
            require_reach(outputs := f())
            self.outputs = [*map(self.place, outputs)]
            return outputs

        outputs = self.run(run)
        self._fit_budget()
        return outputs

    def _start(self) -> None:
        super()._start()
        if self._memory is not None:
            self._start_journalling(self._budget_in_bytes())

    def seed(self, span: Span) -> Place:
        """Makes the storage of `span` active from here on, with no earlier history."""
        self.activate(span.storage, key := ShadowKey(span.storage))
        return key, span.offset, span.layout

    def place(self, span: Span) -> Place | None:
        """Returns where the adjoint of `span` will be, or None if it is not active."""
        key = span.storage.shadows.get(self) if span.is_active else None
        return (key, span.offset, span.layout) if key else None

    def allocated(self, span: Span, zeroed: bool) -> None:
        if self._checkpoints:
            self._checkpoints.journal.track(span.storage, zeroed)

    # Recording

    def append(self, record: Record) -> None:
        """Adds a record that is not a launch. A replay takes its outputs as given."""
        if self._state is not _State.CHECKPOINTING:
            self._records.append(record)
        if self._checkpoints:
            self._checkpoints.journal.append(record)

    def launch(self, program: Program, slots: Slots, may_save: bool = True) -> None:
        derivatives = self.derivatives(program, slots)
        if self.saved_arrays.bytes > self._threshold:
            self._update_state()
        if derivatives is None:
            if self._checkpoints:
                self._journal(self._checkpoints, program, slots, None, [], ())
            else:
                self.send(program, slots)
            return
        choice = None
        if may_save and program.may_gain_by_saving and self._may_save(program, slots):
            choice = choose_saving(derivatives, slots)
        if program.has_time_loop and self._is_too_long(program, slots, choice[1] if choice else []):
            stepping.launch_in_steps(program, slots, functools.partial(self.launch, may_save=False))
            return
        if choice:
            self._launch_saving(*choice, slots)
            return
        places, created = self._places(derivatives, slots)
        is_taping = not self._checkpoints or self._state is _State.JOURNALLING
        saved = keep_slots(self.saved_arrays, derivatives, slots) if is_taping else []
        try:
            if self._checkpoints:
                self._journal(self._checkpoints, program, slots, derivatives, places, created)
            else:
                self.send(program.with_serial_atomics, slots)
        except BaseException:
            self.append(Failed(derivatives, users_line(), places, created))
            raise
        if is_taping:
            # The record comes last, because the launch may have set off copies that were recorded.
            self._records.append(Launched(derivatives, saved, places, created))

    def _may_save(self, program: Program, slots: Slots) -> bool:
        """Whether a launch may save values for its derivative, which otherwise replays it.

        Checkpoints always replay. When they start depends on free memory, so a deterministic run
        does too. A composed loss has no forward run.
        """
        options = settings.options
        if self._checkpoints or options.deterministic or options.debug:
            return False
        key = slots[program.arrays[-1]].storage.shadows.get(self)
        return not (self.has_loss_scale and key is self.inputs[-1][0])

    def _launch_saving(
        self, derivatives: SavingDerivatives, layouts: list[Layout], slots: Slots
    ) -> None:
        device = device_among(slots)
        given = [*slots, *(copying.empty(layout, device) for layout in layouts)]
        taken = [*slots, *(given[k] for k in derivatives.kept)]
        places, created = self._places(derivatives, taken)
        saved = keep_slots(self.saved_arrays, derivatives, taken)
        try:
            self.send(derivatives.saver, given)
        except BaseException:
            self.append(Failed(derivatives, users_line(), places, created))
            raise
        for k, position in enumerate(derivatives.kept, len(slots)):
            if position < len(slots):
                saved[k] = keep_slot(self.saved_arrays, derivatives, taken, k)
            else:
                saved[k] = self.saved_arrays.own(taken[k], derivatives.program)
        self._records.append(Launched(derivatives, saved, places, created))

    def _places(
        self, derivatives: Derivatives, slots: Slots
    ) -> tuple[list[Place], Sequence[ShadowKey]]:
        """Returns the place of each adjoint, and the keys of the storages that become active."""
        if (tally := self._tallies.get(derivatives)) is None:
            tally = self._tallies[derivatives] = Tally(derivatives, slots)
        tally.launches += 1
        places = []
        created: tuple[ShadowKey, ...] = ()
        for k in derivatives.shadows:
            span = slots[k]
            storage = span.storage
            key = storage.shadows.get(self)
            if key is None:
                self.activate(storage, key := ShadowKey(storage))
                created += (key,)
            places.append((key, span.address - storage.start, span.layout))
        if created:
            tally.creations += 1
        return places, created

    def _journal(
        self,
        checkpoints: Checkpoints,
        program: Program,
        slots: Slots,
        derivatives: Derivatives | None,
        places: list[Place],
        created: Sequence[ShadowKey],
    ) -> None:
        """Runs a launch, and adds it to the journal."""
        journal, program = checkpoints.journal, program.with_serial_atomics
        if journal.skips(program, slots) and derivatives is None:
            self.send(program, slots)
            return
        journal.depth += 1
        try:
            args = journal.describe(program, slots, derivatives, places)
            step = Step(program, derivatives, args, created)
            checkpoints.held[-1].note(self.saved_arrays, step, slots)
            self.send(program, slots)
        except BaseException:
            journal.close()  # No replay would give the arrays as they now are.
            raise
        finally:
            journal.depth -= 1
        journal.add(step)

    def _is_too_long(self, program: Program, slots: Slots, saved: list[Layout]) -> bool:
        """Whether the tape of a time loop inside the kernel could take too much memory."""
        if self._memory is None:
            size = stepping.history_bytes(program, slots, _USUAL_STEPS)
            is_over = size > _SMALL and 4 * size * self._copies > budget.default(0)
            is_over = is_over or stepping.saves_far_less(program, slots, saved)
        else:
            size = stepping.history_bytes(program, slots, math.inf)
            size += OVERHEAD * len(program.arrays) if size else 0
            is_over = 8 * size > self._memory
        is_traced = any(slots[k].storage.is_traced for k in program.arrays)
        # Stepping needs values. A final recorder's caller can do without it, and supply them.
        return (
            is_over
            and not (is_traced and self.saved_arrays.is_nested)
            and program.sections is not None
        )

    # Staying within the budget

    def _budget_in_bytes(self) -> int:
        if self._budget is None:
            self._budget = budget.default(self.saved_arrays.bytes * self._copies) // self._copies
            self._threshold = self._budget // 2
        return self._budget

    def _update_state(self, is_last: bool = False) -> None:
        """Makes the transition, if any, that the saved bytes call for."""
        allowed, checkpoints = self._budget_in_bytes(), self._checkpoints
        if checkpoints is None:
            if self.saved_arrays.bytes > self._threshold:
                self._start_journalling(allowed)
        elif checkpoints.journal.depth:  # The state changes only between launches.
            pass
        elif self._state is _State.CHECKPOINTING:
            checkpoints.advance()
        elif (
            self._memory is None
            or 2 * checkpoints.journal.weights[-1] > allowed
            or (is_last and self._taped_bytes() > allowed)
        ):
            self._start_checkpointing(checkpoints)
        elif self.saved_arrays.bytes > _SMALL and not self._first_journalled:
            self._return_to_taping(allowed)

    def _start_journalling(self, allowed: int) -> None:
        self._checkpoints = Checkpoints(self.saved_arrays, allowed)
        self._first_journalled = len(self._records)
        self._state, self._threshold = _State.JOURNALLING, allowed
        replaying.add(self)

    def _start_checkpointing(self, checkpoints: Checkpoints) -> None:
        self._records[self._first_journalled :] = [checkpoints]
        self._state, self._threshold = _State.CHECKPOINTING, -1
        checkpoints.advance()

    def _return_to_taping(self, allowed: int) -> None:
        self._close_journal()
        self._state, self._threshold = _State.TAPING, allowed // 2

    def _close_journal(self) -> None:
        if self._checkpoints:
            self._checkpoints.journal.close()
        self._checkpoints = None
        self.saved_arrays.forget_snapshots()
        replaying.discard(self)

    def _taped_bytes(self) -> int:
        """Returns what the launch tape alone saves. Unlike the weights, it counts constants too."""
        launches = (record for record in self._records if isinstance(record, Launched))
        saved: set[SavedArray] = {
            launch.slots[k] for launch in launches for k in launch.derivatives.needs
        }
        return sum(each.cost for each in saved)

    def _fit_budget(self) -> None:
        """Ends the recording, and raises `MemoryError` if the sweep cannot meet a stated budget."""
        if self._checkpoints and self.saved_arrays.bytes > self._threshold:
            self._update_state(is_last=True)
        checkpoints = self._checkpoints if self._state is _State.CHECKPOINTING else None
        least = self.saved_arrays.bytes
        self._close_journal()
        needed = self.saved_arrays.bytes
        if checkpoints:
            checkpoints.fit()
            least = needed = self.saved_arrays.bytes + checkpoints.journal.widest
        if self._memory is not None and needed * self._copies > self._memory:
            raise MemoryError(
                f"the least budget that would do is memory={least * self._copies}, "
                f"and {self._memory} bytes were given"
            )

    # The backward sweep

    @property
    def only_launches(self) -> bool:
        """Whether a sweep does nothing but launch derivatives, so that it can be recorded."""
        is_plain = all(type(record) in (Launched, Failed) for record in self._records)
        return is_plain and self._memory is None and not self.saved_arrays.has_versions

    def pull(self, cotangents: Sequence[Span | None], last: bool = False) -> list[Span]:
        """Maps a cotangent for each output, or None for zero, to one for each input.

        The `last` sweep frees the launch tape as it goes.
        """
        if self.promises:
            self.promises.verify()
        if not self._progress:
            return self._pull(cotangents, last, None)
        with progress_bar(sum(tally.launches for tally in self._tallies.values())) as bar:
            return self._pull(cotangents, last, bar)

    def _pull(self, cotangents: Sequence[Span | None], last: bool, bar: Any) -> list[Span]:
        tick: Callable[[], Any] | None = None if bar is None else bar.update
        inputs = self.inputs
        size = sum(layout.size for _, _, layout in inputs)

        def run(sweep: Sweep, records: list[Record]) -> list[Span]:
            for place, cotangent in zip(self.outputs, cotangents, strict=True):
                if place and cotangent:
                    sweep.seed(place, cotangent)
            sweep.run(records)
            return [sweep.result(place) for place in inputs]

        # A sweep without zero tests is faster, and is wrong only where it gives NaN.
        is_careful, frequent = self.runs_host_code or self.expects_nans, self._tallies.frequent()
        if not is_careful and (without_zero_tests := self._tallies.fast_reverse(size)):
            sweep = Sweep(without_zero_tests, frequent, tick, inputs)
            adjoints = run(sweep, self._records.copy())
            if not shows_nan([*map(sweep.to_search, inputs, adjoints)]):
                return adjoints
            del sweep, adjoints
            if bar is not None:
                bar.reset()
        return run(Sweep((), frequent, tick), self._records if last else self._records.copy())

    def release(self) -> None:
        """Frees the launch tape. It may be called again, as it must be if Ctrl-C stops it."""
        self._records.clear()
        self._close_journal()
        self.saved_arrays.copy = copying.copy  # This leaves no cycle for the garbage collector.
        self.saved_arrays.release()
        if self.promises:
            self.promises.close()
