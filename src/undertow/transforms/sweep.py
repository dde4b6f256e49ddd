"""The backward sweep: the records of a tape, and the adjoints that they pass to one another."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from undertow.errors import DifferentiationError, Location
from undertow.runtime import copying, operations
from undertow.runtime.geometry import Geometry, share_bytes
from undertow.runtime.launch import launch
from undertow.runtime.program import Derivatives
from undertow.runtime.storage import UNCLAIMED, Span, Storage
from undertow.transforms.shadow import Shadow, covers


class Cell:
    """Stands for a storage on a tape, which must not keep the storage itself alive."""

    __slots__ = ("nbytes", "start")

    def __init__(self, storage: Storage) -> None:
        self.start, self.nbytes = storage.start, storage.end - storage.start


Place = tuple[Cell, int, Geometry]  # a view, by its offset in the storage


class Sweep:
    """The adjoints of one pass over a tape. A cell that has none yet has zero."""

    def __init__(self, unguarded: frozenset[Derivatives] = frozenset()) -> None:
        self.adjoints: dict[Cell, Shadow] = {}
        self.unguarded = unguarded

    def adjoint(self, place: Place) -> Span:
        cell, offset, geometry = place
        shadow = self.adjoints.get(cell)
        if shadow is None:
            shadow = self.adjoints[cell] = Shadow.allocate(cell.start, cell.nbytes)
        return shadow.span(offset, geometry)

    def add(self, place: Place, value: Span) -> None:
        cell, _, geometry = place
        if cell in self.adjoints or geometry.overlaps_itself:
            operations.add_into(self.adjoint(place), value)
            return
        zeroed = not covers(geometry, cell.nbytes)
        self.adjoints[cell] = Shadow.allocate(cell.start, cell.nbytes, zeroed)
        copying.assign(self.adjoint(place), value)


class Record(Protocol):
    born: Sequence[Cell]  # the cells that no earlier record knows

    def backward(self, sweep: Sweep) -> None: ...


@functools.lru_cache(4096)
def shape_only(geometry: Geometry) -> Span:
    """Stands in for an array whose contents a derivative does not read."""
    return Span(UNCLAIMED, 0, geometry.packed())


class Launched:
    """A launch. `slots` has a `Kept` for each array that it needs, and `places` is by shadow."""

    __slots__ = ("born", "derivatives", "outputs", "places", "slots")

    def __init__(
        self,
        derivatives: Derivatives,
        slots: list[Any],
        places: list[Place],
        outputs: list[Cell],
        born: Sequence[Cell],
    ) -> None:
        self.derivatives, self.slots, self.places = derivatives, slots, places
        self.outputs, self.born = outputs, born

    def backward(self, sweep: Sweep) -> None:
        if sweep.adjoints.keys().isdisjoint(self.outputs):
            return
        derivatives, slots, cells = self.derivatives, self.slots.copy(), set()
        for k in derivatives.needs:
            slots[k] = slots[k].span
        is_tangled = False
        for place in self.places:
            slots.append(sweep.adjoint(place))
            is_tangled |= place[0] in cells or place[2].overlaps_itself
            cells.add(place[0])
        program = derivatives.unguarded if derivatives in sweep.unguarded else derivatives.reverse
        if not is_tangled:
            launch(program, slots)
            return
        # Views that were only read may overlap, but their adjoints are written.
        apart = self._overlapping()
        first = len(self.slots)
        for n in apart:
            slots[first + n] = copying.zeros(self.places[n][2].packed())
        launch(program, slots)
        for n in apart:
            sweep.add(self.places[n], slots[first + n])

    def _overlapping(self) -> list[int]:
        return [
            n
            for n, (cell, offset, form) in enumerate(self.places)
            if form.overlaps_itself
            or any(
                cell is other and share_bytes(form, other_form, other_offset - offset)
                for other, other_offset, other_form in self.places[:n]
            )
        ]


class Failed:
    """A launch that raised, and so wrote an unknown part of `outputs`."""

    def __init__(
        self, name: str, at: Location | None, outputs: list[Cell], born: Sequence[Cell]
    ) -> None:
        self._name, self._at, self._outputs, self.born = name, at, outputs, born

    def backward(self, sweep: Sweep) -> None:
        if not sweep.adjoints.keys().isdisjoint(self._outputs):
            raise DifferentiationError(
                f"the result depends on an array that `{self._name}` was writing when it raised",
                self._at,
                "after catching the error, go on with a fresh array",
            )
