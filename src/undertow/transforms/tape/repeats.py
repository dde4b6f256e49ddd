"""A faster record for a launch that keeps coming with the same arrays, as a time step does.

Each kernel evicts Python's own code from the caches, so every line here costs several times what it
would in a tight loop. A `Repeat` holds what all such launches have in common.

An array is normally kept by reference, and copied when it is about to be overwritten. If that
happens after every launch, a `Repeat` copies it at once, which takes far fewer steps.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from undertow.runtime.launch.dispatch import Slots, Transform, launch, running
from undertow.runtime.launch.program import Program
from undertow.runtime.options import settings
from undertow.transforms.tape.saved_arrays import SavedArray, SavedArrays
from undertow.transforms.tape.stash import Stash, can_stash
from undertow.transforms.tape.sweep import AdjointKey, Launched, Sweep, keep_slot
from undertow.transforms.tape.tallies import Tally

# After this many launches, arrays are watched again to see whether they still change. Each later
# interval is four times as long.
_FIRST_INTERVAL = 64


def key_of(program: Program, slots: Slots) -> tuple[Any, ...]:
    """Returns a key that is equal for launches on the same spans, and keeps none of them alive."""
    return program, *[weakref.ref(slots[k]) for k in program.arrays]


class Repeat:
    """Records launches like `first`, for a transform that has no other around it.

    The arrays in `eager` are copied at once, for the next `credit` launches. `latest` has the slots
    of the last record, and `steady` counts the records since an array was last kept in the usual
    way.
    """

    def __init__(self, first: Launched, tally: Tally) -> None:
        self.derivatives = derivatives = first.derivatives
        self.places, self.tally = first.places, tally
        program = derivatives.program
        self.latest, self.steady = first.slots.copy(), 0
        self.eager: set[int] = set()
        self.credit, self._interval = ctypes.c_int64(), _FIRST_INTERVAL
        self.scalars = [k for k in range(len(first.slots)) if k not in program.arrays]
        self.passive = [k for k in program.floats if k not in derivatives.shadows]
        self._is_new = True

    def applies(self, transform: Transform, slots: Slots) -> bool:
        """Whether the arrays that were constants at the first launch still are."""
        for k in self.passive:
            if transform in slots[k].storage.shadows:
                return False
        return True

    def record(self, saved_arrays: SavedArrays, stash: Stash, slots: Slots) -> "Repeated":
        """Returns the record of a launch. Call it before the launch."""
        latest, eager, derivatives = self.latest, self.eager, self.derivatives
        self.steady += 1
        if eager and self.credit.value <= 0:
            eager.clear()
            self._interval *= 4
        for k in self.scalars:
            latest[k] = slots[k]
        for k in derivatives.needs:
            span, kept = slots[k], latest[k]
            if type(kept) is SavedArray and kept.box is None:
                if kept.watched:
                    kept.is_shared = True
                    continue
                if not (kept.is_shared or kept.is_sparse) and can_stash(span):
                    eager.add(k)
                    self.credit.value = self._interval
            if k in eager and not span.storage.watchers and settings.options.is_native:
                latest[k] = stash.copy(span, derivatives.program)
            else:
                eager.discard(k)
                latest[k], self.steady = keep_slot(saved_arrays, derivatives, slots, k), 0
        self.credit.value -= 1
        is_first, self._is_new = self._is_new, False
        return Repeated(self, latest.copy(), is_first)


class Repeated:
    """As `Launched`, but an array that was copied at once has that copy in its slot."""

    __slots__ = ("is_first", "repeat", "slots")
    created: Sequence[AdjointKey] = ()

    def __init__(self, repeat: Repeat, slots: list[Any], is_first: bool = False) -> None:
        self.repeat, self.slots, self.is_first = repeat, slots, is_first

    def spans(self, sweep: Sweep) -> list[Any]:
        return [
            sweep.restore(x, k) if type(x) is SavedArray else x for k, x in enumerate(self.slots)
        ]

    def backward(self, sweep: Sweep) -> None:
        repeat, slots = self.repeat, self.spans(sweep)
        if ready := sweep.ready.get(repeat):
            launch(ready[0], slots + ready[1])
        else:
            is_settled = all(key in sweep.adjoints for key, _, _ in repeat.places)
            ready = sweep.launch(repeat.derivatives, slots, repeat.places, ())
            if ready and is_settled and not sweep.tick and running.transform is None:
                sweep.ready[repeat] = ready
        if self.is_first:
            sweep.ready.pop(repeat, None)  # Otherwise it would keep the adjoints alive.
