"""Records a span function for a framework, which has its shapes but no values.

The recorder is that of `ut.jit`, but the trace is a pure function of its inputs, as frameworks
expect. So whatever does not depend on the inputs is computed at once, and becomes a constant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from undertow.caching import cached_property
from undertow.interop.functions import SpanFunction
from undertow.interop.specs import ArraySpec
from undertow.ir.types import FROM_NUMPY, U8
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import Slots, execute, without_transforms
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, ValueNeeded, allocate
from undertow.transforms.tracing.pruning import optimised
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.replaying import Replay
from undertow.transforms.tracing.trace import Buffer, Trace, View

# Adds an input to the trace that is being made, and returns the span that stands for it.
AddInput = Callable[[ArraySpec], Span]


@dataclass(eq=False)
class TracedFunction:
    """A span function as a trace that writes no input, and whose outputs each fill a buffer.

    The function is not replayable if it writes memory that outlives the call, or that host code
    can read unnoticed. Only its `output_specs` are of use then.
    """

    recorded: Trace
    is_replayable: bool
    reads_other_arrays: bool  # If so, it holds them as they were when it was made.

    @property
    def output_specs(self) -> list[ArraySpec]:
        layouts = [view.layout for view in self.recorded.outputs]
        return [ArraySpec(layout.shape, layout.dtype.numpy) for layout in layouts]

    @cached_property
    def trace(self) -> Trace:
        return optimised(self.recorded)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.trace)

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
    recorder = without_transforms(_PureRecorder)
    impurities, readers = recorder.impurities, recorder.readers

    def body() -> list[Span]:
        results = f([*map(recorder.add_argument, specs)], recorder.add_argument)
        return [recorder.recorded_copy(span) for span in results]

    try:
        return TracedFunction(recorder.record(body), not impurities, bool(readers))
    except ValueNeeded as error:
        raise ShapesUnknown(
            f"the shapes that `{name}` returns are needed before it runs, but its host "
            "code depends on the values in its arguments; say what they are with "
            "`wrap(f, out=...)`, a function from the arguments' shapes and dtypes to the result's"
        ) from error


class _PureRecorder(Recorder):
    """`impurities` lists the launches that write memory which others can reach.

    `readers` lists those that read such memory.
    """

    is_recorder = False  # It takes no callbacks, and reads nothing afresh at a replay.

    def __init__(self) -> None:
        super().__init__()
        self.impurities: list[Program] = []
        self.readers: list[Program] = []
        self._constants: dict[tuple[int, int], Buffer] = {}

    def add_argument(self, spec: ArraySpec) -> Span:
        return self.recorded_copy(self.add_input(dense(FROM_NUMPY[spec.dtype], spec.shape)))

    def recorded_copy(self, span: Span) -> Span:
        """Returns a copy, which is pruned from the trace if it turns out to be needless."""
        return copying.copy(span, super().launch)

    def launch(self, program: Program, slots: Slots) -> None:
        if not all(self._is_own(slots[k]) for k in program.reads):
            self.readers.append(program)
        is_constant = not any(slots[k].storage.is_traced for k in program.arrays)
        if not all(self._is_own(slots[k]) for k in program.writes):
            self.impurities.append(program)
        elif is_constant and program.without_prints is program:
            execute(program, slots)
            return
        super().launch(program.with_serial_atomics, slots)

    def _is_own(self, span: Span) -> bool:
        storage = span.storage
        return storage.serial > self._serial and not (storage.is_foreign or span.is_volatile)

    def _view(self, span: Span) -> View:
        """Makes a constant of what an array that is not traced holds now."""
        storage, layout = span.storage, span.layout
        if self in storage.shadows or self._new in storage.watchers:
            return super()._view(span)
        extent = dense(U8, (layout.high - layout.low,))
        contents = span.seen_as(extent, layout.low)
        buffer = self._constants.get(key := (contents.address, extent.size))
        if not (buffer and buffer.contents and host_memory.same_bytes(buffer.contents, contents)):
            host_memory.copy(constant := allocate(extent), contents)
            buffer = self._constants[key] = Buffer("local", extent.size, "cpu", constant)
        return View(buffer, -layout.low, layout)

    def _keep(self, span: Span) -> Buffer:
        """Does not watch NumPy, since a function that writes its arrays is not replayed."""
        if self._is_own(span):
            return super()._keep(span)
        return Buffer("local", span.storage.nbytes, span.storage.device)

    def _evaluate(self, span: Span) -> Span:
        raise ValueNeeded
