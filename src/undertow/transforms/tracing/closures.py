"""Turns the arrays that a function captures into arguments, so that a custom rule can see them."""

from collections.abc import Callable
from typing import Any

from undertow.ir.types import U8, DType
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array, as_span, wrap
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span
from undertow.transforms.tracing.pruning import without_dead_launches
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.replaying import Replay
from undertow.transforms.tracing.trace import Buffer, Trace


def without_captures(f: Callable[[Any], Any], x: Array) -> tuple[Callable[..., Any], list[Array]]:
    """Returns `g` and `captured`, such that `g(x, *captured)` is `f(x)`, which is one array.

    It records `f`, so it raises `ValueNeeded` if the host code of `f` reads a value. Each of
    `captured` is flat, and covers one block of memory.
    """
    recorder, example = Recorder(), copying.copy(x._span)
    layout = example.layout

    def run() -> list[Span]:
        argument = recorder.add_input(layout, example.seen_as(dense(U8, (layout.nbytes,))))
        return [as_span(f(wrap(argument)), "the result")]

    trace = without_dead_launches(recorder.record(run))
    dtypes = _captured_dtypes(trace)
    given = [trace.inputs[0], *dtypes]
    replay = Replay(Trace([*given, *trace.inputs[1:]], [], trace.steps, trace.outputs))
    written, sources = trace.written, trace.sources
    captured = [
        wrap(buffer.contents.seen_as(dense(dtype, (buffer.nbytes // dtype.size,))))
        for buffer, dtype in dtypes.items()
        if buffer.contents
    ]

    def converted(x: Array, *arrays: Any) -> Array:
        spans = [(x if x.dtype == layout.dtype.numpy else x.astype(layout.dtype.numpy))._span]
        spans += [as_span(array) for array in arrays]
        for k, buffer in enumerate(given):
            if buffer in written or not spans[k].layout.dense:
                spans[k] = copying.copy(spans[k])
        return wrap(replay([*spans, *[source() for source in sources]])[0])

    return converted, captured


def _captured_dtypes(trace: Trace) -> dict[Buffer, DType]:
    """Returns the dtype as which each captured buffer is used. Of several, a float is preferred."""
    dtypes: dict[Buffer, DType] = {}
    for step in trace.steps:
        for buffer, _, layout in step.views():
            if buffer.kind == "captured" and (buffer not in dtypes or layout.dtype.is_float):
                dtypes[buffer] = layout.dtype
    return dtypes
