"""A quicker record for a launch that keeps coming with the same arrays, as a time step's does.

Python's own code is out of the caches after each kernel, so every line here costs several times
what it would in a tight loop. A `Repeat` holds what all such launches have in common.

An array is normally kept by reference, and copied when it is about to be overwritten. Where that
proves to happen after every launch, a `Repeat` copies it at once, which takes far fewer steps.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from undertow.runtime.launch import Level, Slots, launch, running
from undertow.runtime.options import settings
from undertow.runtime.program import Program
from undertow.transforms.keeping import Keeper, Kept
from undertow.transforms.sweep import Cell, Launched, Sweep, keep_slot

_TRUSTED_FOR = 32  # launches, after which an array is watched once more for being overwritten


def key_of(program: Program, slots: Slots) -> tuple[Any, ...]:
    """The same for launches on the same spans. It keeps none of them alive."""
    return program, *[weakref.ref(slots[k]) for k in program.arrays]


class Repeat:
    """Records launches like `first`, in a level that has no other around it."""

    def __init__(self, first: Launched, guards: list[int]) -> None:
        self.derivatives = derivatives = first.derivatives
        self.places, self.guards = first.places, guards
        program = derivatives.program
        self._is_new = True
        self._latest = first.slots.copy()
        self._scalars = [k for k in range(len(first.slots)) if k not in program.arrays]
        self._passive = [k for k in program.floats if k not in derivatives.shadows]
        self._credit = dict.fromkeys(derivatives.needs, 0)  # launches that may still copy at once

    def applies(self, level: Level, slots: Slots) -> bool:
        for k in self._passive:
            if level in slots[k].storage.marks:
                return False
        return True

    def record(self, keeper: Keeper, slots: Slots) -> "Repeated":
        """Call it before the launch."""
        latest, credits, derivatives = self._latest, self._credit, self.derivatives
        for k in self._scalars:
            latest[k] = slots[k]
        for k, credit in credits.items():
            span, kept = slots[k], latest[k]
            if type(kept) is Kept and kept.rows is None and k not in derivatives.reverse.banded:
                if kept.watched and not settings.options.debug:
                    kept.is_shared = True
                    continue
                if not kept.is_shared and keeper.can_stash(span):
                    credit = _TRUSTED_FOR
            if credit and not span.storage.watchers and settings.options.is_native:
                credits[k] = credit - 1
                latest[k] = keeper.stash(span, derivatives.program)
            else:
                credits[k] = 0
                latest[k] = keep_slot(keeper, derivatives, slots, k)
        is_first, self._is_new = self._is_new, False
        return Repeated(self, latest.copy(), is_first)


class Repeated:
    """As `Launched`, but an array that was copied at once has that copy in its slot."""

    __slots__ = ("is_first", "repeat", "slots")
    born: Sequence[Cell] = ()

    def __init__(self, repeat: Repeat, slots: list[Any], is_first: bool) -> None:
        self.repeat, self.slots, self.is_first = repeat, slots, is_first

    def backward(self, sweep: Sweep) -> None:
        repeat = self.repeat
        slots = [x.span if type(x) is Kept else x for x in self.slots]
        if ready := sweep.ready.get(repeat):
            launch(ready[0], slots + ready[1])
        else:
            is_settled = all(cell in sweep.adjoints for cell, _, _ in repeat.places)
            ready = sweep.launch(repeat.derivatives, slots, repeat.places, ())
            if ready and is_settled and not sweep.tick and running.level is None:
                sweep.ready[repeat] = ready
        if self.is_first:
            sweep.ready.pop(repeat, None)  # or it would keep the adjoints alive
