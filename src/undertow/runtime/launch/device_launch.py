"""Runs a launch that has arrays on a GPU, or whose backend is a GPU's."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from undertow.backends.interface import Executable
from undertow.backends.locks import compiler_lock
from undertow.ir.types import U8
from undertow.runtime import profiling
from undertow.runtime.devices import GPU_BACKENDS, device_among, gpu
from undertow.runtime.launch.program import Program
from undertow.runtime.memory import host_memory
from undertow.runtime.memory.device_memory import mirror, move_bytes
from undertow.runtime.memory.layout import dense
from undertow.runtime.memory.storage import Span
from undertow.runtime.options import Options

# Only the program with this name, and its derivatives, may have arrays on different devices.
TRANSFER = "Array.to"


def run(program: Program, slots: Sequence[Any], options: Options) -> bool:
    """Runs the launch, or returns False if it concerns only the host."""
    name, to_copy = "cpu", []
    for k in program.arrays:
        span = slots[k]
        device = span.known().storage.device
        if name == "cpu" and device != "cpu":
            name, resident = device, k
        elif (device != name or device == "cpu") and span.address:  # 0 means shape only.
            to_copy.append(k)
    if name == "cpu":
        if options.debug or options.backend not in GPU_BACKENDS:
            return False
        _run_on_copies(program, slots, options, GPU_BACKENDS[options.backend], to_copy)
        return True
    for k in to_copy:
        is_value = not slots[k].shape or slots[k].layout.role != "array"
        if not (is_value or program.name == TRANSFER):
            raise _mixed_devices_error(program, slots, resident, k)
    if options.debug:
        name, to_copy = "cpu", [k for k in program.arrays if slots[k].storage.device != "cpu"]
    if to_copy:
        _run_on_copies(program, slots, options, name, to_copy)
    else:
        _run(program, slots, options, name)
    return True


def _mixed_devices_error(program: Program, slots: Sequence[Any], *positions: int) -> ValueError:
    names = [f"`{program.function.params[k].name}`" for k in positions]
    if program.is_builtin:
        names = ["one", "another"]
    first, second = (
        f"{name} on {slots[k].storage.device}" for name, k in zip(names, positions, strict=True)
    )
    subject = "an array operation" if program.is_builtin else f"`{program.name}`"
    return ValueError(
        f"{subject} was given arrays on different devices: {first} and {second}; "
        "move one with ut.asarray(x, device=...) or .to(device)"
    )


def _run(program: Program, slots: Sequence[Any], options: Options, name: str) -> None:
    args, key = list(slots), [name, options.deterministic]
    for k in program.arrays:
        span = args[k]
        args[k] = span.view
        key.append(span.layout.contiguity)
    executable = program.executables.get(tuple(key)) or _load(program, options, name, key)
    if name == "cpu":
        executable.run(args, options.threads)
        return
    device = gpu(name)
    if profiling.active:
        device.synchronize()
        start = time.perf_counter()
        executable.run(args, 1)
        device.synchronize()
        profiling.count(program.name, program.phase, 1, time.perf_counter() - start)
        return
    executable.run(args, 1)
    for k in program.writes if device.may_fail else ():
        span = slots[k]
        if _is_shared(span):  # Another library can read it unannounced, so an error cannot wait.
            device.synchronize()
            return
        if span.layout.dense and span.layout.nbytes == span.storage.nbytes:
            device.suspects.add(span.storage)


def _is_shared(span: Span) -> bool:
    """Whether another library can read the span."""
    return span.source is not None or span.storage.is_shared


def _load(program: Program, options: Options, name: str, key: list[Any]) -> Executable:
    if name == "cpu":
        return program.executable(options, key[2:])
    from undertow.backends.cuda import Compiled

    return on_gpu(Compiled, program, options, name, key)


def on_gpu(kind: Any, program: Program, options: Options, name: str, key: list[Any]) -> Executable:
    """Returns the executable of this class under `key`, which ends with the contiguities."""
    with compiler_lock:
        if tuple(key) not in program.executables:
            contiguities = key[len(key) - len(program.arrays) :]
            target = program.target(options._replace(lanes=None), contiguities)
            program.executables[tuple(key)] = kind(program.function, target, gpu(name))
        return program.executables[tuple(key)]


def _run_on_copies(
    program: Program, slots: Sequence[Any], options: Options, name: str, to_copy: list[int]
) -> None:
    """Runs on device `name`, with copies of the arrays at `to_copy`, and copies back its writes."""
    copies = list(slots)
    for k in to_copy:
        copies[k] = mirror(slots[k], name)
    try:
        _run(program, copies, options, name)
        if name != "cpu" and device_among(slots) == "cpu":
            gpu(name).settle()
    finally:
        for k in to_copy:
            if k in program.writes:
                _write_back(slots[k], copies[k])


def _write_back(span: Span, copy: Span) -> None:
    if span.layout.dense:
        move_bytes(span, copy)
    elif span.storage.device == "cpu":
        np.copyto(host_memory.peek(span), host_memory.peek(copy))
    else:  # The gaps between its elements may belong to another argument, and have changed.
        whole = mirror(span, "cpu")
        np.copyto(host_memory.peek(whole), host_memory.peek(copy))
        move_bytes(_extent(span), _extent(whole))


def _extent(span: Span) -> Span:
    """Returns the bytes from the span's first to its last, gaps included."""
    layout = span.layout
    return Span(span.storage, span.address + layout.low, dense(U8, (layout.high - layout.low,)))
