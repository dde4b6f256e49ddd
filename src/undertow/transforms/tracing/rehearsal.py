"""Runs the steps of an unfinished recording on copies, when a callback needs their values."""

import weakref
from collections.abc import Callable, Iterable, Sequence

from undertow.runtime.array import copying
from undertow.runtime.memory.storage import Span, Storage
from undertow.transforms.tracing.replaying import Memory
from undertow.transforms.tracing.trace import Buffer, Launch, Step, View


class Rehearsal:
    """`values` has the contents of the buffers, after the steps that have been run so far.

    `storages` has the storage that stands for each buffer. Once that is gone, no later step can use
    the buffer, and its contents are dropped.
    """

    def __init__(self) -> None:
        self.values, self._done = Memory(set()), 0
        self.storages: dict[Buffer, weakref.ref[Storage]] = {}

    def value_of(
        self, view: View, steps: Sequence[Step], first_contents: Callable[[Buffer], Span]
    ) -> Span:
        """Returns a copy of `view` after `steps`. `first_contents` copies an outside buffer."""
        values, steps, self._done = self.values, steps[self._done :], len(steps)
        last_uses = {each.buffer: step for step in steps for each in step.views()}

        def load(buffers: set[Buffer]) -> None:
            for buffer in buffers.difference(values):
                if buffer.contents:
                    values[buffer] = copying.copy(buffer.contents)
                elif buffer.kind != "local":
                    values[buffer] = first_contents(buffer)

        for step in steps:
            load(buffers := {each.buffer for each in step.views()})
            if isinstance(step, Launch):
                values.run(Launch(step.program.without_prints, step.slots))
            self._drop_dead(buffer for buffer in buffers if last_uses[buffer] is step)
        self._drop_dead([buffer for buffer in values if buffer not in last_uses])
        load({view.buffer})
        return copying.copy(values.span(view))

    def _drop_dead(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self.storages and self.storages[buffer]() is None:
                del self.values[buffer]
