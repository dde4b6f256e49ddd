"""Checks, under `debug=True`, that memory given to `ut.asarray` changes only through undertow."""

import numpy as np

from undertow.errors import DifferentiationError, users_line
from undertow.runtime.launch.program import Program, Slots
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import Layout
from undertow.runtime.memory.storage import Span, Storage


class _Witness:
    """A full copy of a span, to compare it with later.

    Elements that undertow itself goes on to write are left out of the comparison.
    """

    def __init__(self, span: Span, description: str) -> None:
        self.span, self._description = span, description
        self._expected = host_memory.peek_bits(span).copy()
        self._is_compared = np.ones(span.shape, bool)

    def verify(self) -> None:
        if ((host_memory.peek_bits(self.span) != self._expected) & self._is_compared).any():
            raise DifferentiationError(
                f"the memory behind {self._description} was changed by another route than its "
                "ut.Array, while a derivative depended on it",
                users_line(),
                "pass the plain array without ut.asarray, or write it through the ut.Array",
            )

    def before_write(self, low: int, high: int) -> None:
        self.verify()
        layout = self.span.layout
        indices = np.indices(layout.shape, sparse=True)
        elements = sum(
            index * stride for index, stride in zip(indices, layout.strides, strict=True)
        )
        starts = self.span.offset + elements * layout.dtype.size
        self._is_compared &= (starts + layout.dtype.size <= low) | (starts >= high)

    def let_go(self) -> None:
        pass


class PromiseCheck:
    """The witnesses of the promised memory that one transform has used. `close` must be called."""

    def __init__(self) -> None:
        self._witnesses: dict[Storage, dict[tuple[int, Layout], _Witness]] = {}

    def watch(self, span: Span, description: str) -> None:
        """Takes a new witness of `span` if it is promised. Errors name it by `description`."""
        storage = span.storage
        is_promised = span.is_promised or (storage.is_foreign and not span.is_volatile)
        if is_promised and not storage.is_traced:
            view, witness = (span.offset, span.layout), _Witness(span, description)
            self._witnesses.setdefault(storage, {})[view] = witness
            storage.watchers[self, view] = witness

    def before_launch(self, program: Program, slots: Slots) -> None:
        for k in program.arrays:
            for witness in self._witnesses.get(slots[k].storage, {}).values():
                witness.verify()

    def after_launch(self, program: Program, slots: Slots) -> None:
        for k in {*program.reads, *program.writes}.intersection(program.arrays):
            self.watch(slots[k], program.describe(k))

    def verify(self) -> None:
        for witnesses in self._witnesses.values():
            for witness in witnesses.values():
                witness.verify()

    def close(self) -> None:
        for storage, witnesses in self._witnesses.items():
            for view, witness in witnesses.items():
                storage.watchers.pop((self, view), None)
                witness.span.storage.watchers.pop((self, view), None)  # It may have been merged.
        self._witnesses.clear()
