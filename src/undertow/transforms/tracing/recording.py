"""One kind of call of a jitted function: its trace, and how to run that on new arguments."""

import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np

from undertow.analysis.effects import codes_run
from undertow.caching import cached_property
from undertow.runtime import profiling
from undertow.runtime.array.host_array import as_span, deliver, kind_among, wrap
from undertow.runtime.devices import GPU_BACKENDS, opened
from undertow.runtime.launch.dispatch import is_recording, live, require_reach, running
from undertow.runtime.memory import foreign, host_memory
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.tracing.calls import Call, is_array
from undertow.transforms.tracing.current import current_recorder
from undertow.transforms.tracing.losses import is_loss_recorded, seeded_scale, with_composed_loss
from undertow.transforms.tracing.pruning import optimised
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.refusals import require_unswapped
from undertow.transforms.tracing.replaying import Replay
from undertow.transforms.tracing.shared_memory import tensor_under
from undertow.transforms.tracing.trace import Launch, View
from undertow.transforms.trees import Template

# Up to this many bytes, a result that NumPy allocates costs less than one from the pool.
_MOST_FROM_NUMPY = 16 << 10


class WrongExpectation(Exception):
    """A run did not go as its recording expected, so its results are of no use."""


class FrameworkCapture(Exception):
    """A function captured a framework's array, and the `wrap` around it must see that each time."""


def is_wrapped() -> bool:
    """Whether `wrap`, or another recording, is watching for the arrays of frameworks."""
    return foreign.interception.hook is not None


class Recording:
    """A run of `f`. The groups of arguments at `pinned` are taken for captured arrays."""

    def __init__(
        self, f: Callable[..., Any], call: Call, recorder: Recorder, pinned: Collection[int] = ()
    ) -> None:
        self._options, self._is_first_stage = settings.options, recorder.is_first_stage
        self._groups = [n for n in range(len(call.groups)) if n not in pinned]
        self.captures_framework_arrays = False
        self._seen_tensors: list[weakref.ref[Any]] = []
        self._is_wrapped, hook = is_wrapped(), foreign.interception.hook
        try:
            foreign.interception.hook = self._note_framework_array
            trace = recorder.record(lambda: self._run_python(f, call, recorder))
        finally:
            foreign.interception.hook = hook
        self._trace = trace = optimised(trace)
        self._written = trace.written
        self._writes_outside = any(buffer.kind != "local" for buffer in self._written)
        self._captured = trace.captured_ranges()
        # The tensors that the function used may have been temporary views, so ours are watched too.
        ours = [tensor_under(span.storage) for span in self._captured.values()]
        tensors = [*ours, *(reference() for reference in self._seen_tensors)]
        self._tensors = [(weakref.ref(x), _tensor_state(x)) for x in tensors if x is not None]
        owners = [x.storage.owner for b, x in self._captured.items() if b in self._written]
        self._writeable = [x for x in owners if isinstance(x, np.ndarray) and x.flags.writeable]
        self._active = [span.storage for span in self._captured.values() if span.storage.shadows]
        buffers = trace.last_uses
        self._is_native = self._options.is_native and all(x.device == "cpu" for x in buffers)
        self._has_small_results = self._is_native and _are_small_and_separate(trace.outputs)

    def _note_framework_array(self, x: Any) -> None:
        if hasattr(x, "data_ptr"):
            self._seen_tensors.append(weakref.ref(x))
        self.captures_framework_arrays = True
        if self._is_wrapped:
            raise FrameworkCapture

    def _run_python(self, f: Callable[..., Any], call: Call, recorder: Recorder) -> list[Span]:
        spans = list(call.spans)
        for group in (call.groups[n] for n in self._groups):
            whole = call.bytes_of(group)
            storage = recorder.add_input(whole.layout, whole).storage
            for k, offset in zip(group.members, call.offsets(group), strict=True):
                like = spans[k]
                spans[k] = Span(storage, storage.start + offset, like.layout, like.writeable)
        args, kwargs = call.template.fill(given := [wrap(span) for span in spans])
        arrays: list[Any] = []
        self._result = Template(f(*args, **kwargs), is_array, arrays)
        require_unswapped(f, (args, kwargs), given, arrays)
        self._masks = recorder.masks
        self._tests = [test for _, test in recorder.expectations]
        return [as_span(x, "a result") for x in arrays] + [x for x, _ in recorder.expectations]

    @property
    def captures_traced_arrays(self) -> bool:
        """Whether it belongs to the one run of an enclosing recording."""
        return any(span.storage.is_traced for span in self._captured.values())

    @property
    def is_stale(self) -> bool:
        """Whether something that it captured has changed in a way that calls for other launches."""
        if not (self._masks or self._writeable or self._tensors or self._active):
            return False
        if any(host_memory.peek(mask).tobytes() != contents for mask, contents in self._masks):
            return True
        if not (all(x.flags.writeable for x in self._writeable) or is_recording()):
            return True
        for reference, state in self._tensors:
            if (tensor := reference()) is not None and _tensor_state(tensor) != state:
                return True
        return not all(storage.shadows for storage in self._active)

    @property
    def expects_values(self) -> bool:
        """Whether a run may raise `WrongExpectation`."""
        return bool(self._tests)

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether a run has no effect but its results."""
        steps = self._trace.steps
        if self._trace.sources or self._writes_outside:
            return False
        programs = {step.program if isinstance(step, Launch) else None for step in steps}
        return all(p and codes_run(p.function).isdisjoint(("print", "external")) for p in programs)

    def aliases(self, call: Call) -> dict[int, Hashable]:
        """Returns where each group of arguments lies that shares written memory with a capture."""
        found: dict[int, Hashable] = {}
        for buffer, used in self._captured.items() if self._writes_outside else ():
            for n, argument in zip(self._groups, self._trace.inputs, strict=False):
                group = call.groups[n]
                is_written = buffer in self._written or argument in self._written
                if is_written and call.spans[group.members[0]].storage is used.storage:
                    if (given := call.bytes_of(group)).overlaps(used):
                        found[n] = given.storage, given.offset
        return found

    def __call__(self, call: Call) -> Any:
        if self._masks and (recorder := current_recorder()):
            recorder.masks += self._masks
        inputs = [call.bytes_of(call.groups[n]) for n in self._groups]
        inputs += [source() for source in self._trace.sources]
        kind = kind_among(call.variables)
        try:
            if running.transform or (profiling.active and not self._is_native) or not self._native:
                outputs = self._run_from_python(inputs)
            elif kind is foreign.NUMPY and self._has_small_results:
                return self._result_of(self._run_into_numpy(self._addresses(call, inputs)))
            else:
                outputs = self._native(self._addresses(call, inputs))
        finally:
            if self._writes_outside:
                self._report_writes(call)
        count = len(outputs) - len(self._tests)
        values = [deliver(span, kind) for span in outputs[:count]]
        return self._result_of([*values, *map(host_memory.read_number, outputs[count:])])

    def _result_of(self, values: list[Any]) -> Any:
        """Builds the function's result. The last of `values` are the numbers that are tested."""
        for test in reversed(self._tests):
            if not test(float(values.pop())):
                raise WrongExpectation
        return self._result.fill(values)

    def _run_from_python(self, inputs: list[Span]) -> list[Span]:
        if self._is_first_stage and self._is_native and is_loss_recorded() and self._loss:
            return self._loss([*inputs, seeded_scale()])
        return self._replay(inputs)

    def _run_into_numpy(self, addresses: list[int]) -> list[Any]:
        arrays = [np.empty(x.layout.shape, x.layout.dtype.numpy) for x in self._trace.outputs]
        self._native.run(addresses, map(host_memory.address_of, arrays))
        return [array if array.shape else array[()] for array in arrays]

    def _addresses(self, call: Call, inputs: list[Span]) -> list[int]:
        """Announces the writes of a native run, and returns where its external buffers start."""
        if live:
            require_reach([*call.spans, *self._captured.values()])
        used = [*zip(self._trace.inputs, inputs, strict=True), *self._captured.items()]
        for buffer, span in used:
            if span.known().storage.watchers and buffer in self._written:
                span.before_write()
        # The addresses are read last, because a lazy copy moves when it is about to be written.
        starts = [*inputs, *(buffer.contents for buffer in self._captured if buffer.contents)]
        return [span.address for span in starts]

    def _report_writes(self, call: Call) -> None:
        """Tells other libraries of the writes to their arrays."""
        for n, buffer in zip(self._groups, self._trace.inputs, strict=False):
            for k in call.groups[n].members if buffer in self._written else ():
                if kind := foreign.kind_of(call.variables[k]):
                    kind.was_written(call.variables[k])
        for buffer, span in self._captured.items():
            if buffer in self._written and (tensor := tensor_under(span.storage)) is not None:
                foreign.KINDS["torch", "Tensor"].was_written(tensor)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._trace)

    @cached_property
    def _loss(self) -> Replay | None:
        trace = with_composed_loss(self._trace)
        return Replay(trace) if trace else None

    @cached_property
    def _native(self) -> Any:
        """The replay that runs no Python between launches, or None. Both kinds load LLVM."""
        trace, options = self._trace, self._options
        external = [*trace.inputs, *self._captured]
        if self._is_native:
            from undertow.transforms.tracing.native import NativeReplay

            return NativeReplay(trace, external, options)
        if not (opened or options.backend in GPU_BACKENDS):
            return None
        from undertow.transforms.tracing.graphs import graph_replay

        return graph_replay(trace, external, options, fetched=len(self._tests))


def _are_small_and_separate(outputs: list[View]) -> bool:
    """Whether each is a plain array or a number that fills a small buffer of its own."""
    return len({view.buffer for view in outputs}) == len(outputs) and all(
        view.is_whole
        and view.layout.nbytes <= _MOST_FROM_NUMPY
        and (view.layout.role == "array" or not view.layout.shape)
        for view in outputs
    )


def _tensor_state(tensor: Any) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad
