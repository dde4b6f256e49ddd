"""Records a span function together with its pullback, as two traces that can run far apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from undertow.interop import seeds
from undertow.interop.captures import intercept
from undertow.interop.derivatives import LaunchTape
from undertow.interop.functions import SpanFunction
from undertow.interop.specs import ArraySpec, spec_of_span
from undertow.interop.tracing import PureRecorder
from undertow.runtime.launch.dispatch import without_transforms
from undertow.runtime.memory.storage import Span
from undertow.transforms.tracing.planning import Arena
from undertow.transforms.tracing.pruning import without_dead_launches, without_needless_copies
from undertow.transforms.tracing.trace import Buffer, Launch, Step, Trace, View


class NotReplayable(Exception):
    """A function depends on more than its arguments, so one run cannot stand for the next."""


class Stages(NamedTuple):
    """`forward` takes the arguments and then `saved`, which it fills, and returns the results.

    `backward` takes `saved`, which it may overwrite, and then a cotangent for each result at the
    positions in `outputs`. It returns the gradients. Both make the launches that eager code would.
    """

    forward: Trace
    backward: Trace
    saved: Buffer
    outputs: list[int]


def stage(
    f: SpanFunction, specs: Sequence[ArraySpec], active: Sequence[int], memory: int | None
) -> Stages:
    """Raises `NotReplayable`, or whatever stops `f` from running without values."""
    recorder = without_transforms(PureRecorder)
    steps, reached = recorder.steps, (recorder.impurities, recorder.captures)
    outputs: list[int] = []
    cut = count = 0

    def body() -> list[Span]:
        nonlocal cut, count
        spans, tape = [*map(recorder.add_argument, specs)], LaunchTape(memory)
        results = [*map(recorder.recorded_copy, tape.record(f, spans, active))]
        cut, count = len(steps), len(results)
        outputs.extend(k for k, span in enumerate(results) if span.layout.dtype.is_inexact)
        cotangents = [recorder.add_argument(spec_of_span(results[k])) for k in outputs]
        return [*results, *map(recorder.recorded_copy, tape.pull_back(outputs, cotangents, True))]

    with seeds.Stream(_refuse), intercept(_refuse):
        whole = recorder.record(body)
    # A result that is not used gets zeros for a cotangent, which a user's rule might turn into NaN.
    has_rules = any(step.program.has_reverse_rules for step in steps if isinstance(step, Launch))
    is_on_host = all(buffer.device == "cpu" for buffer in whole.last_uses())
    if any(reached) or not is_on_host or (has_rules and len(outputs) > 1):
        raise NotReplayable
    forward = Trace(whole.inputs[: len(specs)], [], steps[:cut], whole.outputs[:count])
    backward = Trace(whole.inputs[len(specs) :], [], steps[cut:], whole.outputs[count:])
    backward = without_dead_launches(backward, keeps_errors=False)
    saved, offsets = _shared_block(forward, backward)
    forward.inputs, backward.inputs = [*forward.inputs, saved], [saved, *backward.inputs]
    for trace in forward, backward:
        trace.steps = [_relocated(step, saved, offsets) for step in trace.steps]
    forward = without_needless_copies(without_dead_launches(forward))
    return Stages(forward, without_needless_copies(backward), saved, outputs)


def _refuse(*_: object) -> Any:
    raise NotReplayable


def _shared_block(forward: Trace, backward: Trace) -> tuple[Buffer, dict[Buffer, int]]:
    """Lays out in one buffer all that `forward` writes and `backward` uses."""
    written, arena = forward.written(), Arena()
    shared = [buffer for buffer in backward.last_uses() if buffer in written]
    if any(buffer.contents for buffer in shared):
        raise NotReplayable
    offsets = {buffer: arena.take(buffer.nbytes) for buffer in shared}
    return Buffer("input", arena.size, "cpu", is_zeroed=any(x.is_zeroed for x in shared)), offsets


def _relocated(step: Step, block: Buffer, offsets: dict[Buffer, int]) -> Step:
    slots = [
        View(block, offsets[x.buffer] + x.offset, x.layout)
        if type(x) is View and x.buffer in offsets
        else x
        for x in step.slots
    ]
    return step._replace(slots=slots)
