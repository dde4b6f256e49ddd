"""Calls a function by its trace, which `vmap` can map, and to which captured tensors are inputs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from undertow.interop import seeds, tracing
from undertow.interop.captures import intercept, undeclared_input
from undertow.interop.functions import PLACEHOLDER, SCALAR_TYPES, Call
from undertow.interop.purity import purity_test
from undertow.interop.torch import autograd, captures, eager
from undertow.interop.torch.batching import TracedTarget
from undertow.interop.torch.computations import Computation, specs_of
from undertow.interop.torch.tensors import spec_of
from undertow.runtime.array.host_array import Array, wrap
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings

_MOST_KINDS = 64


class _Traced(NamedTuple):
    replay: Computation
    structure: Any
    is_current: Callable[[], bool] | None  # Only the trace of a pure function serves again.


def call_trace(computation: Computation, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the results of a node that replays the call, or raises `UndeclaredInput`."""
    target, call, inputs = computation.target, computation.call, list(tensors)
    kind = None if target.is_operator else _kind_of(call.template, tensors)
    traced = target.replays.get(kind) if kind else None
    if traced and traced.is_current():
        call.structure = traced.structure
    else:
        trace, captured = _trace(computation, tensors)
        inputs += captured
        is_kept = kind and not (captured or trace.reads_other_arrays)
        replay = _replay(trace, computation, len(inputs))
        traced = _Traced(replay, call.structure, purity_test(target.f) if is_kept else None)
        if traced.is_current:
            if len(target.replays) >= _MOST_KINDS:
                target.replays.clear()
            target.replays[kind] = traced
    return autograd.apply(traced.replay, inputs)[:-1]


def _kind_of(template: Any, tensors: Sequence[Tensor]) -> Hashable | None:
    """Returns all that a pure function can tell of its arguments, or None if that is unclear."""
    args, kwargs = template
    if all(x is PLACEHOLDER or type(x) in SCALAR_TYPES for x in (*args, *kwargs.values())):
        return _Traced, settings.options, repr(template), *specs_of(tensors)
    return None


def _replay(trace: tracing.TracedFunction, computation: Computation, count: int) -> Computation:
    def replay(*arrays: Array) -> list[Array]:
        return [wrap(span) for span in trace([array._span for array in arrays])]

    replay.__name__ = computation.name
    target = TracedTarget(replay, computation.target.memory, trace.trace)
    return Computation(target, Call(replay, ([PLACEHOLDER] * count, {})))


def _trace(
    computation: Computation, tensors: Sequence[Tensor]
) -> tuple[tracing.TracedFunction, list[Tensor]]:
    """Traces a call under the caller's transforms. Returns the trace and its added inputs."""
    captured: list[Tensor] = []

    def run(spans: Sequence[Span], add_input: tracing.AddInput) -> list[Span]:
        def add(tensor: Tensor) -> Span:
            captured.append(tensor)
            return add_input(spec_of(tensor))

        def capture(tensor: Tensor, number: int) -> Span | None:
            return add(captures.snapshot(tensor)) if captures.is_tracked(tensor) else None

        with (
            intercept(captures.NumberingHook(capture)),
            seeds.Stream(lambda: wrap(add(eager.draw_seed()))),
        ):
            return computation.call(spans)

    try:
        trace = tracing.trace_with_captures(run, specs_of(tensors), computation.name)
    except tracing.ShapesUnknown as error:
        raise undeclared_input(computation.name, "PyTorch") from error.__cause__
    if not trace.is_replayable:
        raise undeclared_input(computation.name, "PyTorch")
    return trace, captured
