"""Runs a pullback on many seeds in each launch, to fill the rows of a dense Jacobian."""

from collections.abc import Callable, Sequence

import numpy as np

from undertow.ir.types import U8
from undertow.runtime.array import copying, indexing
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.storage import Span, ValueNeeded
from undertow.transforms.tracing.batching import BatchMemory
from undertow.transforms.tracing.recorder import Recorder
from undertow.transforms.tracing.trace import Launch, Trace

_BATCH_BYTES = 4 << 20  # The live buffers of a batch should stay in cache.
_LEAST_BATCH = 8  # With larger samples, Python's share of the time is small anyway.


def fill_rows_in_batches(
    pull: Callable[[Span], list[Span]], layout: Layout, matrices: Sequence[Span]
) -> bool:
    """Sets row `i` of each matrix to a result of `pull`, given a 1 at `i` in its seed.

    It returns False, and sets nothing, if batches would not help.
    """
    recorder, layout = Recorder(), layout.packed()
    sample = copying.zeros(dense(U8, (layout.nbytes,)))

    def run() -> list[Span]:
        storage = recorder.add_input(sample)
        return pull(Span(storage, storage.start, layout))

    try:
        trace = recorder.record(run)
    except ValueNeeded:
        return False
    most = _BATCH_BYTES // max(1, _peak_bytes(trace))
    is_pure = all(buffer.kind != "captured" for buffer in trace.written())
    if most < _LEAST_BATCH or not (is_pure and all(isinstance(x, Launch) for x in trace.steps)):
        return False
    for start in range(0, layout.size, most):
        size = min(most, layout.size - start)
        units = copying.zeros(dense(layout.dtype, (size, layout.size)))
        copying.assign(indexing.restride(units, (size,), (layout.size + 1,), start), 1.0)
        memory = BatchMemory(trace, size)
        memory.replay([units])
        for matrix, view in zip(matrices, trace.outputs, strict=True):
            rows = indexing.reshape(memory.samples(view), (size, view.layout.size))
            copying.assign(indexing.view(matrix, (slice(start, start + size),)), rows)
    return True


def _peak_bytes(trace: Trace) -> int:
    """Returns the most bytes of one sample that are live at once."""
    changes, firsts = np.zeros(len(trace.steps) + 2, np.int64), {}
    for position, step in reversed(list(enumerate(trace.steps))):
        firsts.update({view.buffer: position for view in step.views()})
    for buffer, last in trace.last_uses().items():
        if buffer.kind != "captured":
            changes[firsts.get(buffer, 0)] += buffer.nbytes
            changes[last + 1] -= buffer.nbytes
    return int(changes.cumsum().max())
