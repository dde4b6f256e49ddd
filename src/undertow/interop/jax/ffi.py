"""Runs a trace as one call of XLA's typed FFI.

On the CPU no Python runs, and XLA owns all the memory. The table of launches and the trace's
constants are passed as operands, and the temporaries lie in one extra result.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from undertow.backends.llvm import jit
from undertow.backends.native import library as runtime
from undertow.interop.jax import gpu
from undertow.interop.specs import ArraySpec
from undertow.runtime.memory import host_memory
from undertow.runtime.options import settings
from undertow.transforms.tracing.native import NativeReplay
from undertow.transforms.tracing.trace import Trace

_TARGET = "undertow_launches"


@ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _describe(error: BaseException, buffer: int, size: int) -> None:
    """Writes the message for XLA, and drops the reference that the launch returned."""
    text = f"{type(error).__name__}: {error}".encode(errors="replace")
    text = text[: size - 1].decode(errors="ignore").encode() + b"\0"
    ctypes.memmove(buffer, text, len(text))
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(error))


@ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)  # type: ignore[untyped-decorator]
def _run_on_gpu(frame: int) -> int:
    """Returns 0, or a new reference to the exception."""
    try:
        gpu.run_frame(frame)
    except BaseException as error:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        return id(error)
    return 0


@functools.cache
def _register() -> jit.Library:
    source = Path(__file__).with_name("handler.ll").read_text(encoding="utf-8")
    imports = {
        "ut_launch_natively": runtime.address("ut_launch_natively"),
        "describe": ctypes.cast(_describe, ctypes.c_void_p).value or 0,
        "run_on_gpu": ctypes.cast(_run_on_gpu, ctypes.c_void_p).value or 0,
    }
    handlers = {"cpu": "handle_on_cpu", "CUDA": "handle_on_gpu"}
    library = jit.link(jit.compile_object(source, jit.host()), [*handlers.values()], imports)
    for platform, name in handlers.items():
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(library[name]))
        jax.ffi.register_ffi_target(_TARGET, capsule, platform=platform)
    return library


def call(trace: Trace, specs: list[ArraySpec], *args: Any) -> list[Any]:
    """Returns an array for each of `specs`. Any beyond the trace's outputs are left unwritten."""
    _register()
    replay, count = NativeReplay(trace, trace.inputs, settings.options), len(trace.outputs)
    ((table, _, _),) = replay.parts
    constants = [host_memory.peek(span).copy() for span in replay.constants]
    arena = ArraySpec((replay.arena.size,), np.uint8)
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in (*specs[:count], arena, *specs[count:])]
    results = jax.ffi.ffi_call(_TARGET, shapes)(table.export().view(np.uint8), *args, *constants)
    return [*results[:count], *results[count + 1 :]]


def call_on_gpu(trace: Trace, specs: list[ArraySpec], *args: Any) -> list[Any]:
    _register()
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in specs]
    return list(jax.ffi.ffi_call(_TARGET, shapes)(*args, program=np.int64(gpu.remember(trace))))
