"""Postpones a launch until its output is needed, which may be never.

The delay cannot be observed: such a launch cannot fail, writes one array that no NumPy view
reaches, and runs before any of its inputs changes. All access to bytes goes through `Span.known`.
"""

import threading
import weakref
from typing import Any

from undertow.backends.locks import Order, hold_across_fork
from undertow.runtime.launch.dispatch import Slots, execute
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.storage import Span, Storage, shape_only
from undertow.transforms.tracing.current import current_recorder

_lock = threading.RLock()
hold_across_fork(Order.POSTPONED_LAUNCH, _lock)


class Postponed:
    """A launch that has not run yet. It is dropped if its output dies first."""

    def __init__(self, program: Program, slots: Slots) -> None:
        (self._position,) = program.writes
        out = slots[self._position]
        self.program, self.slots, self.is_pending = program, list(slots), True
        self.slots[self._position] = shape_only(out.layout)
        self._output = weakref.ref(out.storage, self._end)
        self._recorder = current_recorder()
        self._watched = {slots[k].storage for k in program.reads} - {out.storage}
        for storage in self._watched:
            storage.watchers[self] = self
        out.storage.pending_launch = self.run

    def run(self) -> None:
        with _lock:
            storage = self._output()
            if not (storage and self.is_pending):
                return
            slots = self.slots.copy()
            # The output's watchers expect it to be written already, so they must not be told.
            twin = Storage(storage.start, storage.end, storage)
            layout = slots[self._position].layout
            slots[self._position] = Span(storage if self._recorder else twin, storage.start, layout)
            try:
                if self._recorder:
                    storage.pending_launch = None
                    self._recorder.launch(self.program, slots, tells_watchers=False)
                else:
                    execute(self.program, slots)
            finally:  # If it is interrupted it is left half done, as any launch would be.
                storage.pending_launch = None
                self._end()
            self.ran()

    def ran(self) -> None:
        """Called if the launch had to run after all."""

    def _end(self, _: Any = None) -> None:
        self.is_pending = False
        for storage in self._watched:
            storage.watchers.pop(self, None)
        self._watched, self.slots = set(), []

    def before_write(self, low: int, high: int) -> None:
        self.run()

    def let_go(self) -> None:
        self.run()
