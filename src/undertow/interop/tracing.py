"""Lists the launches that a span function makes, without running those that need its inputs.

Memory that depends on the inputs is marked `is_traced`, so host code that asks for a value from it
raises `ValueNeeded`. Whatever does not depend on them is computed at once, and becomes a constant.
That is how this differs from the recorder of `ut.jit`, whose traces and passes it shares.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from undertow.caching import cached_property
from undertow.frontend.definitions.builtin import scalar_type
from undertow.interop.functions import SpanFunction, without_transforms
from undertow.interop.specs import ArraySpec
from undertow.ir.types import FROM_NUMPY, U8, U64
from undertow.runtime.array import kernels
from undertow.runtime.launch.dispatch import (
    Slots,
    Transform,
    execute,
    replaying,
    tell_watchers,
)
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import (
    UNCLAIMED,
    Span,
    Storage,
    Untouched,
    ValueNeeded,
    allocate,
    shape_only,
)
from undertow.runtime.options import settings
from undertow.transforms.shadow import covers
from undertow.transforms.tracing.fusing import fuse_launches
from undertow.transforms.tracing.replaying import Replay
from undertow.transforms.tracing.trace import Buffer, Launch, Step, Trace, View

# Adds an input to the trace that is being made, and returns the span that stands for it.
AddInput = Callable[[ArraySpec], Span]


@dataclass(eq=False)
class TracedFunction:
    """A span function as a trace, in which each output fills a buffer that launches write.

    Launches never write an input, or a buffer that has `contents`. The function is not replayable
    if it writes memory that outlives the call, or that host code can read unnoticed. Only its
    `output_specs` are of use then.
    """

    trace: Trace
    is_replayable: bool

    @property
    def output_specs(self) -> list[ArraySpec]:
        layouts = [view.layout for view in self.trace.outputs]
        return [ArraySpec(layout.shape, layout.dtype.numpy) for layout in layouts]

    @cached_property
    def fused(self) -> Trace:
        return self.trace if settings.options.debug else fuse_launches(self.trace)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.fused)

    def __call__(self, spans: Sequence[Span]) -> list[Span]:
        """Replays the launches under the running transforms. The arguments must be dense."""
        return self._replay(spans)


class ShapesUnknown(TypeError):
    """A function cannot be traced for the shapes of its results."""


def trace(f: SpanFunction, specs: Sequence[ArraySpec], name: str) -> TracedFunction:
    """Traces `f`, which errors call `name`, on arguments with these specs."""
    return trace_with_captures(lambda spans, _: f(spans), specs, name)


def trace_with_captures(
    f: Callable[[Sequence[Span], AddInput], list[Span]], specs: Sequence[ArraySpec], name: str
) -> TracedFunction:
    """Traces a function that may add inputs as it runs. They follow those given by `specs`."""

    tracer = without_transforms(_Tracer)

    def body() -> TracedFunction:
        results = f([tracer.add_input(spec) for spec in specs], tracer.add_input)
        outputs = [tracer.add_output(span) for span in results]
        recorded = Trace(list(tracer.inputs), [], tracer.launches, outputs)
        return TracedFunction(recorded, tracer.is_replayable)

    try:
        return without_transforms(lambda: tracer.run(body))
    except ValueNeeded as error:
        raise ShapesUnknown(
            f"the shapes that `{name}` returns are needed before it runs, but its host "
            "code depends on the values in its arguments; say what they are with "
            "`wrap(f, out=...)`, a function from the arguments' shapes and dtypes to the result's"
        ) from error


class _Tracer(Transform):
    """Records launches. The shadow of a traced storage is the `Buffer` that stands for it."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Step] = []
        self.is_replayable = True
        self.inputs: dict[Buffer, Layout] = {}
        self._outputs: set[Buffer] = set()
        self._local: set[Storage] = set()  # These were made during the trace, and hold constants.
        self._constants: dict[tuple[int, int], Buffer] = {}
        self._claimed: list[Storage] = []  # This only keeps the storages of plain arrays alive.

    def _start(self) -> None:
        super()._start()
        replaying.add(self)

    def _stop(self) -> None:
        for reference in list(self._active):
            if storage := reference():
                storage.is_traced = False
        super()._stop()

    def allocated(self, span: Span, zeroed: bool) -> None:
        self._local.add(span.storage)
        Untouched(span.storage, _Tracer, zeroed)

    def add_input(self, spec: ArraySpec) -> Span:
        span = allocate(dense(FROM_NUMPY[spec.dtype], spec.shape))
        self.inputs[self._new_buffer(span.storage, "input")] = span.layout
        return span

    def add_output(self, span: Span) -> View:
        """Returns a view of a buffer that holds this result and nothing else."""
        buffer: Any = span.storage.shadows.get(self)
        is_unused = buffer and buffer not in self.inputs and buffer not in self._outputs
        if not (is_unused and covers(span.layout, buffer.nbytes)):
            original, span = span, allocate(span.layout.packed())
            buffer = self._new_buffer(span.storage)
            self._record_fill(span, original)
        self._outputs.add(buffer)
        return self._view_of(span)

    def launch(self, program: Program, slots: Slots) -> None:
        for k in program.fills:
            if covers(slots[k].layout, slots[k].storage.nbytes):
                self._local.add(slots[k].storage)
        is_constant = not any(slots[k].storage.is_traced for k in program.arrays)
        if is_constant and all(self._is_local(slots[k]) for k in program.writes):
            execute(program, slots)
            return
        slots = list(slots)
        # Nothing runs yet, but a launch tape must still save the values that will be overwritten.
        for k in program.writes:
            watchers = slots[k].storage.watchers
            untouched = watchers.pop(_Tracer, None)
            if watchers:
                tell_watchers(program, slots, k)
            if untouched:
                watchers[_Tracer] = untouched
        for k in program.writes:
            slots[k] = self._make_writeable(slots[k], is_filled=k in program.fills)
        self._record(program.with_serial_atomics, slots)

    def _record(self, program: Program, slots: Slots) -> None:
        views = list(slots)
        for k in program.arrays:
            is_used = k in program.reads or k in program.writes
            views[k] = self._view_of(slots[k]) if is_used else shape_only(slots[k].layout)
        self.launches.append(Launch(program, views))

    def _record_fill(self, target: Span, value: Any) -> None:
        kernels.elementwise(scalar_type(target.layout.dtype), [value], target, self._record)

    def _is_local(self, span: Span) -> bool:
        storage = span.storage
        return storage in self._local and not (storage.is_foreign or span.is_volatile)

    def _new_buffer(self, storage: Storage, kind: Literal["input", "local"] = "local") -> Buffer:
        self._local.discard(storage)
        self.activate(storage, buffer := Buffer(kind, storage.nbytes, "cpu"))
        storage.is_traced = True
        return buffer

    def _make_writeable(self, span: Span, is_filled: bool) -> Span:
        """Gives the span's storage a buffer that launches may write, with its present contents."""
        if span.storage is UNCLAIMED:
            self._claimed.append(storage := foreign.claim(span.source))
            span = Span(storage, span.view[0], span.layout, source=span.source)
        storage = span.storage
        buffer = storage.shadows.get(self)
        if buffer and buffer not in self.inputs:
            return span
        self.is_replayable &= bool(buffer) or self._is_local(span)
        nbytes = storage.nbytes
        untouched: Any = storage.watchers.get(_Tracer)
        whole = Span(storage, storage.start, self.inputs[buffer] if buffer else _integers(nbytes))
        if (is_filled and covers(span.layout, nbytes)) or (untouched and not untouched.zeroed):
            self._new_buffer(storage)
        elif untouched:
            self._new_buffer(storage)
            self._record_fill(whole, whole.layout.dtype.numpy.type(0))
        else:
            before = Storage(0, nbytes, None)
            before.shadows[self] = self._view_of(whole).buffer
            self._new_buffer(storage)
            self._record_fill(whole, Span(before, 0, whole.layout))
        return span

    def _view_of(self, span: Span) -> View:
        layout, address = span.layout, span.view[0]
        if buffer := span.storage.shadows.get(self):
            return View(buffer, span.offset, layout)
        if not address:  # The array is empty.
            return View(Buffer("local", 0, "cpu"), 0, layout)
        extent = dense(U8, (layout.high - layout.low,))
        contents = Span(span.storage, address + layout.low, extent)
        buffer = self._constants.get(key := (address + layout.low, extent.size))
        if not (buffer and buffer.contents and host_memory.same_bytes(buffer.contents, contents)):
            host_memory.copy(constant := allocate(extent), contents)
            buffer = self._constants[key] = Buffer("local", extent.size, "cpu", constant)
        return View(buffer, -layout.low, layout)


def _integers(nbytes: int) -> Layout:
    """Returns a layout that reads the bytes as integers, which are never differentiated."""
    return dense(U8, (nbytes,)) if nbytes % 8 else dense(U64, (nbytes // 8,))
