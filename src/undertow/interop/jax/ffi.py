"""Runs a trace as one call of XLA's typed FFI, during which no Python runs.

XLA owns all the memory. The trace's constants and the table of launches that `handler.ll` reads
are passed as operands, and the temporaries lie in one extra result.
"""

import ctypes
import functools
import struct
from pathlib import Path
from typing import Any

import jax
import numpy as np

from undertow.backends.interface import View
from undertow.backends.llvm import jit
from undertow.backends.native import library as runtime
from undertow.interop.specs import ArraySpec
from undertow.runtime.launch.program import compiler
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import settings
from undertow.transforms.tracing.planning import Arena
from undertow.transforms.tracing.trace import Buffer, Launch, Trace

_TARGET = "undertow_launches"

# For each buffer, this gives the number of the XLA operand or result that holds it, and its offset.
Locations = dict[Buffer, tuple[int, int]]


@ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _describe(error: BaseException, buffer: int, size: int) -> None:
    """Writes the message for XLA, and drops the reference that the launch returned."""
    text = f"{type(error).__name__}: {error}".encode(errors="replace")
    text = text[: size - 1].decode(errors="ignore").encode() + b"\0"
    ctypes.memmove(buffer, text, len(text))
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(error))


@functools.cache
def _register() -> jit.Library:
    source = Path(__file__).with_name("handler.ll").read_text(encoding="utf-8")
    imports = {
        "ut_launch_natively": runtime.address("ut_launch_natively"),
        "describe": ctypes.cast(_describe, ctypes.c_void_p).value or 0,
    }
    library = jit.link(jit.compile_object(source, jit.host()), ["handle"], imports)
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(library["handle"]))
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")
    return library


def _place_temporaries(trace: Trace, locations: Locations, scratch: int) -> int:
    """Locates the temporaries in the result numbered `scratch`, and returns its size in bytes."""
    arena, last_uses = Arena(), trace.last_uses()
    for position, step in enumerate(trace.steps):
        buffers = dict.fromkeys(view.buffer for view in step.views())
        for buffer in buffers:
            if buffer not in locations:
                locations[buffer] = scratch, arena.take(buffer.nbytes)
        for buffer in buffers:
            number, offset = locations[buffer]
            if number == scratch and last_uses[buffer] == position:
                arena.give_back(offset, buffer.nbytes)
    return arena.size


def _table_row(launch: Launch, locations: Locations, prepared: dict[Any, Any]) -> bytes:
    """Encodes one launch. Its arrays' addresses are offsets, which the handler relocates."""
    program, options = launch.program, settings.options
    args, relocations, word = list(launch.slots), [], 0
    for k, param in enumerate(program.function.params):
        if type(args[k]) is Span:
            args[k] = args[k].view
        elif param.is_array:
            buffer, offset, layout = args[k]
            number, start = locations[buffer]
            args[k] = View(start + offset, layout.shape, layout.strides)
            relocations += [word, number]
        word += 1 + 2 * len(param.shape) if param.is_array else 1
    executable: Any = program.executable(
        options, [launch.slots[k].layout.contiguity for k in program.arrays]
    )
    key = executable, repr(args)  # A time loop repeats a few launches many times.
    if key not in prepared:
        with compiler.lock:
            prepared[key] = executable.prepare(args, options.threads)
    entry, words = prepared[key]
    header = id(entry), entry[0], options.threads, len(words) // 8, len(relocations) // 2
    return struct.pack(f"=5q{len(words)}s{len(relocations)}q", *header, words, *relocations)


def call(trace: Trace, specs: list[ArraySpec], *args: Any) -> list[Any]:
    """Returns an array for each of `specs`. Any beyond the trace's outputs are left unwritten."""
    _register()
    used = dict.fromkeys(view.buffer for step in trace.steps for view in step.views())
    constants = {x: host_memory.peek(x.contents).copy() for x in used if x.contents}
    buffers = [*trace.inputs, *constants, *(view.buffer for view in trace.outputs)]
    locations = {buffer: (number, 0) for number, buffer in enumerate(buffers, 1)}  # 0 is the table.
    size = _place_temporaries(trace, locations, 1 + len(args) + len(constants) + len(specs))
    prepared: dict[Any, Any] = {}
    launches = [step for step in trace.steps if isinstance(step, Launch)]
    rows = [_table_row(launch, locations, prepared) for launch in launches]
    table = np.frombuffer(struct.pack("=q", len(rows)) + b"".join(rows), np.uint8)
    results = [jax.ShapeDtypeStruct(*spec) for spec in (*specs, ArraySpec((size,), np.uint8))]
    return list(jax.ffi.ffi_call(_TARGET, results)(table, *args, *constants.values()))[:-1]
