"""The backward sweep, which passes adjoints between the records of a launch tape."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from undertow.ir.types import F32, F64
from undertow.runtime.array import copying, operations
from undertow.runtime.launch.dispatch import Slots, launch, running
from undertow.runtime.launch.program import Derivatives, Program
from undertow.runtime.memory.layout import Layout, dense, share_bytes
from undertow.runtime.memory.storage import Span
from undertow.transforms.shadow import ShadowKey, covers
from undertow.transforms.tape.saved_arrays import Restorer

# A kernel is compiled again to save a pass over an adjoint of this many bytes.
_WORTH_SPECIALISING = 128 << 10

Place = tuple[ShadowKey, int, Layout]  # The integer is the view's offset in its storage.


class Record(Protocol):
    @property
    def created(self) -> Sequence[ShadowKey]:
        """The keys of the storages that became active at this record."""

    def backward(self, sweep: "Sweep") -> None: ...


class Sweep:
    """The adjoints of one pass over a launch tape. A key that has no adjoint yet stands for zeros.

    It calls `tick` for each launch. The `frequent` derivatives are launched so often that
    specialising one of their launches would not pay.
    """

    def __init__(
        self,
        without_zero_tests: Collection[Derivatives] = (),
        frequent: Collection[Derivatives] = (),
        tick: Callable[[], Any] | None = None,
        inputs: Sequence[Place] = (),
    ) -> None:
        self.adjoints: dict[ShadowKey, Span] = {}
        self._fast, self._frequent, self._tick = without_zero_tests, frequent, tick
        self.restore = Restorer().restore
        # Without zero tests, the adjoints of the `inputs` will be searched for NaN. If one launch
        # has written all of such an adjoint, it has left its greatest value here.
        self._searched = {key for key, _, _ in inputs} if without_zero_tests else ()
        self._peaks: dict[ShadowKey, Span] = {}

    def run(self, records: list[Record]) -> None:
        """Runs the derivative of each record, last first, and empties the list."""
        adjoints = self.adjoints
        while records:
            record = records.pop()
            record.backward(self)
            for key in record.created:
                adjoints.pop(key, None)

    def adjoint(self, place: Place, is_filled: bool = False) -> Span:
        """Returns an adjoint. A new one holds zeros, unless the place `is_filled` next."""
        key, offset, layout = place
        shadow = self.adjoints.get(key)
        if shadow is None:
            shadow = self.adjoints[key] = key.shadow_for(layout, is_filled)
        return shadow.at(offset, layout)

    def result(self, place: Place) -> Span:
        """Returns an adjoint, once the sweep is over."""
        if place[0] in self.adjoints:
            return self.adjoint(place)
        return copying.zeros(place[2].packed(), place[0].device)

    def to_search(self, place: Place, result: Span) -> Span:
        """Returns an array that has a NaN if the `result` for `place` has one."""
        return self._peaks.get(place[0], result)

    def seed(self, place: Place, value: Span) -> None:
        """As `add`, for a value that does not change during the sweep, and so can be borrowed."""
        key, _, layout = place
        is_whole = covers(layout, key.nbytes) and key.device == value.storage.device
        if is_whole and _is_final() and not (key in self.adjoints or key.origin):
            self.adjoints[key] = copying.lazy_copy(value)
        else:
            self.add(place, value)

    def add(self, place: Place, value: Span) -> None:
        """Adds `value` to the adjoint at `place`."""
        key, _, layout = place
        self._peaks.pop(key, None)
        if key in self.adjoints or layout.overlaps_itself:
            operations.add_into(self.adjoint(place), value)
            return
        copying.assign(self.adjoint(place, is_filled=True), value)

    def launch(
        self,
        derivatives: Derivatives,
        slots: list[Any],
        places: list[Place],
        created: Sequence[ShadowKey],
    ) -> None:
        """Launches a reverse derivative, unless its seeds are all zero. It appends to `slots`."""
        if self._tick:
            self._tick()
        for n in derivatives.written_shadows:
            if places[n][0] in self.adjoints:
                break
        else:
            return
        program = derivatives.fast_reverse if derivatives in self._fast else derivatives.reverse
        if self._peaks:
            for key, _, _ in places:
                self._peaks.pop(key, None)
        keys = []
        is_large = False
        for key, _, layout in places:
            if key in keys or layout.overlaps_itself:
                self._launch_overlapping(program, slots, places)
                return
            keys.append(key)
            if layout.nbytes >= _WORTH_SPECIALISING:
                is_large = True
        if is_large and _is_final() and derivatives not in self._frequent:
            self._launch_specialised(program, slots, places, created)
            return
        for place in places:
            slots.append(self.adjoint(place))
        launch(program, slots)

    def _launch_specialised(
        self, program: Program, slots: list[Any], places: list[Place], created: Sequence[ShadowKey]
    ) -> None:
        """Launches a variant that clears new adjoints itself, and skips those that die with it."""
        zeroed, discarded = {}, []
        for k, place in enumerate(places if program.is_cheap_to_compile else (), len(slots)):
            key, _, layout = place
            if layout.nbytes < _WORTH_SPECIALISING:
                continue
            if key in created:
                discarded.append(k)
            if key not in self.adjoints and covers(layout, key.nbytes):
                self.adjoint(place, is_filled=True)
                zeroed[k] = key
        slots = [*slots, *map(self.adjoint, places)]
        watched = [
            k
            for k, key in zeroed.items()
            if key in self._searched and _is_written_once(program, slots, k)
        ]
        if zeroed or discarded:
            program = program.assuming(tuple(zeroed), tuple(discarded), tuple(watched))
        for k in watched:
            slots.append(copying.zeros(dense(slots[k].layout.dtype, ())))
            self._peaks[zeroed[k]] = slots[-1]
        launch(program, slots)

    def _launch_overlapping(self, program: Program, slots: list[Any], places: list[Place]) -> None:
        """Gives overlapping views separate adjoints, which are written, and adds those up after."""
        separate = {
            n: copying.zeros(layout.packed(), key.device)
            for n, (key, offset, layout) in enumerate(places)
            if layout.overlaps_itself
            or any(
                key is other and share_bytes(layout, other_layout, other_offset - offset)
                for other, other_offset, other_layout in places[:n]
            )
        }
        shadows = [separate.get(n) or self.adjoint(place) for n, place in enumerate(places)]
        launch(program, slots + shadows)
        for n, span in separate.items():
            self.add(places[n], span)


def _is_written_once(program: Program, slots: Slots, k: int) -> bool:
    """Whether watching what a launch writes to an array costs less than a pass over that array."""
    span = slots[k]
    is_usual = span.layout.dtype in (F32, F64) and span.storage.device == "cpu"
    return is_usual and program.write_footprint.count(k, slots) <= 2 * span.layout.size


def _is_final() -> bool:
    """Whether no transform will see the launches that are made now."""
    return running.transform is None or running.transform.is_final
