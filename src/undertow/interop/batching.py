"""A traced call over a batch, for the `vmap` of a framework."""

import itertools
from collections.abc import Sequence

from undertow.interop.functions import PLACEHOLDER, Call
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import Array, wrap
from undertow.transforms.tracing.batching import BatchMemory, batched_buffers
from undertow.transforms.tracing.trace import Trace


def mapped_call(trace: Trace, is_mapped: Sequence[bool], name: str) -> Call:
    """Returns a call that runs the trace of one item on all, with the launches of `ut.vmap`.

    The trace writes none of its inputs. A batch is on axis 0.
    """
    batched = batched_buffers(trace, itertools.compress(trace.inputs, is_mapped))
    is_used = [buffer in trace.last_uses for buffer in trace.inputs]
    first = is_mapped.index(True)

    def mapped(*arrays: Array) -> list[Array]:
        memory = BatchMemory(trace, len(arrays[first]), batched)
        pairs = zip([x._span for x in arrays], is_used, strict=True)
        memory.replay([copying.copy(x) if used and not x.layout.dense else x for x, used in pairs])
        return [wrap(memory.result(view)) for view in trace.outputs]

    mapped.__name__ = name
    return Call(mapped, ([PLACEHOLDER] * len(is_mapped), {}))
