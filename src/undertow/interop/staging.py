"""Records a span function together with its pullback, as two traces that can run far apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from undertow.interop.captures import intercept
from undertow.interop.derivatives import LaunchTape
from undertow.interop.functions import SpanFunction
from undertow.runtime.array import copying
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.pool import ALIGNMENT
from undertow.runtime.memory.storage import Span
from undertow.transforms.tracing.planning import Arena
from undertow.transforms.tracing.pruning import without_dead_launches, without_needless_copies
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.trace import Buffer, Launch, Step, Trace, View, copy_launch


class NotReplayable(Exception):
    """A function needs Python at each call, or has effects besides its results."""


class Stages(NamedTuple):
    """`forward` takes the arguments and then `saved`, which it fills, and returns the results.

    `backward` takes `saved`, which it may overwrite, and then a cotangent for each result at the
    positions in `outputs`. It returns the gradients. Both make the launches that eager code would,
    and only `forward` reads captured arrays.
    """

    forward: Trace
    backward: Trace
    saved: Buffer
    outputs: list[int]


def _refuse(*_: object) -> Any:
    raise NotReplayable


class _Recorder(Recorder):
    """It takes no step that needs Python, or values."""

    add_source = call_back = _evaluate = _refuse  # type: ignore[assignment]

    def add_argument(self, layout: Layout) -> Span:
        """Returns a dense copy of a new input. It is pruned if it turns out to be needless."""
        return copying.copy(self.add_input(dense(layout.dtype, layout.shape)))


def stage(
    f: SpanFunction, layouts: Sequence[Layout], active: Sequence[int], memory: int | None
) -> Stages:
    """Raises `NotReplayable`, or whatever stops `f` from running without values."""
    recorder = _Recorder(is_final=True)
    steps, masks, outputs = recorder.steps, recorder.masks, list[int]()
    cut = count = 0

    def body() -> list[Span]:
        nonlocal cut, count
        spans, tape = [*map(recorder.add_argument, layouts)], LaunchTape(memory)
        results = [*map(copying.copy, tape.record(f, spans, active) if active else f(spans))]
        cut, count = len(steps), len(results)
        if not active:
            return results
        outputs.extend(k for k, span in enumerate(results) if span.layout.dtype.is_inexact)
        cotangents = [recorder.add_argument(results[k].layout) for k in outputs]
        return [*results, *map(copying.copy, tape.pull_back(outputs, cotangents, is_last=True))]

    with intercept(_refuse):
        whole = recorder.record(body)
    # A result that is not used gets zeros for a cotangent, which a user's rule might turn into NaN.
    has_rules = any(step.program.has_reverse_rules for step in steps if isinstance(step, Launch))
    is_on_host = all(buffer.device == "cpu" for buffer in whole.last_uses)
    is_pure = all(buffer.kind == "local" for buffer in whole.written)
    if masks or not (is_on_host and is_pure) or (has_rules and len(outputs) > 1):
        raise NotReplayable
    forward = Trace(whole.inputs[: len(layouts)], [], steps[:cut], whole.outputs[:count])
    backward = Trace(whole.inputs[len(layouts) :], [], steps[cut:], whole.outputs[count:])
    backward = without_dead_launches(backward, keeps_errors=False)
    forward, backward, saved = _connect(forward, backward)
    forward = without_needless_copies(without_dead_launches(forward))
    return Stages(forward, without_needless_copies(backward), saved, outputs)


def _connect(forward: Trace, backward: Trace) -> tuple[Trace, Trace, Buffer]:
    """Moves all that `backward` needs from `forward` into one new input of both."""
    arena, saved = Arena(), Buffer("input", 0, "cpu")
    shared = [buffer for buffer in backward.last_uses if buffer in forward.written]
    if any(buffer.contents for buffer in shared):
        raise NotReplayable
    offsets = {buffer: arena.take(buffer.nbytes) for buffer in shared}
    first = [_relocated(step, saved, offsets) for step in forward.steps]
    for buffer, used in backward.captured_ranges().items():  # They may change in between.
        low, row = used.offset, used.layout
        skew = used.address % ALIGNMENT
        start = arena.take(skew + row.nbytes) + skew
        first.append(copy_launch(View(buffer, low, row), View(saved, start, row)))
        offsets[buffer] = start - low
    second = [_relocated(step, saved, offsets) for step in backward.steps]
    saved.nbytes, saved.is_zeroed = arena.size, any(buffer.is_zeroed for buffer in shared)
    return (
        Trace([*forward.inputs, saved], [], first, forward.outputs),
        Trace([saved, *backward.inputs], [], second, backward.outputs),
        saved,
    )


def _relocated(step: Step, block: Buffer, offsets: dict[Buffer, int]) -> Step:
    slots = [
        View(block, offsets[x.buffer] + x.offset, x.layout)
        if type(x) is View and x.buffer in offsets
        else x
        for x in step.slots
    ]
    return step._replace(slots=slots)
