"""A script as one call of XLA's typed FFI, during which no Python runs.

XLA owns all the memory: the table that `handler.ll` reads and the script's constants are operands,
and its temporaries lie in one more result.
"""

import ctypes
import functools
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from undertow.backends.interface import View
from undertow.backends.llvm import jit
from undertow.backends.native import library as runtime
from undertow.interop.forms import Form
from undertow.interop.tracing import Block, Launch, Script
from undertow.runtime.launch.program import compiler
from undertow.runtime.memory import host_memory
from undertow.runtime.options import settings

_TARGET = "undertow_launches"
_LINE = 64  # bytes

Homes = dict[Block, tuple[int, int]]  # the number of a buffer, and an offset in it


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


def _place_temporaries(script: Script, homes: Homes, buffer: int) -> int:
    """Adds them to `homes`, reusing the room of those that are done with. Returns their extent."""
    free: dict[int, list[int]] = defaultdict(list)
    extent, last_uses = 0, script.last_uses()
    for n, step in enumerate(script.launches):
        for block in step.blocks():
            if block not in homes:
                if not free[block.nbytes]:
                    free[block.nbytes].append(extent)
                    extent += -(-block.nbytes // _LINE) * _LINE
                homes[block] = buffer, free[block.nbytes].pop()
        for block in last_uses.get(n, ()):
            if homes[block][0] == buffer:
                free[block.nbytes].append(homes[block][1])
    return extent


def _row(step: Launch, homes: Homes, prepared: dict[Any, Any]) -> bytes:
    """One launch in the table. An array's address in the block is its offset in its buffer."""
    program, options = step.program, settings.options
    args, pairs, word = list(step.slots), [], 0
    for k, param in enumerate(program.function.params):
        if param.is_array:
            block, offset, form = args[k]
            buffer, start = homes[block]
            args[k] = View(start + offset, form.shape, form.strides)
            pairs += [word, buffer]
        word += 1 + 2 * len(param.shape) if param.is_array else 1
    executable: Any = program.executable(
        options, [step.slots[k].layout.contiguity for k in program.arrays]
    )
    key = executable, repr(args)  # a time loop repeats a few launches
    if key not in prepared:
        with compiler.lock:
            prepared[key] = executable.prepare(args, options.threads)
    entry, words = prepared[key]
    header = id(entry), entry[0], options.threads, len(words) // 8, len(pairs) // 2
    return struct.pack(f"=5q{len(words)}s{len(pairs)}q", *header, words, *pairs)


def call(script: Script, forms: list[Form], *args: Any) -> list[Any]:
    """`forms` are those of the script's results, and then of any that are to be left unwritten."""
    _register()
    used = dict.fromkeys(block for step in script.launches for block in step.blocks())
    constants = {b: host_memory.peek(b.constant).copy() for b in used if b.constant}
    blocks = [*script.inputs, *constants, *(place.block for place in script.outputs)]
    homes = {block: (number, 0) for number, block in enumerate(blocks, 1)}
    extent = _place_temporaries(script, homes, 1 + len(args) + len(constants) + len(forms))
    prepared: dict[Any, Any] = {}
    rows = [_row(step, homes, prepared) for step in script.launches]
    table = np.frombuffer(struct.pack("=q", len(rows)) + b"".join(rows), np.uint8)
    results = [jax.ShapeDtypeStruct(*form) for form in (*forms, Form((extent,), np.uint8))]
    return list(jax.ffi.ffi_call(_TARGET, results)(table, *args, *constants.values()))[:-1]
