"""The block of 8-byte words that a compiled kernel takes its arguments in.

A scalar is one word. An array is its address, then its shape, then its strides. The number of
threads comes last.
"""

import struct
from collections.abc import Callable, Sequence

from undertow.backends.launch import Argument, View
from undertow.backends.llvm.text import literal
from undertow.ir.nodes import Value


def packer(params: Sequence[Value]) -> Callable[[Sequence[Argument], int], bytes]:
    """A function from a launch's arguments and thread count to the block."""
    codes = [
        f"{1 + 2 * len(p.shape)}q"
        if p.is_array
        else "H6x"
        if p.dtype.is_half
        else {"f32": "f4x", "f64": "d", "u64": "Q"}.get(p.dtype.name, "q")
        for p in params
    ]
    pack = struct.Struct("=" + "".join(codes) + "q").pack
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
