"""Records one sample for `ut.vmap`. What is the same for all samples is computed at once.

So host code may branch on any value that does not depend on a mapped one. Under `ut.jit` nothing is
computed, because a later call may bring other values.
"""

import weakref
from collections.abc import Callable, Sequence

from undertow.errors import located, users_line
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Slots, execute
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.storage import Span, Storage
from undertow.transforms.tracing.births import is_born_since
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.trace import trimmed_launch


class SampleRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__()
        outer = self._enclosing
        self._computes: bool = not outer or (isinstance(outer, SampleRecorder) and outer._computes)
        self._watching = {self, *self.hidden}
        # These have their values, though the launches that wrote them are recorded too.
        self._computed = weakref.WeakSet[Storage]()
        self._rows: dict[Storage, _Rows] = {}

    def launch(self, program: Program, slots: Slots) -> None:
        _, slots = trimmed_launch(program, slots)  # An unused array may be mapped, with no values.
        used = [slots[k] for k in program.reads.union(program.writes)]
        has_values = self._computes and not any(span.storage.is_traced for span in used)
        runs_now = has_values and all(self._is_own(slots[k]) for k in program.writes)
        if runs_now and all(self._watching.isdisjoint(span.storage.shadows) for span in used):
            execute(program, slots)
            return
        known = [span.storage for span in used if not span.storage.is_traced]
        written = [slots[k].storage for k in program.writes]
        is_private = all(slots[k].source is None for k in program.writes)
        runs_now = runs_now and is_private and not any(storage.is_foreign for storage in written)
        # If it runs now, a transform around this one has yet to see it, so it will run again.
        super().launch(program, slots)
        for storage in written:
            storage.is_traced |= storage in self._computed
        for storage in known:
            if self in storage.shadows and (runs_now or storage not in written):
                storage.is_traced = False
                self._computed.add(storage)
        if runs_now:
            execute(program.without_prints, slots)

    def _is_own(self, span: Span) -> bool:
        """Whether the function made this array, and NumPy's writes to it are not being watched."""
        storage = span.storage
        if span.source is not None or storage.is_foreign:
            owner = storage.owner if span.source is None else span.source
            return is_born_since(owner, self._serial) and storage not in self._kept
        return storage.serial > self._serial and storage not in self._shared

    def _stop(self) -> None:
        for storage in self._computed:
            storage.is_traced = True  # If the function has kept one, it has lost its derivative.
        for storage, rows in self._rows.items():
            storage.watchers.pop(rows, None)
        super()._stop()

    def in_place_of_view(self, base: Span, copy: Span) -> Span:
        rows = self._rows.setdefault(base.storage, _Rows())
        rows.copies.add(copy.storage)
        base.storage.watchers[rows] = rows
        return Span(copy.storage, copy.address, copy.layout, writeable=False)

    def call_back(
        self, function: Callable[[list[Span]], list[Span]], spans: Sequence[Span], name: str
    ) -> list[Span]:
        """Lets the call that is made while recording serve for the first sample, where it can."""
        if self.hidden or self._sources:
            return super().call_back(function, spans, name)
        first: list[list[Span]] = []

        def call(given: list[Span]) -> list[Span]:
            return first.pop() if first else function(given)

        results = super().call_back(call, spans, name)
        values = self._rehearsal.values
        first.append([copying.snapshot(values[self._view(x).buffer]) for x in results])
        return results


class _Rows:
    """The watcher on an array for whose views `copies` stand."""

    def __init__(self) -> None:
        self.copies = weakref.WeakSet[Storage]()

    def before_write(self, low: int, high: int) -> None:
        if self.copies:
            raise ValueError(
                located(
                    "this writes an array while a row of it that ut.vmap picked by an index is "
                    "still in use, and that row is a copy, which would not show the change",
                    users_line(),
                    "take the row with `a[i].copy()`, or pass the array and the index to a kernel",
                )
            )

    def let_go(self) -> None:
        pass
