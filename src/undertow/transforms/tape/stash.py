"""Snapshots laid end to end in slabs, which takes far fewer steps than a storage for each."""

import ctypes

from undertow.ir.types import U8
from undertow.runtime import profiling
from undertow.runtime.array import copying
from undertow.runtime.launch.program import Program
from undertow.runtime.memory.layout import Layout, dense
from undertow.runtime.memory.pool import ALIGNMENT
from undertow.runtime.memory.storage import UNCLAIMED, Span, allocate
from undertow.transforms.tape.saved_arrays import OVERHEAD, SavedArrays

_LARGEST_SLAB = 16 << 20  # bytes


def room_for(form: Layout) -> int:
    return form.nbytes + -form.nbytes % ALIGNMENT


def can_stash(span: Span) -> bool:
    form = span.layout
    return span.storage.device == "cpu" and not span.is_volatile and form.dense and form.nbytes > 0


class Stash:
    """`keeper` counts the slabs for good. `bounds` has the free addresses of `slab`."""

    def __init__(self, keeper: SavedArrays) -> None:
        self._keeper, self.slab = keeper, UNCLAIMED
        self.bounds = (ctypes.c_int64 * 2)()

    def copy(self, span: Span, program: Program) -> Span:
        form, keeper, (address, end) = span.layout, self._keeper, self.bounds
        size = room_for(form)
        if address + size > end:
            room = max(1, min(max(keeper.bytes, 64 * size), _LARGEST_SLAB) // size) * size
            self.slab = allocate(dense(U8, (room,))).storage
            address, self.bounds[1] = self.slab.start, self.slab.end
            keeper.bytes += room
        self.bounds[0] = address + size
        keeper.bytes += OVERHEAD // 2
        copying.move_for_later(address, span.known().view[0], form.nbytes)
        if profiling.active:
            profiling.count(program.name, program.phase, saved=form.nbytes)
        return Span(self.slab, address, form)
