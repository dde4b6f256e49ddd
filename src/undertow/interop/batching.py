"""A traced call over a batch, for the `vmap` of a framework."""

from collections.abc import Sequence

from undertow.interop.functions import PLACEHOLDER, Call
from undertow.runtime.array.host_array import Array, wrap
from undertow.transforms.tracing.batching import run_batch
from undertow.transforms.tracing.trace import Trace


def mapped_call(trace: Trace, is_mapped: Sequence[bool], name: str) -> Call:
    """Returns a call that runs the trace of one item on all, with the launches of `ut.vmap`."""

    def mapped(*arrays: Array) -> list[Array]:
        return [*map(wrap, run_batch(trace, [x._span for x in arrays], is_mapped))]

    mapped.__name__ = name
    return Call(mapped, ([PLACEHOLDER] * len(is_mapped), {}))
