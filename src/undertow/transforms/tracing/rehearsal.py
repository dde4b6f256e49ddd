"""Runs the steps of an unfinished recording on copies, when a callback needs their values."""

from collections.abc import Callable, Sequence

from undertow.runtime.array import copying
from undertow.runtime.memory.storage import Span
from undertow.transforms.tracing.replaying import Memory
from undertow.transforms.tracing.trace import Buffer, Launch, Step, View


class Rehearsal:
    """`values` has the contents of the buffers, after the steps that have been run so far."""

    def __init__(self) -> None:
        self.values, self._done = Memory(set()), 0

    def value_of(
        self,
        view: View,
        steps: Sequence[Step],
        live: set[Buffer],
        first_contents: Callable[[Buffer], Span],
    ) -> Span:
        """Returns a copy of `view` after `steps`. `first_contents` copies an outside buffer.

        Later steps can use only the `live` buffers, so the others are dropped after their last use.
        """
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
            for buffer in buffers - live:
                if last_uses[buffer] is step:
                    values.pop(buffer, None)
        for buffer in values.keys() - live:
            del values[buffer]
        load({view.buffer})
        return copying.copy(values.span(view))
