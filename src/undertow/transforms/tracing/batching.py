"""Runs the trace of one sample on a whole batch, with one launch for each of its launches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from undertow.ir.types import U8
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import stack
from undertow.runtime.launch.dispatch import launch
from undertow.runtime.memory.layout import Role, dense, strided
from undertow.runtime.memory.storage import Span
from undertow.transforms.tracing.current import current_recorder
from undertow.transforms.tracing.replaying import Memory
from undertow.transforms.tracing.trace import Buffer, Callback, Launch, Trace, View


class BatchMemory(Memory):
    """The memory of a batch. A buffer in `batched` has a part for each of `size` samples.

    The others are the same for all samples, so the launches that write them are made unchanged.
    """

    def __init__(self, trace: Trace, size: int, batched: set[Buffer]) -> None:
        super().__init__(trace.written)
        self._trace, self._size, self.batched = trace, size, batched
        self._strides: dict[Buffer, int] = {}  # These are the bytes from one part to the next.

    def __missing__(self, buffer: Buffer) -> Span:
        if buffer not in self.batched:
            return super().__missing__(buffer)
        stride = self._strides[buffer] = buffer.nbytes
        make = copying.zeros if buffer.is_zeroed else copying.empty
        span = self[buffer] = make(dense(U8, (self._size, stride)), buffer.device)
        if buffer.contents:
            copying.assign(span, buffer.contents)
        return span

    def _hold(self, buffer: Buffer, span: Span) -> None:
        """Takes a span with dense samples for `buffer`. If it is mapped, they are on axis 0."""
        self[buffer] = span
        if buffer in self.batched:
            self._strides[buffer] = span.layout.strides[0] * span.layout.dtype.size

    def samples(self, view: View, role: Role = "array") -> Span:
        """Returns `view` in all samples, along a new first axis."""
        start, layout = self[view.buffer], view.layout
        stride, remainder = divmod(self._strides.get(view.buffer, 0), layout.dtype.size)
        assert not remainder, "a buffer holds whole elements"
        every = strided(layout.dtype, (self._size, *layout.shape), (stride, *layout.strides), role)
        address = start.address + view.offset
        return Span(start.storage, address, every, True, start.source, start.is_promised)

    def result(self, view: View) -> Span:
        """As `samples`, but no two of them share memory."""
        span = self.samples(view)
        return span if view.buffer in self.batched else copying.copy(span)

    def replay(self, inputs: Sequence[Span]) -> None:
        """Runs the steps, and keeps the buffers of the outputs. `inputs` are as for `_hold`."""
        trace = self._trace
        drawn = [
            _draw_for_each(source, buffer, self._size)
            for source, buffer in zip(trace.sources, trace.inputs[len(inputs) :], strict=True)
        ]
        for buffer, span in zip(trace.inputs, [*inputs, *drawn], strict=True):
            self._hold(buffer, span)
        last_uses = trace.last_uses
        for position, step in enumerate(trace.steps):
            buffers = {view.buffer for view in step.views()}
            if isinstance(step, Callback):
                self._call_for_each(step)
            elif self.batched.isdisjoint(buffers):
                self.run(step)
            elif self._size:
                self._launch(step)
            for buffer in buffers:
                if last_uses[buffer] == position:
                    self.pop(buffer, None)

    def _launch(self, step: Launch) -> None:
        slots, positions = list(step.slots), []
        for k, slot in enumerate(slots):
            if type(slot) is View and slot.buffer in self.batched:
                positions.append(k)
                # A launch on a GPU takes values from the host, but not arrays.
                is_array = slot.layout.shape and slot.layout.role == "array"
                slots[k] = self.samples(slot, "array" if is_array else "value")
            elif type(slot) is View:
                slots[k] = self.span(slot)
        launch(step.program.batched(tuple(positions)), slots)

    def _call_for_each(self, step: Callback) -> None:
        arguments = [(self.samples(view), view.layout) for view in step.slots]
        calls = [
            step.call([span.seen_as(one, k * span.layout.strides[0]) for span, one in arguments])
            for k in range(self._size)
        ]
        for view, results in zip(step.results, zip(*calls, strict=True), strict=False):
            for k, result in enumerate(results):
                copying.assign(indexing.view(self.samples(view), (k,)), result)


def batched_buffers(trace: Trace, mapped: Iterable[Buffer]) -> set[Buffer]:
    """Returns the buffers that differ between samples, or are written together with such."""
    pending, writes_beside = list(mapped), defaultdict[Buffer, list[list[Buffer]]](list)
    for step in trace.steps:
        written = [view.buffer for view in step.written()]
        if isinstance(step, Callback):
            pending += written
        for view in step.views():
            writes_beside[view.buffer].append(written)
    batched: set[Buffer] = set()
    while pending:
        if (buffer := pending.pop()) not in batched:
            batched.add(buffer)
            pending += [each for written in writes_beside[buffer] for each in written]
    return batched


def _draw_for_each(source: Callable[[], Span], buffer: Buffer, size: int) -> Span:
    """Returns a value of `source` for each sample. An enclosing recording draws at each run."""

    layout = dense(U8, (max(size, 1), buffer.nbytes))

    def draw() -> Span:
        values = stack([source() for _ in range(max(size, 1))])
        return values.seen_as(layout)

    if recorder := current_recorder():
        return recorder.add_source(layout, draw)
    return draw()
