"""The block of 8-byte words that a compiled kernel takes its arguments in.

A scalar is one word. An array is its address, then its shape, then its strides. The number of
threads comes last.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, islice

from undertow.backends.interface import Argument, View
from undertow.backends.llvm.text import literal
from undertow.ir.nodes import Value


def _format(param: Value) -> str:
    """Returns the `struct` format of a parameter."""
    if param.is_array:
        return f"{1 + 2 * len(param.shape)}q"
    if param.dtype.is_half:
        return "H6x"
    return {"f32": "f4x", "f64": "d", "u64": "Q"}.get(param.dtype.name, "q")


@lru_cache(64)
def _packing_function(params: tuple[Value, ...]) -> Callable[..., bytes]:
    return struct.Struct("=" + "".join(map(_format, params)) + "q").pack


def packer(params: Sequence[Value]) -> Callable[[Sequence[Argument], int], bytes]:
    """Returns a function that packs a launch's arguments and thread count into a block."""
    pack = _packing_function(tuple(params))
    halves = {k: p.dtype for k, p in enumerate(params) if p.dtype.is_half and not p.is_array}

    def block(args: Sequence[Argument], threads: int) -> bytes:
        words: list[float] = []
        for k, arg in enumerate(args):
            if isinstance(arg, View):
                words += (arg.address, *arg.shape, *arg.strides)
            else:
                words.append(int(literal(arg, halves[k]).text) if k in halves else arg)
        return pack(*words, threads)

    return block


def block_size(params: Sequence[Value]) -> int:
    """Returns the number of words in the block."""
    return 1 + sum(1 + 2 * len(param.shape) for param in params)


def word_positions(params: Sequence[Value]) -> list[int]:
    """Returns where each parameter starts in the block."""
    return list(accumulate([1 + 2 * len(param.shape) for param in params], initial=0))[:-1]


def unpack(params: Sequence[Value], address: int) -> list[Argument]:
    """Returns the arguments in the block at `address`. A 16-bit float is left as its bits."""
    layout = "=" + "".join(map(_format, params))
    words = iter(struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout))))

    def take(count: int) -> tuple[int, ...]:
        return tuple(islice(words, count))

    return [
        View(next(words), take(len(p.shape)), take(len(p.shape))) if p.is_array else next(words)
        for p in params
    ]
