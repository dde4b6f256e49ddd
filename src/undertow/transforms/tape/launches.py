"""The records that launches leave on a launch tape, and what they keep of their arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undertow.errors import DifferentiationError, Location
from undertow.runtime.launch.program import Derivatives, Slots
from undertow.runtime.memory.storage import shape_only
from undertow.transforms.shadow import ShadowKey
from undertow.transforms.tape.saved_arrays import SavedArray, SavedArrays
from undertow.transforms.tape.sweep import Place, Sweep

# An array of at least this many elements is saved as its changes, if a launch touches less than
# one in `_SPARSENESS` of them.
_LEAST_SPARSE, _SPARSENESS = 1024, 16


def keep_slots(saved_arrays: SavedArrays, derivatives: Derivatives, slots: Slots) -> list[Any]:
    """Returns the `slots` of a `Launched`. Call it before the launch."""
    needs, kept = derivatives.needs, list(slots)
    for k in derivatives.program.arrays:
        if k in needs:
            kept[k] = keep_slot(saved_arrays, derivatives, slots, k)
        else:
            kept[k] = shape_only(slots[k].layout)
    return kept


def keep_slot(
    saved_arrays: SavedArrays, derivatives: Derivatives, slots: Slots, k: int
) -> SavedArray:
    """Keeps what the reverse derivative will read of the array at position `k`."""
    span, program, box = slots[k], derivatives.program, None
    size = span.layout.size
    if program.takes_integers and derivatives.reverse.read_footprint.is_partial(k):
        shadows = [slots[n] for n in derivatives.shadows]
        box = derivatives.reverse.read_footprint.box(k, [*slots, *shadows])
        size = size if box is None else math.prod(map(len, box))
    is_sparse = size >= _LEAST_SPARSE and _SPARSENESS * derivatives.count_touches(k, slots) < size
    return saved_arrays.keep(span, program, k, box, is_sparse)


@dataclass(eq=False, slots=True)
class Launched:
    """The record of a launch. `slots` has a `SavedArray` for each array that is needed."""

    derivatives: Derivatives
    slots: list[Any]
    places: list[Place]
    created: Sequence[ShadowKey]

    def backward(self, sweep: Sweep) -> None:
        slots = self.slots.copy()
        for k in self.derivatives.needs:
            slots[k] = sweep.restore(slots[k], k)
        sweep.launch(self.derivatives, slots, self.places, self.created)


class Failed:
    """The record of a launch that raised, and so wrote an unknown part of its outputs."""

    def __init__(
        self,
        derivatives: Derivatives,
        at: Location | None,
        places: list[Place],
        created: Sequence[ShadowKey],
    ) -> None:
        self._name, self._at, self.created = derivatives.program.name, at, created
        self._outputs = [places[n][0] for n in derivatives.written_shadows]

    def backward(self, sweep: Sweep) -> None:
        if not sweep.adjoints.keys().isdisjoint(self._outputs):
            raise DifferentiationError(
                f"the result depends on an array that `{self._name}` was writing when it raised",
                self._at,
                "after catching the error, go on with a fresh array",
            )
