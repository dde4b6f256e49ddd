"""What `ut.vmap` returns: a function that records one sample, and replays that on the batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from undertow.ir.types import U8
from undertow.runtime.array import copying, indexing
from undertow.runtime.array.host_array import as_span, deliver, kind_among, wrap
from undertow.runtime.launch.dispatch import is_recording
from undertow.runtime.memory import foreign
from undertow.runtime.memory.layout import Layout, dense, strided
from undertow.runtime.memory.storage import Span, ValueNeeded
from undertow.transforms import trees
from undertow.transforms.arguments import is_numeric, name_of, parameter_name
from undertow.transforms.recorded_function import RecordedFunction
from undertow.transforms.tracing.batching import BatchMemory, batched_buffers
from undertow.transforms.tracing.calls import is_array
from undertow.transforms.tracing.current import current_recorder
from undertow.transforms.tracing.pruning import optimised, without_dead_launches
from undertow.transforms.tracing.refusals import asks_for_value, value_needed
from undertow.transforms.tracing.replaying import Memory
from undertow.transforms.tracing.sample_recorder import SampleRecorder
from undertow.transforms.tracing.trace import Trace

_WORTH_FUSING = 128 << 10  # This is the size of a batch's largest array, in bytes.


class _Argument(NamedTuple):
    """A mapped array. The first axis of `span` is the batch."""

    name: str
    given: Any
    span: Span

    @property
    def sample(self) -> Layout:
        layout = self.span.layout
        return strided(layout.dtype, layout.shape[1:], layout.strides[1:])


class Mapped(RecordedFunction):
    _transform = "vmap"

    def __init__(self, f: Callable[..., Any], in_axes: Any, out_axes: Any) -> None:
        super().__init__(f)
        self._in_axes, self._out_axes = in_axes, out_axes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self._f, args, kwargs, self._in_axes)
        try:
            trace = call.record()
        except (ValueNeeded, ValueError) as error:
            if not asks_for_value(error):
                raise
            refusal = value_needed(self._f, error, "vmap", ValueError)
            refusal.add_note(
                "Python sees only values that are the same for all samples, and under ut.jit none. "
                "To index a NumPy array by a mapped value, pass it through ut.asarray first."
            )
            raise refusal from None
        # Launches cannot be fused once they are batched, but fusing takes time.
        is_large = is_recording() or call.nbytes(trace) >= _WORTH_FUSING
        return call.run((optimised if is_large else without_dead_launches)(trace), self._out_axes)

    def _state(self) -> dict[str, Any]:
        return {"f": self._f, "in_axes": self._in_axes, "out_axes": self._out_axes}


class _Call:
    """One call of a mapped function. An array that is passed twice is one of `_arguments`."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], in_axes: Any
    ) -> None:
        self._f, self._args, self._kwargs = f, args, kwargs
        if not isinstance(in_axes, tuple | list):
            in_axes = (in_axes,) * len(args)
        if len(in_axes) != len(args):
            raise ValueError(
                f"`in_axes` has {len(in_axes)} entries, but `{name_of(f)}` was given "
                f"{len(args)} positional arguments"
            )
        self._arguments: list[_Argument] = []
        # Each argument has its leaves, and for each of them a position in `_arguments` or None.
        self._leaves = [
            [(x, self._position(name, x, axis)) for name, x, axis in _with_axes(tree, axes, name)]
            for name, tree, axes in [
                *((parameter_name(f, k), x, in_axes[k]) for k, x in enumerate(args)),
                *((name, x, 0) for name, x in kwargs.items()),
            ]
        ]
        sizes = {argument.span.shape[0]: argument.name for argument in self._arguments}
        if not sizes:
            raise ValueError(f"ut.vmap needs an argument of `{name_of(f)}` to map over")
        if len(sizes) > 1:
            found = ", and ".join(f"`{name}` has {size}" for size, name in sizes.items())
            raise ValueError(f"mapped arguments must have as many samples each, but {found}")
        (self._size,) = sizes

    def _position(self, name: str, x: Any, axis: int | None) -> int | None:
        if axis is None:
            return None
        if not is_array(x):
            raise ValueError(
                f"ut.vmap cannot map over `{name}`, of type {type(x).__name__}; "
                "pass it by position, with None for it in `in_axes`"
            )
        span = as_span(x, f"`{name}`")
        span = span if span.source is None else foreign.claimed(span)
        axes = list(range(len(span.shape)))
        first = axes.pop(_checked_axis(axis, len(axes), name))
        span = indexing.transpose(span, [first, *axes])
        for position, earlier in enumerate(self._arguments):
            if earlier.span.is_same_view(span) and earlier.span.writeable == span.writeable:
                return position
        self._arguments.append(_Argument(name, x, span))
        return len(self._arguments) - 1

    def record(self) -> Trace:
        # A sample that is not dense is copied, since its bytes may lie among those of the others.
        self._inputs = [x.span if x.sample.dense else copying.copy(x.span) for x in self._arguments]
        firsts = [self._first_sample(span) for span in self._inputs]
        enclosing, recorder = current_recorder(), SampleRecorder()

        def run_python() -> list[Span]:
            samples = []
            for argument, first in zip(self._arguments, firsts, strict=True):
                sample = recorder.add_input(argument.sample.packed(), first)
                sample.writeable = argument.span.writeable
                samples.append(wrap(sample))
            values = [
                tree
                if all(k is None for _, k in leaves)
                else trees.rebuild(tree, [x if k is None else samples[k] for x, k in leaves], True)
                for tree, leaves in zip(
                    [*self._args, *self._kwargs.values()], self._leaves, strict=True
                )
            ]
            count = len(self._args)
            keywords = dict(zip(self._kwargs, values[count:], strict=True))
            result = self._f(*values[:count], **keywords)
            results = trees.named_leaves(result, "the result", deep=True)
            self._result = trees.structure(result)
            if enclosing:
                enclosing.masks += recorder.masks
            for name, x in results:
                if not is_numeric(x):
                    raise TypeError(
                        f"ut.vmap needs arrays and numbers, but {name} is a {type(x).__name__}"
                    )
            return [as_span(x, name) for name, x in results]

        return recorder.record(run_python)

    def _first_sample(self, span: Span) -> Span:
        """Returns the bytes of one sample, on which callbacks are run while they are recorded."""
        nbytes = dense(span.layout.dtype, span.shape[1:]).nbytes
        layout = dense(U8, (nbytes,))
        return span.seen_as(layout) if self._size else copying.zeros(layout, span.storage.device)

    def nbytes(self, trace: Trace) -> int:
        made = [buffer.nbytes for buffer in trace.written]
        return self._size * max(made, default=0)

    def run(self, trace: Trace, out_axes: Any) -> Any:
        is_written = self._check_writes(trace)
        memory = BatchMemory(trace, self._size, batched_buffers(trace, trace.inputs))
        try:
            memory.replay(self._inputs)
        finally:
            for argument, span, written in zip(
                self._arguments, self._inputs, is_written, strict=True
            ):
                if written and span is not argument.span:
                    copying.assign(argument.span, span)
                if written and (kind := foreign.kind_of(argument.given)):
                    kind.was_written(argument.given)
        kind = kind_among(x for leaves in self._leaves for x, _ in leaves)
        axes = _with_axes(self._result, out_axes, "the result")
        results = []
        for view, (name, _, axis) in zip(trace.outputs, axes, strict=True):
            if axis is not None:
                span = memory.result(view)
                order = list(range(1, len(span.shape)))
                order.insert(_checked_axis(axis, len(span.shape), name), 0)
                span = indexing.transpose(span, order)
            elif view.buffer in memory.batched:
                raise ValueError(f"`out_axes` is None for {name}, which differs between samples")
            else:
                span = memory.span(view)
            results.append(deliver(span, kind))
        return trees.rebuild(self._result, results, deep=True)

    def _check_writes(self, trace: Trace) -> list[bool]:
        """Refuses writes that samples would share. Returns whether each argument is written."""
        written, name = trace.written, name_of(self._f)
        if any(buffer.kind == "captured" for buffer in written):
            raise ValueError(
                f"`{name}` writes an array that is unmapped or captured, which all samples share; "
                "write a copy of it that the function makes, or map over it"
            )
        is_written = [buffer in written for buffer in trace.inputs[: len(self._arguments)]]
        if not any(is_written):
            return is_written
        views = {view for step in trace.steps for view in step.views()}
        captured = [Memory(set()).span(view) for view in views if view.buffer.kind == "captured"]
        for argument in (x for x, w in zip(self._arguments, is_written, strict=True) if w):
            others = [x.span for x in self._arguments if x is not argument]
            span = argument.span
            if span.layout.overlaps_itself or any(map(span.overlaps, others + captured)):
                raise ValueError(
                    f"`{name}` writes `{argument.name}`, whose samples share memory with one "
                    "another or with another array; pass a copy of it"
                )
        return is_written


def _checked_axis(axis: int, rank: int, name: str) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"ut.vmap cannot use axis {axis} of `{name}`, which has {rank} axes")
    return axis % rank


def _with_axes(tree: Any, axes: Any, name: str) -> list[tuple[str, Any, int | None]]:
    """Returns the name, value and axis of each leaf. One axis may stand for a whole container."""
    if axes is None or isinstance(axes, int | np.integer):
        axis = None if axes is None else int(axes)
        return [(path, x, axis) for path, x in trees.named_leaves(tree, name, deep=True)]
    parts, given = trees.parts(tree, name), trees.parts(axes, name)
    if parts is None or given is None or parts.keys() != given.keys():
        raise ValueError(f"the axes for `{name}` must be an int, None, or a container like it")
    return [leaf for key, (path, x) in parts.items() for leaf in _with_axes(x, given[key][1], path)]
