"""Saves arrays end to end in large slabs, which is faster than making a storage for each."""

import ctypes

from undertow.ir.types import U8
from undertow.runtime import profiling
from undertow.runtime.array import copying
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.pool import ALIGNMENT
from undertow.runtime.memory.storage import UNCLAIMED, Span, allocate
from undertow.transforms.tape.saved_arrays import OVERHEAD, SavedArrays

_LARGEST_SLAB = 16 << 20  # This is in bytes.


def room_for(layout: Layout) -> int:
    return layout.nbytes + -layout.nbytes % ALIGNMENT


def can_stash(span: Span) -> bool:
    layout = span.layout
    return (
        span.storage.device == "cpu" and not span.is_volatile and layout.dense and layout.nbytes > 0
    )


class Stash:
    """`bounds` has the free addresses of the present `slab`. Slabs stay counted as saved bytes."""

    def __init__(self, saved_arrays: SavedArrays) -> None:
        self._saved_arrays, self.slab = saved_arrays, UNCLAIMED
        self.bounds = (ctypes.c_int64 * 2)()

    def copy(self, span: Span, program: Program) -> Span:
        layout, saved_arrays, (address, end) = span.layout, self._saved_arrays, self.bounds
        size = room_for(layout)
        if address + size > end:
            room = max(1, min(max(saved_arrays.bytes, 64 * size), _LARGEST_SLAB) // size) * size
            self.slab = allocate(dense(U8, (room,))).storage
            address, self.bounds[1] = self.slab.start, self.slab.end
            saved_arrays.bytes += room
        self.bounds[0] = address + size
        saved_arrays.bytes += OVERHEAD // 2
        copying.move_for_later(address, span.known().view[0], layout.nbytes)
        if profiling.active:
            profiling.count(program.name, program.phase, saved=layout.nbytes)
        return Span(self.slab, address, layout)
