"""Reverse mode: launches are recorded as they run, and their derivatives launched backwards."""

from collections.abc import Sequence

import numpy as np

from undertow.runtime import copying, host_memory
from undertow.runtime.launch import Level, Slots, caller, running
from undertow.runtime.options import settings
from undertow.runtime.program import Derivatives, Program
from undertow.runtime.storage import Span
from undertow.transforms.keeping import Keeper
from undertow.transforms.sweep import Cell, Failed, Launched, Place, Record, Sweep, shape_only

Seeds = Sequence[tuple[Place, Span]]

_WORTH_UNGUARDING = 512  # elements in the largest array of a launch


class Reverse(Level):
    """Marks a storage with the `Cell` that stands for it on the tape. `release` must be called."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[Record] = []
        self.keeper = Keeper(self)
        self.runs_host_code = False  # a record calls a rule written in Python
        self._seen: dict[Derivatives, bool] = {}  # whether each is worth running unguarded

    def launch(self, program: Program, slots: Slots) -> None:
        derivatives = self.derivatives(program, slots)
        if derivatives is None:
            self.send(program, slots)
            return
        if derivatives not in self._seen:
            size = max(slots[k].geometry.size for k in program.arrays)
            self._seen[derivatives] = size >= _WORTH_UNGUARDING and program.has_inner_loops
        reverse, needs, kept = derivatives.reverse, derivatives.needs, list(slots)
        for k in program.arrays:
            if k not in needs:
                kept[k] = shape_only(slots[k].geometry)
                continue
            rows = None
            if k in reverse.banded:
                shadows = [slots[n] for n in derivatives.shadows]
                rows = reverse.rows(k, [*slots, *shadows], written=False)
            kept[k] = self.keeper.keep(slots[k], rows, program, k)
        places, outputs, born = [], [], []
        for k in derivatives.shadows:
            span = slots[k]
            storage = span.storage
            cell = storage.marks.get(self)
            if cell is None:
                self.follow(storage, cell := Cell(storage))
                born.append(cell)
            places.append((cell, span.view[0] - storage.start, span.geometry))
            if k in derivatives.outputs:
                outputs.append(cell)
        try:
            self.send(program.repeatable, slots)
        except BaseException:
            self.records.append(Failed(program.name, caller(), outputs, born))
            raise
        # Only now, since the launch may first have set off copies that this level recorded.
        self.records.append(Launched(derivatives, kept, places, outputs, born or ()))

    def seed(self, span: Span) -> Place:
        """Follows the storage of `span` from here on."""
        self.follow(span.storage, cell := Cell(span.storage))
        return cell, span.offset, span.geometry

    def place(self, span: Span) -> Place | None:
        cell = span.storage.marks.get(self) if span.is_followed else None
        return (cell, span.offset, span.geometry) if cell else None

    def pull(self, seeds: Seeds, inputs: Sequence[Place], last: bool) -> list[Span]:
        """The adjoints of `inputs`. If this is the `last` sweep, the tape is freed on the way."""
        self.keeper.verify()
        if last and not self.runs_host_code:
            self.keeper.release()
        if unguarded := self._unguarded():
            adjoints = self._sweep(Sweep(unguarded), seeds, inputs, self.records.copy())
            if not any(map(_has_nan, adjoints)):
                return adjoints
            for derivatives in unguarded:
                derivatives.needs_guards = True
        return self._sweep(Sweep(), seeds, inputs, self.records if last else self.records.copy())

    def _unguarded(self) -> frozenset[Derivatives]:
        """The derivatives to try without guards: that is wrong only where it gives NaN.

        A user's rule could hide a NaN, and an outer transform could not take the sweep back.
        """
        options = settings.options
        if running.level or self.runs_host_code or options.deterministic or not options.is_compiled:
            return frozenset()
        worth = frozenset(
            d for d, is_heavy in self._seen.items() if is_heavy and not d.needs_guards
        )
        return (
            frozenset() if worth and any(d.program.has_reverse_rules for d in self._seen) else worth
        )

    @staticmethod
    def _sweep(
        sweep: Sweep, seeds: Seeds, inputs: Sequence[Place], records: list[Record]
    ) -> list[Span]:
        for place, cotangent in seeds:
            sweep.add(place, cotangent)
        while records:
            record = records.pop()
            record.backward(sweep)
            for cell in record.born:
                sweep.adjoints.pop(cell, None)
        return [
            sweep.adjoint(place) if place[0] in sweep.adjoints else copying.zeros(place[2])
            for place in inputs
        ]

    def release(self) -> None:
        self.records.clear()
        self.keeper.release()


def _has_nan(span: Span) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(host_memory.peek(span).min(initial=0)))
