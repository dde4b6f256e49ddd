"""Recorded linear functions of one vector, and how to run one on many vectors at once.

A recording is parted from the saved arrays that it reads. So a later call that makes the same
launches on other values finds it transposed, fused and compiled already.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from undertow.autodiff.linearity import is_linear
from undertow.backends.locks import compiler_lock
from undertow.caching import cached_property
from undertow.ir.operations import ALLOCATIONS
from undertow.ir.types import I32, U8, DType
from undertow.passes.labels import Labels
from undertow.passes.widen import Direction
from undertow.runtime.array import copying
from undertow.runtime.launch.dispatch import running
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, shape_only
from undertow.runtime.options import Options, settings
from undertow.transforms.directions.programs import Kind
from undertow.transforms.directions.rewriting import (
    in_place,
    launches,
    peak_bytes,
    wide_slots,
    widened,
    without_dead_writes,
)
from undertow.transforms.reverse import Reverse
from undertow.transforms.tracing.fusing import fuse_launches
from undertow.transforms.tracing.pruning import without_needless_copies
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.replaying import Replay
from undertow.transforms.tracing.trace import Buffer, Launch, Trace, View

Linear = Callable[[Span, Span], None]  # It overwrites its second vector, given its first.

_CACHE_BYTES = 2 << 20  # The temporaries of one run should fit in this.
_MOST_BYTES = 256 << 20  # They may take up to this, so that a run has `_FEWEST` directions.
_FEWEST = 16
_MOST_WITH_SCRATCH = 64  # The size of a kernel's own scratch arrays is not known here.


class _Outline(NamedTuple):
    """A trace as a hashable value. Its inputs are the two vectors, and then the saved arrays."""

    inputs: int
    buffers: tuple[tuple[int, bool], ...]  # Each has its bytes, and whether it starts as zeros.
    steps: tuple[tuple[Program, tuple[Hashable, ...]], ...]

    def trace(self) -> Trace:
        buffers = [
            Buffer("input" if n < self.inputs else "local", nbytes, "cpu", None, is_zeroed)
            for n, (nbytes, is_zeroed) in enumerate(self.buffers)
        ]

        def slot(x: Any) -> Any:
            if type(x) is tuple:
                return View(buffers[x[0]], *x[1:])
            return shape_only(x) if type(x) is Layout else float.fromhex(x) if type(x) is str else x

        steps: list[Any] = [Launch(program, [*map(slot, slots)]) for program, slots in self.steps]
        return Trace(buffers[: self.inputs], [], steps, [])


def record(
    linear: Callable[..., None], shape: tuple[int, int], dtype: DType, saved: Sequence[int] = ()
) -> "tuple[LinearTrace, list[Span]] | None":
    """Records `linear`, and returns its trace and the saved arrays that it read.

    After its vectors it gets an array of bytes for each size in `saved`. The result is None if its
    launches are not all that it does.
    """
    recorder = Recorder()

    def run() -> list[Span]:
        vectors = [recorder.add_input(dense(dtype, (n,))) for n in shape[::-1]]
        linear(*vectors, *[recorder.add_input(dense(U8, (n,))) for n in saved])
        return []

    trace = recorder.record(run)
    buffers = dict.fromkeys(view.buffer for step in trace.steps for view in step.views())
    kept = {buffer: buffer.contents for buffer in buffers if buffer.contents}
    if not trace.written.isdisjoint(kept) or any(buffer.device != "cpu" for buffer in buffers):
        return None
    numbers = {
        buffer: n for n, buffer in enumerate({**dict.fromkeys(trace.inputs), **kept, **buffers})
    }

    def slot(x: Any) -> Hashable:
        if type(x) is View:
            return numbers[x.buffer], x.offset, x.layout
        return x.layout if type(x) is Span else x.hex() if isinstance(x, float) else x

    outline = _Outline(
        len(trace.inputs) + len(kept),
        tuple([(buffer.nbytes, buffer.is_zeroed) for buffer in numbers]),
        tuple([(program, tuple(map(slot, slots))) for program, slots in launches(trace)]),
    )
    return _linear_trace(outline, shape, dtype), list(kept.values())


def transpose(linear: Linear, shape: tuple[int, int], dtype: DType, tape: Reverse) -> Linear:
    """Returns the transpose of `linear`, which is its pullback. The caller releases `tape`."""
    result, zero = (copying.zeros(dense(dtype, (n,))) for n in shape)

    def run() -> list[Span]:
        linear(zero, result)
        return [result]

    tape.record(run, [zero])
    return lambda x, out: copying.assign(out, tape.pull([x])[0])


class LinearTrace:
    """The launches that multiply by a matrix of this `shape`, given the saved arrays."""

    def __init__(self, outline: _Outline, shape: tuple[int, int], dtype: DType) -> None:
        self._outline, self.shape, self._dtype = outline, shape, dtype
        self._runs: dict[tuple[Kind, Layout, Layout], _Run] = {}

    def _pruned(self) -> Trace:
        return without_needless_copies(without_dead_writes(self._outline.trace()))

    @cached_property
    def transposed(self) -> "LinearTrace | None":
        """It takes the same saved arrays. It is None if a custom rule may not be linear."""
        trace = in_place(self._pruned())
        with compiler_lock:
            pairs = zip(launches(trace), wide_slots(trace, Direction), strict=True)
            if not all(is_linear(x.program.function, wide, trusts_blas=True) for x, wide in pairs):
                return None

        def linear(x: Span, out: Span, *saved: Span) -> None:
            def replay(*vectors: Span) -> None:
                Replay(trace)([*vectors, *saved])

            with ExitStack() as stack:
                stack.callback((tape := Reverse()).release)
                transpose(replay, self.shape, self._dtype, tape)(x, out)

        sizes = [buffer.nbytes for buffer in trace.inputs[2:]]
        found = record(linear, self.shape[::-1], self._dtype, sizes)
        return found[0] if found and not found[1] else None

    @cached_property
    def _fused(self) -> Trace:
        return self._pruned() if settings.options.debug else fuse_launches(self._pruned())

    def _for_result(self, has_rows: bool) -> Trace:
        """Kernels work in the result itself only if its directions lie side by side."""
        return in_place(self._fused) if has_rows else self._fused

    @cached_property
    def widths(self) -> list[int]:
        """The most directions that one run should carry, without `has_rows` and with."""
        return [_best_width(self._for_result(has_rows)) for has_rows in (False, True)]

    @cached_property
    def steering(self) -> list[int] | None:
        """The saved arrays that its branches and indices read, or None if they read a float."""
        out, x = (dense(I32, (n, _FEWEST)) for n in self.shape)
        trace = widened(self._fused, Labels, x, out)
        saved = {buffer: k for k, buffer in enumerate(trace.inputs[2:])}
        views = [view for step in trace.steps for view in step.views() if view.buffer in saved]
        if any(view.layout.dtype.is_float for view in views):
            return None
        return sorted({saved[view.buffer] for view in views})

    def run(self, kind: Kind, x: Span, out: Span, saved: Sequence[Span]) -> None:
        """Multiplies the matrix `x`, whose columns are the directions."""
        if (key := (kind, x.layout, out.layout)) not in self._runs:
            trace = self._for_result(out.layout.strides[1] == 1)
            self._runs[key] = _Run(widened(trace, *key))
        self._runs[key]([x, out, *saved])


_linear_trace = functools.lru_cache(32)(LinearTrace)


def _best_width(trace: Trace) -> int:
    pairs = zip(launches(trace), wide_slots(trace, Direction), strict=True)
    wide = {step.slots[k].buffer for step, positions in pairs for k in positions}
    nbytes = max(1, peak_bytes(trace, wide.difference(trace.inputs)))
    width = max(_CACHE_BYTES // nbytes // _FEWEST, 1) * _FEWEST
    ops = (op for step in launches(trace) for op in step.program.function.body.walk())
    if any(op.code in ALLOCATIONS and op.result.shape for op in ops):
        width = min(width, _MOST_WITH_SCRATCH)
    return max(1, min(width, _MOST_BYTES // nbytes))


class _Run:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._natives = trace, dict[Options, Any]()

    def __call__(self, inputs: Sequence[Span]) -> None:
        options = settings.options
        if self._trace.inputs[1].is_zeroed:
            copying.assign(inputs[1], 0)
        if running.transform or not options.is_native:
            self._replay(inputs)
            return
        if options not in self._natives:
            from undertow.transforms.tracing.native import NativeReplay  # It loads LLVM.

            self._natives[options] = NativeReplay(self._trace, self._trace.inputs, options)
        self._natives[options]([span.known().address for span in inputs])

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._trace)
