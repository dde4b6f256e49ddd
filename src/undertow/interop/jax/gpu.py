"""Runs a traced function on a GPU, on JAX's own buffers.

A function is traced as if on the host, so here all of its arrays are moved to the device. Under
`jax.jit`, XLA calls `run_frame`, which launches the trace as a CUDA graph where it can.
"""

import ctypes
import dataclasses
import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from undertow.interop.specs import ArraySpec
from undertow.ir.types import U8
from undertow.runtime.array import copying
from undertow.runtime.array.host_array import as_span, wrap
from undertow.runtime.devices import gpu
from undertow.runtime.launch.dispatch import without_transforms
from undertow.runtime.memory import dlpack
from undertow.runtime.memory.device_memory import mirror
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span, Storage
from undertow.runtime.options import Options, config, settings
from undertow.transforms.tracing.replaying import Replay
from undertow.transforms.tracing.trace import Buffer, Launch, Trace, View

# These number words in the structs of XLA's c_api.h. A list's size is two words before its items.
_API, _CONTEXT, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 2, 3, 9, 14, 20  # XLA_FFI_CallFrame
_GET_STREAM, _GET_DEVICE = 10, 23  # XLA_FFI_Api
_DATA, _VALUE = 3, 1  # XLA_FFI_Buffer, XLA_FFI_Scalar
_API_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)

# XLA's executables name these by number, and do not say when they are done with them.
_programs: dict[int, tuple[Trace, Options]] = {}
_numbers = itertools.count()


def device_of(arrays: Sequence[Any]) -> str | None:
    """Returns the GPU of the first array that lies wholly on one."""
    whole = (x for x in arrays if isinstance(x, jax.Array) and len(x.devices()) == 1)
    return next((name for x in whole if (name := dlpack.device_of(x)) != "cpu"), None)


def run(trace: Trace, specs: list[ArraySpec], arrays: Sequence[Any], device: str) -> list[Any]:
    """Returns an array for each of `specs`. Any beyond the trace's outputs are zeros."""

    def replay() -> list[Any]:
        spans = [copying.moved(as_span(x), device) for x in arrays]
        inputs = [span if span.layout.dense else copying.copy(span) for span in spans]
        outputs = Replay(_moved(trace, device))(inputs)
        gpu(device).settle()  # A derivative does not repeat the function's checks.
        return [jnp.from_dlpack(wrap(span)) for span in outputs]

    results = without_transforms(replay)
    return results + [jnp.zeros(*spec) for spec in specs[len(results) :]]


def remember(trace: Trace) -> int:
    """Returns the number by which a call frame names this trace."""
    _programs[number := next(_numbers)] = trace, settings.options
    return number


def run_frame(frame: int) -> None:
    """Serves one call of XLA's typed FFI, whose only attribute is the number of a trace."""
    number = _word(_word(_word(_word(frame, _ATTRIBUTES)), _VALUE))
    name, their_stream = _place(frame)
    device, (_, options) = gpu(name), _programs[number]
    with device, config(deterministic=options.deterministic):
        device.order(first=their_stream, then=device.context.stream)
        try:
            outputs = without_transforms(_replay(number, name), _buffers(frame, _ARGUMENTS))
            for address, span in zip(_buffers(frame, _RESULTS), outputs, strict=False):
                if span.layout.nbytes:
                    device.copy(address, span.address, span.layout.nbytes)
        finally:
            device.order(first=device.context.stream, then=their_stream)
        device.settle()


def _word(address: int, position: int = 0) -> int:
    return ctypes.c_size_t.from_address(address + 8 * position).value


def _buffers(frame: int, items: int) -> list[int]:
    return [_word(_word(_word(frame, items), k), _DATA) for k in range(_word(frame, items - 2))]


def _ask(frame: int, function: int, size: int) -> int:
    """Calls a function of XLA's whose arguments are `size` bytes, and end with its result."""
    arguments = (ctypes.c_size_t * 4)(size, 0, _word(frame, _CONTEXT), 0)
    if _API_FUNCTION(_word(_word(frame, _API), function))(arguments):
        raise RuntimeError("XLA did not say on which GPU and stream to run")
    return int(arguments[3])


def _place(frame: int) -> tuple[str, int]:
    return f"cuda:{_ask(frame, _GET_DEVICE, 28)}", _ask(frame, _GET_STREAM, 32)


@cache
def _replay(number: int, device: str) -> Any:
    """Returns a function from the addresses of a trace's inputs to its outputs."""
    from undertow.transforms.tracing.graphs import graph_replay

    trace, options = _programs[number]
    trace = _moved(trace, device)
    replay = Replay(trace)

    def one_by_one(addresses: Sequence[int]) -> list[Span]:
        pairs = zip(addresses, (buffer.nbytes for buffer in trace.inputs), strict=True)
        return replay([Span(Storage(a, a + n, None, device), a, dense(U8, (n,))) for a, n in pairs])

    return graph_replay(trace, trace.inputs, options._replace(backend="cpu"), 0) or one_by_one


def _moved(trace: Trace, device: str) -> Trace:
    @cache
    def buffer(old: Buffer) -> Buffer:
        contents = old.contents and mirror(old.contents, device)
        return dataclasses.replace(old, device=device, contents=contents)

    def slot(old: Any) -> Any:
        return old._replace(buffer=buffer(old.buffer)) if type(old) is View else old

    launches = (step for step in trace.steps if isinstance(step, Launch))
    steps: list[Any] = [Launch(program, [*map(slot, slots)]) for program, slots in launches]
    return Trace([*map(buffer, trace.inputs)], [], steps, [*map(slot, trace.outputs)])
