"""Runs a trace one step at a time from Python, so that the running transforms see each launch."""

from collections.abc import Sequence
from typing import Any

from undertow.ir.types import U8
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import launch
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span
from undertow.transforms.arguments import independent
from undertow.transforms.tracing.trace import Buffer, Callback, Step, Trace, View


class Memory(dict[Buffer, Span]):
    """The memory of each buffer, as a span that starts where the buffer does.

    Local buffers are made on first use. `written` has those that must not share their `contents`.
    """

    def __init__(self, written: set[Buffer]) -> None:
        self.written = written

    def __missing__(self, buffer: Buffer) -> Span:
        span = buffer.contents
        if span is None:
            make = copying.zeros if buffer.is_zeroed else copying.empty
            span = make(dense(U8, (buffer.nbytes,)), buffer.device)
        elif buffer.kind == "local" and buffer in self.written:
            span = copying.copy(span)
        self[buffer] = span
        return span

    def span(self, view: View) -> Span:
        start = self[view.buffer]
        address = start.address + view.offset
        return Span(start.storage, address, view.layout, True, start.source, start.is_promised)

    def run(self, step: Step) -> None:
        slots: list[Any] = [self.span(slot) if type(slot) is View else slot for slot in step.slots]
        if isinstance(step, Callback):
            for view, span in zip(step.results, step.call(slots), strict=True):
                self[view.buffer] = independent(span)
        else:
            launch(step.program, slots)


class Replay:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._written = trace, trace.written
        self._dying: list[list[Buffer]] = [[] for _ in range(len(trace.steps) + 1)]
        for buffer, position in trace.last_uses.items():
            self._dying[position].append(buffer)

    def __call__(self, inputs: Sequence[Span]) -> list[Span]:
        """Returns the outputs. Each of `inputs` starts where its buffer does."""
        trace, memory = self._trace, Memory(self._written)
        memory.update(zip(trace.inputs, inputs, strict=True))
        for step, dying in zip(trace.steps, self._dying, strict=False):
            memory.run(step)
            for buffer in dying:
                del memory[buffer]
        return [memory.span(view) for view in trace.outputs]
