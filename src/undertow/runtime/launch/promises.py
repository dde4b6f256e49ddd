"""Checks that memory which NumPy can also reach changes only through undertow."""

import warnings
from typing import Any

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

    def __init__(self, span: Span, description: str, cure: str) -> None:
        self.span, self._description, self._cure = span, description, cure
        self._expected = host_memory.peek_bits(span).copy()
        self._is_compared = np.ones(span.shape, bool)

    def verify(self) -> None:
        if ((host_memory.peek_bits(self.span) != self._expected) & self._is_compared).any():
            raise DifferentiationError(
                f"the memory behind {self._description} was changed by another route than its "
                "ut.Array, while a derivative depended on it",
                users_line(),
                self._cure,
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
    """The witnesses of the memory from `ut.asarray` that one transform has used under `debug=True`.

    `close` must be called.
    """

    _cure = "pass the plain array without ut.asarray, or write it through the ut.Array"

    def __init__(self) -> None:
        self._witnesses: dict[Storage, dict[tuple[int, Layout], _Witness]] = {}

    def watch(self, span: Span, description: str) -> None:
        """Takes a new witness of `span` if it needs one. Errors name it by `description`."""
        storage = span.storage
        if self._needs_witness(span) and not storage.is_traced:
            view, witness = (span.offset, span.layout), _Witness(span, description, self._cure)
            self._witnesses.setdefault(storage, {})[view] = witness
            storage.watchers[self, view] = witness

    def _needs_witness(self, span: Span) -> bool:
        return span.is_promised or (span.storage.is_foreign and not span.is_volatile)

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


class ViewCheck(PromiseCheck):
    """The witnesses of active arrays of which a NumPy or DLPack view is still alive.

    Such a view is usually harmless, like the last frame that was plotted. A write through it is
    found by comparison. A read cannot be found, so the user gets a warning.
    """

    _cure = "write it through the ut.Array, and not through a view from np.asarray or DLPack"

    def __init__(self, transform: object) -> None:
        super().__init__()
        self._transform = transform

    def _needs_witness(self, span: Span) -> bool:
        return span.is_volatile and span.source is None and self._transform in span.storage.shadows

    def after_launch(self, program: Program, slots: Slots) -> None:
        for k in program.writes:
            self.watch(slots[k], program.describe(k))


_already_shown: dict[Any, Any] = {}


def warn_of_view(description: str) -> None:
    text = (
        f"a value that is being differentiated is written into {description}, which still has a "
        "view from np.asarray or DLPack. What is read through that view has no derivative, and "
        "checking it for writes is slow: delete the view first, or take a copy with np.array"
    )
    at = users_line()
    warnings.warn_explicit(text, RuntimeWarning, at.file, at.line, registry=_already_shown)
